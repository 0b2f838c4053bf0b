"""`kernelkiln report`."""

from __future__ import annotations

import json
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import stamp, write_atomic
from kernelkiln.cli.call import Call
from kernelkiln.frontends.commands.record import run_folder
from kernelkiln.report.architectures import has_several_architectures
from kernelkiln.report.kernels import kernels_of, past_the_limit
from kernelkiln.report.page import render_page
from kernelkiln.report.summary import Report
from kernelkiln.report.trace import perfetto_trace
from kernelkiln.settings import COMMAND_LINE
from kernelkiln.state.folders import Folders
from kernelkiln.state.journal import journal_signed_in, read_journal
from kernelkiln.toolkits.gpus import gpu_numbers
from kernelkiln.tuning.results import TUNE_FOLDER, read_results


def _last_build_folder(call: Call) -> Path:
    """Of the builds in this folder, and of those of its sources. A folder on the command line rules the latter out."""
    settings = call.settings
    folders = [settings.build, run_folder(settings, call.cwd), settings.build / TUNE_FOLDER / "build"]
    if settings.origin("build") != COMMAND_LINE:
        signed = (journal_signed_in(settings.tools, folder) for folder in (call.cwd, call.root or call.cwd))
        folders += (journal.parents[2] for journal in signed if journal)
    return max(folders, key=lambda folder: (stamp(Folders(folder).journal) or [0])[0])


def report(call: Call) -> int:
    own, build = call.settings.build, _last_build_folder(call)
    journal = read_journal(Folders(build).journal)
    folder = own if build == own / TUNE_FOLDER / "build" else build
    page = call.cwd / call.operands[0] if call.operands else folder / "report.html"
    if page.suffix not in (".html", ".htm"):
        raise KilnError(f"name the page FILE.html, not {page.name}")
    found = Report(journal, gpu_numbers() if has_several_architectures(journal) else (), str(call.cwd))
    trace = page.with_suffix(".trace.json")
    write_atomic(page, render_page(found, read_results(own)))
    write_atomic(trace, json.dumps(perfetto_trace(journal)))
    data = {"page": str(page), "trace": str(trace), **found.json()} if call.as_json else {}
    call.show(data, "\n".join([*found.lines(), f"wrote {page}", f"wrote {trace}, which Perfetto opens"]))
    if excess := past_the_limit(kernels_of(found.objects), call.settings.max_spills):
        call.console.error(excess)
    return int(bool(excess))

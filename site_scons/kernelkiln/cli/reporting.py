"""`kernelkiln report`."""

from __future__ import annotations

import json
from dataclasses import asdict

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import stamp, write_atomic
from kernelkiln.cli.call import Call
from kernelkiln.frontends.commands.record import run_folder
from kernelkiln.release.inspector import Inspector
from kernelkiln.report.analysis import analyse
from kernelkiln.report.instances import instance_rows
from kernelkiln.report.page import render_page
from kernelkiln.report.trace import perfetto_trace
from kernelkiln.store.folders import Folders
from kernelkiln.store.journal import read_journal
from kernelkiln.tuning.results import TUNE_FOLDER, read_results


def report(call: Call) -> int:
    own, tuning = call.settings.build, call.settings.build / TUNE_FOLDER / "build"
    journals = {folder: Folders(folder).journal for folder in (own, run_folder(call.settings, call.cwd), tuning)}
    build = max(journals, key=lambda folder: (stamp(journals[folder]) or [0])[0])
    journal = read_journal(Folders(build).journal)
    try:
        tool = Inspector(call.settings, call.environ, call.console.say).tool if Folders(build).all_stored() else None
    except KilnError as error:
        tool = None
        call.console.say(f"leaving out the sizes of kernels: {error}")
    analysis, rows = analyse(journal), instance_rows(Folders(build), tool)
    folder = own if build == tuning else build
    page = call.cwd / call.operands[0] if call.operands else folder / "report.html"
    if page.suffix not in (".html", ".htm"):
        raise KilnError(f"name the page FILE.html, not {page.name}")
    trace = page.with_suffix(".trace.json")
    write_atomic(page, render_page(journal, analysis, rows, read_results(own)))
    write_atomic(trace, json.dumps(perfetto_trace(journal)))
    data = {"page": str(page), "trace": str(trace), **asdict(analysis), "jobs": msgspec.to_builtins(journal.jobs)}
    lines = [analysis.verdict, *analysis.advice, f"wrote {page}", f"wrote {trace}, which Perfetto opens"]
    call.show(data | {"instances": list(map(asdict, rows))}, "\n".join(lines))
    return 0

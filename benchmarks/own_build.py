"""Any tree under its own build command: plainly, and with `kernelkiln run --` before it."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import Measurement, measure
from kernelkiln.base.quantities import count, show_size
from kernelkiln.base.tools import tool_output
from kernelkiln.compilers.gcc.effects import OWN_SECTIONS
from kernelkiln.frontends.manifest import models
from kernelkiln.release.inspector import Inspector
from kernelkiln.settings import read_settings
from kernelkiln.toolkits.comparison import Comparison, compare

CORES = len(os.sched_getaffinity(0))


def _line(name: str, result: Measurement) -> str:
    busy_share = result.cpu_seconds / result.seconds / CORES
    figures = f"{result.seconds:.0f} s, {result.cpu_seconds:.0f} CPU s, {count(CORES, 'core')} {busy_share:.0%} busy"
    return f"{name}: {figures}, peak {show_size(result.peak_bytes)}"


def ours(command: Sequence[str], tree: Path, state: Path, more: Sequence[str] = ()) -> Measurement:
    """With an empty cache and nothing learned. `state` gets those, and the record that `kernelkiln report` reads."""
    variables = [f"cache={state / 'cache'}", f"build={state / 'build'}", *more]
    return measure([sys.executable, "-m", "kernelkiln", "run", *variables, "--", *command], tree).checked()


def _cuda_objects(build: Path) -> list[str]:
    entries = json.loads(tool_output(["ninja", "-t", "compdb"], cwd=build))
    return sorted({entry["output"] for entry in entries if entry["file"].endswith(".cu") and entry["command"]})


def ninjas_sample(build: Path, files: int) -> tuple[float, Comparison]:
    """Ninja's least time for all CUDA files of a finished build, and how ours differ from those of an even sample.

    The sample's CPU time is scaled up and spread over all cores. That leaves out C++ files, links and idle cores.
    """
    objects = _cuda_objects(build)
    sample = [objects[(2 * number + 1) * len(objects) // (2 * files)] for number in range(files)]
    tool = Inspector(read_settings({}, os.environ, models.ProjectTable(), build), os.environ, print).tool
    for name in sample:
        (build / name).rename(build / f"{name}.ours")
    with_own_sections = ["env", f"NVCC_APPEND_FLAGS=-Xcompiler={','.join(OWN_SECTIONS)}"]
    result = measure([*with_own_sections, "ninja", f"-j{CORES}", *sample], build).checked()
    print(_line(f"Ninja, {files} of {len(objects)} CUDA files", result), flush=True)

    def compared(name: str) -> Comparison:
        return compare(os.path.basename(name), build / name, build / f"{name}.ours", tool, with_host_code=False)

    found = Comparison()
    with ThreadPoolExecutor(CORES) as threads:
        for each in threads.map(compared, sample):
            found.add(each)
    return result.cpu_seconds * len(objects) / files / CORES, found


def main(options: argparse.Namespace, command: Sequence[str]) -> None:
    """The tree is copied for each build. With `--keep`, the copies stay there."""
    if not options.tree or not command:
        sys.exit("name the tree with --tree, and its command after --")
    with tempfile.TemporaryDirectory() as folder:
        work = (options.keep or Path(folder)).resolve()
        tree = shutil.copytree(options.tree, work / "ours", symlinks=True)
        own = ours(command, tree / options.inside, work / "state", options.variables)
        (work / "ours.log").write_text(own.output)
        print(_line("kernelkiln", own), flush=True)
        if options.sample:
            build = max(tree.rglob(".ninja_log"), key=lambda log: log.stat().st_size).parent
            seconds, found = ninjas_sample(build, options.sample)
            compared = f"{count(found.kernels, 'kernel')} and {count(found.symbols, 'strong symbol')}"
            print(
                *found.reordered,
                *found.differences,
                f"{count(len(found.differences), 'difference')} in {compared}",
                sep="\n",
            )
        else:
            plain = measure(command, shutil.copytree(options.tree, work / "plain", symlinks=True) / options.inside)
            print(_line("plain", plain.checked()))
            print(f"CPU ratio: {plain.cpu_seconds / own.cpu_seconds:.2f}x")
            seconds = plain.seconds
    print(f"ratio: {seconds:.0f} s / {own.seconds:.0f} s = {seconds / own.seconds:.2f}x")

"""What each way of cutting one unit's fixed cost gains, with the cores otherwise idle."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from kernelkiln.base.quantities import show_size
from kernelkiln.compilers.nvcc.profiles import DEVELOPMENT_FLAG
from kernelkiln.engine.compiler import OBJECT, UnitCompiler
from kernelkiln.executors.process import LocalExecutor, Worker
from kernelkiln.executors.runner import Allowance
from kernelkiln.model.items import Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.release.inspector import Inspector
from kernelkiln.report.plan import table

# Whose steps are taken, whether the passes overlap, and more flags. The first "shared" makes the front end.
WAYS = {
    "plain nvcc": ("nvcc", False, []),
    "--split-compile=2": ("nvcc", False, ["--split-compile=2"]),
    "a second architecture in the same run": ("nvcc", False, ["-gencode", "arch=compute_100a,code=sm_100a"]),
    "host compile at -O0": ("nvcc", False, ["-Xcompiler", "-O0"]),
    "host and device passes side by side": ("shared", True, []),
    "host front end shared with an earlier unit": ("shared", False, []),
    "huge pages, front end shared": ("huge", False, []),
    "profile=dev, front end shared": ("shared", False, [DEVELOPMENT_FLAG]),
    "--Ofast-compile=max, front end shared": ("shared", False, ["--Ofast-compile=max"]),
}
ROUNDS = 3


def _round(root: Path) -> Iterator[tuple[Attempt, bool]]:
    """Each way's compile, and whether its SASS is that of the first."""
    planning, plan = WORKLOADS["gemm24"](root, None).plan()
    unit, compiler = Unit(plan.wanted[:2]), UnitCompiler(planning.planner, print)
    tool = Inspector(planning.context.settings, os.environ, print).tool
    first = None
    planning.context.workspace.folders.scratch.mkdir(parents=True)
    for steps, overlap, flags in WAYS.values():
        order = compiler.assignment(unit, Allowance(2 if overlap else 1, huge_pages=steps == "huge"))
        order = order._replace(command=[*order.command, *flags], runs_whole=steps == "nvcc")
        compiler.prepare(unit)
        attempt = LocalExecutor(os.environ).run(Worker(), order, planning.planner.demand(unit), 0)
        assert attempt.ending is Ending.COMPILED, attempt.log
        sass = tool.sass(root / order.scratch / OBJECT)
        shutil.rmtree(root / order.scratch)
        first = first or sass
        yield attempt, all(sass.get(key) == first[key] for key in first)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rounds = [list(_round(Path(folder, str(number)))) for number in range(ROUNDS)]
    rows: list[Sequence[object]] = [(f"two GEMMs, best of {ROUNDS}", "wall s", "CPU s", "largest process", "same SASS")]
    for way, runs in zip(WAYS, zip(*rounds, strict=True), strict=True):
        best = min((attempt for attempt, _ in runs), key=lambda attempt: attempt.seconds)
        same = "yes" if all(same for _, same in runs) else "no"
        rows.append((way, f"{best.seconds:.1f}", f"{best.cpu_seconds:.1f}", show_size(best.peak_bytes), same))
    print(table(rows))

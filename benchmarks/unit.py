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
from kernelkiln.engine.compiler import UnitCompiler
from kernelkiln.engine.keeping import Keeper
from kernelkiln.engine.preloads import Preloads
from kernelkiln.executors.interfaces import Allowance
from kernelkiln.executors.process import LocalExecutor, Worker
from kernelkiln.model.assignment import member_object
from kernelkiln.model.items import Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.release.inspector import Inspector
from kernelkiln.report.plan import table

# On how many cores, whether with huge pages, and with which more flags.
WAYS = {
    "fused": (1, False, []),
    "--split-compile=2": (1, False, ["--split-compile=2"]),
    "a second architecture in the same run": (1, False, ["-gencode", "arch=compute_100a,code=sm_100a"]),
    "host compile at -O0": (1, False, ["-Xcompiler", "-O0"]),
    "host and device passes side by side": (2, False, []),
    "huge pages": (1, True, []),
    "profile=dev": (1, False, [DEVELOPMENT_FLAG]),
    "--Ofast-compile=max": (1, False, ["--Ofast-compile=max"]),
}
ROUNDS = 3


def _round(root: Path) -> Iterator[tuple[Attempt, bool]]:
    """Each way's compile, and whether its SASS is that of the first."""
    planning, plan = WORKLOADS["gemm24"](root, None).plan()
    planner, unit = planning.planner, Unit(plan.wanted[:2])
    workspace = planner.workspace
    compiler = UnitCompiler(planner, Keeper(workspace, print), Preloads(workspace, print), print)
    tool = Inspector(planning.context.settings, os.environ, print).tool
    first = None
    planning.context.workspace.folders.scratch.mkdir(parents=True)
    for cores, huge_pages, flags in WAYS.values():
        order = compiler.prepare(unit, Allowance(is_directed=huge_pages))
        order = order._replace(command=[*order.command, *flags], is_directed=False, cores=cores)
        attempt = LocalExecutor(os.environ).run(Worker(), order, planning.planner.demand(unit), 0)
        assert attempt.ending is Ending.COMPILED, attempt.log
        sass = tool.sass(root / member_object(order.scratch, 0))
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

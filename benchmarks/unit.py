"""What each way of cutting one unit's fixed cost gains, with the cores otherwise idle."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Workload
from kernelkiln.base.quantities import show_size
from kernelkiln.driver.compiler import OBJECT, UnitCompiler
from kernelkiln.execute.outcome import Ending
from kernelkiln.execute.process import LocalExecutor, Worker
from kernelkiln.package.inspector import Inspector
from kernelkiln.plan.model import Unit
from kernelkiln.report.plan import table

# Whose steps are taken, whether the passes overlap, and more flags. The first "shared" makes the front end.
WAYS = {
    "plain nvcc": ("nvcc", False, []),
    "--threads=2 --split-compile=2": ("nvcc", False, ["--threads=2", "--split-compile=2"]),
    "a second architecture in the same run": ("nvcc", False, ["-gencode", "arch=compute_100a,code=sm_100a"]),
    "host compile at -O0": ("nvcc", False, ["-Xcompiler", "-O0"]),
    "host and device passes side by side": ("shared", True, []),
    "host front end shared with an earlier unit": ("shared", False, []),
    "huge pages, front end shared": ("huge", False, []),
    "profile=dev, front end shared": ("shared", False, ["--Ofast-compile=max", "-Xcompiler", "-O0"]),
}


def _rows(workload: Workload) -> list[Sequence[object]]:
    plan = workload.plan()
    unit, compiler = Unit(plan.wanted[:2]), UnitCompiler(plan.planner, print)
    tool = Inspector(plan.context.settings, os.environ, print).tool
    rows: list[Sequence[object]] = [("two GEMMs in a unit", "wall s", "CPU s", "largest process", "same SASS")]
    first = None
    plan.context.layout.scratch.mkdir(parents=True)
    for way, (steps, overlap, flags) in WAYS.items():
        order = compiler.order(unit, overlap, cautious=False, roomy=steps == "huge")
        order = order._replace(command=order.command + flags, module_id=order.module_id * (steps != "nvcc"))
        compiler.prepare(unit)
        attempt = LocalExecutor(os.environ).run(Worker(), order, plan.demand(unit), 0)
        assert attempt.ending is Ending.COMPILED, attempt.log
        sass = tool.sass(workload.root / order.scratch / OBJECT)
        shutil.rmtree(workload.root / order.scratch)
        first = first or sass
        rows.append(
            (
                way,
                f"{attempt.seconds:.1f}",
                f"{attempt.cpu_seconds:.1f}",
                show_size(attempt.peak_bytes),
                "yes" if all(sass.get(key) == first[key] for key in first) else "no",
            )
        )
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        workload = WORKLOADS["gemm24"](Path(folder, "project"), None)
        print(table(_rows(workload)))

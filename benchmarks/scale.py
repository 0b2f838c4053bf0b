"""How a no-op and a plan grow with the number of instances."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Measurement, measure
from benchmarks.workloads import write_project
from kernelkiln.base.quantities import show_size
from kernelkiln.release.invoke import scons_command
from kernelkiln.report.plan import table


def _project(root: Path, instances: int) -> Path:
    axes = {"a": list(range(instances // 100)), "b": list(range(100))}
    folder = write_project(root, "many", {"headers": ["many.h"], "call": "launch<{{ a }}, {{ b }}>", "axes": axes})
    # As many shared headers as a CUTLASS kernel has, since a no-op must look at each.
    for index in range(700):
        (folder / f"part{index}.h").write_text(f"struct Part{index};\n")
    includes = "".join(f'#include "part{index}.h"\n' for index in range(700))
    (folder / "many.h").write_text(includes + "template <int A, int B> int launch() { return A * B; }\n")
    return root


def _pairs(root: Path, files: int) -> Path:
    """Files of which each two begin alike, so that there are half as many groups."""
    folder = write_project(root, "pairs", {"sources": ["*.cu"], "fuse": True})
    for number in range(files):
        (folder / f"{number // 2}.h").write_text(f"struct Pair{number // 2};\n")
        (folder / f"f{number}.cu").write_text(f'#include "{number // 2}.h"\nint f{number}() {{ return 1; }}\n')
    return root


def _best(command: Sequence[str], root: Path, runs: int) -> Measurement:
    return min((measure(command, root).checked() for _ in range(runs)), key=lambda result: result.seconds)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder)
        (top / "SConstruct").touch()
        empty = _best(scons_command(top, {}), top, 5).seconds
        rows: list[Sequence[object]] = [("no-op", "seconds", "of an empty SConstruct"), ("empty", f"{empty:.2f}", "")]
        for instances in (500, 5000):
            root = _project(top / f"built{instances}", instances)
            command = scons_command(root, {"arch": "sm_80", "cache": "off", "fuse": "50"})
            measure(command, root).checked()
            seconds = _best(command, root, 5).seconds
            rows.append((instances, f"{seconds:.2f}", f"{seconds / empty:.1f}x"))
        print(table(rows), end="\n\n")
        rows = [("plan", "seconds", "peak")]
        command = [sys.executable, "-m", "kernelkiln", "plan", "--json", "arch=sm_80", "cache=off"]
        projects = {f"{n} instances": _project(top / f"planned{n}", n) for n in (500, 12_500, 25_000, 50_000)}
        projects |= {f"{n} files in pairs": _pairs(top / f"pairs{n}", n) for n in (1000, 4000)}
        for name, root in projects.items():
            result = _best(command, root, 2)
            rows.append((name, f"{result.seconds:.2f}", show_size(result.peak_bytes)))
        print(table(rows))

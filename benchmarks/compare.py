"""Each contender through each scenario."""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks.contenders import CMake, Contender, Kiln
from benchmarks.measure import Measurement
from benchmarks.workloads import WORKLOADS, Workload
from kernelkiln.base.quantities import parse_size, show_size
from kernelkiln.release.inspector import Inspector
from kernelkiln.report.plan import table
from kernelkiln.schedule.limits import Machine
from kernelkiln.toolkits.binary import Sass

OURS = "kernelkiln"
CONTENDERS: dict[str, Callable[[Workload, int], Contender]] = {
    OURS: lambda workload, sample: Kiln(workload),
    "ninja": lambda workload, sample: CMake(workload, sample=sample),
    "rule": lambda workload, sample: CMake(workload, rule=True, sample=sample),
    "unity8": lambda workload, sample: CMake(workload, batch=8, sample=sample),
    "unity16": lambda workload, sample: CMake(workload, batch=16, sample=sample),
}
SCENARIOS = ("cold", "noop", "added", "header", "cache", "tight")


@dataclass(frozen=True)
class Row:
    """Where `timed` is below `instances`, the times of whole builds are a sample's, scaled by that ratio."""

    workload: str
    cores: int
    scenario: str
    contender: str
    jobs: int
    instances: int
    timed: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    kills: int
    sass: str = ""

    @property
    def run(self) -> tuple[str, int, int, str]:
        """Rows that agree in this are compared."""
        return self.workload, self.instances, self.cores, self.scenario


def _append(path: Path, text: str) -> None:
    path.write_text(path.read_text() + text)


def _run(
    workload: Workload, contender: Contender, scenarios: Sequence[str], cap_bytes: int
) -> Iterator[tuple[str, Measurement]]:
    if "tight" in scenarios:
        yield "tight", contender.build(cap_bytes)
        contender.clean(keep_cache=False)
    if set(scenarios) - {"tight"}:
        yield "cold", contender.build()
    if "noop" in scenarios:
        contender.build()
        yield "noop", min((contender.build() for _ in range(3)), key=lambda result: result.seconds)
    if "header" in scenarios and workload.header:
        _append(workload.root / workload.header, "\ninline constexpr int edited_by_the_benchmark = 1;\n")
        yield "header", contender.build()
    if "added" in scenarios and workload.one_more:
        _append(workload.root / workload.one_more[0], workload.one_more[1])
        yield "added", contender.build()
    if "cache" in scenarios and (isinstance(contender, Kiln) or shutil.which("ccache")):
        contender.warm_cache()
        contender.clean(keep_cache=True)
        yield "cache", contender.build()


def same_sass(theirs: Sass, ours: Sass) -> str:
    same = sum(ours.get(key) == bodies for key, bodies in theirs.items())
    return f"{same} of {len(theirs)} kernels"


def rows_text(rows: Sequence[Row]) -> str:
    ours = {row.run: row.seconds for row in rows if row.contender == OURS}
    lines: list[Sequence[object]] = [
        (
            "workload",
            "cores",
            "scenario",
            "contender",
            "-j",
            "timed",
            "wall s",
            "CPU s",
            "peak",
            "kills",
            "ratio",
            "same SASS",
        )
    ]
    for row in sorted(rows, key=lambda row: (row.workload, row.instances, row.cores, SCENARIOS.index(row.scenario))):
        own = ours.get(row.run)
        what = (row.workload, row.cores, row.scenario, row.contender, row.jobs, f"{row.timed}/{row.instances}")
        ratio = f"{row.seconds / own:.2f}x" if own else ""
        lines.append((*what, row.seconds, row.cpu_seconds, show_size(row.peak_bytes), row.kills, ratio, row.sass))
    return table(lines)


def read_rows(path: Path) -> list[Row]:
    return msgspec.json.decode(path.read_bytes(), type=list[Row]) if path.exists() else []


def save_row(path: Path, new: Row) -> None:
    def key(row: Row) -> object:
        return row.run, row.contender

    rows = [row for row in read_rows(path) if key(row) != key(new)] + [new]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"[\n" + b",\n".join(map(msgspec.json.encode, rows)) + b"\n]\n")


def compare(options: argparse.Namespace) -> None:
    ours: Sass = {}
    for name in sorted(options.contenders, key=list(CONTENDERS).index):
        with tempfile.TemporaryDirectory() as folder:
            workload = WORKLOADS[options.workload](Path(folder, "project"), options.tree)
            contender = CONTENDERS[name](workload, options.sample)
            tool = Inspector(workload.plan()[0].context.settings, os.environ, print).tool
            for scenario, result in _run(workload, contender, options.scenarios, parse_size(options.memory)):
                if name == OURS:
                    ours = ours if ours or options.no_sass else tool.sass(contender.library)
                    print(result.output, end="")
                compared = ours and name != OURS and scenario in ("cold", "tight")
                scale = 1 if scenario in ("noop", "added") else contender.total / contender.timed
                row = Row(
                    *(
                        options.workload,
                        Machine().cores()[0],
                        scenario,
                        name,
                        contender.jobs,
                        contender.total,
                        contender.timed,
                    ),
                    *(
                        round(result.seconds * scale, 2),
                        round(result.cpu_seconds * scale, 1),
                        result.peak_bytes,
                        result.kills,
                    ),
                    same_sass(tool.sass(contender.library), ours) if compared else "",
                )
                print(f"{scenario}, {name}: {row.seconds} s", flush=True)
                save_row(options.results, row)
    print(rows_text(read_rows(options.results)))

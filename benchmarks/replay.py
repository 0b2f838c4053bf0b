"""A simulation: the measured jobs of one real build, through the real packer and pool, which see only the guesses.

The table has a row for each unit of that build, with its files, seconds and peak, one file's seconds where that was
measured, and what was guessed. The model of a compile is:

- A row's files are one group. Time is a straight line in the number of files, through the unit and the single file.
  Where none was timed, one takes `SINGLE_SHARE` of the unit, or `MOST_HEADER_SECONDS` and its part of the rest.
- Memory is a straight line too, and one file takes `SINGLE_PEAK_SHARE` of its unit's peak, or its part if that is more.
- Use climbs to the peak during the front ends, which take all of the fixed time but the host compile, and a fifth of
  the files' own time. Then it falls to `LATER_SHARE` of the peak.
- An idle core makes no job faster, and a busy machine makes none slower.
"""

from __future__ import annotations

import csv
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from kernelkiln.base.quantities import GIB, show_size
from kernelkiln.model.items import Item, Recipe, Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.plan.admission import Capacity
from kernelkiln.plan.costs import Cost, Sample, Weight, fit
from kernelkiln.plan.pack import Group, pack
from kernelkiln.report.plan import table
from kernelkiln.schedule.jobs import Job, Ticket
from kernelkiln.schedule.pool import ADMIT_SHARE, Pool, Reading

CORES = 16
STEP_SECONDS = 0.5
SINGLE_SHARE = 0.7
MOST_HEADER_SECONDS = 130
SINGLE_PEAK_SHARE = 0.45
LATER_SHARE = 0.35
HOST_SHARE = 0.25


@dataclass(eq=False)
class _Row:
    """Stands in for a recipe."""

    files: int
    truth: Cost
    guess: Cost
    samples: list[Sample] = field(default_factory=list)
    own_share: float | None = None
    arch = "simulated"
    targets = fallback = ()
    limit = 10**6

    @property
    def known(self) -> Cost:
        return fit(self.samples, self.guess, self.own_share)


def _line(files: int, one: float, whole: float) -> tuple[float, float]:
    each = (whole - one) / (files - 1) if files > 1 else 0
    return one - each, each


def _row(cells: dict[str, str]) -> _Row:
    files, seconds, peak = int(cells["files"]), float(cells["seconds"]), float(cells["peak_gib"]) * GIB
    unmeasured = MOST_HEADER_SECONDS + (seconds - MOST_HEADER_SECONDS) / files
    one = float(cells["one_file_seconds"] or (unmeasured if seconds > MOST_HEADER_SECONDS else seconds * SINGLE_SHARE))
    one_peak = peak * max(SINGLE_PEAK_SHARE, 1 / files)
    truth = Cost(*_line(files, one if files > 1 else seconds, seconds), *_line(files, one_peak, peak))
    shape = Weight.CUTLASS.value
    guessed_seconds, guessed_bytes = max(float(cells["guessed_seconds"]), 0.5), float(cells["guessed_gib"]) * GIB
    guess = shape.scaled(guessed_seconds / shape.demand(files).seconds, guessed_bytes / shape.demand(files).peak_bytes)
    return _Row(files, truth, guess)


def _row_of(unit: Unit) -> _Row:
    return cast(_Row, unit.recipe)


def _phase(job: Job, now: float) -> tuple[int, bool]:
    """The memory that it holds, and whether its peak has passed."""
    truth, files = _row_of(job.unit).truth, len(job.unit.members)
    front_seconds = truth.fixed_seconds * (1 - HOST_SHARE) + truth.instance_seconds * files / 5
    progress = (now - job.began) / max(front_seconds, STEP_SECONDS)
    return int(truth.demand(files).peak_bytes * (progress if progress <= 1 else LATER_SHARE)), progress > 1


def _group(row: _Row, as_recorded: bool) -> Group:
    """The pool starts an unmeasured source early. The real build went by its guesses alone, so its items name none."""
    sources = ["" if as_recorded else f"f{number}.cu" for number in range(row.files)]
    items = (Item(f"f{number}", cast(Recipe, row), "", number, source=source) for number, source in enumerate(sources))
    return Group(tuple(items), row.guess)


def replay(rows: list[_Row], memory_bytes: int, as_recorded: bool = False) -> tuple[float, float, int]:
    """Wall time, the cores' busy share, and the peak. `as_recorded` runs the real build's units and learns nothing."""
    rows = [replace(row, samples=[]) for row in rows]
    capacity = Capacity(CORES, int(memory_bytes * ADMIT_SHARE))
    pool = Pool(capacity, memory_bytes, lambda unit: _row_of(unit).known)
    groups = [_group(row, as_recorded) for row in rows]
    units = [Unit(group.members) for group in groups] if as_recorded else pack(groups, capacity)
    for row, group in zip(rows, groups, strict=True):
        ticket = Ticket(Unit(group.members), flexible=not as_recorded, rigid=as_recorded)
        pool.submit(ticket, [unit for unit in units if _row_of(unit) is row])
    now, busy_seconds, peak_bytes = 0.0, 0.0, 0
    while pool.busy:
        phases = {number: _phase(job, now) for number, job in pool.running.items()}
        used = {number: size for number, (size, _) in phases.items()}
        past_peak = [number for number, (_, past) in phases.items() if past and not as_recorded]
        peak_bytes = max(peak_bytes, sum(used.values()))
        for job in pool.step(now, Reading(used, 2**62, past_peak=past_peak))[1]:
            pool.finish(job, Attempt(Ending.STOPPED), now)
        now += STEP_SECONDS
        busy_seconds += len(pool.running) * STEP_SECONDS
        for job in list(pool.running.values()):
            row, files = _row_of(job.unit), len(job.unit.members)
            seconds, job_bytes, _ = row.truth.demand(files)
            if now - job.began >= seconds:
                pool.finish(job, Attempt(Ending.COMPILED), now)
                if not as_recorded:
                    row.samples.append(Sample(files, seconds, job_bytes))
                    row.own_share = row.truth.instance_seconds * files * 0.8 / seconds
                    pool.repack(now)
    return now, busy_seconds / now / CORES, peak_bytes


def main(costs: Path | None) -> None:
    if not costs:
        sys.exit("name the table of measured jobs with --costs")
    rows = list(map(_row, csv.DictReader(costs.read_text(encoding="utf-8-sig").splitlines(), delimiter="\t")))
    lines: list[tuple[object, ...]] = [("units", "budget", "wall s", "cores busy", "peak")]
    for gib, as_recorded in ((117, True), (117, False), (32, False)):
        seconds, busy, peak_bytes = replay(rows, gib * GIB, as_recorded)
        planner = "as recorded" if as_recorded else "planned"
        lines.append((planner, f"{gib} GiB", round(seconds), f"{busy:.0%}", show_size(peak_bytes)))
    print(f"Simulated, not measured: {sum(row.files for row in rows)} files on {CORES} cores\n\n{table(lines)}")

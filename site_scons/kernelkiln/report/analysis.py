"""What limited a build."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from kernelkiln.base.quantities import count, show_seconds, show_size
from kernelkiln.model.outcome import Ending
from kernelkiln.model.task import Load
from kernelkiln.report.measures import OWN_WORK, Measures

T = TypeVar("T")
NOTABLE_SHARE = 0.15
# Memory is to blame only if this much of the budget was really in use.
FULL_SHARE = 0.6
# A farm is to blame if its actions waited for this share of the time that all steps took.
WAITING_SHARE = 0.5
FARM = "farm"
MEMORY, PREDICTIONS, LONGEST_UNIT, CORES, OTHER_WORK, NOTHING = (
    "memory",
    "predictions",
    "longest unit",
    "cores",
    "build tool",
    "nothing",
)


@dataclass(frozen=True)
class Analysis:
    """`busy_share` is of all cores, while any compile ran. A unit that is refused for fusing is no retry."""

    seconds: float
    busy_share: float
    peak_bytes: int
    retries: int
    limit: str
    verdict: str


def lanes(things: Iterable[T], span: Callable[[T], tuple[float, float]]) -> list[tuple[int, T]]:
    """Each in the first row that is free when it begins."""
    ends: list[float] = []
    placed = []
    for thing in sorted(things, key=span):
        began, ended = span(thing)
        lane = next((index for index, end in enumerate(ends) if end <= began), len(ends))
        ends[lane : lane + 1] = [ended]
        placed.append((lane, thing))
    return placed


def _limit_of_farm(measures: Measures) -> tuple[str, str] | None:
    """If its slots were idle for a reason that only such a build has."""
    journal = measures.journal
    if not journal.farm_slots:
        return None
    steps = [step for _, step in measures.steps()]
    queued, moved = sum(step.queued_seconds for step in steps), sum(step.transfer_seconds for step in steps)
    if max(queued, moved) > WAITING_SHARE * measures.work_seconds:
        cause = "its queue" if queued > moved else "transfers"
        return FARM, f"The farm limited this build: its actions spent {show_seconds(max(queued, moved))} in {cause}."
    feeding = sum(step.seconds for step in steps if step.load in (Load.PREPROCESSOR.value, OWN_WORK))
    if feeding > FULL_SHARE * measures.busy_seconds * journal.cores:
        return (
            FARM,
            f"This machine limited the build: its {count(journal.cores, 'core')} were busy preparing the farm's work.",
        )
    return None


def _limit(measures: Measures, busy_share: float, peak_bytes: int) -> tuple[str, str]:
    journal, seconds = measures.journal, measures.busy_seconds
    if not journal.jobs:
        return NOTHING, "Nothing was compiled."
    if seconds < measures.seconds / 2 and measures.seconds - seconds > 5:
        other = show_seconds(measures.seconds - seconds)
        return OTHER_WORK, f"Work other than compiling limited this build: for {other}, no compile was running."
    if busy_share < 1 - NOTABLE_SHARE and (verdict := _limit_of_farm(measures)):
        return verdict
    pairs = itertools.pairwise(journal.moments)
    has_starved = sum(after.time - m.time for m, after in pairs if m.waiting_for_memory) > NOTABLE_SHARE * seconds
    longest = max(journal.jobs, key=lambda job: job.ended - job.began)
    is_full, budget = peak_bytes > FULL_SHARE * journal.memory_bytes, show_size(journal.memory_bytes)
    has_idle_cores, cores = busy_share < 1 - NOTABLE_SHARE, f"the cores were {busy_share:.0%} busy"
    if not has_idle_cores:
        return (
            CORES,
            f"The number of cores limited this build: {count(journal.all_cores, 'core')}, {busy_share:.0%} busy.",
        )
    # The packer makes fewer units than cores when no more would fit, and then none is seen waiting.
    is_packed_for_memory = len(longest.members) > 1 and is_full
    is_one_long_job = longest.ended - longest.began > (1 - NOTABLE_SHARE) * seconds
    if is_packed_for_memory or (has_starved and is_full and not is_one_long_job):
        return MEMORY, f"Memory limited this build: {show_size(peak_bytes)} of {budget} were in use, and {cores}."
    if has_starved and not is_one_long_job:
        return PREDICTIONS, (
            f"kernelkiln overestimated the memory that compiles need: they waited while at most "
            f"{show_size(peak_bytes)} of {budget} were in use. The next build uses the measured figures."
        )
    length = show_seconds(longest.ended - longest.began)
    if longest.ended - longest.began > seconds / 3:
        return (
            LONGEST_UNIT,
            f"The longest compile limited this build: {measures.name(longest)} took {length}, and {cores}.",
        )
    return OTHER_WORK, f"The build tool started too few compiles at a time: {cores}."


def analyse(measures: Measures) -> Analysis:
    journal = measures.journal
    work = sum(max(job.ended - job.began, job.cpu_seconds) for job in journal.jobs)
    # A job that waits for a farm holds no core.
    work = measures.work_seconds if journal.farm_slots else work
    busy_share = min(work / max(measures.busy_seconds * journal.all_cores, 0.001), 1)
    peaks = [*(moment.used_bytes for moment in journal.moments), *(job.peak_bytes for job in journal.jobs), 0]
    retries = sum(bool(job.next_step) and job.ending != Ending.FUSION_REFUSED.value for job in journal.jobs)
    limit, verdict = _limit(measures, busy_share, max(peaks))
    return Analysis(round(measures.seconds, 2), round(busy_share, 3), max(peaks), retries, limit, verdict)

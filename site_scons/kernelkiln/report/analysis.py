"""What limited a build, and what would help."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.base.quantities import count, show_seconds, show_size
from kernelkiln.store.journal import JobEntry, Journal

NOTABLE_SHARE = 0.15
COMPILED = "compiled"


@dataclass(frozen=True)
class Analysis:
    """`limit` is "memory", "longest unit" or "cores". `busy_share` is of all cores over the whole build."""

    seconds: float
    busy_share: float
    peak_bytes: int
    retries: int
    limit: str
    verdict: str
    advice: tuple[str, ...]


def lanes(jobs: Sequence[JobEntry]) -> list[tuple[int, JobEntry]]:
    """Each job in the first row that is free when it begins."""
    ends: list[float] = []
    placed = []
    for job in sorted(jobs, key=lambda job: job.began):
        lane = next((index for index, end in enumerate(ends) if end <= job.began), len(ends))
        ends[lane : lane + 1] = [job.ended]
        placed.append((lane, job))
    return placed


def _advice(journal: Journal, work: float) -> list[str]:
    advice = []
    done = [job for job in journal.jobs if job.ending == COMPILED]
    lost = sum(job.ended - job.began for job in journal.jobs if job.next_step)
    if lost > 0.02 * work:
        advice.append(
            f"Retries threw away {show_seconds(lost)} of work. If the memory limit is hidden, state it with memory=."
        )
    if any(abs(job.predicted_bytes - job.peak_bytes) > 0.25 * job.peak_bytes > 2**27 for job in done):
        advice.append(
            "Some predictions were off, and are now corrected. `kernelkiln costs` passes that on to your users."
        )
    fixed = sum((job.ended - job.began) * job.fixed_seconds / job.predicted_seconds for job in done)
    if fixed > 0.5 * work:
        advice.append(
            f"About {fixed / work:.0%} of the work is the fixed cost of units, mostly their headers. "
            "Fewer headers, fewer distinct flags, or `fuse = true` for `sources` would cut it."
        )
    return advice


def analyse(journal: Journal) -> Analysis:
    jobs = journal.jobs
    seconds = max(*(job.ended for job in jobs), 0.001)
    work = max(sum(job.ended - job.began for job in jobs), 0.001)
    busy = min(sum(max(job.ended - job.began, job.cpu_seconds) for job in jobs) / (seconds * journal.cores), 1)
    starved = sum(
        after.time - before.time for before, after in itertools.pairwise(journal.moments) if before.waiting_for_memory
    )
    longest = max(jobs, key=lambda job: job.ended - job.began)
    peak = max([*(moment.used_bytes for moment in journal.moments), *(job.peak_bytes for job in jobs)])
    # The packer makes fewer units than cores when no more would fit, and then none is seen waiting.
    packed_for_memory = busy < 1 - NOTABLE_SHARE and len(longest.members) > 1 and peak > 0.7 * journal.memory_bytes
    # With all the memory there is, the build would still have lasted as long as this unit.
    one_long_job = longest.ended - longest.began > (1 - NOTABLE_SHARE) * seconds and not packed_for_memory
    if (starved > NOTABLE_SHARE * seconds or packed_for_memory) and not one_long_job:
        limit = "memory"
        verdict = (
            f"Memory limited this build: within {show_size(journal.memory_bytes)}, the cores were {busy:.0%} busy."
        )
        first = f"About {show_size(peak / max(busy, 0.05))} would keep all {count(journal.cores, 'core')} busy."
    elif busy < 1 - NOTABLE_SHARE:
        limit = "longest unit"
        verdict = (
            f"The longest unit limited this build: {longest.unit} took {show_seconds(longest.ended - longest.began)}."
        )
        first = f"The cores were {busy:.0%} busy, so more would not help. " + (
            "The next plan uses the measured costs, and balances better."
            if len(longest.members) > 1
            else "Only lighter code makes one instance faster. profile=dev helps if optimising takes the time."
        )
    else:
        limit = "cores"
        verdict = f"The cores limited this build: {count(journal.cores, 'core')}, {busy:.0%} busy."
        first = "More cores would help, as would executor=slurm, shard=, or precompiling only what usage= lists."
    retries = sum(bool(job.next_step) for job in jobs)
    return Analysis(round(seconds, 2), round(busy, 3), peak, retries, limit, verdict, (first, *_advice(journal, work)))

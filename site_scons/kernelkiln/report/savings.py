"""An estimate of the CPU time that a run has saved or cost, against the same build without kernelkiln."""

from collections.abc import Iterator
from typing import NamedTuple

from kernelkiln.base.quantities import count, show_seconds, some
from kernelkiln.model.outcome import Ending
from kernelkiln.state.journal import JobEntry, Journal, Outcome

# Less than this is not worth a line of its own.
LEAST_WASTE_SECONDS = 0.05


class Savings(NamedTuple):
    """`saved_seconds` is negative for a cost, and has the `wasted_seconds` taken off.

    Those went into the `unneeded` files that were compiled ahead, and into so many attempts that were `abandoned`.
    """

    saved_seconds: float
    wasted_seconds: float
    unneeded: list[str]
    abandoned: int

    @property
    def clause(self) -> str:
        verb, more = ("saved", "") if self.saved_seconds >= 0 else ("cost", "extra ")
        return f"{verb} about {show_seconds(abs(self.saved_seconds))} of {more}CPU time"

    def waste_lines(self) -> Iterator[str]:
        causes = []
        if self.unneeded:
            causes.append(
                f"{count(len(self.unneeded), 'file')} compiled ahead and never needed ({some(self.unneeded)})"
            )
        if self.abandoned:
            causes.append(f"{count(self.abandoned, 'compile')} stopped or done again")
        if self.unneeded or self.wasted_seconds >= LEAST_WASTE_SECONDS:
            yield f"wasted about {show_seconds(self.wasted_seconds)} of CPU time on {', and '.join(causes)}"


def _spent_seconds(job: JobEntry) -> float:
    """A job that was stopped could not tell its CPU time. Nor can a compiler's own process, which saves nothing."""
    return job.cpu_seconds or (job.ended - job.began) * (job.ending != Ending.COMPILED.value)


def savings_of(journal: Journal, own_seconds: float) -> Savings:
    """`own_seconds` is the CPU time of kernelkiln's own process."""
    unneeded = {file.node: file.name for file in journal.files if file.outcome is Outcome.IN_VAIN}
    failed = {file.node for file in journal.files if file.outcome is Outcome.FAILED}
    last_jobs = {node: job for job in journal.jobs for node in job.nodes}
    saved = sum(file.seconds for file in journal.files if file.outcome is Outcome.CACHED) - own_seconds
    wasted, abandoned = 0.0, 0
    for job in journal.jobs:
        spent, unneeded_share = _spent_seconds(job), sum(node in unneeded for node in job.nodes) / len(job.nodes)
        if job.ending == Ending.COMPILED.value:
            saved += job.plain_seconds * (1 - unneeded_share) - spent
            wasted += spent * unneeded_share
        # The plain build would have come to the same error.
        elif not any(node in failed and last_jobs[node] is job for node in job.nodes):
            saved, wasted, abandoned = saved - spent, wasted + spent, abandoned + (unneeded_share < 1)
    return Savings(round(saved, 2), round(wasted, 2), sorted(set(unneeded.values())), abandoned)

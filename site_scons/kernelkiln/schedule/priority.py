"""Which jobs go before longer ones. A higher priority goes first, and the queue orders equals by their length."""

from collections.abc import Sequence

from kernelkiln.model.items import Unit
from kernelkiln.plan.costs import Cost
from kernelkiln.schedule.jobs import Job

PROBE, EARLY, USUAL, AFTER_PROBE = 2, 1, 0, -1
# A file that is guessed to take longer includes a template library.
UNCERTAIN_SECONDS = 15
# An unmeasured file is not expected to take more than this many times the longest so far.
SURPRISE_RATIO = 2


def first_priorities(units: Sequence[Unit], cost: Cost) -> list[int]:
    """Those of a group's units. An unmeasured file may take any time, so it goes early, and the rest wait for it."""
    first, *rest = units
    is_probe = len(first.members) == 1 and first.members[0].source and not cost.measured
    if is_probe and rest:
        return [PROBE] + [AFTER_PROBE] * len(rest)
    if is_probe and cost.demand(1).seconds > UNCERTAIN_SECONDS:
        return [EARLY]
    return [USUAL] * len(units)


def queue_priority(job: Job, longest_file_seconds: float) -> int:
    """A job that is known to outlast any unmeasured file goes early too. Started late, it would have to be split."""
    is_long = job.is_measured and 0 < longest_file_seconds * SURPRISE_RATIO < job.demand.seconds
    return EARLY if is_long and job.priority == USUAL else job.priority

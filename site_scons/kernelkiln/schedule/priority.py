"""Which jobs go before longer ones. A higher priority goes first, and the queue orders equals by their length."""

import enum
from collections.abc import Sequence

from kernelkiln.model.items import Unit
from kernelkiln.plan.costs import Cost
from kernelkiln.schedule.jobs import Job

# A file that is guessed to take longer includes a template library.
UNCERTAIN_SECONDS = 15
# An unmeasured file is not expected to take more than this many times the longest so far.
SURPRISE_RATIO = 2


class Priority(enum.IntEnum):
    """A ticket's priority and a unit's own add up."""

    AFTER_PROBE = -1
    NORMAL = 0
    # A cheap unit that shows a mistake early, or one that must not start late.
    CANARY = EARLY = 1
    PROBE = 2


def first_priorities(units: Sequence[Unit], cost: Cost) -> list[Priority]:
    """Those of a group's units. An unmeasured file may take any time, so it goes early, and the rest wait for it."""
    first, *rest = units
    is_probe = len(first.members) == 1 and first.members[0].source and not cost.measured
    if is_probe and rest:
        return [Priority.PROBE] + [Priority.AFTER_PROBE] * len(rest)
    if is_probe and cost.demand(1).seconds > UNCERTAIN_SECONDS:
        return [Priority.EARLY]
    return [Priority.NORMAL] * len(units)


def queue_priority(job: Job, longest_file_seconds: float) -> int:
    """A job that is known to outlast any unmeasured file goes early too. Started late, it would have to be split."""
    is_long = job.is_measured and 0 < longest_file_seconds * SURPRISE_RATIO < job.demand.seconds
    return Priority.EARLY if is_long and job.priority == Priority.NORMAL else job.priority

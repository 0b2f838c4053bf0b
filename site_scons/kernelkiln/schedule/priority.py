"""Which jobs go before longer ones. A higher priority goes first, and the queue orders equals by their length."""

import enum

from kernelkiln.schedule.jobs import Job

# A file that is guessed to take longer includes a template library.
UNCERTAIN_SECONDS = 15
# An unmeasured file is not expected to take more than this many times the longest so far.
SURPRISE_RATIO = 2


class Priority(enum.IntEnum):
    """The pool adds to it after an error, so that the cause is found first."""

    NORMAL = 0
    # A cheap unit that shows a mistake early, or one that must not start late.
    CANARY = EARLY = 1
    # Another tool shows what else it has to compile only as its compiles end.
    BLOCKS_A_TOOL = 2


def queue_priority(job: Job, longest_file_seconds: float) -> int:
    """An unmeasured file may take any time, so it goes early. So does a job that is known to outlast any such file."""
    if job.priority != Priority.NORMAL:
        return job.priority
    if job.is_wanted and not job.unit.recipe.targets:
        return Priority.BLOCKS_A_TOOL
    if job.is_measured:
        is_early = 0 < longest_file_seconds * SURPRISE_RATIO < job.demand.seconds
    else:
        is_early = bool(job.unit.members[0].source) and job.demand.seconds > UNCERTAIN_SECONDS
    return Priority.EARLY if is_early else Priority.NORMAL

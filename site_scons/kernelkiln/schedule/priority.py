"""Which jobs go before longer ones. A higher priority goes first, and the queue orders equals by their length."""

import enum

from kernelkiln.schedule.jobs import Job

# A file that is guessed to take longer includes a template library.
UNCERTAIN_SECONDS = 15
# An unmeasured file is not expected to take more than this many times the longest so far.
SURPRISE_RATIO = 2
PRESSING_SHARE = 0.5


class Priority(enum.IntEnum):
    """The pool adds to it after an error, so that the cause is found first."""

    NORMAL = 0
    # A cheap unit that shows a mistake early, or one that must not start late.
    CANARY = EARLY = 1
    # Another tool shows what else it has to compile only as its compiles end.
    BLOCKS_A_TOOL = 2


def queue_priority(job: Job, longest_file_seconds: float, even_seconds: float) -> int:
    """An unmeasured file may take any time, so it goes early.

    So does a job that is known to outlast any such file, or to take much of the `even_seconds` that the build has left.
    """
    if job.priority != Priority.NORMAL:
        return job.priority
    if job.is_wanted and not job.unit.recipe.targets:
        return Priority.BLOCKS_A_TOOL
    if job.is_measured:
        limits = longest_file_seconds * SURPRISE_RATIO, even_seconds * PRESSING_SHARE
        is_early = any(0 < limit < job.demand.seconds for limit in limits)
    else:
        is_early = bool(job.unit.members[0].source) and job.demand.seconds > UNCERTAIN_SECONDS
    return Priority.EARLY if is_early else Priority.NORMAL

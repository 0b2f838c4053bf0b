"""Offers of more cores to the runs of cicc that the build may wait for. Their workers decide whether to divide them."""

from collections.abc import Collection, Iterator

from kernelkiln.model.task import OVERDUE_RATIO, Load, Offer
from kernelkiln.plan.shares import portion_bytes
from kernelkiln.schedule.backlog import Outlook
from kernelkiln.schedule.course import Planned
from kernelkiln.schedule.dispatch import Room
from kernelkiln.schedule.jobs import Job

# A task gets an offer this often at most, and more seldom as it gets older.
OFFER_SECONDS, OFFER_SHARE = 0.1, 0.03


def _cores_within(memory_bytes: int, job: Job, task: Planned, cores: int) -> int:
    """The most pieces whose front ends fit into this memory side by side."""
    fixed_bytes = task.strand.fixed.peak_bytes
    whole_bytes = max(task.strand.needs[Load.DEVICE_FRONT_END].peak_bytes, job.task_bytes)
    fitting = (n for n in range(cores, 1, -1) if n * portion_bytes(1 / n, fixed_bytes, whole_bytes) <= memory_bytes)
    return next(fitting, 1)


def _own_seconds_left(task: Planned, now: float) -> float:
    return task.seconds_left(now) + task.later_seconds * task.strand.pace(now)


def offers(
    running: Collection[Job], now: float, outlook: Outlook, room: Room, cores: int, idle_cores: int
) -> Iterator[tuple[Job, Offer]]:
    """While all cores are busy, only a task that may outlast the rest gets one. It can count on others' memory too."""
    for job in running:
        tasks = job.course.working if job.course and not job.setbacks and not job.is_guess else []
        for task in tasks:
            age = now - task.started
            if not task.is_divisible or now - max(task.offered, task.started) < max(OFFER_SECONDS, age * OFFER_SHARE):
                continue
            seconds_left = _own_seconds_left(task, now) if job.is_measured else 0
            # A guess for the job's other tasks says nothing, since it is for its kernels that nothing is known.
            others_seconds = max(outlook.even_seconds - (seconds_left or task.strand.seconds_left(now)) / cores, 0)
            if not idle_cores and max(age * (OVERDUE_RATIO + 1), seconds_left) < others_seconds:
                continue
            memory_bytes = room.free_bytes + task.claim_bytes if idle_cores else room.limit_bytes // 2
            if (usable := _cores_within(memory_bytes, job, task, cores)) > 1:
                task.offered, fixed_seconds = now, task.strand.fixed.seconds
                idle = min(idle_cores, usable - 1)
                yield (
                    job,
                    Offer(
                        task.number,
                        usable,
                        idle,
                        others_seconds,
                        fixed_seconds,
                        seconds_left,
                        task.began - task.started,
                    ),
                )

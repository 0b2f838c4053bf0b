"""How much work a pool has done and has waiting, and how long the rest will take."""

from collections.abc import Collection
from dataclasses import dataclass

from kernelkiln.plan.admission import Capacity
from kernelkiln.schedule.jobs import Job

# Once this share of the work has been compiled, guesses for the rest are worth showing.
TELLING_SHARE = 0.2


@dataclass
class Backlog:
    """Sums over the waiting jobs, and the time that the compiled ones took."""

    seconds: float = 0.0
    measured_seconds: float = 0.0
    byte_seconds: float = 0.0
    compiled_seconds: float = 0.0

    def count(self, job: Job, sign: int) -> None:
        """A job has joined the queue (1) or left it (-1)."""
        self.seconds += sign * job.demand.seconds
        self.measured_seconds += sign * job.demand.seconds * job.is_measured
        self.byte_seconds += sign * job.demand.seconds * job.demand.peak_bytes

    def clear_waiting(self) -> None:
        self.seconds = self.measured_seconds = self.byte_seconds = 0.0

    def seconds_left(self, now: float, running: Collection[Job], next_seconds: float, room: Capacity) -> float | None:
        """None while most of what is left is a guess and little is done. `next_seconds` is the first waiting job's."""
        left = [job.seconds_left(now) for job in running]
        all_left = self.seconds + sum(left)
        measured_left = self.measured_seconds + sum(job.seconds_left(now) for job in running if job.is_measured)
        all_work = self.compiled_seconds + sum(now - job.began for job in running) + all_left
        if measured_left <= all_left / 2 and self.compiled_seconds <= all_work * TELLING_SHARE:
            return None
        by_memory = min(self.byte_seconds / max(room.memory_bytes, 1), self.seconds)
        return max(all_left / room.cores, by_memory, next_seconds, *left)

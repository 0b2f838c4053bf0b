"""The memory-weighted pool, as a state machine with no process and no clock."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from kernelkiln.base.quantities import count, show_size
from kernelkiln.execute.blame import blame
from kernelkiln.execute.ceiling import Ceiling
from kernelkiln.execute.events import Cause, Ended, Event, Failed, Noted, Tick
from kernelkiln.execute.outcome import Attempt, Ending
from kernelkiln.plan.admission import Capacity, Queue
from kernelkiln.plan.costs import Cost, Demand
from kernelkiln.plan.model import Instance, Unit

# Predictions are packed into this share of a limit. Jobs are stopped only past the larger share.
ADMIT_SHARE = 0.95
STOP_SHARE = 0.97
GROWTH = 1.2
ROOMY_RATIO = 1.25
LATE_RATIO = 1.2
SETBACKS_BEFORE_ALONE = 3
TRIES_ALONE = 3
MAX_RESUBMISSIONS = 5
PAUSE_SECONDS = 2.0
_FINAL = {Ending.DISK_FULL: Cause.DISK, Ending.REFUSED: Cause.EXECUTOR, Ending.LOST: Cause.EXECUTOR}


@dataclass(eq=False)
class Ticket:
    """The fate of one submitted unit, however it is split later."""

    unit: Unit
    open_jobs: int = 0
    failed: bool = False
    compiled: list[Unit] = field(default_factory=list)
    split_by_error: bool = False


@dataclass(eq=False)
class Job:
    unit: Unit
    ticket: Ticket
    priority: int = 0
    floor_bytes: int = 0
    setbacks: int = 0
    tries_alone: int = 0
    resubmissions: int = 0
    # The rest describes the current attempt.
    number: int = 0
    demand: Demand = field(default_factory=lambda: Demand(0, 0))
    began: float = 0.0
    used_bytes: int = 0
    peak_bytes: int = 0
    stopping: bool = False

    @property
    def claim_bytes(self) -> int:
        """A job that has outgrown its prediction is assumed to grow further."""
        return self.demand.peak_bytes if self.peak_bytes <= self.demand.peak_bytes else int(self.peak_bytes * GROWTH)


@dataclass(frozen=True)
class Reading:
    """The machine now. `spare_bytes` is free memory less the reserve; `promised_bytes` is other builds' due."""

    used_bytes: Mapping[int, int]
    spare_bytes: int
    reserve_bytes: int = 0
    promised_bytes: int = 0
    other_jobs: int = 0


class Pool:
    """`budget_bytes` is None where only free memory counts. On a cluster, jobs are `isolated`: each has its own.

    `rigid` units are never split to save memory, because the bytes of a release must not depend on the machine.
    """

    def __init__(
        self,
        capacity: Capacity,
        budget_bytes: int | None,
        cost_of: Callable[[Unit], Cost],
        keep_going: bool = False,
        isolated: bool = False,
        rigid: bool = False,
    ) -> None:
        self._capacity, self._budget, self._cost_of = capacity, budget_bytes, cost_of
        self._keep_going, self._isolated, self._rigid = keep_going, isolated, rigid
        self._queue: Queue[Job] = Queue()
        self._numbers = itertools.count(1)
        self._ceiling = Ceiling()
        self._limit = capacity.memory_bytes
        self._queued_seconds = 0.0
        # After a setback nothing starts until a job ends by itself, so every retry follows some progress.
        self._holding = False
        self._paused_until = 0.0
        self._last_company = float("-inf")
        self._warned = self._ran_short = False
        self.running: dict[int, Job] = {}
        self.halted = False
        self.events: deque[Event] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.running or self._queue)

    @property
    def idle_cores(self) -> int:
        return self._capacity.cores - sum(job.demand.cores for job in self.running.values())

    @property
    def roomy(self) -> bool:
        """Whether the running jobs may spend memory to save time."""
        if self._isolated or self._ran_short or (self._queue and self.idle_cores):
            return False
        return sum(job.claim_bytes for job in self.running.values()) * ROOMY_RATIO <= self._limit

    @property
    def promised_bytes(self) -> int:
        return sum(max(job.claim_bytes - job.used_bytes, 0) for job in self.running.values())

    def submit(self, ticket: Ticket, priority: int = 0) -> None:
        self._enqueue(Job(ticket.unit, ticket, priority))

    def halt(self) -> None:
        """Start nothing more."""
        self.halted = True
        self._drain()

    def repredict(self) -> None:
        for job in self._drain():
            self._enqueue(job)

    def _drain(self) -> list[Job]:
        jobs, self._queued_seconds = self._queue.drain(), 0.0
        for job in jobs:
            job.ticket.open_jobs -= 1
        return jobs

    def _wants_the_machine(self, job: Job) -> bool:
        return job.setbacks >= SETBACKS_BEFORE_ALONE and not self._isolated

    def _enqueue(self, job: Job) -> None:
        if self.halted:
            return
        seconds, peak_bytes, cores = self._cost_of(job.unit).demand(len(job.unit.members))
        cores = self._capacity.cores if self._wants_the_machine(job) else min(cores, self._capacity.cores)
        job.demand = Demand(seconds, max(peak_bytes, job.floor_bytes), cores)
        job.ticket.open_jobs += 1
        self._queued_seconds += seconds
        self._queue.add([job], job.demand, job.priority)

    def _replace(self, job: Job, parts: Iterable[Unit], priority: int) -> str:
        units = list(parts)
        for unit in units:
            self._enqueue(Job(unit, job.ticket, priority))
        return count(len(units), "smaller unit")

    def _can_split(self, job: Job) -> bool:
        return len(job.unit.members) > 1 and not self._rigid

    def _parts_within(self, unit: Unit, memory_bytes: float) -> int:
        return -(-len(unit.members) // max(self._cost_of(unit).most_within(memory_bytes), 1))

    def step(self, now: float, reading: Reading) -> tuple[list[Job], list[Job]]:
        """The jobs to start and the jobs to stop."""
        for job in self.running.values():
            job.used_bytes = reading.used_bytes.get(job.number, 0)
            job.peak_bytes = max(job.peak_bytes, job.used_bytes)
        used = sum(job.used_bytes for job in self.running.values())
        if len(self.running) > 1 or reading.other_jobs:
            self._last_company = now
        self._ceiling.observe(now, used)
        fixed = min(filter(None, (self._budget, self._ceiling.limit_bytes)), default=2**62)
        self._limit = min(int(fixed * ADMIT_SHARE), used + reading.spare_bytes - reading.promised_bytes)

        if victim := self._victim(used, fixed, reading):
            victim.stopping = self._holding = True
            return [], [victim]
        if now < self._paused_until or (self._holding and self.running):
            return [], []
        self._holding = False
        return self._admit(now, reading), []

    def _victim(self, used: int, fixed_limit: int, reading: Reading) -> Job | None:
        going = [job for job in self.running.values() if not job.stopping]
        leaving = used - sum(job.used_bytes for job in going)
        short = reading.spare_bytes + leaving < -reading.reserve_bytes / 2
        if len(going) > 1:
            return going[-1] if short or used - leaving > fixed_limit * STOP_SHARE else None
        if not going or leaving:
            return None
        # The oldest job gives way only when it is alone and would otherwise take the machine or the budget down.
        over_budget = self._budget is not None and used > self._budget * STOP_SHARE
        if reading.spare_bytes < -reading.reserve_bytes * 0.75 or (over_budget and self._can_split(going[0])):
            return going[0]
        if over_budget and self._budget is not None and used > self._budget and not self._warned:
            self._warned = True
            self.events.append(
                Noted(f"{going[0].unit} alone takes more than the budget; it runs with nothing beside it")
            )
        return None

    def _admit(self, now: float, reading: Reading) -> list[Job]:
        # Beside other builds a kill proves nothing, and the job would be killed for as long as they last.
        if reading.other_jobs and self._queue and self._wants_the_machine(self._queue.first()):
            return []
        running = self.running.values()
        memory = self._limit - sum(job.claim_bytes for job in running)
        releases = ((max(j.began + j.demand.seconds, now), j.claim_bytes, j.demand.cores) for j in running)
        if self._queue and not running and self._queue.first().demand.peak_bytes > memory:
            taken = self._force(reading)
        else:
            taken = [job for job, _ in self._queue.admit(now, self.idle_cores, memory, releases)]
        for job in taken:
            job.number, job.began, job.stopping = next(self._numbers), now, False
            job.used_bytes = job.peak_bytes = 0
            self._queued_seconds -= job.demand.seconds
            self.running[job.number] = job
        return taken

    def _force(self, reading: Reading) -> list[Job]:
        """Nothing runs and the next job does not fit. Split it if that helps; otherwise one job may always run."""
        job = self._queue.first()
        within_budget = self._budget is None or job.demand.peak_bytes <= self._budget * ADMIT_SHARE
        if reading.other_jobs and within_budget:
            return []
        self._queue.pop()
        parts = self._parts_within(job.unit, self._limit)
        if parts == 1 or self._rigid or not self._cost_of(job.unit).most_within(self._limit):
            return [job]
        job.ticket.open_jobs -= 1
        self._queued_seconds -= job.demand.seconds
        smaller = self._replace(job, job.unit.divided(parts), job.priority)
        self.events.append(Noted(f"{job.unit} does not fit into {show_size(self._limit)}; it becomes {smaller}"))
        return []

    def tick(self, now: float) -> Tick:
        running = list(self.running.values())
        # Once a job is late, the machine is slower than predicted, and the rest will be late too.
        pace = max([1, *(LATE_RATIO * (now - job.began) / max(job.demand.seconds, 1) for job in running)])
        left = [max(job.began + job.demand.seconds * pace - now, 0) for job in running]
        seconds_left = max([(sum(left) + self._queued_seconds * pace) / max(len(running), 1), *left])
        used = sum(job.used_bytes for job in running)
        return Tick(now, used, max(self._limit, 0), len(running), seconds_left, bool(self._queue and self.idle_cores))

    def finish(self, job: Job, attempt: Attempt, now: float) -> None:
        del self.running[job.number]
        job.peak_bytes = max(job.peak_bytes, attempt.peak_bytes)
        ending, failure, next_step = attempt.ending, None, ""
        if ending is Ending.COMPILED:
            job.ticket.compiled.append(job.unit)
            self._ceiling.survived(job.peak_bytes)
            self._holding = False
        elif ending in (Ending.ERROR, Ending.CRASHED):
            failure, next_step = self._after_error(job, attempt)
            self._holding = False
        elif ending is Ending.LOST and job.resubmissions < MAX_RESUBMISSIONS:
            job.resubmissions += 1
            self._enqueue(job)
            next_step = "resubmitting it"
        elif ending in _FINAL:
            failure = Failed(job.unit, job.unit.members, _FINAL[ending], attempt.log, shared=True)
        elif not self.halted:
            failure, next_step = self._after_shortage(job, attempt, now)
        self.events.append(Ended(job.number, now, job.unit, replace(attempt, peak_bytes=job.peak_bytes), next_step))
        if failure:
            job.ticket.failed = True
            self.events.append(failure)
            if not self._keep_going or failure.cause in (Cause.DISK, Cause.EXECUTOR):
                self.halt()
        job.ticket.open_jobs -= 1

    def _after_error(self, job: Job, attempt: Attempt) -> tuple[Failed | None, str]:
        members = job.unit.members
        cause = Cause.CRASH if attempt.ending is Ending.CRASHED else Cause.ERROR
        found = blame(job.unit, attempt.log)
        if len(members) == 1 or found.shared:
            return Failed(job.unit, members, cause, attempt.log, found.shared), ""
        if self.halted:
            return None, ""
        accused = {member.order for member in found.culprits}
        others: tuple[Instance, ...] = tuple(member for member in members if member.order not in accused)
        rest = [Unit(others)] if others else []
        if accused and not members[0].source:
            self._replace(job, rest, job.priority + 1)
            return Failed(job.unit, found.culprits, cause, attempt.log), ""
        if accused:
            # A file may fail only because of its neighbour, so it gets a trial of its own.
            parts = [Unit((member,)) for member in found.culprits] + rest
        elif job.ticket.split_by_error or len(members) < 4:
            parts = job.unit.divided(2)
        else:
            # Often every member fails alike, and one small compile shows it.
            self._replace(job, [Unit(members[:1])], job.priority + 2)
            parts = Unit(members[1:]).divided(2)
        job.ticket.split_by_error = True
        self._replace(job, parts, job.priority + 1)
        return None, "splitting it to find the cause"

    def _after_shortage(self, job: Job, attempt: Attempt, now: float) -> tuple[Failed | None, str]:
        room = float(min(self._limit, self._capacity.unit_bytes or self._limit))
        if self._isolated:
            alone, floor = job.demand.peak_bytes >= room, min(2 * job.demand.peak_bytes, room)
        else:
            alone = not self.running and (self._wants_the_machine(job) or now - self._last_company > 0.5)
            floor = job.peak_bytes * GROWTH
            self._holding = True
            if attempt.ending is Ending.KILLED:
                others = sum(other.used_bytes for other in self.running.values())
                if self._ceiling.killed(others + job.peak_bytes) and (limit := self._ceiling.limit_bytes):
                    room = min(room, limit * ADMIT_SHARE)
                    self.events.append(
                        Noted(f"a compiler was killed from outside; assuming {show_size(limit)} at most")
                    )
        self._ran_short = True
        job.setbacks += 1
        job.tries_alone += alone
        if self._can_split(job) and (
            alone or attempt.ending is Ending.EXHAUSTED or (self._isolated and job.setbacks > 1)
        ):
            # After a first kill the limit is known only roughly, so the parts are at least halves and not all singles.
            parts = max(self._parts_within(job.unit, room) if self._cost_of(job.unit).most_within(room) else 2, 2)
            return None, "retrying as " + self._replace(job, job.unit.divided(parts), job.priority)
        if job.tries_alone >= TRIES_ALONE:
            needed = max(int(job.peak_bytes * GROWTH), job.demand.peak_bytes)
            had = job.demand.peak_bytes if self._isolated else job.peak_bytes
            return Failed(job.unit, job.unit.members, Cause.MEMORY, attempt.log, False, needed, had), ""
        if alone and attempt.ending is Ending.STOPPED:
            self._paused_until = now + PAUSE_SECONDS * job.tries_alone
        job.floor_bytes = max(job.floor_bytes, int(floor))
        self._enqueue(job)
        return None, "retrying with " + ("more memory" if self._isolated else "less beside it")

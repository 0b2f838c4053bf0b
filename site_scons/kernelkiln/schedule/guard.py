"""What keeps a pool within its memory: the limit now, which job to stop, and what kills have shown."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from kernelkiln.base.quantities import count, show_size
from kernelkiln.model.outcome import Ending
from kernelkiln.plan.admission import ADMIT_SHARE
from kernelkiln.schedule.events import Noted
from kernelkiln.schedule.hidden_limit import HiddenLimit
from kernelkiln.schedule.jobs import Job
from kernelkiln.schedule.setbacks import LATE_RATIO

# Jobs are stopped only past this share of a limit.
STOP_SHARE = 0.97
SETBACKS_BEFORE_ALONE = 3
PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 120.0
DOUBT_SECONDS = 10.0
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class Reading:
    """The machine now. `spare_bytes` is free memory less the reserve, and `promised_bytes` is other builds' due.

    The `foreign` figures are those of this build's own processes that are not the pool's.
    """

    used_bytes: Mapping[int, int]
    spare_bytes: int
    reserve_bytes: int = 0
    promised_bytes: int = 0
    other_jobs: int = 0
    foreign_bytes: int = 0
    foreign_cores: int = 0
    # The build is stopped, as by Ctrl-Z.
    is_paused: bool = False


class Guard:
    """`running` is a live view of the pool's jobs, and `limit_bytes` is what they may claim now."""

    def __init__(
        self,
        budget_bytes: int | None,
        limit_bytes: int,
        running: Collection[Job],
        say: Callable[[Noted], None],
        isolated: bool,
    ) -> None:
        self._budget, self._running, self._say, self._isolated = budget_bytes, running, say, isolated
        self.limit_bytes, self._foreign_bytes, self._hidden_limit = limit_bytes, 0, HiddenLimit()
        self._awaits_an_ending = self._warned = self.has_run_short = False
        self.paused_until = 0.0
        self._last_company = self._last_ending = float("-inf")
        self._said_to_wait: Job | None = None
        self._last_killed: Job | None = None
        self._trial: Job | None = None

    @property
    def is_holding(self) -> bool:
        """After a setback nothing starts until a job ends or passes its peak, so every retry follows some progress."""
        return bool(self._running) and (self._awaits_an_ending or self._trial is not None)

    @property
    def _used_bytes(self) -> int:
        return sum(job.used_bytes for job in self._running)

    @property
    def _budget_limit_bytes(self) -> int:
        return _NO_LIMIT if self._budget is None else max(self._budget - self._foreign_bytes, 1)

    @property
    def fixed_limit_bytes(self) -> int:
        """What the pool's own jobs may hold, whatever is free. A job on trial tests the limit that a kill suggested."""
        hidden_bytes = None if self._trial else self._hidden_limit.limit_bytes
        return min(self._budget_limit_bytes, hidden_bytes or _NO_LIMIT)

    def is_within_budget(self, job: Job) -> bool:
        return self._budget is None or job.demand.peak_bytes <= self._budget * ADMIT_SHARE

    def wants_the_machine(self, job: Job) -> bool:
        return job.setbacks >= SETBACKS_BEFORE_ALONE and not self._isolated

    def observe(self, now: float, reading: Reading) -> None:
        self._foreign_bytes = reading.foreign_bytes
        self._awaits_an_ending &= bool(self._running)
        for job in self._running:
            job.used_bytes = reading.used_bytes.get(job.number, 0)
            job.peak_bytes = max(job.peak_bytes, job.used_bytes)
        if len(self._running) > 1 or reading.other_jobs:
            self._last_company = now
        self._hidden_limit.observe(now, self._used_bytes)
        free_bytes = self._used_bytes + reading.spare_bytes - reading.promised_bytes
        self.limit_bytes = min(int(self.fixed_limit_bytes * ADMIT_SHARE), free_bytes)

    def victim(self, going: list[Job], reading: Reading) -> Job | None:
        """The job to stop, of those that are not being stopped already."""
        job = self._in_excess(going, reading)
        self._awaits_an_ending |= job is not None
        return job

    def _in_excess(self, going: list[Job], reading: Reading) -> Job | None:
        used = self._used_bytes
        leaving = used - sum(job.used_bytes for job in going)
        short = reading.spare_bytes + leaving < -reading.reserve_bytes / 2
        if len(going) > 1:
            return going[-1] if short or used - leaving > self.fixed_limit_bytes * STOP_SHARE else None
        if not going or leaving:
            return None
        # The oldest job gives way only when it is alone and would otherwise take the machine or the budget down.
        over_budget = self._budget is not None and used > self._budget * STOP_SHARE
        if reading.spare_bytes < -reading.reserve_bytes * 0.75 or (over_budget and going[0].can_split):
            return going[0]
        if over_budget and self._budget is not None and used > self._budget and not self._warned:
            self._warned = True
            self._say(Noted(f"{going[0].unit} alone takes more than the budget; it runs with nothing beside it"))
        return None

    def start_trial(self, now: float, reading: Reading, idle_cores: int) -> Job | None:
        """The only job that was killed, if there is a core and memory for it and no job has ended for long.

        One kill may have been anybody's doing. A second one shows a limit, and then retries wait for jobs to end.
        """
        job = self._last_killed if self._hidden_limit.is_in_doubt and self._running and not self._trial else None
        if not job or job.waits_as_guess or job.ticket.waiting.get(job.unit.members[0].order) is not job:
            return None
        free = self._used_bytes + reading.spare_bytes - reading.promised_bytes
        room = min(free, self._budget_limit_bytes * ADMIT_SHARE) - sum(other.claim_bytes for other in self._running)
        # Trying costs a second kill if the limit is real. One that no single job fits into hardly is.
        is_credible = job.demand.peak_bytes <= (self._hidden_limit.limit_bytes or 0)
        patience_seconds = max(DOUBT_SECONDS, LATE_RATIO * job.demand.seconds * is_credible)
        fits = job.demand.peak_bytes <= room and job.demand.cores <= idle_cores
        self._trial = job if fits and now - self._last_ending >= patience_seconds else None
        return self._trial

    def gives_way_to_others(self, job: Job, now: float) -> bool:
        """Beside other builds a kill proves nothing, so a job that keeps dying there pauses for ever longer."""
        pause_seconds = min(PAUSE_SECONDS * 2 ** min(job.setbacks - 1, 16), LONGEST_PAUSE_SECONDS)
        if not self.wants_the_machine(job) or now >= job.set_back_at + pause_seconds:
            return False
        if self._said_to_wait is not job:
            self._said_to_wait, why = job, f"{job.unit} ran out of memory {count(job.setbacks, 'time')}"
            self._say(Noted(f"{why}; it pauses between tries while your other builds compile"))
        return True

    def note_progress(self, now: float) -> None:
        """A job, a member or a front end has ended by itself."""
        self._last_ending, self._awaits_an_ending = now, False

    def note_ending(self, job: Job, ending: Ending, now: float) -> None:
        self._last_ending = now
        if job is self._trial:
            self._trial = self._last_killed = None
            if ending is Ending.COMPILED and self._hidden_limit.is_in_doubt:
                self._hidden_limit = HiddenLimit()
        if ending is Ending.COMPILED:
            self._hidden_limit.survived(job.peak_bytes)
        if ending in (Ending.COMPILED, Ending.ERROR, Ending.CRASHED):
            self.note_progress(now)

    def was_alone(self, job: Job, now: float) -> bool:
        """Whether nothing else can have taken the memory of a job that has just ended."""
        had_the_machine = self.wants_the_machine(job) and not job.began_beside_others
        return not self._running and (had_the_machine or now - self._last_company > 0.5)

    def note_shortage(self, job: Job, ending: Ending) -> float | None:
        """A job has ended for lack of memory. Returns what jobs may claim, if that shows a lower limit."""
        self.has_run_short, self._awaits_an_ending = True, not self._isolated
        if self._isolated or ending is not Ending.KILLED:
            return None
        self._last_killed = job
        if self._hidden_limit.killed(self._used_bytes + job.peak_bytes) and (limit := self._hidden_limit.limit_bytes):
            self._say(Noted(f"a compiler was killed from outside; assuming {show_size(limit)} at most"))
            return limit * ADMIT_SHARE
        return None

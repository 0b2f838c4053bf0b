"""The memory-weighted pool, as a state machine with no process and no clock."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from kernelkiln.base.quantities import GIB, count, show_size
from kernelkiln.compilers.messages import blame
from kernelkiln.model.directions import News, Order
from kernelkiln.model.items import Unit
from kernelkiln.model.outcome import Attempt, Ending, Refusal
from kernelkiln.model.plan import Demand
from kernelkiln.plan.admission import ADMIT_SHARE, HELD_SHARE, Capacity, Release
from kernelkiln.plan.costs import CHAIN_SHARE, PREPROCESSING_SHARE, Cost
from kernelkiln.plan.pack import Group, pack
from kernelkiln.schedule.backlog import Outlook
from kernelkiln.schedule.course import Course
from kernelkiln.schedule.deadline import Deadline
from kernelkiln.schedule.dispatch import CRITICAL_SHARE, Dispatch, Room
from kernelkiln.schedule.events import Cause, Ended, Event, Failed, MemberCompiled, Noted, Queued, Restored, Tick
from kernelkiln.schedule.farm import Farm, FarmDispatch
from kernelkiln.schedule.guard import PAUSE_SECONDS, Guard, Reading
from kernelkiln.schedule.jobs import GROWTH, Job, State, Ticket
from kernelkiln.schedule.offers import farm_offers, offers
from kernelkiln.schedule.priority import queue_priority
from kernelkiln.schedule.setbacks import after_error, after_refusal, parts_for_late_unit
from kernelkiln.schedule.waiting import Waiting

TRIES_ALONE = 3
MAX_RESUBMISSIONS = 5
TELLING_REFUSALS = 4
# A job that has run short of memory here so often, although it could use a farm, is treated as if there were none.
SETBACKS_BEFORE_STAYING = 2
# No compiler takes memory faster than this, on one core in one second.
FASTEST_GROWTH_BYTES = 2 * GIB
# A job may wait this share of its age for a core that has become idle.
PATIENCE_SHARE = 0.02
_FINAL = {Ending.DISK_FULL: Cause.DISK, Ending.EXECUTOR_FAILED: Cause.EXECUTOR, Ending.LOST: Cause.EXECUTOR}


def _order_of_stopping(job: Job) -> int:
    """The last goes first. One that only waits for a slot loses little, and one that is all on a farm frees little."""
    if not job.travels or job.cores:
        return 1
    return 0 if job.course and any(task.is_only_away and not task.has_returned for task in job.course.running) else 2


class Pool:
    """Decides which jobs run, and in `orders` which of their tasks.

    `budget_bytes` is None where only free memory counts. On a cluster, jobs are `isolated`: each has memory of its own.
    The units that `may_travel` use the `farm`.
    """

    def __init__(
        self,
        capacity: Capacity,
        budget_bytes: int | None,
        cost_of: Callable[[Unit], Cost],
        keep_going: bool = False,
        isolated: bool = False,
        farm: Farm | None = None,
        may_travel: Callable[[Unit], bool] = lambda _: True,
    ) -> None:
        self._capacity, self._cost_of, self._keep_going, self._isolated = capacity, cost_of, keep_going, isolated
        self.farm, self._may_travel = farm, may_travel
        self._waiting = Waiting()
        self._queue, self._guesses, self._backlog = self._waiting.asked, self._waiting.guesses, self._waiting.backlog
        self._numbers = itertools.count(1)
        self._foreign_cores, self._longest_file_seconds, self._even_seconds = 0, 0.0, 0.0
        self.running: dict[int, Job] = {}
        # Jobs that wait for another build, which is compiling one of their members.
        self.parked: list[Job] = []
        self.deadline: Deadline | None = None
        self.halted, self.may_halt, self.keeps_a_core = False, True, True
        self.events: deque[Event] = deque()
        self.orders: deque[tuple[Job, Order]] = deque()
        self._lacks_memory = False
        # As of this step: the cores for new jobs that feed the farm and for those that stay here, and its idle slots.
        self._idle_slots = capacity.slots
        self._cores_for_travellers = self._feeding_cores = capacity.cores
        self._guard = Guard(budget_bytes, capacity.memory_bytes, self.running.values(), self.events.append, isolated)

    @property
    def _limit(self) -> int:
        return self._guard.limit_bytes

    @property
    def busy(self) -> bool:
        return bool(self.running or self._queue or self.parked)

    @property
    def _open_slots(self) -> int:
        return self.farm.slots if self.farm and self.farm.is_open else 0

    @property
    def _cores_for_guesses(self) -> int:
        """One core is kept from them for the next job that is asked for, unless that one waits for a twin.

        On a farm they get only idle slots.
        """
        if self._guesses and self._guesses.first().travels:
            return min(self._cores_for_travellers, self._idle_slots)
        running = self.running.values()
        held = sum(job.cores for job in running if job.is_guess)
        kept = self.keeps_a_core and not any(job.cores == 0 and not job.is_guess for job in running)
        return min(self.idle_cores, self._capacity.cores - kept - held)

    @property
    def _cores_for_asked(self) -> int:
        """A job that is asked for never waits for guesses alone."""
        if self._open_slots and self._queue:
            return self._cores_for_travellers if self._queue.first().travels else self._feeding_cores
        are_guesses = all(job.is_guess for job in self.running.values())
        return max(self.idle_cores, int(are_guesses and self._capacity.cores > self._foreign_cores))

    @property
    def may_guess(self) -> bool:
        return bool(self._guesses) and not self._queue and self._cores_for_guesses > 0

    @property
    def busy_cores(self) -> int:
        return sum(job.cores for job in self.running.values())

    @property
    def idle_cores(self) -> int:
        return max(self._capacity.cores - self._foreign_cores - self.busy_cores, 0)

    @property
    def _claimed_bytes(self) -> int:
        return sum(job.claim_bytes for job in self.running.values())

    @property
    def promised_bytes(self) -> int:
        return sum(max(job.claim_bytes - job.used_bytes, 0) for job in self.running.values())

    def submit(self, ticket: Ticket, units: Iterable[Unit] | None = None, priority: int = 0) -> None:
        """Queue the ticket's items, as these units or as one."""
        for unit in [ticket.unit] if units is None else units:
            self._enqueue(Job(unit, ticket, priority))

    def halt(self) -> None:
        """Start nothing more."""
        self.halted = True
        for job in self._waiting.drain():
            self._enqueue(job)
        self.resume(self.parked)

    def hand_back(self, job: Job, restored: Collection[int]) -> None:
        """It has not been started. Another build has compiled these members, or else is compiling one."""
        del self.running[job.number]
        if not restored:
            job.state, job.times_parked = State.WAITING, job.times_parked + 1
            self.parked.append(job)
            return
        job.stored = set(restored)
        taken = Unit(tuple(job.unit.members[position] for position in restored))
        job.ticket.ended.update(member.order for member in taken.members)
        self.events += [Queued(-len(restored)), Restored(taken)]
        job.unit, job.stored, job.times_parked = job.rest, set(), 0
        if job.unit.members:
            self._enqueue(job)

    def resume(self, jobs: Iterable[Job]) -> None:
        for job in list(jobs):
            self.parked.remove(job)
            self._enqueue(job)

    def withdraw(self, tickets: Iterable[Ticket]) -> None:
        """Cancel those of their jobs that nobody waits for."""
        for ticket in tickets:
            ticket.is_withdrawn = True
            self._queue_again(job for job in ticket.waiting.values() if job.is_cancelled)

    def want(self, ticket: Ticket, order: int) -> None:
        """Somebody waits for an item."""
        ticket.wanted.add(order)
        if (job := ticket.waiting.get(order)) and (job.waits_as_guess or not job.unit.recipe.targets):
            self._queue_again([job])

    def unwant(self, ticket: Ticket, order: int) -> None:
        """Nobody waits for it any more."""
        ticket.wanted.discard(order)
        if (job := ticket.waiting.get(order)) and (job.is_guess or job.is_cancelled):
            self._queue_again([job])

    def _queue_again(self, jobs: Iterable[Job]) -> None:
        for job in dict.fromkeys(jobs):
            self._waiting.remove(job)
            self._enqueue(job)

    def repack(self, now: float, also_unmeasured: bool = False) -> None:
        """Predict every waiting job again, and pack again those that may be."""
        loose: dict[Ticket, list[Job]] = defaultdict(list)
        fixed = []
        for job in self._waiting.drain():
            if job.fresh and job.ticket.flexible and (also_unmeasured or self._cost_of(job.unit).measured):
                loose[job.ticket].append(job)
            else:
                self._enqueue(job)
                fixed.append(job.demand)
        tickets, groups = {}, []
        for ticket, jobs in loose.items():
            members = tuple(sorted((member for job in jobs for member in job.unit.members), key=lambda m: m.order))
            tickets.update(dict.fromkeys((id(member) for member in members), ticket))
            groups.append(Group.of(replace(ticket.unit, members=members), self._cost_of))
        memory_bytes = min(self._capacity.memory_bytes, int(self._guard.fixed_limit_bytes * ADMIT_SHARE))
        running = [Demand(j.seconds_left(now), j.claim_bytes, 1) for j in self.running.values()]
        capacity = replace(self._capacity, memory_bytes=memory_bytes, slots=self._open_slots)
        for unit in pack(groups, capacity, fixed, running) if groups else ():
            self._enqueue(Job(unit, tickets[id(unit.members[0])]))

    def _enqueue(self, job: Job) -> None:
        if self.halted or job.is_cancelled:
            job.ticket.ended.update(member.order for member in job.unit.members)
            return
        cost = self._cost_of(job.unit)
        seconds, peak_bytes, cores = cost.demand(len(job.unit.members))
        cores = self._capacity.cores if self._guard.wants_the_machine(job) else min(cores, self._capacity.cores)
        job.demand, job.state = Demand(seconds, max(peak_bytes, job.floor_bytes), cores), State.WAITING
        job.is_measured, texts = cost.measured, len(job.unit.members) if job.unit.forks else 1
        job.feeding_seconds = cost.fixed_seconds * PREPROCESSING_SHARE * texts
        job.travels = bool(self._open_slots) and job.setbacks < SETBACKS_BEFORE_STAYING and self._may_travel(job.unit)
        priority = queue_priority(job, self._longest_file_seconds, self._even_seconds)
        self._waiting.add(job, job.priority if job.is_guess else priority)

    def _replace(self, job: Job, parts: Iterable[Unit], priority: int) -> str:
        units = list(parts)
        for unit in units:
            self._enqueue(Job(unit, job.ticket, priority, fresh=False))
        return count(len(units), "smaller unit")

    def _parts_within(self, unit: Unit, memory_bytes: float) -> int:
        return -(-len(unit.members) // max(self._cost_of(unit).most_within(memory_bytes), 1))

    def _smaller_units_help(self, unit: Unit, memory_bytes: float) -> bool:
        return unit.is_forked or bool(self._cost_of(unit).most_within(memory_bytes))

    def step(self, now: float, reading: Reading) -> tuple[list[Job], list[Job]]:
        """The jobs to start and the jobs to stop."""
        self._foreign_cores, guard = reading.foreign_cores, self._guard
        guard.observe(now, reading)
        if self.farm and self.farm.observe(now):
            self.repack(now, also_unmeasured=True)
        going = [job for job in self.running.values() if job.state is not State.STOPPING]
        going.sort(key=_order_of_stopping)
        is_too_late = self.deadline is not None and now >= self.deadline.stops_at
        stop = [job for job in going if job.is_cancelled or is_too_late]
        if is_too_late:
            self.resume(self.parked)
        if not stop:
            other = guard.victim(going, reading) or self._guess_in_the_way(going) or self._late_unit(going, now)
            stop = [other] if other else []
        for job in stop:
            job.state = State.STOPPING
        outlook = self.outlook(now)
        self._even_seconds = outlook.even_seconds if self._capacity.cores > 1 else 0
        room = Room(self._limit, self.running.values(), now, may_lend=not guard.has_run_short)
        is_roomy = not guard.has_run_short and outlook.memory_seconds <= outlook.even_seconds
        dispatch = Dispatch(self.running.values(), room, now, outlook.seconds_left, huge_pages=is_roomy)
        is_held = bool(stop) or now < guard.paused_until or reading.is_paused
        dispatch.go_on(0 if is_held or guard.is_holding else self.idle_cores)
        away = self._feed_farm(now, room, is_held or guard.is_holding)
        started = [] if is_held else self._start_more(now, reading, dispatch, room, outlook)
        if away:
            self._use_farm(away, now, outlook, is_held or guard.is_holding)
        self.orders.extend(dispatch.orders(self.idle_cores, self._capacity.cores))
        if not is_held and not guard.has_run_short:
            idle_cores = 0 if self._queue else self.idle_cores
            self.orders.extend(offers(self.running.values(), now, outlook, room, self._capacity.cores, idle_cores))
        for job in self.running.values():
            job.has_run_side_by_side |= job.cores > job.demand.cores
            job.task_bytes = max(job.task_bytes, job.used_bytes // max(job.cores, 1))
        self._lacks_memory = dispatch.lacks_memory or bool(self._queue and self.idle_cores)
        return started, stop

    def _feed_farm(self, now: float, room: Room, is_held: bool) -> FarmDispatch | None:
        if not self.farm:
            return None
        away = FarmDispatch(self.farm, self.running.values(), room, now, self._capacity.cores - self._foreign_cores)
        away.go_on(others_wait=bool(self._queue), is_held=is_held)
        self._cores_for_travellers, self._feeding_cores = away.cores_for_new_jobs, away.feeding_cores
        self._idle_slots = away.idle_slots
        return away

    def _use_farm(self, away: FarmDispatch, now: float, outlook: Outlook, is_held: bool) -> None:
        """The rest of the build lasts at least until this machine has fed its waiting jobs to the farm."""
        if not is_held:
            away.the_rest()
            feeding_seconds = away.seconds_to_feed(self._backlog.feeding_seconds)
            others_seconds = max(outlook.even_seconds, feeding_seconds, away.short_seconds)
            room = self._open_slots, away.idle_slots, self._capacity.cores
            self.orders.extend(farm_offers(self.running.values(), now, others_seconds, *room))
        self.orders.extend(away.orders)
        self._cores_for_travellers, self._idle_slots = away.cores_for_new_jobs, away.idle_slots

    def _start_more(self, now: float, reading: Reading, dispatch: Dispatch, room: Room, outlook: Outlook) -> list[Job]:
        if retry := self._guard.start_trial(now, reading, self.idle_cores):
            self._waiting.remove(retry)
            return self._begin([retry], now)
        if self._guard.is_holding:
            return []
        if self._queue:
            dispatch.hurry(self.idle_cores, self._queue.first().demand.seconds)
        started = self._admit(now, reading, room, outlook)
        if self._queue and self.idle_cores:
            # What is left of the memory is kept for the job that waits for it.
            room.reserved_bytes += self._queue.first().demand_here.peak_bytes * (self._patience_seconds(outlook) <= 0)
        dispatch.the_rest(self.idle_cores, of_guesses=False)
        if not self._queue:
            dispatch.the_rest(self._cores_for_guesses, of_guesses=True)
        if self.may_guess:
            admitted = self._guesses.admit(now, self._cores_for_guesses, room.free_bytes, ())
            started += self._begin(self._waiting.started(admitted), now)
        return started

    def hear(self, job: Job, news: News, now: float) -> None:
        """Its worker has told it."""
        if news.outline:
            parts = [Unit((member,)) for member in job.unit.members] if job.unit.is_forked else [job.unit]
            job.course = Course(news.outline, len(job.unit.members), list(map(self._cost_of, parts)))
        if job.course:
            job.course.hear(news, now, job.task_bytes)
            if news.passed and job.course.peak_passed == now and job.state is State.RUNNING:
                self._guard.note_progress(now)

    def member_stored(self, job: Job, position: int, attempt: Attempt, now: float) -> None:
        """One member of a forked unit has its object, whatever becomes of the others."""
        item = job.unit.members[position]
        job.stored.add(position)
        job.ticket.ended.add(item.order)
        job.ticket.compiled.append(Unit((item,), forks=True))
        self._guard.note_progress(now)
        self.events.append(MemberCompiled(job.number, now, item, attempt))

    def _late_unit(self, going: list[Job], now: float) -> Job | None:
        if self._queue or self._isolated or len(going) < len(self.running):
            return None
        free_bytes = self._limit - self._claimed_bytes
        for job in (job for job in going if not job.travels):
            job.split_into = parts_for_late_unit(job, now, self.idle_cores, free_bytes)
            if job.split_into:
                return job
        return None

    def _releases(self, now: float) -> Iterator[Release]:
        for job in self.running.values():
            climb_seconds, claim_bytes = job.seconds_to_peak(now), job.claim_bytes
            early_bytes = int(claim_bytes * HELD_SHARE) if climb_seconds > 0 else 0
            yield now + climb_seconds, early_bytes, 0
            yield now + job.seconds_left(now) / max(job.cores, 1), claim_bytes - early_bytes, job.cores

    def _patience_seconds(self, outlook: Outlook) -> float:
        """How long the first waiting job can be passed, and still end in time with all others that need much memory."""
        own_seconds = self._queue.first().demand.seconds * CHAIN_SHARE
        return outlook.even_seconds * CRITICAL_SHARE - outlook.memory_seconds - own_seconds

    def _is_in_time(self, job: Job, now: float) -> bool:
        return not self.deadline or len(job.unit.members) <= self.deadline.most_members(self._cost_of(job.unit), now)

    def _put_off(self, job: Job, now: float) -> None:
        """It cannot end by the deadline. If some of its members can, it is split."""
        assert self.deadline
        if job.can_split and (most := self.deadline.most_members(self._cost_of(job.unit), now)):
            self._replace(job, job.unit.divided(-(-len(job.unit.members) // most)), job.priority)
        else:
            job.ticket.ended.update(member.order for member in job.unit.members)
            self.events.append(Failed(job.unit, job.unit.members, Cause.DEADLINE, ""))

    def _admit(self, now: float, reading: Reading, room: Room, outlook: Outlook) -> list[Job]:
        while self._queue and self.idle_cores and not self._is_in_time(late := self._queue.first(), now):
            self._waiting.remove(late)
            self._put_off(late, now)
        if not self._queue or (reading.other_jobs and self._guard.gives_way_to_others(self._queue.first(), now)):
            return []
        if not self.running and self.idle_cores and self._queue.first().demand_here.peak_bytes > room.free_bytes:
            taken = self._force(reading)
        else:
            # Only a job that gives its memory back task by task makes room soon enough for a head that was passed.
            patience_seconds = self._patience_seconds(outlook) * any(job.course for job in self.running.values())
            free = self._cores_for_asked, room.free_bytes, self._releases(now)
            taken = self._waiting.started(self._queue.admit(now, *free, room.lent_for, patience_seconds))
        for job in taken:
            job.began_beside_others = bool(reading.other_jobs)
        return self._begin(taken, now)

    def _begin(self, taken: list[Job], now: float) -> list[Job]:
        jobs = [job for job in taken if self._is_in_time(job, now)]
        for job in taken:
            if job not in jobs:
                self._put_off(job, now)
        for job in jobs:
            job.number, job.began, job.state = next(self._numbers), now, State.RUNNING
            job.used_bytes = job.peak_bytes = job.task_bytes = job.split_into = 0
            job.is_directed = job.has_run_side_by_side = False
            self.running[job.number] = job
        return jobs

    def _guess_in_the_way(self, going: list[Job]) -> Job | None:
        """A guess that holds the memory or the cores for which an asked job waits, with no other asked job running."""
        if not self._queue or not going or len(going) < len(self.running) or not all(job.is_guess for job in going):
            return None
        if self._open_slots:
            return None
        demand = self._queue.first().demand_here
        fits = demand.cores <= self._cores_for_asked and demand.peak_bytes <= self._limit - self._claimed_bytes
        return None if fits else going[-1]

    def _force(self, reading: Reading) -> list[Job]:
        """Nothing runs and the next job does not fit. Split it if that helps; otherwise one job may always run."""
        job = self._queue.first()
        is_short = job.demand.peak_bytes > reading.spare_bytes - reading.promised_bytes
        if reading.other_jobs and self._guard.is_within_budget(job) and is_short:
            return []
        self._waiting.remove(job)
        parts = self._parts_within(job.unit, self._limit)
        if parts == 1 or not job.can_split or not self._smaller_units_help(job.unit, self._limit):
            return [job]
        smaller = self._replace(job, job.unit.divided(parts), job.priority)
        self.events.append(Noted(f"{job.unit} does not fit into {show_size(self._limit)}; it becomes {smaller}"))
        return []

    def calm_seconds(self, now: float) -> float:
        """How long the next step can wait, with no risk to memory and no delay that any job would feel."""
        running = self.running.values()
        headroom_bytes = self._limit - sum(job.used_bytes for job in running)
        youngest_seconds = min((now - job.began for job in running), default=0)
        return min(headroom_bytes / (FASTEST_GROWTH_BYTES * max(self.busy_cores, 1)), youngest_seconds * PATIENCE_SHARE)

    def outlook(self, now: float) -> Outlook:
        return self._backlog.outlook(
            now, self.running.values(), Capacity(self._capacity.cores, self._limit).with_slots(self._open_slots)
        )

    def tick(self, now: float) -> Tick:
        outlook, used = self.outlook(now), sum(job.used_bytes for job in self.running.values())
        head = self._queue.first() if self._queue else None
        next_seconds = head.demand.seconds / (len(head.unit.members) if head.unit.forks else 1) if head else 0
        seconds_left = max(outlook.seconds_left, next_seconds) if outlook.is_telling else None
        is_awaited = outlook.chain_seconds > max(outlook.even_seconds, outlook.memory_seconds, next_seconds)
        tick = Tick(now, used, max(self._limit, 0), len(self.running), seconds_left, self._lacks_memory)
        if outlook.longest and is_awaited:
            return replace(tick, awaited=outlook.longest.slowest_part(now), is_overdue=outlook.longest.is_overdue(now))
        return tick

    def finish(self, job: Job, attempt: Attempt, now: float) -> None:
        del self.running[job.number]
        whole, stored = job.unit, job.stored
        if attempt.ending is Ending.COMPILED:
            self._backlog.note_compiled(job, now)
            if self.deadline:
                self.deadline.has_progress = True
        job.unit, job.stored, job.course = job.rest, set(), None
        job.peak_bytes, job.state = max(job.peak_bytes, attempt.peak_bytes), State.ENDED
        ending, failure, next_step = attempt.ending, None, ""
        self._guard.note_ending(job, ending, now)
        if ending is Ending.COMPILED or not job.unit.members:
            job.ticket.compiled += [job.unit] if job.unit.members else []
            job.ticket.ended.update(member.order for member in job.unit.members)
            if len(whole.members) == 1 and whole.members[0].source:
                self._longest_file_seconds = max(self._longest_file_seconds, now - job.began)
        elif attempt.refusal:
            parts = after_refusal(job.unit, attempt.refusal.parts, job.ticket.may_fork)
            smaller = self._replace(job, parts, job.priority)
            plan = f"splitting it into {smaller}" if parts[1:] else "sharing only its headers"
            next_step = f"{plan}: {attempt.refusal.reason}"
            self._learn_from_refusal(job, attempt.refusal)
        elif ending in (Ending.ERROR, Ending.CRASHED):
            failure, next_step = self._after_error(job, attempt)
        elif ending is Ending.LOST and job.resubmissions < MAX_RESUBMISSIONS:
            job.resubmissions += 1
            self._enqueue(job)
            next_step = "resubmitting it"
        elif ending in _FINAL:
            failure = Failed(job.unit, job.unit.members, _FINAL[ending], attempt.log, shared=True)
        elif self.deadline and now >= self.deadline.stops_at:
            failure = Failed(job.unit, job.unit.members, Cause.DEADLINE, "")
        elif job.split_into and ending is Ending.STOPPED:
            smaller = self._replace(job, job.unit.divided(job.split_into), job.priority)
            next_step = f"it ran far past its estimate while cores were idle; retrying as {smaller}"
        elif self.halted or job.is_cancelled or (job.is_guess and ending is Ending.STOPPED):
            self._enqueue(job)
        else:
            failure, next_step = self._after_shortage(job, attempt, now)
        attempt = attempt._replace(peak_bytes=job.peak_bytes)
        self.events.append(Ended(job.number, now, whole, attempt, next_step, stored))
        if failure:
            job.ticket.ended.update(member.order for member in failure.culprits)
            self.events.append(failure)
            if self.may_halt and (not self._keep_going or failure.cause in (Cause.DISK, Cause.EXECUTOR)):
                self.halt()

    def _learn_from_refusal(self, job: Job, refusal: Refusal) -> None:
        """Once enough files of a group are seen to fuse with no other, its waiting units are spared the check."""
        ticket = job.ticket
        if job.unit.forks or ticket.rigid or not job.unit.members[0].source:
            return
        are_all_alone = len(refusal.parts) == len(job.unit.members)
        ticket.unfusable += len(refusal.parts) if are_all_alone else -len(ticket.unit.members)
        if ticket.unfusable >= TELLING_REFUSALS and not any(unit.is_fused for unit in ticket.compiled):
            for other in [each for each in dict.fromkeys(ticket.waiting.values()) if each.fresh and each.unit.is_fused]:
                self._waiting.remove(other)
                apart = [[position] for position in range(len(other.unit.members))]
                self._replace(other, after_refusal(other.unit, apart, ticket.may_fork), other.priority)

    def _after_error(self, job: Job, attempt: Attempt) -> tuple[Failed | None, str]:
        found = blame([member.place for member in job.unit.members], attempt.log)
        retry = after_error(job.unit, found, job.ticket.split_by_error, job.ticket.wanted)
        self._replace(job, retry.units[:1], job.priority + 2)
        self._replace(job, retry.units[1:], job.priority + 1)
        if retry.failed:
            cause = Cause.CRASH if attempt.ending is Ending.CRASHED else Cause.ERROR
            return Failed(job.unit, retry.failed, cause, attempt.log, found.shared, diagnosis=attempt.diagnosis), ""
        job.ticket.split_by_error = True
        return None, "" if self.halted else "splitting it to find the cause"

    def _after_shortage(self, job: Job, attempt: Attempt, now: float) -> tuple[Failed | None, str]:
        room = float(min(self._limit, self._capacity.unit_bytes or self._limit))
        if self._isolated:
            alone, floor = job.demand.peak_bytes >= room, min(2 * job.demand.peak_bytes, room)
        else:
            alone, floor = self._guard.was_alone(job, now), job.peak_bytes * GROWTH
        room = min(room, self._guard.note_shortage(job, attempt.ending) or room)
        job.setbacks, job.set_back_at = job.setbacks + 1, now
        job.tries_alone += alone
        if job.can_split and (alone or attempt.ending is Ending.EXHAUSTED or (self._isolated and job.setbacks > 1)):
            # After a first kill the limit is known only roughly, so the parts are at least halves and not all singles.
            parts = max(self._parts_within(job.unit, room) if self._cost_of(job.unit).most_within(room) else 2, 2)
            # A forked unit's peak does not depend on its size.
            parts = len(job.unit.members) if job.unit.is_forked else parts
            return None, "retrying as " + self._replace(job, job.unit.divided(parts), job.priority)
        if job.tries_alone >= TRIES_ALONE:
            needed = max(int(job.peak_bytes * GROWTH), job.demand.peak_bytes)
            had = job.demand.peak_bytes if self._isolated else job.peak_bytes
            return Failed(job.unit, job.unit.members, Cause.MEMORY, attempt.log, False, needed, had), ""
        if alone and attempt.ending is Ending.STOPPED:
            self._guard.paused_until = now + PAUSE_SECONDS * job.tries_alone
        job.floor_bytes, job.fresh = max(job.floor_bytes, int(floor)), False
        self._enqueue(job)
        return None, "retrying with " + ("more memory" if self._isolated else "less beside it")

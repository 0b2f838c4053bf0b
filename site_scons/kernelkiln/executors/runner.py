"""The thread that drives the pool with real processes and a real clock."""

import contextlib
import errno
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelkiln.base.conditions import never
from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.pacing import Pace
from kernelkiln.executors.farm_relay import FarmNews, FarmRelay, JobOnFarm
from kernelkiln.executors.interfaces import Allowance, Guest, GuestCompiler, OtherBuild, Rivals, WorkerCompiler
from kernelkiln.executors.meter import CompileServer, Meter
from kernelkiln.executors.process import Executor, Worker
from kernelkiln.executors.process_table import resident_bytes
from kernelkiln.model.directions import News
from kernelkiln.model.items import Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.schedule.events import Event, Started
from kernelkiln.schedule.guard import Reading
from kernelkiln.schedule.jobs import Job
from kernelkiln.schedule.ledger import Ledger
from kernelkiln.schedule.limits import Machine
from kernelkiln.schedule.pool import Pool

# Reading the machine this often takes about a twentieth of a core, so it is done less often while all is calm.
TICK_SECONDS = 0.05
LONGEST_TICK_SECONDS = 0.5
REPORT_SECONDS = 0.25
REPACK_SECONDS = 1.0
# Packing again takes at most this share of the time.
REPACK_SHARE = 0.03
# With no news, it is done when the ended jobs have grown by this share.
REPACK_GROWTH = 0.1
SURPRISE_RATIO = 1.5
CROWDED_RATIO = 2
# Another build's object may not do for this one, as when its headers differ. So a job waits only so often.
MOST_TIMES_PARKED = 2


@dataclass(frozen=True)
class Machinery:
    """The runner's ways to start and to watch processes."""

    executor: Executor
    machine: Machine
    ledger: Ledger
    server: CompileServer | None = None
    interrupted: Callable[[], bool] = never
    other_build: OtherBuild | None = None
    farm: FarmRelay | None = None


def _is_news(job: Job, attempt: Attempt, has_idle_cores: bool) -> bool:
    """Whether it failed, is the first measure of jobs that wait, or shows that memory is predicted wrongly.

    A prediction that is too high matters only while it keeps a core idle.
    """
    ratio = max(attempt.peak_bytes, 1) / max(job.demand.peak_bytes, 1)
    is_mispredicted = ratio > SURPRISE_RATIO or (has_idle_cores and ratio < 1 / SURPRISE_RATIO)
    is_first = not job.is_measured and bool(job.ticket.waiting)
    return attempt.ending is not Ending.COMPILED or is_first or is_mispredicted


class _Member(NamedTuple):
    position: int
    attempt: Attempt


_Report = tuple[Job, Attempt | News | _Member] | FarmNews


class _Director:
    """Passes on what one job's worker says."""

    def __init__(self, job: Job, compiler: WorkerCompiler, post: Callable[[_Report], None]) -> None:
        self._job, self._compiler, self._post, self.remote = job, compiler, post, compiler.remote
        self.farm: JobOnFarm | None = None

    def hear(self, news: News) -> None:
        self._post((self._job, news))

    def take_member(self, position: int, attempt: Attempt) -> None:
        self._compiler.collect_member(self._job.unit, position, attempt)
        self._post((self._job, _Member(position, attempt)))


class Runner:
    """Starts and stops the workers that the pool asks for, and tells the pool how they ended."""

    def __init__(
        self,
        pool: Pool,
        compiler_of: Callable[[Unit], WorkerCompiler | GuestCompiler],
        machinery: Machinery,
        emit: Callable[[Event], None],
    ) -> None:
        self._pool, self._compiler_of, self._machinery, self._emit = pool, compiler_of, machinery, emit
        self._meter = Meter()
        self._workers: dict[int, Worker | Guest] = {}
        self._inbox: queue.SimpleQueue[_Report | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._began = time.monotonic()
        self._closing = self._learned = self._behind_launcher = False
        self._reported, self._repacking = float("-inf"), Pace(REPACK_SHARE, REPACK_SECONDS)
        self.fault: BaseException | None = None
        self.foreign_cores = self._ended = self._ended_at_repack = 0
        if machinery.farm:
            machinery.farm.post = self._inbox.put
        self._thread.start()

    @contextlib.contextmanager
    def pool(self) -> Iterator[Pool]:
        """The pool, with no step taken meanwhile: jobs that enter together start longest first."""
        with self._changed:
            yield self._pool
            self._changed.notify_all()
        self._inbox.put(None)

    def wake(self) -> None:
        """Take a step now, since something outside the pool has changed."""
        with self._changed:
            self._changed.notify_all()
        self._inbox.put(None)

    def wait_until(self, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.fault or condition())
            if self.fault:
                raise self.fault

    def close(self) -> None:
        """End what still runs, and return when its processes are gone."""
        self._closing = True
        self._inbox.put(None)
        self._thread.join()
        self._machinery.executor.close()
        self._machinery.ledger.close()
        if self._machinery.farm:
            self._machinery.farm.close()

    def _run(self) -> None:
        pause_seconds = TICK_SECONDS
        try:
            while not (self._closing and not self._pool.busy):
                posted = []
                with contextlib.suppress(queue.Empty):
                    posted.append(self._inbox.get(timeout=pause_seconds))
                    while True:
                        posted.append(self._inbox.get_nowait())
                with self._changed:
                    reported, now = self._reported, time.monotonic() - self._began
                    self._tick(now, list(filter(None, posted)))
                    pause_seconds = min(max(self._pool.calm_seconds(now), TICK_SECONDS), LONGEST_TICK_SECONDS)
                    if posted or self._pool.halted or self._reported != reported:
                        self._changed.notify_all()
        except BaseException as fault:
            for worker in self._workers.values():
                worker.stop()
            with self._changed:
                self.fault = fault
                self._changed.notify_all()

    def _tick(self, now: float, reports: list[_Report]) -> None:
        pool = self._pool
        if self._machinery.interrupted() or self._closing:
            pool.halt()
            for worker in self._workers.values():
                worker.stop()
        has_idle_cores = pool.idle_cores > 0
        for news in (each for each in reports if isinstance(each, FarmNews)):
            news.tell(now)
        for job, report in (each for each in reports if not isinstance(each, FarmNews)):
            if isinstance(report, News):
                pool.hear(job, report, now)
            elif isinstance(report, _Member):
                pool.member_stored(job, *report, now)
            else:
                self._finish(job, report, now, has_idle_cores)
        if self._learned and self._repacking.is_due:
            with self._repacking.doing():
                pool.repack(now)
            self._learned, self._ended_at_repack = False, self._ended
        pool.resume(job for job in pool.parked if not self._is_locked(job.unit))
        start, stop = self._step(now) if pool.busy or pool.may_guess or reports else ([], [])
        while pool.events:
            self._emit(pool.events.popleft())
        for job in stop:
            self._workers[job.number].stop()
        while pool.orders:
            job, order = pool.orders.popleft()
            if isinstance(worker := self._workers[job.number], Worker):
                worker.send(order)
        self._start(start, now)
        if pool.busy and now - self._reported >= REPORT_SECONDS:
            self._reported = now
            self._emit(pool.tick(now))

    def _finish(self, job: Job, attempt: Attempt, now: float, has_idle_cores: bool) -> None:
        del self._workers[job.number]
        if rivals := self._rivals_for(job.unit):
            rivals.unlock(job.unit)
        self._compiler_of(job.unit).learn(job.unit, attempt)
        self._ended += 1
        has_grown = self._ended > self._ended_at_repack * (1 + REPACK_GROWTH)
        self._learned |= has_grown or _is_news(job, attempt, has_idle_cores)
        self._pool.finish(job, attempt, now)

    def _rivals_for(self, unit: Unit) -> Rivals | None:
        compiler = self._compiler_of(unit)
        return None if isinstance(compiler, GuestCompiler) else compiler.rivals

    def _is_locked(self, unit: Unit) -> bool:
        rivals = self._rivals_for(unit)
        return rivals is not None and rivals.is_locked(unit)

    def _is_still_ours(self, job: Job) -> bool:
        """Otherwise it goes back to the pool. The cache is read under the lock, so no finished compile is missed."""
        if (rivals := self._rivals_for(job.unit)) is None:
            return True
        is_free = rivals.lock(job.unit) or job.times_parked >= MOST_TIMES_PARKED
        restored = rivals.restore(job.unit)
        if restored or not is_free:
            rivals.unlock(job.unit)
            self._pool.hand_back(job, restored)
            self._inbox.put(None)
        return is_free and not restored

    def _start(self, admitted: Sequence[Job], now: float) -> None:
        jobs = list(filter(self._is_still_ours, admitted))
        even_seconds = self._pool.outlook(now).even_seconds if any(job.unit.is_forked for job in jobs) else 0
        for job in jobs:
            compiler = self._compiler_of(job.unit)
            shown, cost = compiler.shown(job.unit), compiler.cost(job.unit)
            self._emit(Started(job.number, now, job.unit, job.demand, shown, cost.fixed_seconds, cost.measured))
            if isinstance(compiler, GuestCompiler):
                guest = self._workers[job.number] = compiler.guest(job.unit)
                attempt = guest.run
            else:
                job.is_directed = not self._machinery.executor.isolated
                is_crowded = even_seconds > CROWDED_RATIO * job.demand.seconds / len(job.unit.members)
                allowance = Allowance(job.is_directed, is_crowded or not job.is_directed, job.travels)
                director, farm = _Director(job, compiler, self._inbox.put), self._machinery.farm
                worker = self._workers[job.number] = Worker(director)
                director.farm = JobOnFarm(farm, job, worker.send) if farm and job.travels else None
                attempt = functools.partial(self._compile, compiler, job, worker, allowance)
            threading.Thread(target=self._report, args=(job, attempt), daemon=True).start()

    def _step(self, now: float) -> tuple[list[Job], list[Job]]:
        pool, machinery, other_build = self._pool, self._machinery, self._machinery.other_build
        if machinery.executor.isolated:
            return pool.step(now, Reading({}, 2**62))
        sessions = {worker.session: number for number, worker in self._workers.items() if worker.session}
        used = {}
        for pid, number in sessions.items():
            processes = self._workers[number].processes = self._meter.processes(pid, self._behind_launcher)
            used[number] = sum(map(resident_bytes, processes))
        if machinery.server and used:
            served, predicted = machinery.server.resident_bytes(), {n: pool.running[n].demand.peak_bytes for n in used}
            used = {n: used[n] + served * predicted[n] // max(sum(predicted.values()), 1) for n in used}
        foreign_bytes = other_build.resident_bytes(sessions) if other_build else 0
        with machinery.ledger.admitting() as others:
            memory = machinery.machine.memory()
            reading = Reading(
                used_bytes=used,
                spare_bytes=memory.spare_bytes,
                reserve_bytes=memory.reserve_bytes,
                promised_bytes=others.promised_bytes,
                other_jobs=others.jobs,
                foreign_bytes=foreign_bytes,
                foreign_cores=self.foreign_cores,
                is_paused=bool(other_build and other_build.is_paused()),
            )
            decision = pool.step(now, reading)
            machinery.ledger.publish(pool.promised_bytes, len(pool.running))
        return decision

    def _compile(self, compiler: WorkerCompiler, job: Job, worker: Worker, allowance: Allowance) -> Attempt:
        assignment = compiler.prepare(job.unit, allowance)
        self._behind_launcher |= bool(assignment.launcher)
        ran = self._machinery.executor.run(worker, assignment, job.demand, job.resubmissions)
        # A cache hit, or a compile on a server, says nothing of what compiling costs.
        seen = not assignment.launcher or worker.session in self._meter.compiled_in
        # Steps that ran side by side held more together than any holds alone.
        sampled = 0 if (job.has_run_side_by_side or job.unit.is_forked) and ran.peak_bytes else job.peak_bytes
        ran = ran._replace(peak_bytes=max(ran.peak_bytes, sampled), measured=ran.measured and seen)
        compiler.collect(job.unit, ran)
        return ran

    def _report(self, job: Job, run: Callable[[], Attempt]) -> None:
        attempt = Attempt(Ending.EXECUTOR_FAILED, "kernelkiln failed; the traceback above says where")
        try:
            attempt = run()
        except (KilnError, OSError) as error:
            number = getattr(error, "errno", None)
            endings = {errno.ENOSPC: Ending.DISK_FULL, errno.EDQUOT: Ending.DISK_FULL, errno.ENOMEM: Ending.EXHAUSTED}
            attempt = Attempt(endings.get(number or 0, Ending.EXECUTOR_FAILED), explain(error))
        finally:
            self._inbox.put((job, attempt))

"""The thread that drives the pool with real processes and a real clock."""

import contextlib
import errno
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.execute.events import Event, Started
from kernelkiln.execute.ledger import Ledger
from kernelkiln.execute.limits import Machine
from kernelkiln.execute.meter import CompileServer, Meter
from kernelkiln.execute.outcome import Attempt, Ending
from kernelkiln.execute.pool import Job, Pool, Reading, Ticket
from kernelkiln.execute.process import Executor, Worker
from kernelkiln.execute.worker.order import Order
from kernelkiln.plan.model import Unit

TICK_SECONDS = 0.05
REPORT_SECONDS = 0.25
REPREDICT_SECONDS = 1.0


class Compiler(Protocol):
    """What the runner needs to know about compiling a unit."""

    def order(self, unit: Unit, idle_cores: bool, cautious: bool, roomy: bool) -> Order: ...

    def prepare(self, unit: Unit) -> None: ...

    def collect(self, unit: Unit, attempt: Attempt) -> Attempt: ...

    def learn(self, unit: Unit, attempt: Attempt) -> None: ...


@dataclass(frozen=True)
class Surroundings:
    executor: Executor
    machine: Machine
    ledger: Ledger
    launcher: Sequence[str] = ()
    server: CompileServer | None = None
    interrupted: Callable[[], bool] = bool


class Runner:
    def __init__(self, pool: Pool, compiler: Compiler, around: Surroundings, emit: Callable[[Event], None]) -> None:
        self._pool, self._compiler, self._around, self._emit = pool, compiler, around, emit
        self._meter = Meter()
        self._workers: dict[int, Worker] = {}
        self._inbox: queue.SimpleQueue[tuple[Job, Attempt] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._began = time.monotonic()
        self._closing = self._learned = False
        self._reported = self._repredicted = float("-inf")
        self._fault: BaseException | None = None
        self._thread.start()

    def submit(self, tickets: Sequence[tuple[Ticket, int]]) -> None:
        """Tickets with their priorities. They enter together, so that the longest starts first."""
        with self._changed:
            for ticket, priority in tickets:
                self._pool.submit(ticket, priority)
        self._inbox.put(None)

    def wait(self, ticket: Ticket) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not ticket.open_jobs or self._fault)
            if self._fault:
                raise self._fault

    def close(self) -> None:
        """End what still runs, and return when its processes are gone."""
        self._closing = True
        self._inbox.put(None)
        self._thread.join()
        self._around.ledger.close()

    def _run(self) -> None:
        try:
            while not (self._closing and not self._pool.busy):
                ended = []
                with contextlib.suppress(queue.Empty):
                    ended.append(self._inbox.get(timeout=TICK_SECONDS))
                    while True:
                        ended.append(self._inbox.get_nowait())
                with self._changed:
                    self._turn(time.monotonic() - self._began, list(filter(None, ended)))
                    if ended or self._pool.halted:
                        self._changed.notify_all()
        except BaseException as fault:
            for worker in self._workers.values():
                worker.stop()
            with self._changed:
                self._fault = fault
                self._changed.notify_all()

    def _turn(self, now: float, ended: list[tuple[Job, Attempt]]) -> None:
        pool = self._pool
        if self._around.interrupted() or self._closing:
            pool.halt()
            for worker in self._workers.values():
                worker.stop()
        for job, attempt in ended:
            del self._workers[job.number]
            if attempt.ending is Ending.COMPILED and attempt.measured:
                self._compiler.learn(job.unit, attempt)
                self._learned = True
            pool.finish(job, attempt, now)
        if self._learned and now - self._repredicted >= REPREDICT_SECONDS:
            self._learned, self._repredicted = False, now
            pool.repredict()
        start, stop = self._step(now) if pool.busy or ended else ([], [])
        while pool.events:
            self._emit(pool.events.popleft())
        for job in stop:
            self._workers[job.number].stop()
        idle_cores, roomy = pool.idle_cores, pool.roomy
        for position, job in enumerate(start):
            order = self._compiler.order(job.unit, position < idle_cores, job.setbacks > 0, roomy)
            self._emit(Started(job.number, now, job.unit, job.demand, tuple(order.command)))
            worker = self._workers[job.number] = Worker()
            threading.Thread(target=self._attempt, args=(job, worker, order), daemon=True).start()
        if pool.busy and now - self._reported >= REPORT_SECONDS:
            self._reported = now
            self._emit(pool.tick(now))

    def _step(self, now: float) -> tuple[list[Job], list[Job]]:
        pool, around = self._pool, self._around
        if around.executor.isolated:
            return pool.step(now, Reading({}, 2**62))
        sessions = {worker.session: number for number, worker in self._workers.items() if worker.session}
        by_session = self._meter.resident_bytes(sessions, watch_names=bool(around.launcher))
        used = {sessions[session]: size for session, size in by_session.items()}
        if around.server and used:
            served, predicted = around.server.resident_bytes(), {n: pool.running[n].demand.peak_bytes for n in used}
            used = {n: used[n] + served * predicted[n] // max(sum(predicted.values()), 1) for n in used}
        with around.ledger.turn() as others:
            memory = around.machine.memory()
            reading = Reading(used, memory.spare_bytes, memory.reserve_bytes, others.promised_bytes, others.jobs)
            decision = pool.step(now, reading)
            around.ledger.publish(pool.promised_bytes, len(pool.running))
        return decision

    def _attempt(self, job: Job, worker: Worker, order: Order) -> None:
        around = self._around
        attempt = Attempt(Ending.REFUSED, "kernelkiln failed; the traceback above says where")
        try:
            self._compiler.prepare(job.unit)
            ran = around.executor.run(worker, order, job.demand, job.resubmissions)
            # A cache hit, or a compile on a server, says nothing of what compiling costs.
            seen = not around.launcher or worker.session in self._meter.compiled_in
            ran = replace(ran, peak_bytes=max(ran.peak_bytes, job.peak_bytes), measured=ran.measured and seen)
            attempt = self._compiler.collect(job.unit, ran)
        except (KilnError, OSError) as error:
            number = getattr(error, "errno", None)
            endings = {errno.ENOSPC: Ending.DISK_FULL, errno.EDQUOT: Ending.DISK_FULL, errno.ENOMEM: Ending.EXHAUSTED}
            attempt = Attempt(endings.get(number or 0, Ending.REFUSED), explain(error))
        finally:
            self._inbox.put((job, attempt))

"""The one pool of a process, which every build in it shares."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from kernelkiln.base.conditions import never
from kernelkiln.base.endpoints import with_preset
from kernelkiln.engine.budget import find_budget
from kernelkiln.model.items import Recipe, Unit
from kernelkiln.schedule.events import Event, Noted
from kernelkiln.schedule.jobs import Ticket
from kernelkiln.schedule.limits import Machine
from kernelkiln.schedule.priority import Priority
from kernelkiln.settings import Settings
from kernelkiln.state.caches import Cache, cache_of

if TYPE_CHECKING:
    from kernelkiln.executors.farm_relay import FarmRelay
    from kernelkiln.executors.interfaces import GuestCompiler, OtherBuild, WorkerCompiler
    from kernelkiln.executors.runner import Runner

# The variables that belong to the pool, and so are one for a process.
POOL_VARIABLES = (
    *("memory", "jobs", "executor", "partition", "account", "slots"),
    *("executor_preset", "executor_properties", "executor_headers"),
)
Submission = tuple[Ticket, Sequence[Unit], Priority]
"""A ticket, its first units, and their priority."""


class Engine:
    """Runs the compiles of any number of builds within one budget. Every event goes to each of the `listeners`.

    No thread or process starts until there is something to compile. Only another tool's build has a deadline.
    """

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        keep_going: bool = False,
        interrupted: Callable[[], bool] = never,
        other_build: "OtherBuild | None" = None,
    ) -> None:
        self.settings, self._environ, self._keep_going = settings, environ, keep_going
        self.interrupted, self._other_build = interrupted, other_build
        self.machine = Machine()
        self.budget = find_budget(settings, environ, self.machine)
        self.listeners: list[Callable[[Event], None]] = []
        self._compilers: dict[Recipe, WorkerCompiler | GuestCompiler] = {}
        self._lock = threading.Lock()
        self._emitting = threading.RLock()
        self._said: set[str] = set()
        self._runner: Runner | None = None
        self.farm: FarmRelay | None = None
        self._held: list[Submission] | None = None
        self._foreign_cores, self._began = 0, time.monotonic()

    @property
    def seconds(self) -> float:
        """Since it was made."""
        return time.monotonic() - self._began

    def emit(self, event: Event) -> None:
        with self._emitting:
            for listener in self.listeners:
                listener(event)

    def say_once(self, text: str) -> None:
        with self._emitting:
            if text not in self._said:
                self._said.add(text)
                self.emit(Noted(text))

    def say_trouble(self, cache: Cache) -> None:
        for warning in cache.remote.warnings if cache.remote else ():
            self.say_once(warning)

    def close_cache(self, settings: Settings) -> None:
        cache_of(settings).close(settings.cache_size, is_shard=bool(settings.shard))
        self.say_trouble(cache_of(settings))

    def _compiler_of(self, unit: Unit) -> "WorkerCompiler | GuestCompiler":
        return self._compilers[unit.recipe]

    def _start(self) -> "Runner":
        from kernelkiln.executors.farm_relay import FarmRelay
        from kernelkiln.executors.meter import CompileServer
        from kernelkiln.executors.process import Executor, LocalExecutor
        from kernelkiln.executors.runner import Machinery, Runner
        from kernelkiln.executors.slurm import SlurmExecutor
        from kernelkiln.schedule import ledger
        from kernelkiln.schedule.deadline import Deadline
        from kernelkiln.schedule.pool import Pool

        settings, cluster, capacity = self.settings, self.budget.cluster, self.budget.capacity
        executor: Executor = LocalExecutor(self._environ, has_many=True)
        server = None
        if cluster:
            executor = SlurmExecutor(cluster, settings.partition, settings.account, self._environ)
        elif CompileServer.is_used_by(settings.launcher):
            server = CompileServer(settings.launcher, self._environ)
        budget_bytes = None if cluster else settings.memory
        if settings.farm:
            properties = with_preset(settings.executor_properties, settings.executor_preset)
            self.farm = FarmRelay(settings.farm, properties, capacity.slots, self.say_once)
        pool = Pool(
            capacity,
            budget_bytes,
            cost_of=lambda unit: self._compiler_of(unit).cost(unit),
            keep_going=self._keep_going,
            isolated=executor.isolated,
            farm=self.farm.state if self.farm else None,
            may_travel=lambda unit: self._compiler_of(unit).may_travel(unit),
        )
        # Another tool's compile that fails here is still tried by its own process, so nothing is fatal.
        pool.may_halt = self._other_build is None
        # A shard's build may be waiting for another shard, and ask for nothing meanwhile.
        pool.keeps_a_core = not settings.shard
        if settings.deadline and self._other_build:
            pool.deadline = Deadline.after(settings.deadline, spent_seconds=self.seconds)
        shared = ledger.Ledger(ledger.default_folder())
        machinery = Machinery(executor, self.machine, shared, server, self.interrupted, self._other_build, self.farm)
        self._pool, runner = pool, Runner(pool, self._compiler_of, machinery, self.emit)
        runner.foreign_cores = self._foreign_cores
        return runner

    def submit(self, compiler: "WorkerCompiler | GuestCompiler", submissions: Sequence[Submission]) -> None:
        with self._lock:
            self._compilers.update((ticket.unit.recipe, compiler) for ticket, _, _ in submissions)
            self._runner = self._runner or self._start()
        if self._held is not None:
            self._held += submissions
        else:
            self._put_into_pool(submissions)

    def _put_into_pool(self, submissions: Sequence[Submission]) -> None:
        if self._runner and submissions:
            with self._runner.pool() as pool:
                for ticket, units, priority in submissions:
                    pool.submit(ticket, units, priority)

    @contextlib.contextmanager
    def submitting_together(self) -> Iterator[None]:
        """What is submitted meanwhile enters the pool at once, at the end. Only one thread may be submitting."""
        held = self._held = list[Submission]()
        try:
            yield
        finally:
            self._held = None
            self._put_into_pool(held)

    @property
    def fault(self) -> BaseException | None:
        """What has stopped the pool's thread, if anything has."""
        return self._runner.fault if self._runner else None

    @property
    def is_idle(self) -> bool:
        return not self._runner or not (self._pool.busy or self._pool.may_guess)

    def wait_until(self, condition: Callable[[], object]) -> None:
        """The condition is tried again whenever a job ends."""
        if self._runner:
            self._runner.wait_until(condition)

    def want(self, ticket: Ticket, order: int) -> None:
        if self._runner:
            with self._runner.pool() as pool:
                pool.want(ticket, order)

    def unwant(self, ticket: Ticket, order: int) -> None:
        if self._runner:
            with self._runner.pool() as pool:
                pool.unwant(ticket, order)

    def withdraw(self, tickets: Iterable[Ticket]) -> None:
        if self._runner:
            with self._runner.pool() as pool:
                pool.withdraw(tickets)

    def halt(self) -> None:
        """Start nothing more. What runs goes on."""
        if self._runner:
            with self._runner.pool() as pool:
                pool.halt()

    def _count_foreign(self, change: int) -> None:
        with self._lock:
            self._foreign_cores += change
            if self._runner:
                self._runner.foreign_cores = self._foreign_cores

    @contextlib.contextmanager
    def core(self, of_jobs: int) -> Iterator[None]:
        """Hold a core for a job that is not a compile of ours, once all jobs together are no more than `of_jobs`."""
        self._count_foreign(1)
        try:
            if not self.budget.cluster:
                self.wait_until(
                    lambda: not self._pool.running or self._pool.busy_cores + self._foreign_cores <= of_jobs
                )
            yield
        finally:
            self._count_foreign(-1)
            if self._runner:
                self._runner.wake()

    def close(self) -> None:
        """Stop what still runs."""
        if self._runner:
            self._runner.close()

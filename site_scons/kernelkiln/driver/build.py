"""Carrying out a plan. SCons' actions and compile-on-demand both call this."""

import contextlib
import shutil
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from kernelkiln.base.files import PARTIAL_SUFFIX
from kernelkiln.driver.compiler import UnitCompiler
from kernelkiln.driver.journal import JournalKeeper
from kernelkiln.driver.planning import Plan
from kernelkiln.driver.reuse import Ready
from kernelkiln.execute.events import Ended, Event, Noted, Restored
from kernelkiln.execute.ledger import Ledger, default_folder
from kernelkiln.execute.pool import Pool, Ticket
from kernelkiln.execute.receipts import read_receipts
from kernelkiln.plan.model import Instance, Unit

if TYPE_CHECKING:
    from kernelkiln.execute.runner import Runner

# A first unit of an untried family goes ahead of the long ones if it costs less than this share of the build.
CANARY_SHARE = 0.05


class Build:
    def __init__(
        self,
        plan: Plan,
        emit: Callable[[Event], None],
        keep_going: bool = False,
        interrupted: Callable[[], bool] = bool,
    ) -> None:
        self.plan, self._context, self._listener = plan, plan.context, emit
        self._journal = JournalKeeper(plan)
        self._keep_going, self._interrupted = keep_going, interrupted
        self._compiler = UnitCompiler(plan.planner, self._emit)
        self._tickets: dict[Unit, Ticket] = {}
        self._runner: Runner | None = None
        self._kept = [ready for ready in plan.ready if not ready.cached]

    def clear_leftovers(self) -> None:
        """Remove what a killed build left. The caller holds the folder's lock."""
        layout = self._context.layout
        if layout.scratch.exists():
            shutil.rmtree(layout.scratch, ignore_errors=True)
            for folder in (layout.build / "obj", layout.internal, layout.lib, layout.include, layout.python):
                for path in folder.rglob(f".*{PARTIAL_SUFFIX}"):
                    path.unlink(missing_ok=True)

    def start(self) -> None:
        """Take what the cache has, check the machine, and queue every compile."""
        self._context.layout.scratch.mkdir(parents=True, exist_ok=True)
        units = list(self.plan.units)
        for ready in self.plan.ready:
            if ready.cached and self._compiler.restore(ready):
                self._emit(Restored(ready.unit))
            elif ready.cached:
                self._emit(Noted(f"the cache's copy of {ready.unit} is damaged or gone; compiling it"))
                units.append(ready.unit)
        if self.plan.units:
            from kernelkiln.driver.preflight import preflight

            preflight(self.plan)
        if units:
            self._tickets = {unit: Ticket(unit) for unit in units}
            canaries = self._canaries(units)
            self._runner = self._make_runner()
            self._runner.submit([(ticket, int(unit in canaries)) for unit, ticket in self._tickets.items()])

    def _canaries(self, units: Iterable[Unit]) -> set[Unit]:
        """A wrong suffix then shows in seconds, not after the long compiles."""
        untried = {unit.recipe: unit for unit in units if not self.plan.planner.pricing.of_unit(unit).measured}
        seconds_left = self.plan.forecast.seconds * self.plan.planner.room.capacity.cores * CANARY_SHARE
        chosen = set()
        for unit in sorted(untried.values(), key=lambda unit: self.plan.demand(unit).seconds):
            seconds_left -= self.plan.demand(unit).seconds
            if seconds_left >= 0:
                chosen.add(unit)
        return chosen

    def _make_runner(self) -> "Runner":
        from kernelkiln.execute.meter import CompileServer
        from kernelkiln.execute.process import Executor, LocalExecutor
        from kernelkiln.execute.runner import Runner, Surroundings
        from kernelkiln.execute.slurm import SlurmExecutor

        planner, settings, environ = self.plan.planner, self._context.settings, self._context.environ
        cluster = planner.room.cluster
        executor: Executor = LocalExecutor(environ)
        if cluster:
            executor = SlurmExecutor(cluster, settings.partition, settings.account, environ)
        served = not cluster and CompileServer.is_used_by(settings.launcher)
        server = CompileServer(settings.launcher, environ) if served else None
        budget = None if cluster else settings.memory
        rigid = settings.fuse == "stable"
        pool = Pool(planner.room.capacity, budget, planner.pricing.of_unit, self._keep_going, executor.isolated, rigid)
        ledger = Ledger(default_folder())
        around = Surroundings(executor, planner.machine, ledger, settings.launcher, server, self._interrupted)
        return Runner(pool, self._compiler, around, self._emit)

    def _emit(self, event: Event) -> None:
        if isinstance(event, Ended):
            self.plan.planner.pricing.save_now_and_then(event.time)
        self._journal.record(event)
        self._listener(event)

    def wait(self, unit: Unit) -> bool:
        """Whether all of the unit's instances now have objects."""
        ticket = self._tickets.get(unit)
        if ticket is None or self._runner is None:
            return unit in self._compiler.stored
        self._runner.wait(ticket)
        return _is_whole(ticket)

    def objects(self, instances: Iterable[Instance]) -> list[Ready] | None:
        """The units that hold these instances, in the order declared. None if one has no object."""
        missing = {instance.order for instance in instances}
        made = [Ready(unit, stored) for unit, stored in list(self._compiler.stored.items())]
        found = [ready for ready in self._kept + made if ready.unit.members[0].order in missing]
        missing.difference_update(member.order for ready in found for member in ready.unit.members)
        return None if missing else sorted(found, key=lambda ready: min(member.order for member in ready.unit.members))

    def close(self) -> None:
        """Stop what still runs, and keep what was learned."""
        planner, context = self.plan.planner, self._context
        if self._runner:
            self._runner.close()
            for ticket in self._tickets.values():
                if ticket.split_by_error and _is_whole(ticket):
                    planner.pricing.learn_cohorts(ticket.compiled)
            planner.pricing.save()
            self._journal.save()
        planner.stock.digests.save()
        shutil.rmtree(context.layout.scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            if self._compiler.stored:
                self._remove_stale()
            cache, limit_bytes = context.cache, context.settings.cache_size
            if self._runner and cache and not cache.readonly and cache.size_bytes() > limit_bytes:
                cache.prune(limit_bytes)

    def _remove_stale(self) -> None:
        """A narrowed build leaves other objects alone: the next whole one may want them."""
        layout, settings = self._context.layout, self._context.settings
        current = self.objects(self.plan.wanted)
        if current is None or self.plan.partial or settings.only or settings.usage:
            return
        keep = {path for ready in current for path in (ready.stored.path, ready.stored.object, ready.stored.log)}
        keep.update(layout.unit_source(ready.unit) for ready in current)
        folders = {folder for path in keep for folder in [path.parent] if folder.is_dir()}
        for path in [path for folder in folders for path in folder.iterdir() if path not in keep]:
            if path.suffix in (".o", ".json", ".log", ".cu"):
                path.unlink()
        in_use = {entry.receipt.inputs for folder in layout.build.glob("obj/*") for entry in read_receipts(folder)}
        for path in self.plan.planner.stock.input_sets.folder.glob("*.json"):
            if path.stem not in in_use:
                path.unlink()


def _is_whole(ticket: Ticket) -> bool:
    return sum(len(unit.members) for unit in ticket.compiled) == len(ticket.unit.members)

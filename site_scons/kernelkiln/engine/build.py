"""Carrying out a plan."""

import contextlib
import shutil
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from kernelkiln.engine.engine import Engine, Submission
from kernelkiln.engine.planner import Plan, Planner
from kernelkiln.engine.reuse import Ready
from kernelkiln.model.items import Unit
from kernelkiln.schedule.events import Noted, Queued, Restored
from kernelkiln.schedule.jobs import Ticket
from kernelkiln.settings import UNLIMITED
from kernelkiln.store.receipts import Stored

if TYPE_CHECKING:
    from kernelkiln.engine.compiler import UnitCompiler

# A first unit of an untried group goes ahead of the long ones if it costs less than this share of the build.
CANARY_SHARE = 0.05


class Build:
    """One plan on its way to objects. Items are named by their orders."""

    def __init__(self, engine: Engine, planner: Planner, plan: Plan) -> None:
        self._engine, self.planner, self.plan, self._workspace = engine, planner, plan, planner.workspace
        self._kept = [ready for ready in plan.ready if not ready.cached]
        self._stored: dict[Unit, Stored] = {}
        self._tickets: list[Ticket] = []

    @cached_property
    def _compiler(self) -> "UnitCompiler":
        from kernelkiln.engine.compiler import UnitCompiler

        compiler = UnitCompiler(self.planner, self._engine.emit)
        self._stored = compiler.stored
        return compiler

    def start(self) -> None:
        """Take what the cache has, and queue every compile."""
        engine, settings = self._engine, self._workspace.settings
        self._workspace.folders.scratch.mkdir(parents=True, exist_ok=True)
        groups = list(self.plan.groups)
        for ready in self.plan.ready:
            if ready.cached and self._compiler.restore(ready):
                engine.emit(Restored(ready.unit))
            elif ready.cached:
                engine.emit(Noted(f"the cache's copy of {ready.unit} is damaged or gone; compiling it"))
                groups.append((ready.unit,))
        flexible = settings.most_members == UNLIMITED and not settings.stable
        canaries = self._canaries()
        submissions: list[Submission] = []
        for units in groups:
            whole = Unit(tuple(member for unit in units for member in unit.members), units[0].forks)
            ticket = Ticket(whole, flexible, settings.stable, self.planner.may_fork(whole.members[0]))
            self._tickets.append(ticket)
            early = [unit for unit in units if unit in canaries]
            rest = [unit for unit in units if unit not in canaries]
            submissions += [(ticket, part, priority) for part, priority in ((early, 1), (rest, 0)) if part]
        if submissions:
            engine.emit(Queued(sum(len(ticket.unit.members) for ticket in self._tickets)))
            engine.submit(self._compiler, submissions)

    def _canaries(self) -> set[Unit]:
        """A wrong suffix then shows in seconds, not after the long compiles."""
        plan = self.plan
        untried = {unit.recipe: unit for unit in plan.units if unit in plan.guessed and not unit.members[0].source}
        seconds_left = plan.forecast.seconds * self.planner.capacity.cores * CANARY_SHARE
        chosen = set()
        for unit in sorted(untried.values(), key=lambda unit: plan.demands[unit].seconds):
            seconds_left -= plan.demands[unit].seconds
            if seconds_left >= 0:
                chosen.add(unit)
        return chosen

    def objects(self, orders: Iterable[int]) -> list[Ready] | None:
        """The units that hold these items now, in their order. None if one has no object."""
        missing = set(orders)
        made = [Ready(unit, stored) for unit, stored in list(self._stored.items())]
        found = [r for r in self._kept + made if not missing.isdisjoint(member.order for member in r.unit.members)]
        missing.difference_update(member.order for ready in found for member in ready.unit.members)
        return None if missing else sorted(found, key=lambda ready: min(member.order for member in ready.unit.members))

    def wait(self, orders: Collection[int], or_until: Callable[[], object] = bool) -> list[Ready] | None:
        """The units that hold these items, once they are compiled. None if one will have no object."""
        wanted = set(orders)
        tickets = [t for t in self._tickets if not wanted.isdisjoint(member.order for member in t.unit.members)]

        def is_settled(ticket: Ticket) -> bool:
            compiled = {member.order for unit in ticket.compiled for member in unit.members}
            return not ticket.open_jobs or all(m.order in compiled for m in ticket.unit.members if m.order in wanted)

        self._engine.wait_until(lambda: or_until() or all(map(is_settled, tickets)))
        return self.objects(wanted)

    def cancel(self) -> None:
        self._engine.cancel(self._tickets)

    def keep_lessons(self) -> None:
        """Save what was learned. Nothing of this build may be running."""
        for ticket in self._tickets:
            whole = sum(len(unit.members) for unit in ticket.compiled) == len(ticket.unit.members)
            if ticket.split_by_error and whole and not any(unit.forks for unit in ticket.compiled):
                self.planner.pricing.learn_cohorts(ticket.compiled)
        if self._tickets:
            self.planner.pricing.save()

    def close(self) -> None:
        """Tidy the workspace up, after the engine has closed."""
        workspace = self._workspace
        self.keep_lessons()
        workspace.digests.save()
        shutil.rmtree(workspace.folders.scratch, ignore_errors=True)
        if self._tickets and workspace.cache:
            workspace.cache.keep_within(workspace.settings.cache_size)

    def remove_unused(self, is_outdated: Callable[[Stored], bool]) -> None:
        """Remove the objects that this build does not use and that the caller has no further use for."""
        folders, current = self._workspace.folders, self.objects(item.order for item in self.plan.wanted)
        if current is None:
            return
        keep, in_use = {ready.stored.path for ready in current}, set()
        with contextlib.suppress(OSError):
            for stored in folders.all_stored():
                if stored.path not in keep and is_outdated(stored):
                    stored.remove()
                    (folders.sources / stored.path.parent.name / f"{stored.path.stem}.cu").unlink(missing_ok=True)
                else:
                    in_use.add(stored.receipt.inputs)
            for path in self._workspace.input_sets.folder.glob("*.json"):
                if path.stem not in in_use:
                    path.unlink()

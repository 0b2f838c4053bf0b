"""Carrying out a plan."""

import contextlib
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from kernelkiln.cache.store import BLOBS, Entry
from kernelkiln.compilers.nvcc.time_trace import FIRST_TOOLKIT
from kernelkiln.engine.engine import Engine, Submission
from kernelkiln.engine.keeping import Keeper
from kernelkiln.engine.planner import Planner
from kernelkiln.model.items import Unit
from kernelkiln.model.plan import Plan, Ready, by_unit
from kernelkiln.model.receipt import Stored
from kernelkiln.schedule.events import Noted, Queued, Restored
from kernelkiln.schedule.jobs import Ticket
from kernelkiln.schedule.priority import Priority
from kernelkiln.settings import UNLIMITED
from kernelkiln.sharing.cuttable import why_not_cut
from kernelkiln.state.receipts import remove_stored

# A first unit of an untried group goes ahead of the long ones if it costs less than this share of the build.
CANARY_SHARE = 0.05
LARGE_OBJECT_BYTES, MOST_UNPACKING_THREADS = 2**18, 8


class Build:
    """One plan on its way to objects. Items are named by their orders.

    If it `is_guess`, an item is compiled only on idle cores until it is wanted.
    """

    def __init__(self, engine: Engine, planner: Planner, plan: Plan, is_guess: bool = False) -> None:
        self._engine, self.planner, self.plan, self._workspace = engine, planner, plan, planner.workspace
        self._is_guess = is_guess
        self._kept = {ready.item.order: ready for ready in plan.ready if not ready.cached}
        self._keeper = Keeper(self._workspace, engine.say_once)
        self._made = self._keeper.ready
        self._tickets: list[Ticket] = []
        self._ticket_of: dict[int, Ticket] = {}

    @property
    def restored(self) -> set[int]:
        """The orders of the items that came from the cache."""
        return self._keeper.restored

    @property
    def uncached(self) -> dict[int, str]:
        return self._keeper.uncached

    def _restore_objects(self) -> None:
        """zlib leaves the interpreter free, so large objects are unpacked side by side."""
        small, large = list[Ready](), list[Ready]()
        for ready in (ready for ready in self.plan.ready if ready.cached):
            (large if ready.stored.receipt.size_bytes >= LARGE_OBJECT_BYTES else small).append(ready)
        if large:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(min(self.planner.capacity.cores, MOST_UNPACKING_THREADS)) as threads:
                list(threads.map(self._keeper.restore, large))
        for ready in small:
            self._keeper.restore(ready)

    def _restore(self) -> list[tuple[Unit, ...]]:
        """Take what the cache has. Returns the groups to compile in place of what is damaged there."""
        groups: list[tuple[Unit, ...]] = []
        self._restore_objects()
        for entries in by_unit(ready for ready in self.plan.ready if ready.cached):
            lost = [ready.item for ready in entries if ready.item.order not in self.restored]
            # The bytes of a stable unit's objects depend on the whole unit.
            lost = [ready.item for ready in entries] if lost and self._workspace.settings.stable else lost
            for item in lost:
                self._made.pop(item.order, None)
                self.restored.discard(item.order)
            if lost:
                groups.append((Unit(tuple(lost)),))
                self._engine.emit(Noted(f"the cache's copy of {groups[-1][0]} is damaged or gone; compiling it"))
            if taken := tuple(ready.item for ready in entries if ready.item not in lost):
                self._engine.emit(Restored(Unit(taken)))
        return groups

    def _say_what_cannot_fuse(self) -> None:
        items = Counter(member.recipe for unit in self.plan.units for member in unit.members)
        for recipe, number in items.items() if self._workspace.settings.most_members > 1 else ():
            if number > 1 and recipe.would_fuse and recipe.against_cutting:
                why = why_not_cut(recipe.against_cutting)
                self._engine.say_once(f"nothing is fused under {recipe.against_cutting}: {why}")

    def _say_what_is_not_traced(self) -> None:
        recipes = {item.recipe for item in self.plan.wanted} if self._workspace.settings.time_trace else ()
        if any(recipe.kind.is_cuda and not self.planner.traces(recipe) for recipe in recipes):
            why = f"it needs CUDA {FIRST_TOOLKIT} or newer, an object as the product, and no launcher="
            self._engine.say_once(f"time_trace=1 leaves some files out: {why}")

    def drop_compiles(self) -> list[int]:
        """Before its start, leave out all that is not at hand. Returns those items' orders."""
        dropped, self.plan = self.plan.units, replace(self.plan, groups=())
        return [member.order for unit in dropped for member in unit.members]

    def start(self, wanted: Collection[int] = ()) -> None:
        """Take what the cache has, and queue every compile. The `wanted` items are no guess."""
        engine, settings = self._engine, self._workspace.settings
        self._workspace.folders.scratch.mkdir(parents=True, exist_ok=True)
        self._say_what_cannot_fuse()
        self._say_what_is_not_traced()
        engine.say_trouble(self._workspace.cache)
        flexible = settings.most_members == UNLIMITED and not settings.stable
        canaries = self._canaries()
        submissions: list[Submission] = []
        for units in (*self.plan.groups, *self._restore()):
            whole = Unit(tuple(member for unit in units for member in unit.members), units[0].forks)
            ticket = Ticket(whole, flexible, settings.stable, self.planner.may_fork(whole.members[0]))
            ticket.wanted, ticket.is_guess = set(wanted), self._is_guess
            self._tickets.append(ticket)
            self._ticket_of |= dict.fromkeys((member.order for member in whole.members), ticket)
            for priority, is_canary in ((Priority.CANARY, True), (Priority.NORMAL, False)):
                if part := [unit for unit in units if (unit in canaries) == is_canary]:
                    submissions.append((ticket, part, priority))
        if submissions:
            from kernelkiln.engine.compiler import UnitCompiler
            from kernelkiln.engine.preloads import Preloads

            preloads = self.planner.preloads = self.planner.preloads or Preloads(self._workspace, engine.say_once)
            engine.emit(Queued(len(self._ticket_of)))
            engine.submit(UnitCompiler(self.planner, self._keeper, preloads, engine.say_once), submissions)

    def _canaries(self) -> set[Unit]:
        """Cheap units run first, so that a wrong architecture fails early."""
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
        """These items' objects, in their order. None if one has none."""
        found = [self._made.get(order) or self._kept.get(order) for order in sorted(set(orders))]
        return None if None in found else [ready for ready in found if ready]

    def has_kept(self, order: int) -> bool:
        """Whether the build folder had the item's object already."""
        return order in self._kept

    def has_settled(self, order: int) -> bool:
        """Whether an item has its object, or will get none."""
        return order not in self._ticket_of or self._ticket_of[order].has_settled(order)

    def wait(self, orders: Collection[int]) -> list[Ready] | None:
        """These items' objects, once they are compiled. None if one will have none."""
        pending = list(orders)

        def are_settled() -> bool:
            while pending and self.has_settled(pending[-1]):
                pending.pop()
            return not pending

        self._engine.wait_until(are_settled)
        return self.objects(orders)

    def want(self, order: int) -> None:
        if not self.has_settled(order):
            self._engine.want(self._ticket_of[order], order)

    def unwant(self, order: int) -> None:
        if not self.has_settled(order):
            self._engine.unwant(self._ticket_of[order], order)

    def withdraw(self) -> None:
        """Drop all but what is wanted."""
        self._engine.withdraw(self._tickets)

    def save_costs(self) -> None:
        """Save what was learned. Nothing of this build may be running."""
        for ticket in self._tickets:
            whole = sum(len(unit.members) for unit in ticket.compiled) == len(ticket.unit.members)
            if ticket.split_by_error and whole and not any(unit.forks for unit in ticket.compiled):
                self.planner.pricing.learn_cohorts(ticket.compiled, "they did not compile as one unit")
        if self._tickets:
            self.planner.pricing.save()

    def close(self) -> None:
        """Tidy the workspace up, after the engine has closed."""
        workspace = self._workspace
        self.save_costs()
        workspace.state.digests.save()
        shutil.rmtree(workspace.folders.scratch, ignore_errors=True)
        self._engine.close_cache(workspace.settings)

    def remove_unused(self, is_outdated: Callable[[Stored], bool]) -> None:
        """Remove the objects that this build does not use and that the caller has no further use for."""
        folders, current = self._workspace.folders, self.objects(item.order for item in self.plan.wanted)
        if current is None:
            return
        keep, in_use = {ready.stored.path for ready in current}, set()
        with contextlib.suppress(OSError):
            for stored in folders.all_stored():
                if stored.path not in keep and is_outdated(stored):
                    remove_stored(stored)
                    (folders.sources / stored.path.parent.name / f"{stored.path.stem}.cu").unlink(missing_ok=True)
                else:
                    in_use.add(stored.receipt.inputs)
            for path in folders.state.glob(Entry(BLOBS, "*").path):
                if path.name not in in_use:
                    path.unlink()

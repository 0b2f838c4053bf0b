"""Finding the items that need no compile."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from kernelkiln.cache.action_cache import MOST_CANDIDATES, Query
from kernelkiln.cache.inputs import Change, Naming
from kernelkiln.engine.keeping import receipt_of
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.action import Hit, Inputs, Result
from kernelkiln.model.items import Item, Recipe, Unit
from kernelkiln.model.plan import Ready, by_unit
from kernelkiln.model.receipt import Receipt, Stored
from kernelkiln.plan.cover import cover
from kernelkiln.state.receipts import is_untouched, read_receipts


class ExistingObjects:
    """What the build folder and the cache hold for a workspace, against the files as they were when it first looked.

    The absolute paths in `about_to_change` count as changed. `rejected` has, by each item's order, what has changed
    since its newest cached result. Those of the `unsuitable` orders were made in a way that a variable forbids.
    `outdated` has the keys of the sets of inputs that do not hold. Those that it is given are not looked at again.
    `__FILE__` is known not to name the `unnamed_roots`.
    """

    def __init__(
        self,
        workspace: Workspace,
        about_to_change: Collection[str] = (),
        outdated: Collection[str] = (),
        unnamed_roots: Collection[str] = (),
    ) -> None:
        self._workspace, self._about_to_change = workspace, about_to_change
        self._harmless = [(root, Naming.MACRO) for root in unnamed_roots]
        self._built: dict[str, dict[str, Stored]] = {}
        self._states = functools.cache(workspace.input_states)
        self._changes: dict[tuple[Recipe, str], Change | None] = {}
        self.rejected: dict[int, Change | None] = {}
        self.unsuitable: set[int] = set()
        self.outdated = set(outdated)

    def built(self, item: Item) -> Stored | None:
        """What the build folder held under its name. A run's starts empty, and only the cache counts for a shard."""
        if (arch := item.recipe.arch) not in self._built:
            is_unused, folders = self._workspace.stand_in or self._workspace.settings.shard, self._workspace.folders
            found = [] if is_unused else read_receipts(folders.objects(arch), folders.receipt_index(arch))
            self._built[arch] = {stored.receipt.name: stored for stored in found}
        return self._built[arch].get(item.name)

    def _first_change(self, recipe: Recipe, inputs: Inputs) -> Change | None:
        real = self._workspace.paths.real
        doomed = (
            name for name in inputs if self._about_to_change and os.path.normpath(real(name)) in self._about_to_change
        )
        changes = [*(Change(name, inputs[name]) for name in doomed), *self._states(recipe).changes(inputs)]
        changes = [change for change in changes if change.naming not in self._harmless]
        # A folder that has moved is the cause only if nothing else is.
        return min(changes, key=lambda change: change.naming is not None, default=None)

    def _change(self, recipe: Recipe, key: str, inputs: Callable[[], Inputs | None]) -> Change | None:
        if (recipe, key) not in self._changes:
            found = inputs()
            self._changes[recipe, key] = Change() if found is None else self._first_change(recipe, found)
        return self._changes[recipe, key]

    def input_change(self, recipe: Recipe, receipt: Receipt) -> Change | None:
        own_change = self._first_change(recipe, receipt.own_inputs) if receipt.own_inputs else None
        return own_change or self._change(
            recipe, receipt.inputs, lambda: self._workspace.input_sets.inputs(receipt.inputs)
        )

    def _suits_fuse(self, item: Item, unit_size: int, pieces: int) -> bool:
        settings = self._workspace.settings
        return unit_size <= min(settings.most_members, item.recipe.limit) and (pieces == 1 or settings.may_divide)

    def _in_build_folder(self, items: Iterable[Item]) -> Iterator[Ready]:
        for item in items:
            stored = self.built(item)
            is_its_own = stored and (stored.receipt.recipe, stored.receipt.members) == (
                item.recipe.key,
                {item.name: item.key},
            )
            if stored and is_its_own and not self.input_change(item.recipe, stored.receipt) and is_untouched(stored):
                yield Ready(item, stored)

    def _own_inputs(self, item: Item) -> Inputs:
        return self._workspace.own_inputs(item, self._states(item.recipe))

    def query(self, item: Item) -> Query:
        own_inputs = self._own_inputs(item)

        def holds(key: str, inputs: Inputs) -> bool:
            if key in self.outdated and (item.recipe, key) not in self._changes:
                return False
            change = self._first_change(item.recipe, own_inputs) or self._change(item.recipe, key, lambda: inputs)
            self.rejected.setdefault(item.order, change)
            self.outdated.update([key] if change else [])
            return not change

        def suits(result: Result) -> bool:
            if not (is_suitable := self._suits_fuse(item, result.notes["unit_size"], result.notes["pieces"])):
                self.unsuitable.add(item.order)
            return is_suitable

        return Query(self._workspace.action_of(item, own_inputs).digest, holds, suits)

    def _ready(self, item: Item, hit: Hit) -> Ready:
        stored = Stored(receipt_of(item, hit, self._own_inputs(item)), self._workspace.folders.receipt(item))
        return Ready(item, stored, hit)

    def in_cache(self, items: Sequence[Item], only_local: bool = False) -> list[Ready]:
        cache, queries = (
            self._workspace.cache,
            list(map(self.query, items)) if self._workspace.cache.store.folders else [],
        )
        hits = [next(cache.local_hits(query), None) for query in queries] if only_local else cache.find(queries)
        return [self._ready(item, hit) for item, hit in zip(items, hits, strict=False) if hit]

    def reusable(self, eligible: Sequence[Item], needed: Collection[int]) -> list[Ready]:
        """An object for each item that has one. The cache is asked only for those whose order is `needed`."""
        receipts = ((ready, ready.stored.receipt) for ready in self._in_build_folder(eligible))
        here = (ready for ready, receipt in receipts if self._suits_fuse(ready.item, receipt.unit_size, receipt.pieces))
        chosen = {ready.item.order: ready for ready in here}
        lacking = [item for item in eligible if item.order in needed and item.order not in chosen]
        chosen |= {ready.item.order: ready for ready in self.in_cache(lacking)}
        return [chosen[order] for order in sorted(chosen)]

    def in_whole_units(self, eligible: Sequence[Item], accept: Callable[[Unit], bool]) -> list[Ready]:
        """Only objects whose whole unit is there and accepted. Their bytes are then those of a fresh build."""

        def whole(entries: Iterable[Ready]) -> list[Ready]:
            distinct = {(ready.item.order, ready.stored.receipt.unit): ready for ready in entries}
            units = by_unit(distinct[key] for key in sorted(distinct))
            complete = (unit for unit in units if len(unit) == unit[0].stored.receipt.unit_size)
            accepted = [unit for unit in complete if accept(Unit(tuple(ready.item for ready in unit)))]
            return [ready for n in cover([[r.item.order for r in unit] for unit in accepted]) for ready in accepted[n]]

        here, cache = list(self._in_build_folder(eligible)), self._workspace.cache
        have = {ready.item.order for ready in whole(here)}
        queries = {item: self.query(item) for item in eligible if item.order not in have}
        cache.fetch(list(queries.values()), MOST_CANDIDATES)
        return whole([*(self._ready(item, hit) for item in queries for hit in cache.local_hits(queries[item])), *here])

"""Finding the items that need no compile."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Recipe, Unit
from kernelkiln.model.plan import Ready, by_unit
from kernelkiln.model.receipt import Receipt, Stored
from kernelkiln.plan.cover import cover
from kernelkiln.store.cache import Cache
from kernelkiln.store.inputs import HEADERS, LOCATION, Inputs
from kernelkiln.store.receipts import is_untouched, read_receipts
from kernelkiln.store.wishes import Wish


class Change(NamedTuple):
    """An input that is not as `recorded`, by its portable path. That is empty if the record itself is lost."""

    path: str = ""
    recorded: str = ""


class ExistingObjects:
    """What the build folder and the cache hold for a workspace, against the files as they were when it first looked.

    The absolute paths in `about_to_change` count as changed. `seen` has the cache's entries that it has judged.
    `rejected` has, by each item's order, a cached object of its recipe that will not do, and what changed since.
    """

    def __init__(self, workspace: Workspace, about_to_change: Collection[str] = ()) -> None:
        self._workspace, self._about_to_change = workspace, about_to_change
        self._built: dict[str, list[Stored]] = {}
        self._holds: dict[tuple[str, str], bool] = {}
        self._changes: dict[tuple[str, object], Change | None] = {}
        self.rejected: dict[int, tuple[Receipt, Change | None]] = {}
        self.seen: set[Path] = set()

    def built(self, arch: str) -> list[Stored]:
        """What the build folder held when it was first asked. A run's folder starts empty, and the run knows it."""
        if self._workspace.stand_in:
            return []
        if arch not in self._built:
            self._built[arch] = read_receipts(self._workspace.folders.objects(arch))
        return self._built[arch]

    def _is_as_recorded(self, path: str, recorded: str) -> bool:
        workspace = self._workspace
        if path == HEADERS:
            return True
        if path == LOCATION:
            return recorded == workspace.places.location or workspace.settings.paths == "any"
        if path.startswith(f"{LOCATION}/"):
            place = path.removeprefix(f"{LOCATION}/")
            return place in workspace.places.fleeting or recorded == workspace.places.location_of(place)
        if self._about_to_change and os.path.normpath(workspace.places.real(path)) in self._about_to_change:
            return False
        if (path, recorded) not in self._holds:
            self._holds[path, recorded] = workspace.digests.holds(path, recorded)
        return self._holds[path, recorded]

    def _first_change(self, inputs: Inputs) -> Change | None:
        return next((Change(*entry) for entry in inputs.items() if not self._is_as_recorded(*entry)), None)

    def _change(self, receipt: Receipt, inputs_of: Callable[[str], Inputs | None], source: object) -> Change | None:
        """`source` tells apart the places in which a set of inputs may be lost."""
        if (receipt.inputs, source) not in self._changes:
            inputs = inputs_of(receipt.inputs)
            change = Change() if inputs is None else self._first_change(inputs)
            self._changes[receipt.inputs, source] = change
        return self._first_change(receipt.own_inputs) or self._changes[receipt.inputs, source]

    def input_change(self, receipt: Receipt, cache: Cache | None = None) -> Change | None:
        return self._change(receipt, (cache or self._workspace).input_sets.get, cache)

    def _current(self, entries: Iterable[Stored], items: Sequence[Item], cache: Cache | None) -> Iterator[Ready]:
        """The entries that are these items' objects, as their files are now. The items have one recipe."""
        by_member = {(item.name, item.key): item for item in items}
        for entry in entries:
            members = list(entry.receipt.members.items())
            item = by_member.get(members[0]) if len(members) == 1 else None
            if item is None:
                continue
            change = self.input_change(entry.receipt, cache)
            if cache:
                self._note_candidate(item, entry.receipt, change)
            if not change and (cache or is_untouched(entry)):
                yield Ready(item, entry, bool(cache))

    def _note_candidate(self, item: Item, receipt: Receipt, change: Change | None) -> None:
        """The newest tells most about a miss."""
        if item.order not in self.rejected or receipt.mtime_ns > self.rejected[item.order][0].mtime_ns:
            self.rejected[item.order] = receipt, change

    def _by_recipe(self, items: Iterable[Item]) -> Iterator[tuple[list[Item], list[Stored]]]:
        """The items of each recipe, with what the build folder has for that recipe."""
        by_recipe: dict[Recipe, list[Item]] = defaultdict(list)
        for item in items:
            by_recipe[item.recipe].append(item)
        on_disk: dict[str, list[Stored]] = defaultdict(list)
        for arch in {recipe.arch for recipe in by_recipe}:
            for entry in self.built(arch):
                on_disk[entry.receipt.recipe].append(entry)
        return ((alike, on_disk[recipe.key]) for recipe, alike in by_recipe.items())

    def _in_cache(self, items: Sequence[Item], but: Collection[Path] = (), lists_anew: bool = False) -> Iterator[Ready]:
        members = [(item.name, item.key) for item in items]
        for cache in self._workspace.caches.readable if items else ():
            entries = [
                entry for entry in cache.entries(items[0].recipe.key, members, lists_anew) if entry.path not in but
            ]
            self.seen.update(entry.path for entry in entries)
            yield from self._current(entries, items, cache)

    def _fetch(self, items: Sequence[Item]) -> bool:
        """Bring what the remote store has for these into the cache. Returns whether anything came."""
        workspace, remote = self._workspace, self._workspace.caches.remote
        if not (remote and items):
            return False
        wishes = {workspace.wish_for(item): item for item in items}

        def will_do(wish: Wish, receipt: Receipt, inputs: Inputs) -> bool:
            change = self._change(receipt, lambda _: inputs, remote)
            self._note_candidate(wishes[wish], receipt, change)
            return self._suits_fuse(wishes[wish], receipt) and not change

        has_landed = remote.fetch(list(wishes), will_do)
        # A set of inputs that the cache had lost may be back.
        self._changes = {key: change for key, change in self._changes.items() if not change}
        return has_landed

    def _suits_fuse(self, item: Item, receipt: Receipt) -> bool:
        return receipt.unit_size <= min(self._workspace.settings.most_members, item.recipe.limit)

    def _suitable(self, entries: Iterable[Ready]) -> dict[int, Ready]:
        return {ready.item.order: ready for ready in entries if self._suits_fuse(ready.item, ready.stored.receipt)}

    def reusable(self, eligible: Sequence[Item], needed: Collection[int]) -> list[Ready]:
        """An object for each item that has one. The caches are asked only for those whose order is `needed`."""
        chosen: dict[int, Ready] = {}

        def lacking(items: Iterable[Item]) -> list[Item]:
            return [item for item in items if item.order in needed and item.order not in chosen]

        for items, on_disk in self._by_recipe(eligible):
            chosen |= self._suitable(self._current(on_disk, items, None))
            chosen |= self._suitable(self._in_cache(lacking(items)))
        if self._fetch(lacking(eligible)):
            for items, _ in self._by_recipe(lacking(eligible)):
                chosen |= self._suitable(self._in_cache(items))
        return [chosen[order] for order in sorted(chosen)]

    def new_in_cache(self, items: Sequence[Item], seen: Collection[Path], lists_anew: bool) -> list[Ready]:
        """What other builds have compiled since those entries were `seen`. The items have one recipe."""
        return list(self._suitable(self._in_cache(items, seen, lists_anew)).values())

    def in_whole_units(self, eligible: Sequence[Item], accept: Callable[[Unit], bool]) -> list[Ready]:
        """Only objects whose whole unit is there and accepted. Their bytes are then those of a fresh build."""

        def whole(entries: Iterable[Ready]) -> list[list[Ready]]:
            distinct = {(ready.item.order, ready.stored.receipt.unit): ready for ready in entries}
            units = by_unit(distinct[key] for key in sorted(distinct))
            complete = (unit for unit in units if len(unit) == unit[0].stored.receipt.unit_size)
            accepted = [unit for unit in complete if accept(Unit(tuple(ready.item for ready in unit)))]
            return [accepted[n] for n in cover([[ready.item.order for ready in unit] for unit in accepted])]

        chosen: list[Ready] = []
        for items, on_disk in self._by_recipe(eligible):
            here = list(self._current(on_disk, items, None))
            units = whole(here)
            if sum(map(len, units)) < len(items):
                units = whole([*self._in_cache(items), *here])
            have = {ready.item.order for unit in units for ready in unit}
            if self._fetch([item for item in items if item.order not in have]):
                units = whole([*self._in_cache(items), *here])
            chosen += [ready for unit in units for ready in unit]
        return chosen

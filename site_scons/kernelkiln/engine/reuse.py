"""Finding the items that need no compile, and saying why the rest do."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Recipe, Unit
from kernelkiln.model.plan import Ready, by_unit
from kernelkiln.model.receipt import Receipt, Stored
from kernelkiln.plan.cover import cover
from kernelkiln.store.inputs import ABSENT, CHANGED_MEANWHILE, HEADERS, LOCATION, Inputs
from kernelkiln.store.receipts import is_untouched, read_receipts

NEVER_BUILT = "it is not built yet"


class ExistingObjects:
    """What the build folder and the cache hold for a workspace, against the files as they were when it first looked.

    The absolute paths in `about_to_change` count as changed.
    """

    def __init__(self, workspace: Workspace, about_to_change: Collection[str] = ()) -> None:
        self._workspace, self._about_to_change = workspace, about_to_change
        self._built: dict[str, list[Stored]] = {}
        self._holds: dict[tuple[str, str], bool] = {}
        self._changes: dict[tuple[str, bool], str | None] = {}
        self._holders: dict[str, dict[str, Stored]] = {}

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
        if self._about_to_change and os.path.normpath(workspace.places.real(path)) in self._about_to_change:
            return False
        if (path, recorded) not in self._holds:
            self._holds[path, recorded] = workspace.digests.holds(path, recorded)
        return self._holds[path, recorded]

    def _first_change(self, inputs: Inputs) -> str | None:
        for path, recorded in inputs.items():
            if not self._is_as_recorded(path, recorded):
                endings = {ABSENT: "appeared", CHANGED_MEANWHILE: "changed during its last compile"}
                return "its folder changed" if path == LOCATION else f"{path} {endings.get(recorded, 'changed')}"
        return None

    def input_change(self, receipt: Receipt, cached: bool = False) -> str | None:
        if (receipt.inputs, cached) not in self._changes:
            cache = self._workspace.cache
            inputs = (cache.input_sets if cached and cache else self._workspace.input_sets).get(receipt.inputs)
            change = "its record of headers is lost" if inputs is None else self._first_change(inputs)
            self._changes[receipt.inputs, cached] = change
        return self._first_change(receipt.own_inputs) or self._changes[receipt.inputs, cached]

    def _current(self, entries: Iterable[Stored], items: Sequence[Item], cached: bool) -> Iterator[Ready]:
        """The entries that are these items' objects, as their files are now. The items have one recipe."""
        by_member = {(item.name, item.key): item for item in items}
        for entry in entries:
            members = list(entry.receipt.members.items())
            item = by_member.get(members[0]) if len(members) == 1 else None
            if item and not self.input_change(entry.receipt, cached) and (cached or is_untouched(entry)):
                yield Ready(item, entry, cached)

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

    def _in_cache(self, items: Sequence[Item]) -> Iterator[Ready]:
        cache = self._workspace.cache
        members = [(item.name, item.key) for item in items]
        return self._current(cache.entries(items[0].recipe.key, members) if cache and items else (), items, True)

    def _suits_fuse(self, ready: Ready) -> bool:
        return ready.stored.receipt.unit_size <= min(self._workspace.settings.most_members, ready.item.recipe.limit)

    def reusable(self, eligible: Sequence[Item], needed: Collection[int]) -> list[Ready]:
        """An object for each item that has one. The cache is asked only for those whose order is `needed`."""
        chosen: dict[int, Ready] = {}
        for items, on_disk in self._by_recipe(eligible):
            chosen |= {r.item.order: r for r in filter(self._suits_fuse, self._current(on_disk, items, False))}
            lacking = [item for item in items if item.order in needed and item.order not in chosen]
            chosen |= {r.item.order: r for r in filter(self._suits_fuse, self._in_cache(lacking))}
        return [chosen[order] for order in sorted(chosen)]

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
            here = list(self._current(on_disk, items, False))
            units = whole(here)
            if sum(map(len, units)) < len(items):
                units = whole([*self._in_cache(items), *here])
            chosen += [ready for unit in units for ready in unit]
        return chosen

    def _holder(self, item: Item) -> Stored | None:
        """The newest object in the build folder that holds an item of this name."""
        arch = item.recipe.arch
        if arch not in self._holders:
            entries = sorted(self.built(arch), key=lambda entry: entry.receipt.mtime_ns)
            self._holders[arch] = {name: entry for entry in entries for name in entry.receipt.members}
        return self._holders[arch].get(item.name)

    def why_not(self, item: Item) -> str:
        """Why the newest object that holds this item will not do."""
        entry = self._holder(item)
        if entry is None:
            return NEVER_BUILT
        for part, value in item.recipe.parts.items():
            if entry.receipt.parts.get(part) != value:
                return f"{part} changed"
        if entry.receipt.members[item.name] != item.key:
            return f"{item.source or 'its generated code'} changed"
        if change := self.input_change(entry.receipt):
            return change
        if not is_untouched(entry):
            return "its object is missing or was changed"
        if len(entry.receipt.members) > 1:
            return "an earlier release gave it no object of its own"
        return "the unit that it was cut from does not suit fuse="

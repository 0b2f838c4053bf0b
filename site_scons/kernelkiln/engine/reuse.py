"""Finding the units that need no compile, and saying why the rest do."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Recipe, Unit
from kernelkiln.plan.cover import cover
from kernelkiln.store.inputs import ABSENT, CHANGED_MEANWHILE, LOCATION, Inputs
from kernelkiln.store.receipts import Receipt, Stored, read_receipts

NEVER_BUILT = "it is not built yet"


@dataclass(frozen=True)
class Ready:
    """A unit whose object exists, in the build folder or in the cache."""

    unit: Unit
    stored: Stored
    cached: bool = False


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
        """What the build folder held when it was first asked."""
        if arch not in self._built:
            self._built[arch] = read_receipts(self._workspace.folders.objects(arch))
        return self._built[arch]

    def _is_as_recorded(self, path: str, recorded: str) -> bool:
        workspace = self._workspace
        if path == LOCATION:
            return recorded == workspace.places.location or workspace.settings.paths == "any"
        if self._about_to_change and os.path.normpath(workspace.places.real(path)) in self._about_to_change:
            return False
        if (path, recorded) not in self._holds:
            self._holds[path, recorded] = workspace.digests.holds(path, recorded)
        return self._holds[path, recorded]

    def first_change(self, inputs: Inputs) -> str | None:
        for path, recorded in inputs.items():
            if not self._is_as_recorded(path, recorded):
                endings = {ABSENT: "appeared", CHANGED_MEANWHILE: "changed during its last compile"}
                return "its folder changed" if path == LOCATION else f"{path} {endings.get(recorded, 'changed')}"
        return None

    def _input_change(self, receipt: Receipt, cached: bool) -> str | None:
        if (receipt.inputs, cached) not in self._changes:
            cache = self._workspace.cache
            inputs = (cache.input_sets if cached and cache else self._workspace.input_sets).get(receipt.inputs)
            change = "its record of headers is lost" if inputs is None else self.first_change(inputs)
            self._changes[receipt.inputs, cached] = change
        return self._changes[receipt.inputs, cached]

    def _usable(self, entries: Iterable[Stored], by_name: dict[str, Item], cached: bool) -> list[Ready]:
        found = []
        for entry in entries:
            members = [
                member
                for name, key in entry.receipt.members.items()
                if (member := by_name.get(name)) and member.key == key
            ]
            whole = members and len(members) == len(entry.receipt.members)
            if whole and not self._input_change(entry.receipt, cached) and (cached or entry.object_is_untouched()):
                found.append(Ready(Unit(tuple(members)), entry, cached))
        return found

    def reusable(
        self, eligible: Sequence[Item], needed: Collection[int], accept: Callable[[Unit], bool]
    ) -> list[Ready]:
        """Disjoint units of `eligible` items. The cache is asked only for those whose order is `needed`."""
        by_recipe: dict[Recipe, dict[str, Item]] = defaultdict(dict)
        for item in eligible:
            by_recipe[item.recipe][item.name] = item
        on_disk: dict[str, list[Stored]] = defaultdict(list)
        for arch in {recipe.arch for recipe in by_recipe}:
            for entry in self.built(arch):
                on_disk[entry.receipt.recipe].append(entry)

        chosen, cache = [], self._workspace.cache
        for recipe, by_name in by_recipe.items():
            key = recipe.key
            candidates = [ready for ready in self._usable(on_disk[key], by_name, False) if accept(ready.unit)]
            best = _disjoint(candidates)
            have = {member.order for ready in best for member in ready.unit.members}
            if cache and any(i.order in needed and i.order not in have for i in by_name.values()):
                here = {ready.stored.receipt.identity for ready in candidates}
                entries = [entry for entry in cache.entries(key) if entry.receipt.identity not in here]
                offers = [ready for ready in self._usable(entries, by_name, True) if accept(ready.unit)]
                offers = [ready for ready in offers if any(member.order in needed for member in ready.unit.members)]
                best = _disjoint(candidates + offers) if offers else best
            chosen += best
        return chosen

    def _holder(self, item: Item) -> Stored | None:
        """The newest object in the build folder that holds an item of this name."""
        arch = item.recipe.arch
        if arch not in self._holders:
            entries = sorted(self.built(arch), key=lambda entry: entry.receipt.mtime_ns)
            self._holders[arch] = {name: entry for entry in entries for name in entry.receipt.members}
        return self._holders[arch].get(item.name)

    def was_edited(self, item: Item) -> bool:
        """Whether its own code is not what was last compiled here."""
        entry = self._holder(item)
        if entry is None or entry.receipt.members[item.name] != item.key:
            return entry is not None
        path = self._workspace.places.portable(item.source) if item.source else ""
        recorded = (self._workspace.input_sets.get(entry.receipt.inputs) or {}).get(path)
        return recorded is not None and not self._is_as_recorded(path, recorded)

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
        if change := self._input_change(entry.receipt, False):
            return change
        if not entry.object_is_untouched():
            return "its object is missing or was changed"
        return "its unit holds an instance that changed or is not wanted, or does not suit fuse="


def _disjoint(candidates: Sequence[Ready]) -> list[Ready]:
    return [candidates[i] for i in cover([[member.order for member in ready.unit.members] for ready in candidates])]

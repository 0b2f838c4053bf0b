"""Why an item is compiled: what differs from its last compile."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence

from kernelkiln.base.quantities import some
from kernelkiln.engine.reuse import Change, ExistingObjects
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Recipe
from kernelkiln.model.plan import Reason
from kernelkiln.model.receipt import Stored
from kernelkiln.store.history import Described, History, Last
from kernelkiln.store.inputs import ABSENT, CHANGED_MEANWHILE, LOCATION
from kernelkiln.store.receipts import is_untouched

NEVER_BUILT = Reason("it is not built yet")
TRACED = Reason("time_trace=1 asks for a compile")
DAMAGED = Reason("the cache's copy is damaged or gone")
_OTHER_FUSING = Reason("the unit that it was cut from does not suit fuse=")
_ENDINGS = {ABSENT: "appeared", CHANGED_MEANWHILE: "changed during its last compile"}
MOST_WORD_CHARACTERS = 200


def difference(before: Sequence[str], after: Sequence[str]) -> str:
    """Between two lists of flags or the like. Empty if they are the same."""

    def only_in(words: Sequence[str], others: Sequence[str]) -> str:
        return some([word[:MOST_WORD_CHARACTERS] for word in Counter(words) - Counter(others)])

    gone, new = only_in(before, after), only_in(after, before)
    if gone and new:
        return f"{gone} became {new}"
    if gone or new:
        return f"{gone} went" if gone else f"{new} came"
    moved = next((word for word, other in zip(after, before, strict=True) if word != other), "")
    return moved and f"{moved} stands earlier"


def _recipe_change(recipe: Recipe, parts: Mapping[str, str], described: Described | None) -> Reason | None:
    for part in {**recipe.parts, **parts}:
        if parts.get(part) != recipe.parts.get(part):
            before = described.spelled_parts.get(part) if described else None
            detail = "" if before is None else difference(before, recipe.spelled_parts.get(part, []))
            return Reason(f"{part} changed", detail and f"{part} changed: {detail}")
    return None


class Reasons:
    """For the items that `existing` has no object for."""

    def __init__(self, workspace: Workspace, existing: ExistingObjects) -> None:
        self._workspace, self._existing = workspace, existing
        self._holders: dict[str, dict[str, Stored]] = {}

    def _of_input(self, item: Item, change: Change) -> Reason:
        places = self._workspace.places
        if not change.path:
            return Reason("its record of headers is lost")
        if change.path.startswith(LOCATION):
            folder = places.folders.get(change.path.removeprefix(f"{LOCATION}/"), self._workspace.root)
            advice = "; paths=any allows that" if self._workspace.stand_in else ""
            return Reason(
                "its folder changed", f"its folder changed to {folder}, and its object names the old one{advice}"
            )
        ending = _ENDINGS.get(change.recorded, "changed")
        if ending == "changed" and not os.path.exists(places.real(change.path)):
            ending = "is gone"
        what = "its source" if item.source and change.path == places.portable(item.source) else "a header"
        return Reason(f"{what} {ending}", f"{places.argument(change.path)} {ending}")

    def _holder(self, item: Item) -> Stored | None:
        """The newest object in the build folder that holds an item of this name."""
        arch = item.recipe.arch
        if arch not in self._holders:
            entries = sorted(self._existing.built(arch), key=lambda entry: entry.receipt.mtime_ns)
            self._holders[arch] = {name: entry for entry in entries for name in entry.receipt.members}
        return self._holders[arch].get(item.name)

    def _against_the_built(self, item: Item, entry: Stored) -> Reason:
        receipt = entry.receipt
        if reason := _recipe_change(item.recipe, receipt.parts, self._workspace.history.recipe(receipt.recipe)):
            return reason
        if receipt.members[item.name] != item.key:
            return Reason("its source changed", f"{item.source or 'its generated code'} changed")
        if change := self._existing.input_change(receipt):
            return self._of_input(item, change)
        if not is_untouched(entry):
            return Reason("its object is missing or was changed")
        if len(receipt.members) > 1:
            return Reason("an earlier release gave it no object of its own")
        return _OTHER_FUSING

    def _against_the_last(self, item: Item, last: Last, history: History) -> Reason:
        described, source = history.recipe(last.recipe), self._workspace.source_of(item)
        if reason := described and _recipe_change(item.recipe, described.parts, described):
            return reason
        if last.source != source:
            return Reason("its path changed", f"its path changed: {last.source} became {source}")
        if last.not_cached:
            return Reason("it was not cached", f"it was not cached: {last.not_cached}")
        return Reason("the cache has no object for it any more")

    def _under_run(self, item: Item) -> Reason:
        workspace = self._workspace
        if not (workspace.caches.readable or workspace.caches.remote):
            return Reason("the cache is off")
        if last := workspace.history.file(workspace.source_of(item)):
            return self._against_the_last(item, last, workspace.history)
        for cache in workspace.caches.readable:
            if last := cache.history.file(workspace.name_in_cache(item)):
                return self._against_the_last(item, last, cache.history)
        return NEVER_BUILT

    def of(self, item: Item) -> Reason:
        if entry := self._holder(item):
            return self._against_the_built(item, entry)
        if item.order in self._existing.rejected:
            change = self._existing.rejected[item.order][1]
            return self._of_input(item, change) if change else _OTHER_FUSING
        return self._under_run(item) if self._workspace.stand_in else NEVER_BUILT

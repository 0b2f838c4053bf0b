"""Why an item is compiled: what differs from its last compile."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence

from kernelkiln.base.quantities import some
from kernelkiln.cache.digests import CHANGED_MEANWHILE
from kernelkiln.cache.inputs import ABSENT, EQUAL_FILES, Change, Naming
from kernelkiln.compilers.gcc.host import NVCC_FLAG_VARIABLES
from kernelkiln.engine.recipes import FLAGS_PART
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Recipe
from kernelkiln.model.plan import Reason
from kernelkiln.model.receipt import Stored
from kernelkiln.state.history import Described, History, Last
from kernelkiln.state.receipts import is_untouched

NEVER_BUILT = Reason("it is not built yet")
TRACED = Reason("time_trace=1 asks for a compile")
DAMAGED = Reason("the cache's copy is damaged or gone")
_OTHER_FUSING = Reason("it was fused in a way that fuse= no longer allows")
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
        return f"{gone} is no longer given" if gone else f"{new} is new"
    moved = next((word for word, other in zip(after, before, strict=True) if word != other), "")
    return moved and f"{moved} has moved forward"


def _variable_change(recipe: Recipe, described: Described) -> str:
    for name in NVCC_FLAG_VARIABLES:
        if (now := recipe.spelled_parts.get(name)) != described.spelled_parts.get(name):
            return f"{name} is now set to {now[0][:MOST_WORD_CHARACTERS]}" if now else f"{name} is no longer set"
    return ""


def _recipe_change(recipe: Recipe, parts: Mapping[str, str], described: Described | None) -> Reason | None:
    for part in {**recipe.parts, **parts}:
        if parts.get(part) != recipe.parts.get(part):
            before = described.spelled_parts.get(part) if described else None
            detail = "" if before is None else difference(before, recipe.spelled_parts.get(part, []))
            detail = (described and part == FLAGS_PART and _variable_change(recipe, described)) or detail
            return Reason(f"{part} changed", detail and f"{part} changed: {detail}")
    return None


class Reasons:
    """For the items that `existing` has no object for."""

    def __init__(self, workspace: Workspace, existing: ExistingObjects) -> None:
        self._workspace, self._existing = workspace, existing

    def _of_moved_folder(self, root: str, how: Naming) -> Reason:
        folder = self._workspace.paths.roots.get(root, self._workspace.root)
        if how is Naming.TEXT:
            return Reason(
                "its folder changed", f"its folder changed to {folder}, and a flag or a file contains the old path"
            )
        advice = "; paths=any would hit" if self._workspace.stand_in else ""
        return Reason(
            "its folder changed", f"its folder changed to {folder}, and its object may name the old one{advice}"
        )

    def _of_input(self, item: Item, change: Change) -> Reason:
        paths, (name, recorded) = self._workspace.paths, change
        if not name:
            return Reason("its record of headers is lost")
        if change.naming:
            return self._of_moved_folder(*change.naming)
        if name.startswith(EQUAL_FILES):
            return Reason("the dates of equal headers changed")
        if name.startswith("$"):
            variable, _, file = name[1:].partition("/")
            detail = f"{variable} leads to another {file}" if file else f"{variable} changed"
            return Reason("the compiler's environment changed", detail)
        ending = _ENDINGS.get(recorded, "changed")
        if ending == "changed" and not os.path.exists(paths.real(name)):
            ending = "is gone"
        what = "its source" if item.source and name == paths.portable(item.argument) else "a header"
        what = "a program" if os.path.isfile(paths.real(name)) and os.access(paths.real(name), os.X_OK) else what
        return Reason(f"{what} {ending}", f"{os.path.normpath(paths.argument(name))} {ending}")

    def _against_the_built(self, item: Item, entry: Stored) -> Reason:
        receipt = entry.receipt
        if reason := _recipe_change(item.recipe, receipt.parts, self._workspace.state.history.recipe(receipt.recipe)):
            return reason
        if receipt.members[item.name] != item.key:
            return Reason("its source changed", f"{item.source or 'its generated code'} changed")
        if change := self._existing.input_change(item.recipe, receipt):
            return self._of_input(item, change)
        if not is_untouched(entry):
            return Reason("its object is missing or was changed")
        return _OTHER_FUSING

    def _against_the_last(self, item: Item, last: Last, history: History) -> Reason:
        described, source = history.recipe(last.recipe), self._workspace.source_of(item)
        if reason := described and _recipe_change(item.recipe, described.parts, described):
            return reason
        if last.source != source:
            return Reason("its path changed", f"its path changed: {last.source} became {source}")
        if last.state != self._state_of(item):
            return Reason(
                "its source changed",
                f"{self._workspace.paths.argument(self._workspace.paths.portable(item.source))} changed",
            )
        if last.not_cached:
            return Reason("it was not cached", f"it was not cached: {last.not_cached}")
        return Reason("the cache has no object for it any more")

    def _state_of(self, item: Item) -> str:
        return "".join(self._workspace.own_inputs(item, self._workspace.input_states(item.recipe)).values())

    def _under_run(self, item: Item) -> Reason:
        workspace = self._workspace
        if not workspace.cache.store.folders:
            return Reason("the cache is off")
        if last := workspace.state.history.file(workspace.source_of(item)):
            return self._against_the_last(item, last, workspace.state.history)
        if last := workspace.cache.history.file((os.path.basename(item.source), self._state_of(item))):
            return self._against_the_last(item, last, workspace.cache.history)
        return NEVER_BUILT

    def of(self, item: Item) -> Reason:
        if entry := self._existing.built(item):
            return self._against_the_built(item, entry)
        if item.order in self._existing.rejected:
            if change := self._existing.rejected[item.order]:
                return self._of_input(item, change)
            return _OTHER_FUSING if item.order in self._existing.unsuitable else DAMAGED
        return self._under_run(item) if self._workspace.stand_in else NEVER_BUILT

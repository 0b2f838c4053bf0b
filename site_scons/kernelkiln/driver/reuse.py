"""Finding the units that need no compile, and saying why the rest do."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from kernelkiln.driver.context import Context
from kernelkiln.driver.recipes import Commands
from kernelkiln.execute.inputs import CHANGED_MEANWHILE, Digests
from kernelkiln.execute.receipts import InputSets, Receipt, Stored, read_receipts
from kernelkiln.plan.cover import cover
from kernelkiln.plan.model import Instance, Recipe, Unit

NEVER_BUILT = "it is not built yet"


@dataclass(frozen=True)
class Ready:
    """A unit whose object exists, in the build folder or in the cache."""

    unit: Unit
    stored: Stored
    cached: bool = False


class Stock:
    def __init__(self, context: Context, commands: Commands) -> None:
        self._context, self._commands = context, commands
        self.digests = Digests(context.places, context.layout.state / "files.json")
        self.input_sets = InputSets(context.layout.state / "inputs")
        self._built: dict[str, list[Stored]] = {}
        self._changes: dict[tuple[str, bool], str | None] = {}
        self._holders: dict[str, dict[str, Stored]] = {}

    def built(self, arch: str) -> list[Stored]:
        """What the build folder held when it was first asked."""
        if arch not in self._built:
            self._built[arch] = read_receipts(self._context.layout.objects(arch))
        return self._built[arch]

    def _input_change(self, receipt: Receipt, cached: bool) -> str | None:
        if (receipt.inputs, cached) not in self._changes:
            cache = self._context.cache
            inputs = (cache.input_sets if cached and cache else self.input_sets).get(receipt.inputs)
            if inputs is None:
                change: str | None = "its record of headers is lost"
            elif path := self.digests.first_change(inputs):
                change = f"{path} changed" + " during its last compile" * (inputs[path] == CHANGED_MEANWHILE)
            else:
                change = None
            self._changes[receipt.inputs, cached] = change
        return self._changes[receipt.inputs, cached]

    def _usable(self, entries: Iterable[Stored], by_name: dict[str, Instance], cached: bool) -> list[Ready]:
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
        self, eligible: Sequence[Instance], needed: Collection[int], accept: Callable[[Unit], bool]
    ) -> list[Ready]:
        """Disjoint units of `eligible` instances. The cache is asked only for those whose order is `needed`."""
        by_recipe: dict[Recipe, dict[str, Instance]] = defaultdict(dict)
        for instance in eligible:
            by_recipe[instance.recipe][instance.name] = instance
        on_disk: dict[str, list[Stored]] = defaultdict(list)
        for arch in {recipe.arch for recipe in by_recipe}:
            for entry in self.built(arch):
                on_disk[entry.receipt.recipe].append(entry)

        chosen, cache = [], self._context.cache
        for recipe, by_name in by_recipe.items():
            key = self._commands[recipe].key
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

    def why_not(self, instance: Instance) -> str:
        """Why the newest object that holds this instance will not do."""
        arch = instance.recipe.arch
        if arch not in self._holders:
            entries = sorted(self.built(arch), key=lambda entry: entry.receipt.mtime_ns)
            self._holders[arch] = {name: entry for entry in entries for name in entry.receipt.members}
        entry = self._holders[arch].get(instance.name)
        if entry is None:
            return NEVER_BUILT
        for part, value in self._commands[instance.recipe].parts.items():
            if entry.receipt.parts.get(part) != value:
                return f"{part} changed"
        if entry.receipt.members[instance.name] != instance.key:
            return f"{instance.source or 'its generated code'} changed"
        if change := self._input_change(entry.receipt, False):
            return change
        if not entry.object_is_untouched():
            return "its object is missing or was changed"
        return "its unit holds an instance that changed or is not wanted, or does not suit fuse="


def _disjoint(candidates: Sequence[Ready]) -> list[Ready]:
    return [candidates[i] for i in cover([[member.order for member in ready.unit.members] for ready in candidates])]

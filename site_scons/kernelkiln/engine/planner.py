"""From items to the work of one build: what is kept, what the cache has, and the units to compile."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.nvcc.time_trace import FIRST_TOOLKIT
from kernelkiln.engine.includes import Includes
from kernelkiln.engine.pricing import Pricing
from kernelkiln.engine.reasons import TRACED, Reasons
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Recipe, Unit
from kernelkiln.model.plan import FOUND_EARLIER, PREVENTS_FUSING, Demand, Forecast, Plan, Reason
from kernelkiln.plan import shard
from kernelkiln.plan.admission import Capacity, forecast
from kernelkiln.plan.costs import COSTLY_SECONDS, COSTLY_WEIGHTS, stable_pieces
from kernelkiln.plan.pack import STABLE_UNIT_INSTANCES, Group, pack, pack_fixed
from kernelkiln.settings import UNLIMITED

if TYPE_CHECKING:
    from kernelkiln.engine.preloads import Preloads

LONG_OWN_RATIO = 1


class Planner:
    """Plans the items of one workspace for a machine."""

    def __init__(self, workspace: Workspace, capacity: Capacity) -> None:
        self.workspace, self.capacity = workspace, capacity
        self.includes = Includes(workspace)
        # Its builds share these. The first that compiles anything makes them.
        self.preloads: Preloads | None = None
        # The keys of the cache's sets of inputs that its plans have found not to hold.
        self.outdated: set[str] = set()

    @cached_property
    def pricing(self) -> Pricing:
        return Pricing(self.workspace, self.includes)

    def _groups(self, items: Iterable[Item], pricing: Pricing) -> list[Group]:
        alike: dict[object, list[Item]] = defaultdict(list)
        for item in items:
            alike[self.includes.likeness(item), pricing.cohort(item)].append(item)
        return [Group.of(Unit(tuple(members)), pricing.of_unit) for members in alike.values()]

    def may_fork(self, item: Item) -> bool:
        settings = self.workspace.settings
        is_allowed = settings.most_members > 1 and not settings.stable and not settings.time_trace
        return is_allowed and item.recipe.kind.is_cuda and not item.recipe.runs_whole

    def _start(self, item: Item) -> object:
        """Equal for items that begin alike. None if forking gains too little.

        Other libraries than PyTorch cost little to parse, so their files fork only in place of fusing.
        """
        may_not_fuse = item.recipe.would_fuse and (item.recipe.against_cutting or self.pricing.cohort(item))
        return self.includes.pytorch_start(item) or (self.includes.survey(item).weight if may_not_fuse else None)

    def why_not_lazy(self, item: Item) -> str:
        """Under `lazy=`, why a CUDA file's kernels are compiled now. Shards must agree, so they go by the sources."""
        if item.recipe.against_deferring or self.workspace.settings.lazy == "all":
            return item.recipe.against_deferring
        seconds = self.pricing.kernel_seconds(item, by_sources_alone=bool(self.workspace.settings.shard))
        is_costly = self.includes.survey(item).weight in COSTLY_WEIGHTS or seconds >= COSTLY_SECONDS
        return "" if is_costly else "its kernels are cheap; lazy=all defers those too"

    def traces(self, recipe: Recipe) -> bool:
        """Whether its items are compiled anew, with nvcc's time trace."""
        workspace = self.workspace
        return workspace.settings.time_trace and not recipe.runs_whole and workspace.toolkit.version >= FIRST_TOOLKIT

    def why_alone(self, item: Item, had_company: bool) -> Reason:
        """Why a CUDA file is fused with no other. If it `had_company`, its group had other items to compile."""
        if self.workspace.settings.most_members == 1:
            return Reason("fuse=off")
        if item.recipe.phase != "-c":
            return Reason(f"only objects are fused, and it is compiled with {item.recipe.phase}")
        if flag := item.recipe.against_cutting:
            return Reason(f"{flag} {PREVENTS_FUSING}")
        if item.recipe.limit == 1:
            return Reason("it is a whole program" if self.workspace.stand_in else "its manifest does not let it fuse")
        if had_company:
            return Reason("compiling it alone is faster")
        if self.includes.prologue(item) is None:
            return Reason("it includes nothing, or includes something after its own code")
        if self.pricing.cohort(item):
            why = self.pricing.why_in_cohort(item)
            return Reason(FOUND_EARLIER, why and f"{FOUND_EARLIER}: {why}")
        return Reason("no other file to compile has its flags, folder and includes")

    def _with_forks(self, groups: Iterable[Group]) -> list[Group]:
        """Files that are fused with no other, and begin alike, become groups that fork.

        One that is mostly its own work gains little, and must not wait for the others to be preprocessed.
        """
        others, alike = [], defaultdict(list)
        for group in groups:
            first = group.members[0]
            is_long = group.cost.instance_seconds > group.cost.fixed_seconds * LONG_OWN_RATIO
            if len(group.members) == 1 and not is_long and self.may_fork(first) and (start := self._start(first)):
                alike[first.recipe, start].append(first)
            else:
                others.append(group)
        wholes = (Unit(tuple(members), forks=len(members) > 1) for members in alike.values())
        return others + [Group.of(whole, self.pricing.of_unit) for whole in wholes]

    def from_sources_alone(self, items: Iterable[Item], generated: Collection[str] = ()) -> list[Group]:
        """Groups that are the same on every machine. The `generated` files may be there on only some."""
        includes = Includes(self.workspace, hidden=generated) if generated else self.includes
        return self._groups(items, Pricing(self.workspace, includes, committed_only=True))

    def stable_pieces(self, unit: Unit) -> int:
        """As many as its sources suggest."""
        return stable_pieces([self.pricing.guess(member) for member in unit.members])

    def _pack(self, groups: Sequence[Group], capacity: Capacity) -> list[Unit]:
        most = self.workspace.settings.most_members
        return pack(groups, capacity) if most == UNLIMITED else pack_fixed(groups, most, capacity)

    def demand(self, unit: Unit) -> Demand:
        return self.pricing.of_unit(unit).demand(len(unit.members))

    def forecast(self, items: Sequence[Item], capacity: Capacity) -> Forecast:
        """How these would build on another machine."""
        units = self._pack(self._with_forks(self._groups(items, self.pricing)), capacity)
        return forecast(Counter(map(self.demand, units)).items(), capacity)

    def share(self, items: Sequence[Item]) -> list[Item]:
        """The items of the shard that the settings name."""
        settings = self.workspace.settings
        assert settings.shard
        if not settings.keeps_objects:
            raise KilnError("shard= compiles into the cache, which is off or read-only; add cache=FOLDER")
        groups, (number, shards) = self.from_sources_alone(items), settings.shard
        if settings.stable:
            units = pack_fixed(groups, STABLE_UNIT_INSTANCES, None)
            return [member for unit in units[number - 1 :: shards] for member in unit.members]
        return shard.divide(groups, shards)[number - 1]

    def plan(
        self,
        items: Sequence[Item],
        needed: Collection[int] | None = None,
        about_to_change: Collection[str] = (),
    ) -> Plan:
        """With `needed`, only the items of those orders are compiled, and the others are kept if they are current."""
        settings, existing = self.workspace.settings, ExistingObjects(self.workspace, about_to_change)
        stable = None
        if settings.stable and needed is None:
            stable = pack_fixed(self.from_sources_alone(items), STABLE_UNIT_INSTANCES, None)
        needed = {item.order for item in items} if needed is None else needed
        ready = existing.in_whole_units(items, self._one_of(stable)) if stable else existing.reusable(items, needed)
        ready = [entry for entry in ready if not (entry.item.order in needed and self.traces(entry.item.recipe))]
        self.outdated |= existing.outdated
        have = {entry.item.order for entry in ready}
        missing = [item for item in items if item.order in needed and item.order not in have]
        by_group: dict[int, list[Unit]] = defaultdict(list)
        alike = self._groups(missing, self.pricing) if missing else []
        if stable is not None:
            for number, unit in enumerate(stable):
                if rest := tuple(member for member in unit.members if member.order not in have):
                    by_group[number].append(Unit(rest))
        elif missing:
            groups = self._with_forks(alike)
            numbers = {member.order: number for number, group in enumerate(groups) for member in group.members}
            for unit in self._pack(groups, self.capacity):
                by_group[numbers[unit.members[0].order]].append(unit)
        demands = {unit: self.demand(unit) for units in by_group.values() for unit in units}
        reasons = Reasons(self.workspace, existing)
        return Plan(
            wanted=tuple(item for item in items if item.order in needed or item.order in have),
            ready=tuple(ready),
            groups=tuple(map(tuple, by_group.values())),
            demands=demands,
            reasons={item.order: TRACED if self.traces(item.recipe) else reasons.of(item) for item in missing},
            guessed=frozenset(unit for unit in demands if not self.pricing.of_unit(unit).measured),
            forecast=forecast(Counter(demands.values()).items(), self.capacity),
            fusable=frozenset(item.order for group in alike if group.members[1:] for item in group.members),
        )

    def _one_of(self, units: Iterable[Unit]) -> Callable[[Unit], bool]:
        """Accepts these units, or the parts that one is known to fall into because its members clash."""
        labels = {(unit.recipe, unit.label) for unit in units}
        return lambda unit: (unit.recipe, unit.label) in labels or self.pricing.is_cohort(unit)

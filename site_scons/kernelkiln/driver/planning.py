"""From a context to the work of one build: what is kept, what the cache has, and the units to compile."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import count, some
from kernelkiln.driver.context import Context
from kernelkiln.driver.includes import Includes
from kernelkiln.driver.pricing import Pricing
from kernelkiln.driver.recipes import Commands
from kernelkiln.driver.reuse import Ready, Stock
from kernelkiln.driver.room import Room, find_room
from kernelkiln.execute.limits import Machine
from kernelkiln.manifest.usage import read_usage
from kernelkiln.plan import shard
from kernelkiln.plan.admission import Capacity, Forecast, forecast
from kernelkiln.plan.costs import Demand
from kernelkiln.plan.expand import instance_name
from kernelkiln.plan.model import Instance, Unit
from kernelkiln.plan.pack import STABLE_UNIT_INSTANCES, Group, pack, pack_fixed
from kernelkiln.plan.select import select


@dataclass(frozen=True)
class Plan:
    """`wanted` is what the libraries will hold. It is `partial` when that is less than the variables select."""

    planner: "Planner"
    wanted: tuple[Instance, ...]
    ready: tuple[Ready, ...]
    units: tuple[Unit, ...]
    partial: bool
    notes: tuple[str, ...]

    @property
    def context(self) -> Context:
        return self.planner.context

    def demand(self, unit: Unit) -> Demand:
        return self.planner.pricing.of_unit(unit).demand(len(unit.members))

    @cached_property
    def forecast(self) -> Forecast:
        return self.planner.forecast(self.units, self.planner.room.capacity)


class Planner:
    def __init__(self, context: Context, machine: Machine | None = None) -> None:
        self.context, self.machine = context, machine or Machine()
        self.room: Room = find_room(context.settings, context.environ, self.machine)
        self.commands = Commands(context, self.room.capacity.cores)
        self.includes = Includes(context, self.commands)
        self.stock = Stock(context, self.commands)
        self._notes = [*context.notes, *context.expansion.notes]

    @cached_property
    def pricing(self) -> Pricing:
        return Pricing(self.context, self.commands, self.includes)

    @cached_property
    def selected(self) -> list[Instance]:
        """What `precompile`, `only` and `usage` ask for."""
        project, settings = self.context.project, self.context.settings
        used = None if settings.usage is None else read_usage(settings.usage, project.library)
        if used is not None:
            if not used:
                self._notes.append(f"the usage log names no instance of the library {project.library}")
            declared = {instance_name(family, point) for family in project.families for point in family.space.points()}
            if gone := sorted(used - declared):
                self._notes.append(
                    f"the usage log names {count(len(gone), 'instance')} no longer declared: {some(gone)}"
                )
        return select(self.context.expansion, settings.only, used)

    def groups(self, instances: Iterable[Instance], pricing: Pricing) -> list[Group]:
        alike: dict[object, list[Instance]] = defaultdict(list)
        for instance in instances:
            own_file = instance.source if instance.recipe.limit == 1 else ""
            alike[instance.recipe, own_file, pricing.cohort(instance)].append(instance)
        return [Group(tuple(members), pricing.of(members[0]), members[0].recipe.limit) for members in alike.values()]

    def pack(self, instances: Sequence[Instance], capacity: Capacity) -> list[Unit]:
        fuse, groups = self.context.settings.fuse, self.groups(instances, self.pricing) if instances else []
        return pack_fixed(groups, fuse, capacity) if isinstance(fuse, int) else pack(groups, capacity)

    def forecast(self, units: Iterable[Unit], capacity: Capacity) -> Forecast:
        demands = Counter(self.pricing.of_unit(unit).demand(len(unit.members)) for unit in units)
        return forecast(demands.items(), capacity)

    def _from_sources_alone(self, instances: Iterable[Instance]) -> list[Group]:
        return self.groups(instances, Pricing(self.context, self.commands, self.includes, committed_only=True))

    def _share(self) -> list[Instance]:
        settings = self.context.settings
        assert settings.shard
        if not settings.cache or settings.cache_readonly:
            raise KilnError("shard= compiles into the cache, which is off or read-only; add cache=FOLDER")
        groups, (number, shards) = self._from_sources_alone(self.selected), settings.shard
        if settings.fuse == "stable":
            units = pack_fixed(groups, STABLE_UNIT_INSTANCES, None)
            return [member for unit in units[number - 1 :: shards] for member in unit.members]
        return shard.divide(groups, shards)[number - 1]

    def fetch_cutlass_for(self, instances: Iterable[Instance]) -> None:
        cutlass, fetcher = self.context.cutlass, self.context.locator.fetcher
        if not cutlass or not cutlass.version or fetcher.has_cutlass(cutlass.version):
            return
        if any(self.includes.of(instance).may_use_cutlass for instance in instances):
            fetcher.cutlass(cutlass.version)

    def plan(
        self,
        focus: Collection[Instance] | None = None,
        extra: Collection[Instance] = (),
        fetch: bool = True,
        alone: bool = False,
    ) -> Plan:
        """With a `focus`, only those are compiled. Unless it is `alone`, the libraries also keep what is current."""
        settings = self.context.settings
        selected = [] if alone else self._share() if settings.shard else self.selected
        eligible = [*{i.order: i for i in (*selected, *(focus or ()), *extra)}.values()]
        eligible.sort(key=lambda instance: instance.order)
        needed = {instance.order for instance in (eligible if focus is None else focus)}
        if fetch:
            self.fetch_cutlass_for(instance for instance in eligible if instance.order in needed)

        stable = None
        accept: Callable[[Unit], bool]
        if settings.fuse == "stable" and focus is None:
            stable = pack_fixed(self._from_sources_alone(eligible), STABLE_UNIT_INSTANCES, None)
            accept = _one_of(stable, self.pricing)
        else:
            accept = _at_most(settings.fuse if isinstance(settings.fuse, int) else 0)
        ready = self.stock.reusable(eligible, needed, accept)
        have = {member.order for entry in ready for member in entry.unit.members}
        missing = [instance for instance in eligible if instance.order in needed and instance.order not in have]
        if stable is None:
            units = self.pack(missing, self.room.capacity)
        else:
            rests = (tuple(member for member in unit.members if member.order not in have) for unit in stable)
            units = [Unit(rest) for rest in rests if rest]
        units.sort(key=lambda unit: -self.pricing.of_unit(unit).demand(len(unit.members)).seconds)
        wanted = tuple(instance for instance in eligible if instance.order in needed or instance.order in have)
        partial = bool(settings.shard) or len(wanted) < len(eligible)
        return Plan(self, wanted, tuple(ready), tuple(units), partial, tuple(self._notes))


def _at_most(size: int) -> Callable[[Unit], bool]:
    return lambda unit: len(unit.members) <= min(filter(None, (size, unit.recipe.limit)), default=len(unit.members))


def _one_of(units: Iterable[Unit], pricing: Pricing) -> Callable[[Unit], bool]:
    """Stable units, or the parts that one is known to fall into because its files clash."""
    labels = {(unit.recipe, unit.label) for unit in units}
    return lambda unit: (unit.recipe, unit.label) in labels or pricing.is_cohort(unit)

"""Choosing units: the split of each group that is predicted to finish first on the machine at hand."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelkiln.model.items import Item, Unit
from kernelkiln.model.plan import Demand
from kernelkiln.plan.admission import Capacity, forecast
from kernelkiln.plan.costs import FORKED_PEAK_RATIO, Cost
from kernelkiln.settings import UNLIMITED

# An interruption loses a whole unit, and past this length the fixed cost is already small beside the rest.
LONGEST_UNIT_SECONDS = 300
LONGEST_UNIT_IN_FIXED_COSTS = 12
STABLE_UNIT_INSTANCES = 8
# Files that were never measured may share nothing, so no unit of them is larger than this.
UNMEASURED_UNIT_FILES = 8
# An interruption loses them all, and each keeps tens of megabytes on disk meanwhile.
MAX_FORKED_FILES = 12
# A forked unit keeps so many cores busy by itself, and does the work of this many plain compiles on each.
FORKED_UNIT_CORES = 4
FORKED_SPEED_RATIO = 1.5
# A file that is guessed to take less is not worth a core of its own while there is much else to do.
LIGHT_SECONDS = 3
# Past this many groups, they are sized alike and not one by one.
MAX_GROUPS_TUNED = 24
# The search is bounded in simulated jobs, so planning stays linear in the number of instances.
SEARCH_JOBS = 40_000
MAX_SIMULATIONS = 240
Counts = tuple[int, ...]


@dataclass(frozen=True)
class Group:
    """Items that may share a unit, with neighbours side by side."""

    members: tuple[Item, ...]
    cost: Cost
    limit: int = UNLIMITED
    forks: bool = False

    @classmethod
    def of(cls, whole: Unit, cost: Cost) -> "Group":
        """A recipe's limit is on fusing, so it does not bound a forked unit."""
        return cls(whole.members, cost, MAX_FORKED_FILES if whole.forks else whole.recipe.limit, whole.forks)

    @cached_property
    def largest(self) -> int:
        cost = self.cost
        longest = max(LONGEST_UNIT_SECONDS, LONGEST_UNIT_IN_FIXED_COSTS * cost.fixed_seconds)
        by_time = int((longest - cost.fixed_seconds) / max(cost.instance_seconds, 1e-6))
        return max(min(len(self.members), self.limit, cost.trusted_size, by_time), 1)

    @property
    def is_unknown(self) -> bool:
        """Files whose cost is only guessed. A guess from the headers holds for generated code, and not for files."""
        return bool(self.members[0].source) and not self.cost.measured

    def units_for(self, size: int) -> int:
        return -(-len(self.members) // max(min(size, self.largest), 1))

    def demands(self, units: int) -> list[tuple[Demand, int]]:
        size, longer = divmod(len(self.members), units)
        return [(self.cost.demand(size + 1), longer), (self.cost.demand(size), units - longer)]


def chunks(members: Sequence[Item], size: int, forks: bool = False) -> list[Unit]:
    return [Unit(tuple(members[start : start + size]), forks) for start in range(0, len(members), size)]


class _Search:
    """Looks for the number of units of each group, beside `others` that are fixed and those that are `running`."""

    def __init__(
        self, groups: Sequence[Group], others: Sequence[Demand], capacity: Capacity, running: Sequence[Demand]
    ) -> None:
        self.groups, self.capacity, self.running = groups, capacity, running
        self.others = list(Counter(others).items())
        self.other_jobs = len(others)
        self.fewest = tuple(group.units_for(group.cost.most_within(capacity.largest_unit_bytes)) for group in groups)
        self.scores: dict[Counts, float] = {}
        self.jobs_simulated = 0

    def demands(self, counts: Counts) -> list[tuple[Demand, int]]:
        pairs = zip(self.groups, counts, strict=True)
        return [entry for group, units in pairs for entry in group.demands(units) if entry[1]]

    def allowed(self, counts: Sequence[int]) -> Counts:
        triples = zip(counts, self.fewest, self.groups, strict=True)
        return tuple(min(max(units, fewest), len(group.members)) for units, fewest, group in triples)

    def seeds(self) -> Iterator[tuple[Counts, int]]:
        """Splits in which `width` units fit side by side and all last about as long."""
        capacity, groups = self.capacity, self.groups
        heaviest = max(group.cost.demand(1).peak_bytes for group in groups)
        widest = max(min(capacity.cores, capacity.memory_bytes // max(heaviest, 1)), 1)
        shortest = min(group.cost.demand(1).seconds for group in groups)
        longest = max(group.cost.demand(group.largest).seconds for group in groups)
        lengths = [shortest * (longest / shortest) ** (step / 24) * 1.0001 for step in range(25)]
        stride = 1 if len(groups) <= MAX_GROUPS_TUNED else 6
        for width in {max(round(widest * 0.93**step), 1) for step in range(0, 24, stride)}:
            by_memory = [group.cost.most_within(capacity.memory_bytes / width) for group in groups]
            for seconds in lengths[:: min(stride, 3)]:
                by_time = [int((seconds - g.cost.fixed_seconds) / max(g.cost.instance_seconds, 1e-6)) for g in groups]
                yield self.allowed(list(map(Group.units_for, groups, map(min, by_memory, by_time)))), width

    def whole_waves(self, counts: Counts, width: int) -> Counts:
        """More units of the long groups, until the last wave leaves no core idle."""
        seconds = [group.demands(units)[1][0].seconds for group, units in zip(self.groups, counts, strict=True)]
        long = [index for index, length in enumerate(seconds) if length >= max(seconds) / 2]
        total = sum(counts[index] for index in long)
        missing, grown = -total % width, list(counts)
        for index in long:
            grown[index] += missing * counts[index] // total
        for index in sorted(long, key=lambda i: -seconds[i])[: missing - sum(grown) + sum(counts)]:
            grown[index] += 1
        return self.allowed(grown)

    def rough_seconds(self, counts: Counts) -> float:
        cores, memory = self.capacity.cores, self.capacity.memory_bytes
        demands = self.demands(counts) + self.others + [(demand, 1) for demand in self.running]
        shared = sum(d.seconds * n / max(min(cores // d.cores, memory // max(d.peak_bytes, 1)), 1) for d, n in demands)
        return max(shared, *(demand.seconds for demand, _ in demands))

    def score(self, counts: Counts) -> float:
        """Wall time, with a little weight on total work so that ties go to the cheaper split."""
        if counts not in self.scores:
            demands = self.demands(counts)
            work = sum(demand.seconds * times for demand, times in demands) / self.capacity.cores
            self.scores[counts] = forecast(demands + self.others, self.capacity, self.running).seconds + 0.05 * work
            self.jobs_simulated += sum(counts) + self.other_jobs
        return self.scores[counts]

    def may_go_on(self, share: float) -> bool:
        within = self.jobs_simulated < SEARCH_JOBS * share and len(self.scores) < MAX_SIMULATIONS * share
        return within or len(self.scores) < 4

    def best(self) -> Counts:
        seeds = set(self.seeds())
        candidates = {counts for counts, _ in seeds} | {self.whole_waves(*seed) for seed in seeds}
        for counts in sorted(candidates, key=lambda counts: (self.rough_seconds(counts), counts)):
            if not self.may_go_on(0.6):
                break
            self.score(counts)
        best, before = min(self.scores, key=self.score), None
        while best != before and len(best) <= MAX_GROUPS_TUNED and self.may_go_on(1):
            before = best
            for index in range(len(best)):
                for change in (1, -1, 2, -2, best[index], -best[index] // 2):
                    counts = self.allowed([units + change * (i == index) for i, units in enumerate(best)])
                    if self.may_go_on(1) and self.score(counts) < self.score(best):
                        best = counts
        return best


def _unknown_units(group: Group, capacity: Capacity, other_seconds: float) -> list[Unit]:
    """Units that do no harm whatever the files cost: small, and as many as the cores.

    If other work can keep the cores busy meanwhile, one file goes first, so that the rest are packed on its measure.
    """
    members, one = group.members, group.cost.demand(1)
    width = max(min(capacity.cores, capacity.memory_bytes // max(one.peak_bytes, 1)), 1)
    probes = int(other_seconds >= one.seconds * (width - 1) and len(members) > 2 and width > 2)
    rest = len(members) - probes
    size = max(min(UNMEASURED_UNIT_FILES, group.largest, group.cost.most_within(capacity.memory_bytes / width)), 1)
    spread = width if other_seconds < group.cost.demand(rest).seconds * width or one.seconds > LIGHT_SECONDS else 1
    parts = min(-(-rest // (size * spread)) * spread, rest)
    return [*chunks(members[:probes], 1), *Unit(members[probes:]).divided(parts)]


def _forked_units(group: Group, capacity: Capacity) -> list[Unit]:
    """Few units, since each spreads over idle cores. Where memory is the limit, plain compiles get more done."""
    peak_bytes = group.cost.demand(1).peak_bytes
    width = min(capacity.cores, capacity.memory_bytes // peak_bytes)
    plain_width = min(capacity.cores, capacity.memory_bytes * FORKED_PEAK_RATIO // peak_bytes)
    if peak_bytes > capacity.largest_unit_bytes or width * FORKED_SPEED_RATIO < plain_width:
        return chunks(group.members, 1)
    # On a cluster a job has only the core that it asked for.
    spread = width if capacity.unit_bytes else -(-width // FORKED_UNIT_CORES)
    parts = min(max(spread, -(-len(group.members) // group.limit)), len(group.members))
    return Unit(group.members, forks=True).divided(parts)


def pack(
    groups: Sequence[Group], capacity: Capacity, others: Sequence[Demand] = (), running: Sequence[Demand] = ()
) -> list[Unit]:
    """Every item lands in one unit, and a unit of several is never predicted to pass the memory.

    `others` are jobs that wait too, and `running` is what is left of those that have started.
    """
    group_seconds = [group.cost.demand(len(group.members)).seconds for group in groups]
    all_seconds = sum(group_seconds) + sum(demand.seconds for demand in (*others, *running))
    units, free, fixed = [], [], list(others)
    for group, seconds in zip(groups, group_seconds, strict=True):
        if group.forks:
            own = _forked_units(group, capacity)
        elif group.largest == 1:
            own = chunks(group.members, 1)
        elif group.is_unknown:
            own = _unknown_units(group, capacity, all_seconds - seconds)
        else:
            free.append(group)
            continue
        units += own
        fixed += [group.cost.demand(len(unit.members)) for unit in own]
    if free:
        for group, parts in zip(free, _Search(free, fixed, capacity, running).best(), strict=True):
            units += Unit(group.members).divided(parts)
    return units


def pack_fixed(groups: Sequence[Group], size: int, capacity: Capacity | None) -> list[Unit]:
    """Units of `size`, smaller only where the manifest or the given memory requires."""
    units = []
    for group in groups:
        by_memory = group.cost.most_within(capacity.largest_unit_bytes) if capacity else size
        units += chunks(group.members, max(min(size, group.limit, by_memory), 1), group.forks)
    return units

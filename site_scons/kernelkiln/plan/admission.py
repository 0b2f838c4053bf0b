"""Which waiting jobs may start. The pool and the packer's simulations share this rule."""

import bisect
import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from kernelkiln.model.plan import Demand, Forecast

# Predictions are packed into this share of a limit.
ADMIT_SHARE = 0.95
T = TypeVar("T", bound=Hashable)
# Only so many kinds of job are tried behind a blocked one, which keeps planning linear.
MAX_PASSED = 64
# On average, a compile holds this share of its peak.
HELD_SHARE = 0.6
Release = tuple[float, int, int]
"""When a running job is expected to end, and the bytes and cores that it gives back."""
_Rank = tuple[int, float, Demand]


@dataclass(frozen=True)
class Capacity:
    """The cores and memory to fill. `unit_bytes` bounds one unit, as on a cluster or under `ulimit -v`.

    A farm adds its `slots`.
    """

    cores: int
    memory_bytes: int
    unit_bytes: int | None = None
    slots: int = 0

    def with_slots(self, slots: int) -> "Capacity":
        """As one large machine. Each unit must still fit here, since the farm may be gone at any time."""
        if not slots:
            return replace(self, slots=0)
        return Capacity(
            self.cores + slots, self.memory_bytes + slots * self.largest_unit_bytes, self.largest_unit_bytes
        )

    @property
    def largest_unit_bytes(self) -> int:
        return min(self.memory_bytes, self.unit_bytes or self.memory_bytes)


class Queue(Generic[T]):
    """Longest first. A job may pass a blocked one only if that cannot delay it, so none starves."""

    def __init__(self) -> None:
        self._order: list[_Rank] = []
        self._lines: dict[_Rank, OrderedDict[T, None]] = {}
        self._ranks: dict[T, _Rank] = {}

    def __bool__(self) -> bool:
        return bool(self._order)

    def add(self, items: Iterable[T], demand: Demand, priority: int = 0) -> None:
        """No item may be in the queue twice."""
        rank = (-priority, -demand.seconds, demand)
        if rank not in self._lines:
            bisect.insort(self._order, rank)
            self._lines[rank] = OrderedDict()
        for item in items:
            self._lines[rank][item], self._ranks[item] = None, rank

    def drain(self) -> list[T]:
        items = [item for rank in self._order for item in self._lines[rank]]
        self._order, self._lines, self._ranks = [], {}, {}
        return items

    def first(self, position: int = 0) -> T:
        return next(iter(self._lines[self._order[position]]))

    def remove(self, item: T) -> Demand:
        rank = self._ranks.pop(item)
        del self._lines[rank][item]
        if not self._lines[rank]:
            del self._lines[rank], self._order[bisect.bisect_left(self._order, rank)]
        return rank[2]

    def pop(self, position: int = 0) -> tuple[T, Demand]:
        item = self.first(position)
        return item, self.remove(item)

    def admit(
        self,
        now: float,
        cores: int,
        memory: float,
        running: Iterable[Release],
        lent_for: Callable[[float], float] = lambda _: 0,
        patience_seconds: float = 0,
    ) -> list[tuple[T, Demand]]:
        """Take the jobs that fit into the free `cores` and `memory`, with what is `lent_for` their seconds.

        A blocked job can be delayed by `patience_seconds` without delaying the build.
        """

        def fits(demand: Demand) -> bool:
            lacking = demand.peak_bytes - memory
            return demand.cores <= cores and (lacking <= 0 or lacking <= lent_for(demand.seconds))

        taken = []
        while self._order and fits(self._order[0][2]):
            taken.append(self.pop())
            cores, memory = cores - taken[-1][1].cores, memory - taken[-1][1].peak_bytes
        if cores <= 0 or len(self._order) < 2:
            return taken

        head = self._order[0][2]
        turn, spare_cores, spare_memory = now, cores - head.cores, memory - head.peak_bytes
        for end, freed_bytes, freed_cores in sorted([*running, *((now + d.seconds, *d[1:]) for _, d in taken)]):
            if spare_cores >= 0 and spare_memory >= 0:
                break
            turn, spare_cores, spare_memory = end, spare_cores + freed_cores, spare_memory + freed_bytes
        position = 1
        while position < min(len(self._order), MAX_PASSED) and cores > 0:
            demand = self._order[position][2]
            ends_in_time = now + demand.seconds <= max(turn, now + patience_seconds)
            leaves_room = demand.cores <= spare_cores and demand.peak_bytes <= spare_memory
            if not (ends_in_time or leaves_room) or not fits(demand):
                position += 1
                continue
            taken.append(self.pop(position))
            cores, memory = cores - demand.cores, memory - demand.peak_bytes
            if not ends_in_time:
                spare_cores, spare_memory = spare_cores - demand.cores, spare_memory - demand.peak_bytes
        return taken


def _timeline(queue: Queue[int], capacity: Capacity, started: Iterable[Demand]) -> Iterator[tuple[float, int]]:
    running: list[Release] = sorted(started)
    now, cores, used = 0.0, capacity.cores - sum(job[2] for job in running), sum(job[1] for job in running)
    while queue or running:
        taken = queue.admit(now, cores, capacity.memory_bytes - used, running)
        for _, demand in taken if taken or running else [queue.pop()]:
            heapq.heappush(running, (now + demand.seconds, demand.peak_bytes, demand.cores))
            cores, used = cores - demand.cores, used + demand.peak_bytes
        now = running[0][0]
        yield now, used
        while running and running[0][0] <= now:
            _, freed_bytes, freed_cores = heapq.heappop(running)
            cores, used = cores + freed_cores, used - freed_bytes


def forecast(demands: Iterable[tuple[Demand, int]], capacity: Capacity, running: Iterable[Demand] = ()) -> Forecast:
    """How so many jobs of each demand run if every prediction is right."""
    capacity = capacity.with_slots(capacity.slots)
    queue: Queue[int] = Queue()
    queued = 0
    for demand, times in demands:
        if times:
            queue.add(range(queued, queued + times), demand)
            queued += times
    moments = [(0.0, 0), *_timeline(queue, capacity, running)]
    return Forecast(moments[-1][0], max(used for _, used in moments))

"""A simulation: the real packer and the real pool, with a made-up clock and made-up compiles."""

from __future__ import annotations

import heapq
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from kernelkiln.base.quantities import GIB, show_seconds, show_size
from kernelkiln.executors.slurm import Cluster, Node
from kernelkiln.model.items import Item, Recipe
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.plan.admission import ADMIT_SHARE, Capacity
from kernelkiln.plan.costs import MAX_UNIT_INSTANCES, Cost, Weight
from kernelkiln.plan.pack import Group, pack
from kernelkiln.report.plan import table
from kernelkiln.schedule.guard import Reading
from kernelkiln.schedule.jobs import Ticket
from kernelkiln.schedule.pool import Pool
from kernelkiln.settings import UNLIMITED

INSTANCES = 5000
CUTLASS = replace(Weight.CUTLASS.value, trusted_size=MAX_UNIT_INSTANCES, measured=True)
MACHINES = [(cores, gib * GIB) for cores in (2, 4, 16, 64, 256) for gib in (8, 16, 64, 256, 1024)]
NODE = Node(32, 128 * GIB)
QUEUE_SECONDS = 2.0


@dataclass(frozen=True)
class Outcome:
    """`longest_wait` is the most that a job stood first in line, as a share of the longest job's time."""

    seconds: float
    peak_bytes: int
    units: int
    instances: int
    longest_wait: float


class _Family(int):
    """Stands in for a recipe: the packer and the pool only compare recipes and print their architecture."""

    arch = "simulated"
    targets = fallback = ()


def made_up_groups(families: Sequence[tuple[int, Cost, int]]) -> list[Group]:
    """From each family's instances, cost and limit. An instance's recipe is its family's number."""
    groups, order = [], 0
    for number, (size, cost, limit) in enumerate(families):
        recipe = cast(Recipe, _Family(number))
        members = tuple(Item(f"k{index}", recipe, "", index) for index in range(order, order + size))
        groups.append(Group(members, cost, limit or UNLIMITED))
        order += size
    return groups


def simulate(
    groups: Sequence[Group], capacity: Capacity, budget_bytes: int | None, seed: int = 0, delay: float = 0
) -> Outcome:
    """A compile takes its predicted time, give or take 3%, and holds its whole predicted peak throughout."""
    chance = random.Random(seed)
    pool = Pool(capacity, budget_bytes, lambda unit: groups[cast(int, unit.recipe)].cost, isolated=budget_bytes is None)
    tickets = [Ticket(unit) for unit in pack(groups, capacity)]
    for ticket in tickets:
        pool.submit(ticket)
    ends: list[tuple[float, int]] = []
    starts: list[tuple[float, float]] = []
    now, peak = 0.0, 0
    while pool.busy:
        used = {number: job.demand.peak_bytes for number, job in pool.running.items()}
        for job in pool.step(now, Reading(used, 2**62))[0]:
            heapq.heappush(ends, (now + delay + job.demand.seconds * chance.uniform(0.97, 1.03), job.number))
            starts.append((job.demand.seconds, now))
        peak = max(peak, sum(job.demand.peak_bytes for job in pool.running.values()))
        if ends:
            now, number = heapq.heappop(ends)
            pool.finish(pool.running[number], Attempt(Ending.COMPILED), now)
    # A job is first in line once every longer one has started.
    wait = line_moved = 0.0
    for _, began in sorted(starts, key=lambda start: (-start[0], start[1])):
        wait, line_moved = max(wait, began - line_moved), max(line_moved, began)
    compiled = [unit for ticket in tickets for unit in ticket.compiled]
    return Outcome(now, peak, len(compiled), sum(len(unit.members) for unit in compiled), wait / max(starts)[0])


def lower_bound(instances: int, cost: Cost, cores: int, memory_bytes: int) -> float:
    """No schedule is faster than one that compiles at the highest possible rate all the time.

    A unit of k instances compiles k / seconds(k) a second. That is concave, so w units side by side do best with equal
    shares of the memory. No unit may outlast the build. Sizes need not be whole numbers here, and there is no tail.
    """

    def most_compiled(seconds: float) -> float:
        longest = (seconds - cost.fixed_seconds) / cost.instance_seconds
        sizes = [
            (w, min((memory_bytes / w - cost.fixed_bytes) / cost.instance_bytes, longest)) for w in range(1, cores + 1)
        ]
        return seconds * max(
            (w * k / (cost.fixed_seconds + cost.instance_seconds * k) for w, k in sizes if k > 0), default=0
        )

    low, high = 0.0, instances * cost.demand(1).seconds
    while high - low > 0.01:
        middle = (low + high) / 2
        low, high = (low, middle) if most_compiled(middle) >= instances else (middle, high)
    return low


def on_machine(groups: Sequence[Group], cores: int, memory_bytes: int, seed: int = 0) -> Outcome:
    return simulate(groups, Capacity(cores, int(memory_bytes * ADMIT_SHARE)), memory_bytes, seed)


def main() -> None:
    groups = made_up_groups([(INSTANCES, CUTLASS, 0)])
    rows: list[Sequence[object]] = [("cores", "budget", "units", "wall", "peak", "over the lower bound")]
    for cores, memory_bytes in MACHINES:
        outcome = on_machine(groups, cores, memory_bytes)
        excess = outcome.seconds / lower_bound(INSTANCES, CUTLASS, cores, memory_bytes) - 1
        rows.append(
            (
                cores,
                show_size(memory_bytes),
                outcome.units,
                show_seconds(outcome.seconds),
                show_size(outcome.peak_bytes),
                f"{excess:.1%}",
            )
        )
    print(f"Simulated, not measured: {INSTANCES} CUTLASS instances\n\n{table(rows)}\n")
    rows = [("nodes", "units", "wall")]
    for nodes in (1, 2, 5, 10, 20, 50, 100):
        outcome = simulate(groups, Cluster((NODE,) * nodes).capacity(nodes * NODE.cpus), None, delay=QUEUE_SECONDS)
        rows.append((nodes, outcome.units, show_seconds(outcome.seconds)))
    print(f"Simulated, on nodes of {NODE.cpus} cores and {show_size(NODE.memory_bytes)}\n\n{table(rows)}")

"""Dividing a build among runners that do not talk to each other."""

from collections.abc import Sequence

from kernelkiln.model.items import Item
from kernelkiln.plan.pack import Group

# Runners pack for their own cores, so shares are priced as if every unit had this many instances.
ASSUMED_UNIT_INSTANCES = 8


def _fill(priced: Sequence[tuple[Item, float]], seconds: float) -> list[list[Item]]:
    shares: list[list[Item]] = [[]]
    load = 0.0
    for instance, price in priced:
        if shares[-1] and load + price > seconds:
            shares.append([])
            load = 0.0
        shares[-1].append(instance)
        load += price
    return shares


def divide(groups: Sequence[Group], shards: int) -> list[list[Item]]:
    """Runs of neighbours, with the longest share as short as it can be. It depends on the arguments alone."""
    priced = []
    for group in groups:
        size = min(group.largest, ASSUMED_UNIT_INSTANCES)
        priced += [(member, group.cost.demand(size).seconds / size) for member in group.members]
    low, high = 0.0, sum(price for _, price in priced) + 1
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if len(_fill(priced, middle)) <= shards else (middle, high)
    shares = _fill(priced, high)
    return shares + [[] for _ in range(shards - len(shares))]

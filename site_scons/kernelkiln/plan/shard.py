"""Dividing a build among runners that do not talk to each other."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace

from kernelkiln.model.items import Item, Unit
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


def _pieces(group: Group, shards: int, fair_seconds: float) -> list[Group]:
    """A piece has at least as much work of its own as it repeats, unless a larger one would overfill its shard."""
    cost, members = group.cost, group.members
    least = max(math.ceil(cost.fixed_seconds / max(cost.instance_seconds, 1e-6)), 1)
    number = len(members) if least == 1 else min(len(members) // least, shards)
    number = min(max(number, math.ceil(_seconds(group) / fair_seconds - 1e-9), 1), len(members))
    return [replace(group, members=unit.members) for unit in Unit(members).divided(number)]


def _seconds(group: Group) -> float:
    return group.seconds_as(math.ceil(len(group.members) / min(group.largest, ASSUMED_UNIT_INSTANCES)))


def deal(groups: Sequence[Group], shards: int) -> list[list[Item]]:
    """Shares for files whose costs are only guessed. It depends on the arguments alone.

    A family stays together where that saves work. Any other is dealt out to all, so a wrong guess about it hits all.
    """
    fair_seconds = sum(map(_seconds, groups)) / shards
    pieces = [piece for group in groups for piece in _pieces(group, shards, fair_seconds)]
    shares: list[list[Item]] = [[] for _ in range(shards)]
    loads = [(0.0, number) for number in range(shards)]
    for piece in sorted(pieces, key=lambda piece: -_seconds(piece)):
        load, number = heapq.heappop(loads)
        shares[number] += piece.members
        heapq.heappush(loads, (load + _seconds(piece), number))
    return shares

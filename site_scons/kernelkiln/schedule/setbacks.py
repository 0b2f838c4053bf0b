"""Which smaller units to try after a unit has failed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelkiln.compilers.messages import Blame
from kernelkiln.model.items import Item, Unit


class Retry(NamedTuple):
    """The units to try next, the most telling first, and the members that have failed for good."""

    units: list[Unit]
    failed: tuple[Item, ...] = ()


def pick(unit: Unit, positions: Iterable[int]) -> Unit:
    return Unit(tuple(unit.members[position] for position in positions), unit.forks)


def after_error(unit: Unit, found: Blame, was_split: bool) -> Retry:
    members = unit.members
    # A file may fail only because of a neighbour, so only generated code is convicted in a unit.
    generated = not members[0].source and not unit.recipe.fallback
    if len(members) == 1 or (found.shared and generated):
        return Retry([], members)
    others = [position for position in range(len(members)) if position not in found.culprits]
    rest = [pick(unit, others)] if others else []
    if found.culprits and generated:
        return Retry(rest, pick(unit, found.culprits).members)
    if found.culprits:
        return Retry([pick(unit, [position]) for position in found.culprits] + rest)
    if was_split or len(members) < 4:
        return Retry(unit.divided(2))
    # Often every member fails alike, and one small compile shows it.
    return Retry([pick(unit, [0]), *pick(unit, range(1, len(members))).divided(2)])


def after_refusal(unit: Unit, parts: Sequence[Sequence[int]], may_fork: bool) -> list[Unit]:
    """Members that can be fused with no other may still share the parse of their headers."""
    lone = [part[0] for part in parts if len(part) == 1]
    if unit.forks or not may_fork or len(lone) < 2:
        return [pick(unit, part) for part in parts]
    return [*(pick(unit, part) for part in parts if len(part) > 1), Unit(pick(unit, lone).members, forks=True)]

"""Which smaller units to try after a unit has failed."""

from collections.abc import Iterable
from typing import NamedTuple

from kernelkiln.plan.model import Item, Unit
from kernelkiln.toolchain.logs import Blame


class Retry(NamedTuple):
    """The units to try next, the most telling first, and the members that have failed for good."""

    units: list[Unit]
    failed: tuple[Item, ...] = ()


def pick(unit: Unit, positions: Iterable[int]) -> Unit:
    return Unit(tuple(unit.members[position] for position in positions))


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
    return Retry([Unit(members[:1]), *Unit(members[1:]).divided(2)])

"""Which smaller units to try after a unit has failed, or is late."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kernelkiln.compilers.messages import Blame
from kernelkiln.model.items import Item, Unit
from kernelkiln.schedule.jobs import Job

# A unit is split for time only when it is this late, and has run this long.
LATE_RATIO = 2.5
LEAST_SPLIT_SECONDS = 20


class Retry(NamedTuple):
    """The units to try next, the most telling first, and the members that have failed for good."""

    units: list[Unit]
    failed: tuple[Item, ...] = ()


def pick(unit: Unit, positions: Iterable[int]) -> Unit:
    return Unit(tuple(unit.members[position] for position in positions), unit.forks)


def after_error(unit: Unit, found: Blame, was_split: bool, wanted: Collection[int] = ()) -> Retry:
    """Somebody waits for the members whose orders are `wanted`."""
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
    # An error in a header is shown soonest by a file that the build tool has asked for.
    if found.shared and (asked := [at for at, member in enumerate(members) if member.order in wanted]):
        return Retry([pick(unit, asked[:1]), pick(unit, (at for at in others if at != asked[0]))])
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


def parts_for_late_unit(job: Job, now: float, idle_cores: int, free_bytes: int) -> int:
    """Into how many parts a running unit should begin again, so as to end sooner. 0 if it should go on.

    Its kernels are taken to need as long again as they have had, and each part repeats the front end. A forked unit
    spreads its members over the idle cores as it is, and so does one that is compiled in pieces.
    """
    elapsed, late_seconds = now - job.began, job.demand.seconds * LATE_RATIO
    is_spread = job.unit.forks or (job.course and job.course.has_pieces)
    if not job.can_split or is_spread or elapsed < max(late_seconds, LEAST_SPLIT_SECONDS):
        return 0
    room = free_bytes + job.claim_bytes
    parts = min(len(job.unit.members), idle_cores + job.cores, room // max(job.peak_bytes, 1))
    passed = job.course.peak_passed if job.course else None
    shared = late_seconds if passed is None else passed - job.began
    own = elapsed - shared
    return parts if parts > 2 and shared + 2 * own / parts < own else 0

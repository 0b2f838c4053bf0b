"""Choosing, from units that already exist, a set that holds each wanted instance at most once."""

from collections import defaultdict
from collections.abc import Collection, Sequence

MAX_STEPS = 50_000


def _greedy(masks: Sequence[int], order: Sequence[int]) -> list[int]:
    chosen, covered = [], 0
    for index in order:
        if not masks[index] & covered:
            chosen.append(index)
            covered |= masks[index]
    return chosen


def _exact(masks: Sequence[int], everything: int) -> list[int] | None:
    """Depth first: the lowest instance still open must be the lowest of the unit that takes it."""
    starting_at = defaultdict(list)
    for index, mask in enumerate(masks):
        starting_at[(mask & -mask).bit_length()].append(index)
    came_from: dict[int, tuple[int, int]] = {}
    stack = [everything]
    while stack and len(came_from) < MAX_STEPS and 0 not in came_from:
        left = stack.pop()
        for index in reversed(starting_at[(left & -left).bit_length()]):
            if masks[index] & left == masks[index] and left ^ masks[index] not in came_from:
                came_from[left ^ masks[index]] = (left, index)
                stack.append(left ^ masks[index])
    if 0 not in came_from:
        return None
    chosen, left = [], 0
    while left != everything:
        left, index = came_from[left]
        chosen.append(index)
    return chosen


def cover(candidates: Sequence[Collection[int]]) -> list[int]:
    """Indices of disjoint candidates that hold as many instances as can be found. Earlier ones are preferred."""
    members = sorted({member for candidate in candidates for member in candidate})
    if len(members) == sum(map(len, candidates)):
        return list(range(len(candidates)))
    bits = {member: bit for bit, member in enumerate(members)}
    masks = [sum(1 << bits[member] for member in candidate) for candidate in candidates]
    indices = range(len(masks))

    def held(chosen: list[int]) -> int:
        return sum(len(candidates[index]) for index in chosen)

    by_size = sorted(indices, key=lambda index: -len(candidates[index]))
    best = max(_greedy(masks, indices), _greedy(masks, by_size), key=held)
    return best if held(best) == len(members) else _exact(masks, (1 << len(members)) - 1) or best

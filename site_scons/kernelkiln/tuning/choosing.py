"""The smallest set of candidates that is near the best on every shape."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

Times = Sequence[Mapping[str, float]]
"""For each shape, the time of each candidate that takes it. No shape is empty."""

# Finding the smallest set is NP-hard. Past this many steps, the set found so far stands.
MAX_STEPS = 200_000


def slowdown(times: Times, kept: Collection[str]) -> float:
    """The geometric mean of the best kept time over the best time. Infinite if a shape is left without a candidate."""
    ratios = (
        min((shape[name] for name in kept if name in shape), default=math.inf) / min(shape.values()) for shape in times
    )
    return math.exp(sum(map(math.log, ratios)) / len(times))


def _greedy(needs: list[frozenset[str]]) -> frozenset[str]:
    kept: set[str] = set()
    while needs := [need for need in needs if need.isdisjoint(kept)]:
        kept.add(max(sorted(frozenset().union(*needs)), key=lambda name: sum(name in need for need in needs)))
    return frozenset(kept)


def smallest_set(times: Times, tolerance: float) -> list[str]:
    """On every shape, one of them takes at most `1 + tolerance` times the best. Of equal sets, the fastest wins."""
    near_best = {
        frozenset(name for name, time in shape.items() if time <= min(shape.values()) * (1 + tolerance))
        for shape in times
    }
    needs = sorted(near_best, key=lambda need: (len(need), sorted(need)))
    best, steps = _greedy(needs), 0

    def covers(kept: frozenset[str], left: list[frozenset[str]], barred: frozenset[str]) -> Iterator[frozenset[str]]:
        nonlocal steps
        steps += len(left) // 10 + 1
        if not left:
            steps += len(times)
            yield kept
        elif len(kept) < len(best):
            for name in sorted(left[0] - barred):
                if steps < MAX_STEPS:
                    yield from covers(kept | {name}, [need for need in left if name not in need], barred)
                barred |= {name}

    for cover in covers(frozenset(), needs, frozenset()):
        best = min(best, cover, key=lambda kept: (len(kept), slowdown(times, kept), sorted(kept)))
    return sorted(best)

"""Which kernels share a piece."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from kernelkiln.sharing.pieces.texts import Kernel

Piece = tuple[Kernel, ...]
# A piece that only spares later edits some work may add this share to the work that it has.
EDIT_OVERHEAD_SHARE = 0.25
# The kernels of an edited body are spread over idle cores in pieces that are at least this long.
LEAST_EDITED_SECONDS = 1.0
MOST_PIECES_OF_A_KIND = 16
RUN_KERNELS, MOST_CUTS = 3, 32


def instances(kernels: Sequence[Kernel]) -> list[Kernel]:
    return [kernel for kernel in kernels if kernel.key is not None]


def _with_bodies_without_instances(pieces: Sequence[Piece], kernels: Sequence[Kernel]) -> list[Piece]:
    """They are still parsed once, for their errors and warnings."""
    first, *others = pieces or [()]
    return list(filter(None, [(*first, *(kernel for kernel in kernels if kernel.key is None)), *others]))


def _spread(groups: Sequence[Sequence[Kernel]], most_pieces: int) -> list[Piece]:
    pieces: list[list[Kernel]] = [[] for _ in groups[:most_pieces]]
    for group in sorted(groups, key=len, reverse=True):
        min(pieces, key=len).extend(group)
    return list(map(tuple, pieces))


def _runs(
    kernels: Sequence[Kernel], names: Mapping[Kernel, str], length: int, most_runs: int
) -> list[Sequence[Kernel]]:
    """Neighbours, at most so many together. As far as `most_runs` allows, a run ends where the names differ soonest."""

    def likeness(place: int) -> int:
        letters = zip(names.get(kernels[place - 1], ""), names.get(kernels[place], ""), strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], letters))

    def runs_between(cuts: Sequence[int]) -> Iterator[Sequence[Kernel]]:
        for start, end in itertools.pairwise(sorted(cuts)):
            parts = -(-(end - start) // length)
            places = [start + (end - start) * part // parts for part in range(parts + 1)]
            yield from (kernels[first:last] for first, last in itertools.pairwise(places))

    cuts = [0, len(kernels)]
    for place in sorted(range(1, len(kernels)), key=likeness)[:MOST_CUTS]:
        if sum(1 for _ in runs_between([*cuts, place])) <= most_runs:
            cuts.append(place)
    return list(runs_between(cuts)) if kernels else []


def balanced(kernels: Sequence[Kernel], most_pieces: int, names: Mapping[Kernel, str]) -> list[Piece]:
    """Instances of one body cost about the same, so each piece gets its share of every body's.

    Those whose mangled `names` start alike share most of what they instantiate, so they stay together in short runs.
    """
    ordered = sorted(instances(kernels), key=lambda kernel: kernel.body)
    most_each = max(-(-len(ordered) // most_pieces), 1)
    runs_each = -(-most_each // RUN_KERNELS)
    runs = _runs(ordered, names, -(-most_each // runs_each), most_pieces * runs_each)
    return _with_bodies_without_instances(_spread(runs, most_pieces), kernels)


def by_body(kernels: Sequence[Kernel], most_pieces: int) -> list[Piece]:
    """No body lies in two pieces."""
    bodies = itertools.groupby(sorted(instances(kernels), key=lambda kernel: kernel.body), lambda kernel: kernel.body)
    return _with_bodies_without_instances(_spread([list(group) for _, group in bodies], most_pieces), kernels)


def after_edit(
    lacking: Sequence[Kernel], edited: Collection[int], kernel_seconds: float, repeated_seconds: float, cores: int
) -> list[Piece]:
    """For the kernels that no cached piece has. The `edited` bodies may well be edited again, so they lie apart."""
    of_edited = [kernel for kernel in lacking if kernel.body in edited]
    others = [kernel for kernel in lacking if kernel.body not in edited]
    for_cores = int(len(of_edited) * kernel_seconds / max(repeated_seconds, LEAST_EDITED_SECONDS))
    for_later = int(len(others) * kernel_seconds * EDIT_OVERHEAD_SHARE / max(repeated_seconds, 0.01))
    return [
        *balanced(of_edited, max(min(for_cores, cores, MOST_PIECES_OF_A_KIND), 1), {}),
        *by_body(others, max(min(for_later, MOST_PIECES_OF_A_KIND), 1)),
    ]

"""Which kernels share a piece."""

import itertools
from collections.abc import Collection, Sequence

from kernelkiln.sharing.pieces.texts import Kernel

Piece = tuple[Kernel, ...]
# A piece that only spares later edits some work may add this share to the work that it has.
EDIT_OVERHEAD_SHARE = 0.25
# The kernels of an edited body are spread over idle cores in pieces that are at least this long.
LEAST_EDITED_SECONDS = 1.0
MOST_PIECES_OF_A_KIND = 16
RUN_KERNELS = 3


def instances(kernels: Sequence[Kernel]) -> list[Kernel]:
    return [kernel for kernel in kernels if kernel.key is not None]


def _with_bodies_without_instances(pieces: Sequence[Piece], kernels: Sequence[Kernel]) -> list[Piece]:
    """They are still parsed once, for their errors and warnings."""
    first, *others = pieces or [()]
    return list(filter(None, [(*first, *(kernel for kernel in kernels if kernel.key is None)), *others]))


def balanced(kernels: Sequence[Kernel], most_pieces: int) -> list[Piece]:
    """Instances of one body cost about the same, so each piece gets its share of every body's.

    Neighbours share most of what they instantiate, so they stay together in short runs. Those are dealt out back and
    forth, since a list often alternates between a cheap and a dear kind.
    """
    ordered = sorted(instances(kernels), key=lambda kernel: kernel.body)
    most_each = max(-(-len(ordered) // most_pieces), 1)
    pieces: list[list[Kernel]] = [[] for _ in range(-(-len(ordered) // most_each))]
    sizes = [len(range(number, len(ordered), len(pieces))) for number in range(len(pieces))]
    turns, undealt = list(zip(pieces, sizes, strict=True)), iter(ordered)
    for _ in range(0, most_each, RUN_KERNELS):
        for piece, size in turns:
            piece += itertools.islice(undealt, min(size - len(piece), RUN_KERNELS))
        turns.reverse()
    return _with_bodies_without_instances(list(map(tuple, pieces)), kernels)


def by_body(kernels: Sequence[Kernel], most_pieces: int) -> list[Piece]:
    """No body lies in two pieces."""
    bodies = itertools.groupby(sorted(instances(kernels), key=lambda kernel: kernel.body), lambda kernel: kernel.body)
    groups = sorted((list(group) for _, group in bodies), key=len, reverse=True)
    pieces: list[list[Kernel]] = [[] for _ in groups[:most_pieces]]
    for group in groups:
        min(pieces, key=len).extend(group)
    return _with_bodies_without_instances(list(map(tuple, pieces)), kernels)


def after_edit(
    lacking: Sequence[Kernel], edited: Collection[int], kernel_seconds: float, repeated_seconds: float, cores: int
) -> list[Piece]:
    """For the kernels that no cached piece has. The `edited` bodies may well be edited again, so they lie apart."""
    of_edited = [kernel for kernel in lacking if kernel.body in edited]
    others = [kernel for kernel in lacking if kernel.body not in edited]
    for_cores = int(len(of_edited) * kernel_seconds / max(repeated_seconds, LEAST_EDITED_SECONDS))
    for_later = int(len(others) * kernel_seconds * EDIT_OVERHEAD_SHARE / max(repeated_seconds, 0.01))
    return [
        *balanced(of_edited, max(min(for_cores, cores, MOST_PIECES_OF_A_KIND), 1)),
        *by_body(others, max(min(for_later, MOST_PIECES_OF_A_KIND), 1)),
    ]

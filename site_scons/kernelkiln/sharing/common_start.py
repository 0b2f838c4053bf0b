"""The start that preprocessed files have in common."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

# A line marker, whose flags 1 and 2 say only that a file is entered or left.
_MARKER = re.compile(rb'^(# \d+ "[^\n]*")(?: [12])?((?: [34])*)$', re.MULTILINE)


class Segment(NamedTuple):
    """Code from one place in one file. `identity` covers the code and that place, and `end` is an offset."""

    identity: bytes
    end: int


def segments(text: bytes) -> list[Segment]:
    """A file that has given no code yet, as the source itself often has not, leaves no segment."""
    markers = list(_MARKER.finditer(text))
    if not markers or markers[0].start():
        return []
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    found = []
    for marker, end in zip(markers, ends, strict=True):
        code = text[marker.end() : end]
        if code.strip():
            found.append(Segment(hashlib.sha256(marker[1] + marker[2] + code).digest(), end))
    return found


def _common_length(first: Sequence[Segment], second: Sequence[Segment]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0].identity == pair[1].identity, pairs))


def best_common_start(texts: Sequence[Sequence[Segment]]) -> dict[int, int]:
    """The start that saves the most reading: for each text that has it, by position, the offset at which it ends.

    Texts that differ early are left out, so that it may be longer.
    """
    order = sorted(range(len(texts)), key=lambda position: [segment.identity for segment in texts[position]])
    lengths = [_common_length(texts[one], texts[other]) for one, other in itertools.pairwise(order)]
    best, best_saving = dict[int, int](), 0
    for first in range(len(lengths)):
        for last, length in enumerate(itertools.accumulate(lengths[first:], min), first + 1):
            saving = (last - first) * texts[order[first]][length - 1].end if length else 0
            if saving > best_saving:
                ends = {position: texts[position][length - 1].end for position in sorted(order[first : last + 1])}
                best, best_saving = ends, saving
    return best

"""How long a front end takes over each header. It parses as it reads, so its place in its input tells."""

import bisect
import contextlib
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelkiln.compilers.nvcc.included import header_spans
from kernelkiln.model.timing import OWN_TEXT, Included


def seconds_by_header(
    samples: Sequence[tuple[float, int]], spans: Sequence[tuple[int, Included]]
) -> dict[Included, float]:
    """Each sample is a time and an offset. The time between two is spread over the text between them."""
    ends, seconds = [end for end, _ in spans], defaultdict[Included, float](float)
    for (began, start), (ended, stop) in itertools.pairwise(samples):
        start = min(start, stop - 1)
        for number in range(bisect.bisect_right(ends, start), min(bisect.bisect_left(ends, stop) + 1, len(ends))):
            overlap = min(ends[number], stop) - max(ends[number - 1] if number else 0, start)
            seconds[spans[number][1]] += (ended - began) * overlap / (stop - start)
    return {included: time for included, time in seconds.items() if included.header != OWN_TEXT}


class Reading:
    """One program's way through a preprocessed text."""

    def __init__(self, path: str | Path) -> None:
        self._path, self._size = os.path.realpath(path), os.path.getsize(path)
        self._samples, self._descriptor = [(time.monotonic(), 0)], ""

    def _offset(self, pid: int) -> int | None:
        """None until it has opened the file."""
        for descriptor in [self._descriptor] if self._descriptor else os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") == self._path:
                    self._descriptor = descriptor
                    return int(Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text().split()[1])
        return self._size if self._descriptor else None

    def sample(self, pid: int) -> bool:
        """Returns whether it has more to read."""
        try:
            offset = self._offset(pid)
        except (OSError, ValueError, IndexError):
            return False
        if offset:
            self._samples.append((time.monotonic(), offset))
        return offset != self._size

    def seconds_by_header(self, spelled: Callable[[str], str]) -> dict[Included, float]:
        if not self._samples[1:]:
            return {}
        return seconds_by_header(self._samples, header_spans(Path(self._path).read_bytes().decode("latin-1"), spelled))

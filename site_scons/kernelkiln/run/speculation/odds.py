"""When guessing a folder's other files is likely to pay.

It pays if the files share much work, or if the build tool leaves cores idle. Otherwise a right guess gains nothing,
and a wrong one costs a whole compile.
"""

from collections import Counter
from collections.abc import Hashable

# After this many files of a folder with the same flags, the build probably works through all of it.
CONVINCING_FILES = 4


class Odds:
    """One run's, which has so many `cores`. It learns from the compilers that wait."""

    def __init__(self, cores: int) -> None:
        self._cores, self._waiting, self._most_waiting = cores, 0, 0
        self._asked = Counter[Hashable]()

    def count_waiting(self, change: int) -> None:
        self._waiting += change
        self._most_waiting = max(self._most_waiting, self._waiting)

    def pays_after(self, kind: Hashable, shares_much: bool, may_fuse: bool) -> bool:
        """Another file of this `kind`, which is its folder and flags, has been asked for and was not foreseen."""
        self._asked[kind] += 1
        leaves_cores_idle = max(self._most_waiting, self._waiting + 1) < self._cores
        is_convincing = may_fuse and self._asked[kind] >= CONVINCING_FILES
        return shares_much or (self._asked[kind] > 1 and leaves_cores_idle) or is_convincing

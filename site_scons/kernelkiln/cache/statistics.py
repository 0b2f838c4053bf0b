"""The hits and misses of the builds that have used a store."""

import contextlib
import fcntl
import json
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import read_state
from kernelkiln.cache.store import LAYOUT

FORMAT = 1


class Counts(NamedTuple):
    """Compiles, by where their objects came from. The `remote_hits` are among the `hits`."""

    hits: int = 0
    remote_hits: int = 0
    misses: int = 0
    uncacheable: int = 0


class Statistics:
    """One file in the store's folder. It is not exported, and counts that cannot be written are dropped."""

    def __init__(self, folder: str | Path) -> None:
        self._file = Path(folder, LAYOUT, "statistics.json")

    def read(self) -> tuple[Counts, str]:
        """The counts, and the date from which they run."""
        state = read_state(self._file, FORMAT)
        numbers = (state.get(name) for name in Counts._fields)
        return Counts(*(each if isinstance(each, int) else 0 for each in numbers)), str(state.get("since", ""))

    def add(self, more: Counts) -> None:
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX)
                counts, since = self.read()
                totals = Counter(counts._asdict()) + Counter(more._asdict())
                stream.truncate(0)
                json.dump({"format": FORMAT, "since": since or time.strftime("%Y-%m-%d"), **totals}, stream)

    def zero(self) -> None:
        self._file.unlink(missing_ok=True)

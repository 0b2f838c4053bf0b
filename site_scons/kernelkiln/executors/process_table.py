"""The machine's processes, read so that thousands that only wait cost next to nothing."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from kernelkiln.base.pacing import Pace

LISTING_SHARE = 0.01
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Status(NamedTuple):
    """One process now. `cpu_ticks` include those of the children that it has waited for."""

    name: str
    state: str
    parent: int
    cpu_ticks: int


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as stream:
            return os.fsdecode(stream.read(4096))
    except OSError:
        return ""


def status_of(pid: int) -> Status | None:
    start, _, rest = _read(pid, "stat").rpartition(") ")
    fields = rest.split()
    return Status(start.partition("(")[2], fields[0], int(fields[1]), sum(map(int, fields[11:15]))) if fields else None


def ending_signal(pid: int) -> int:
    """The one that a process has died of, while its parent has not yet waited for it. Otherwise 0."""
    fields = _read(pid, "stat").rpartition(") ")[2].split()
    return os.WTERMSIG(int(fields[49])) if fields else 0


def ignored_signals(pid: int) -> set[int]:
    return _signals(pid, "SigIgn")


def caught_signals(pid: int) -> set[int]:
    return _signals(pid, "SigCgt")


def _signals(pid: int, field: str) -> set[int]:
    found = re.search(rf"^{field}:\s*(\w+)", _read(pid, "status"), re.MULTILINE)
    mask = int(found[1], 16) if found else 0
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def resident_bytes(pid: int, with_files: bool = True) -> int:
    """Pages of files are shared, so in a sum over many copies of one program they are better left out."""
    fields = _read(pid, "statm").split()
    return (int(fields[1]) - (0 if with_files else int(fields[2]))) * _PAGE_BYTES if fields else 0


class ProcessTable:
    """Who started whom. Each process is read once, when it is first listed. It is for one thread."""

    def __init__(self) -> None:
        self._parents: dict[str, int] = {}
        self._children: dict[int, set[int]] = defaultdict(set)
        self._pace = Pace(LISTING_SHARE)

    def _refresh(self) -> None:
        with self._pace.doing():
            names = set(os.listdir("/proc"))
            gone, new = self._parents.keys() - names, names - self._parents.keys()
        for name in gone:
            self._children.get(self._parents.pop(name), set()).discard(int(name))
            self._children.pop(int(name), None)
        for name in new:
            if name.isdecimal() and (status := status_of(int(name))):
                self._parents[name] = status.parent
                self._children[status.parent].add(int(name))

    def tree(self, top: int, without: Collection[int] = ()) -> list[int]:
        """A process and all below it, but for the trees of `without`."""
        if self._pace.is_due:
            self._refresh()
        found = [top]
        for pid in found:
            found += (child for child in self._children.get(pid, ()) if child != top and child not in without)
        return found

"""Which actions are running now, so that each runs once for all who share a store, such as the ranks of a server.

A lock is on some bytes of one empty file, so it ends with its process. Without locks, an action may run twice.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelkiln.cache.store import LAYOUT

# Each key has this many bytes. Its holder locks as many of them as its process id says, for others to read.
_BYTES_OF_A_KEY = 2**22
_KEY_DIGITS = 10
_FLOCK = struct.Struct("hhqqi0q")


def _lock(descriptor: int, command: int, key: str) -> tuple[int, int]:
    """The kind and the length of the lock that is in the way, for `F_OFD_GETLK`."""
    asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, int(key[:_KEY_DIGITS], 16) * _BYTES_OF_A_KEY, os.getpid(), 0)
    kind, _, _, length, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, command, asked))
    return kind, length


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith((b"T", b"t"))
    return False


def _is_held(descriptor: int, key: str) -> bool:
    """Nobody waits for a build that is stopped."""
    kind, holder = _lock(descriptor, fcntl.F_OFD_GETLK, key)
    return kind != fcntl.F_UNLCK and not _is_stopped(holder)


class ActionLocks:
    """Those of the store in `folder`. Keys are the digests of actions."""

    def __init__(self, folder: str) -> None:
        self._file = Path(folder, LAYOUT, "locks")
        self._held: dict[object, contextlib.ExitStack] = {}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as stream:
            yield stream.fileno()

    def are_held(self, keys: Iterable[str]) -> bool:
        with contextlib.suppress(OSError), self._opened() as descriptor:
            return any(_is_held(descriptor, key) for key in keys)
        return False

    def take(self, owner: object, keys: Iterable[str]) -> bool:
        """All of them, or none if somebody is at work on one."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = stack.enter_context(self._opened())
            for key in sorted(keys):
                try:
                    _lock(descriptor, fcntl.F_OFD_SETLK, key)
                except BlockingIOError:
                    kind, holder = _lock(descriptor, fcntl.F_OFD_GETLK, key)
                    if kind == fcntl.F_UNLCK or not _is_stopped(holder):
                        return False
            self._held[owner] = stack.pop_all()
        return True

    def release(self, owner: object) -> None:
        if stack := self._held.pop(owner, None):
            stack.close()

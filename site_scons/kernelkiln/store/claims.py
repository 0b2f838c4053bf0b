"""Which items are being compiled into a cache now, so that the ranks of a server compile each once.

A claim is a lock on some bytes of one empty file, so it ends with its process. Where there are no locks, there are no
claims, and a file may be compiled twice.
"""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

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
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _is_held(descriptor: int, key: str) -> bool:
    """Nobody waits for a build that is stopped."""
    kind, holder = _lock(descriptor, fcntl.F_OFD_GETLK, key)
    return kind != fcntl.F_UNLCK and not _is_stopped(holder)


class Claims:
    """Those of one cache. Keys are hexadecimal."""

    def __init__(self, file: Path) -> None:
        self._file = file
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

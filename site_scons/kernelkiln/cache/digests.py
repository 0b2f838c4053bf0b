"""Digests of files. Each is read again only when its time stamps, size or inode change."""

import contextlib
import os
import threading
import time
from pathlib import Path

from kernelkiln.base.files import digest, file_digest, read_state, stamp, stamp_of, write_atomic, write_state

FORMAT = 1
# A file this young may be written again without its time stamps moving.
SETTLE_NS = 2 * 10**9
MOST_KNOWN_FILES = 100_000
# Compilers and their libraries are this large.
LARGE_BYTES = 2**22
DIGITS = 32
CHANGED_MEANWHILE = "changed while compiling"


def has_settled(stamps: list[int]) -> bool:
    return time.time_ns() - stamps[0] > SETTLE_NS


class FileDigests:
    """They are remembered in `file`. Those of large files are also shared with all processes, through `shared`."""

    def __init__(self, file: Path | None = None, shared: Path | None = None) -> None:
        self._file, self.shared = file, shared
        stored = read_state(file, FORMAT).get("files") if file else None
        self._known: dict[str, object] = stored if isinstance(stored, dict) else {}
        self._is_dirty = False
        self._lock = threading.Lock()

    def _read(self, path: str, stamps: list[int]) -> str:
        is_large = stamps[2] >= LARGE_BYTES
        memo = self.shared / digest(path, stamps) if self.shared and is_large else None
        with contextlib.suppress(OSError):
            if memo and len(content := memo.read_text()) == DIGITS:
                return content
        content = file_digest(path)[:DIGITS]
        with contextlib.suppress(OSError):
            if memo and stamp(path) == stamps and has_settled(stamps):
                write_atomic(memo, content)
        return content

    def of(self, path: str, status: os.stat_result | None = None) -> str:
        """Empty if it cannot be read, and no digest if it is being changed. The caller may have its `status`."""
        stamps = stamp_of(status) if status else stamp(path)
        match self._known.get(path):
            case [known_stamps, str(content)] if known_stamps == stamps:
                return content
        try:
            content = self._read(path, stamps) if stamps else ""
        except OSError:
            return ""
        if stamp(path) != stamps:
            return CHANGED_MEANWHILE
        if stamps and has_settled(stamps):
            with self._lock:
                self._known[path], self._is_dirty = [stamps, content], True
        return content

    def save(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._is_dirty and self._file:
                write_state(self._file, FORMAT, files=dict(list(self._known.items())[-MOST_KNOWN_FILES:]))
                self._is_dirty = False

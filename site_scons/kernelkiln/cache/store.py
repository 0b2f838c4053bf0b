"""The store: blobs, results and manifests, each found by its name alone.

Every file appears by rename and is checked when it is read, so builds on any number of machines can share a folder.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import stamp, write_atomic
from kernelkiln.cache.encoding import MOST_ENTRY_BYTES, MOST_LIST_BYTES, is_sound, pack, unpack

LAYOUT = "v2"
BLOBS, RESULTS, MANIFESTS, HISTORY = KINDS = ("blobs", "results", "manifests", "history")
# The status of running shards. It is neither counted nor exported.
SHARDS = "shards"
MOST_COUNTS = 1000
_DATA = "data"


class Entry(NamedTuple):
    """One file of a store. `key` is a digest."""

    kind: str
    key: str

    @property
    def path(self) -> str:
        return f"{LAYOUT}/{self.kind}/{self.key[:2]}/{self.key}"

    def encode(self, data: bytes) -> bytes:
        return pack(self.path, {_DATA: data})

    def decode(self, encoded: bytes) -> bytes | None:
        """None if it is damaged."""
        most_bytes = MOST_ENTRY_BYTES if self.kind == BLOBS else MOST_LIST_BYTES
        return (unpack(self.path, encoded, most_bytes) or {}).get(_DATA)


class SizeCounter:
    """The bytes in a store's folder, so that no build has to list it.

    Writers append their numbers, which needs no lock. Whoever reads a long list replaces it by its sum. A number that
    is lost in between is counted again by the next pruning.
    """

    def __init__(self, folder: str | Path) -> None:
        self._file = Path(folder, LAYOUT, "size")

    def add(self, size_bytes: int) -> None:
        with self._file.open("ab", buffering=0) as stream:
            stream.write(b"%d\n" % size_bytes)

    def set(self, size_bytes: int) -> None:
        with contextlib.suppress(OSError):
            write_atomic(self._file, b"%d\n" % size_bytes)

    def read(self) -> int:
        try:
            numbers = re.findall(rb"-?\d+", self._file.read_bytes())
        except OSError:
            return 0
        total = sum(map(int, numbers))
        if len(numbers) > MOST_COUNTS:
            self.set(total)
        return total


class Store(NamedTuple):
    """Entries are looked for in all `folders`, and written to the `writable` one. That is among them, or empty."""

    folders: Sequence[str] = ()
    writable: str = ""

    @classmethod
    def at(cls, folder: str | Path) -> "Store":
        return cls([str(folder)], str(folder))

    def has(self, entry: Entry) -> bool:
        return any(os.path.exists(f"{folder}/{entry.path}") for folder in self.folders)

    def read_all(self, entry: Entry) -> Iterator[bytes]:
        """What each folder holds under that name. A damaged entry is removed, so that it is written again."""
        for folder in self.folders:
            data, path = None, Path(folder, entry.path)
            with contextlib.suppress(OSError):
                data = entry.decode(path.read_bytes())
                if folder == self.writable and data is None:
                    path.unlink()
                elif folder == self.writable:
                    os.utime(path)
            if data is not None:
                yield data

    def read(self, entry: Entry) -> bytes | None:
        return next(self.read_all(entry), None)

    def read_encoded(self, entry: Entry) -> bytes | None:
        for folder in self.folders:
            with contextlib.suppress(OSError):
                if is_sound(entry.path, encoded := Path(folder, entry.path).read_bytes()):
                    return encoded
        return None

    def size_of(self, entry: Entry) -> int:
        """In bytes, as it is encoded."""
        stamps = (stamp(f"{folder}/{entry.path}") for folder in self.folders)
        return next((found[2] for found in stamps if found), 0)

    def write_encoded(self, entry: Entry, encoded: bytes) -> None:
        path, replaced_bytes = Path(self.writable, entry.path), 0
        with contextlib.suppress(FileNotFoundError):
            replaced_bytes = path.stat().st_size
        write_atomic(path, encoded)
        SizeCounter(self.writable).add(len(encoded) - replaced_bytes)

    def write(self, entry: Entry, data: bytes) -> None:
        self.write_encoded(entry, entry.encode(data))

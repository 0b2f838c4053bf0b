"""The kept results of steps, by key. Nothing that goes wrong here fails a compile."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kernelkiln.model.action import Turn
from kernelkiln.model.parcel import Parts, pack, unpack
from kernelkiln.model.shelving import Shelving, step_path

_NOTES = "notes"


class RemoteSteps(Protocol):
    """The worker's way to a remote store."""

    def fetch(self, keys: Sequence[str]) -> None:
        """Returns when those that the store has are in one of the shelf's folders."""

    def offer(self, key: str) -> None: ...


class Kept(NamedTuple):
    """One step's files, and what else is known of it."""

    files: Parts
    notes: Mapping[str, Any]


class Shelf:
    """One compile's. Any thread may use it."""

    def __init__(self, shelving: Shelving, remote: RemoteSteps | None = None) -> None:
        self.shelving, self._remote = shelving, remote
        self._asked_for: set[str] = set()

    @property
    def is_open(self) -> bool:
        return bool(self.shelving.folders)

    def key(self, *facts: object) -> str:
        return hashlib.sha256(ascii((self.shelving.compilers, facts)).encode()).hexdigest()[:32]

    def _paths(self, key: str) -> list[str]:
        return [step_path(folder, key) for folder in self.shelving.folders]

    def _fetch(self, keys: Iterable[str]) -> None:
        if self._remote and (new := [key for key in keys if key not in self._asked_for]):
            self._asked_for.update(new)
            self._remote.fetch(new)

    def prefetch(self, keys: Iterable[str]) -> None:
        """Ask the remote store for several at once."""
        self._fetch(key for key in keys if not any(map(os.path.exists, self._paths(key))))

    def _read(self, key: str) -> Kept | None:
        for path in self._paths(key):
            with contextlib.suppress(OSError):
                if parts := unpack(key, Path(path).read_bytes()):
                    if path == step_path(self.shelving.writable_folder, key):
                        with contextlib.suppress(OSError):
                            os.utime(path)
                    return Kept(parts, json.loads(parts[_NOTES]))
        return None

    def get(self, key: str) -> Kept | None:
        if kept := self._read(key):
            return kept
        self._fetch([key])
        return self._read(key)

    @property
    def is_writable(self) -> bool:
        return bool(self.shelving.writable_folder)

    def put(self, key: str, files: Parts, **notes: object) -> None:
        if not self.is_writable:
            return
        path = Path(step_path(self.shelving.writable_folder, key))
        partial = path.with_name(f".{os.urandom(8).hex()}.partial")
        with contextlib.suppress(OSError):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(pack(key, {**files, _NOTES: json.dumps(notes).encode()}))
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            if self._remote:
                self._remote.offer(key)


class TwinLock:
    """Twins are compiles of one file with other macros and the same preprocessed text.

    A build of several modules gives each its own name as a macro, so a file that was compiled ahead is rarely asked for
    with quite the same flags. Within a run, the later twin waits, and then finds the steps of the first.
    """

    def __init__(self, shelf: Shelf) -> None:
        self._folder, self._descriptor = shelf.shelving.twin_folder, -1

    def take(self, key: str, turn: Turn, may_wait: bool = True) -> None:
        """Only a compile of one file `may_wait`. It holds no other lock, so no two wait for each other."""
        if not self._folder:
            return
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, exist_ok=True)
            # The lock goes with this process, so a twin that is killed leaves the work to the next.
            self._descriptor = os.open(os.path.join(self._folder, key), os.O_RDWR | os.O_CREAT)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if may_wait:
                    turn.pass_on()
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def release(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

"""The files that a compile read, by content and under names that do not depend on where the checkout lies."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from kernelkiln.base.files import file_digest, read_state, stamp, write_state

FORMAT = 1
# A file this young may be written again without its time stamps moving.
SETTLE_NS = 2 * 10**9
CHANGED_MEANWHILE = "changed while compiling"
Inputs = Mapping[str, str]


class Places:
    """Folders that differ between machines, each with a placeholder such as `@cutlass`."""

    def __init__(self, root: Path, folders: Mapping[str, str]) -> None:
        self._root, self.folders = str(root), dict(folders)
        prefixes = [(name + "/", folder) for name, folder in folders.items() if folder != self._root]
        self._prefixes = sorted(
            {
                (name, spelling + "/")
                for name, folder in [*prefixes, ("", self._root)]
                for spelling in _spellings(folder)
            },
            key=lambda prefix: -len(prefix[1]),
        )

    def portable(self, path: str) -> str:
        full = os.path.join(self._root, path)
        short = os.path.normpath(full)
        if ".." in full and os.path.realpath(short) != os.path.realpath(full):
            short = os.path.realpath(full)
        for name, prefix in self._prefixes:
            if short.startswith(prefix):
                inside = short[len(prefix) :]
                return f"./{inside}" if not name and inside.startswith("@") else name + inside
        # A relative path that leaves the project moves with it.
        return short if os.path.isabs(path) else os.path.relpath(short, self._root)

    def real(self, portable: str) -> str:
        name, _, rest = portable.partition("/")
        return os.path.join(self.folders[name], rest) if name in self.folders else os.path.join(self._root, portable)

    def argument(self, portable: str) -> str:
        """For a command that runs in the project's root: relative where it can be, so that logs and caches travel."""
        if not portable.startswith("@"):
            return portable
        return self.real(portable).rstrip("/").removeprefix(self._root + "/")


def _spellings(folder: str) -> set[str]:
    return {os.path.normpath(folder), os.path.realpath(folder)}


class Digests:
    """Contents of input files. Each is read again only when its time stamps, size or inode change."""

    def __init__(self, places: Places, file: Path) -> None:
        self._places, self._file = places, file
        known = read_state(file, FORMAT).get("files")
        self._known: dict[str, list[object]] = known if isinstance(known, dict) else {}
        self._planned: dict[str, str | None] = {}
        self._dirty = False
        self._lock = threading.Lock()

    def _current(self, portable: str) -> tuple[str | None, int]:
        """The digest, and when the file last changed."""
        path = self._places.real(portable)
        before = stamp(path)
        if before is None:
            return None, 0
        if (known := self._known.get(portable)) and known[0] == before:
            return str(known[1]), before[0]
        try:
            content = file_digest(path)[:32]
        except OSError:
            return None, 0
        after = stamp(path) or before
        if after == before and time.time_ns() - after[0] > SETTLE_NS:
            with self._lock:
                self._known[portable], self._dirty = [after, content], True
        return content, after[0]

    def first_change(self, inputs: Inputs) -> str | None:
        """A file that no longer has the recorded content. Each file is looked at once."""
        for portable, recorded in inputs.items():
            if portable not in self._planned:
                self._planned[portable] = self._current(portable)[0]
            if self._planned[portable] != recorded:
                return portable
        return None

    def snapshot(self, portables: Iterable[str], began_ns: int) -> dict[str, str]:
        """What a compile that began at `began_ns` read. A file written since then matches nothing later."""
        inputs = {}
        for portable in sorted(portables):
            content, changed_ns = self._current(portable)
            whole_seconds = changed_ns % 10**9 == 0
            since = began_ns - began_ns % 10**9 if whole_seconds else began_ns
            edited = since <= changed_ns <= max(time.time_ns(), began_ns) + 60 * 10**9
            inputs[portable] = CHANGED_MEANWHILE if content is None or edited else content
        return inputs

    def save(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._dirty:
                write_state(self._file, FORMAT, files=self._known)
                self._dirty = False

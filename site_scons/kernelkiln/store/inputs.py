"""The files that decided a compile, by content and under names that do not depend on where the checkout lies."""

import contextlib
import functools
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import msgspec

from kernelkiln.base.files import digest, file_digest, read_state, stamp, write_state

FORMAT = 1
# A file this young may be written again without its time stamps moving.
SETTLE_NS = 2 * 10**9
MAX_LINK_DEPTH = 40
MOST_KNOWN_FILES = 100_000

Inputs = Mapping[str, str]
"""From a portable path to a digest of the file, or to one of the states below."""
ABSENT = "absent"
PRESENT = "present"
CHANGED_MEANWHILE = "changed while compiling"
# Stands among the inputs of an object that holds the path of its checkout, as debug information does. Behind a slash,
# a placeholder says that the object names that one folder.
LOCATION = "@location"
ELSEWHERE = "elsewhere"
# Stands there for no file either, with the headers that nvcc would list in a depfile.
HEADERS = "@headers"
_RESOLVED = "*"


class Places:
    """Folders that differ between machines or checkouts, each with a placeholder such as `@cutlass`.

    Any other path stays as the compiler was given it: a relative one moves with `root`, and an absolute one does not.
    `movable` names the placeholders that stand for the checkout itself. Nobody cares where the `fleeting` ones of
    those lay, so they are no part of its `location`.
    """

    def __init__(
        self, root: Path, folders: Mapping[str, str], movable: Collection[str] = (), fleeting: Collection[str] = ()
    ) -> None:
        self._root, self.folders = str(root), dict(folders)
        self.movable_names, self.fleeting = list(movable), list(fleeting)
        self.movable = [folders[name] for name in movable]
        self.exact_location = digest(self._root, self.movable)
        is_root_fleeting = any(f"{root}/".startswith(f"{folders[name]}/") for name in fleeting)
        lasting = [folders[name] for name in movable if name not in fleeting]
        self.location = digest("" if is_root_fleeting else self._root, lasting)
        self._resolved = {name + _RESOLVED: os.path.realpath(folder) for name, folder in folders.items()}
        spellings = {(name, f"{spelling}/") for name, folder in folders.items() for spelling in _spellings(folder)}
        self._prefixes = sorted(spellings, key=lambda prefix: (-len(prefix[1]), prefix[0]))

    def location_of(self, name: str) -> str:
        return digest(self.folders.get(name))

    def portable(self, path: str) -> str:
        """A path that leads out of a place moves with it, since another copy would lead elsewhere."""
        short = os.path.normpath(path)
        if ".." in path:
            is_same = os.path.realpath(self.absolute(short)) == os.path.realpath(self.absolute(path))
            start = next((prefix for _, prefix in self._prefixes if path.startswith(prefix)), "")
            short = short if is_same and short.startswith(start) else path
        if not os.path.isabs(short):
            return f"./{short}" if short.startswith("@") else short
        for name, prefix in self._prefixes:
            if f"{short}/".startswith(prefix):
                return f"{name}/{short[len(prefix) :]}"
        return short

    def as_spelled(self, path: str) -> str:
        """A portable path from which `respelled` gives back every character."""
        for name, prefix in self._prefixes:
            if path.startswith(prefix):
                return f"{name}{'' if prefix[:-1] == self.folders[name] else _RESOLVED}/{path[len(prefix) :]}"
        return f"@/{path}" if path.startswith("@") else path

    def respelled(self, portable: str) -> str:
        name, _, rest = portable.partition("/")
        if name == "@" or not name.startswith("@"):
            return rest if name == "@" else portable
        return f"{self.folders.get(name) or self._resolved.get(name, name)}/{rest}"

    def portable_messages(self, text: str) -> str:
        """Messages from which `respelled_messages` gives those of another checkout."""
        for name, folder in sorted(self.folders.items(), key=lambda place: -len(place[1])):
            text = re.sub(rf"(?<![\w./-]){re.escape(folder)}/", f"\0{name}/", text)
        return text

    def respelled_messages(self, text: str) -> str:
        return re.sub(r"\0(@\w+)", lambda found: self.folders.get(found[1], found[1]), text)

    def portable_text(self, text: str) -> str:
        """A flag, with placeholders for the folders in it."""
        for name, prefix in self._prefixes:
            if prefix[:-1] in text:
                text = re.sub(
                    rf"(?:^|(?<=-[IL])|(?<=-idirafter)|(?<=-isystem)|(?<=[=,\s\"])){re.escape(prefix[:-1])}(?=[/,\s\"]|$)",
                    name,
                    text,
                )
        return text

    def absolute(self, path: str) -> str:
        return os.path.join(self._root, path)

    def real(self, portable: str) -> str:
        name, _, rest = portable.partition("/")
        return os.path.join(self.folders[name], rest) if name in self.folders else self.absolute(portable)

    def argument(self, portable: str) -> str:
        """For a command that runs in the root: relative where it can be, so that logs and caches travel."""
        if not portable.startswith("@"):
            return portable
        return self.real(portable).rstrip("/").removeprefix(self._root + "/")


def _spellings(folder: str) -> set[str]:
    return {os.path.normpath(folder), os.path.realpath(folder)} - {"/"}


def _is_since(changed_ns: int, began_ns: int) -> bool:
    """A file system that keeps whole seconds is given the benefit of no doubt. A time far ahead is a wrong clock's."""
    since = began_ns - began_ns % 10**9 if changed_ns % 10**9 == 0 else began_ns
    return since <= changed_ns <= max(time.time_ns(), began_ns) + 60 * 10**9


def _way_watcher(began_ns: int) -> Callable[[str], bool]:
    """Tells whether a link or a folder on the way to a path was put there since `began_ns`."""

    @functools.cache
    def changed(path: str, depth: int = 0) -> bool:
        parent = os.path.dirname(path)
        if parent == path or depth > MAX_LINK_DEPTH:
            return False
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                here = _is_since(status.st_ctime_ns, began_ns)
                here = here or changed(os.path.join(parent, os.readlink(path)), depth + 1)
            else:
                # New entries move both of a folder's times. Renaming it moves only one.
                here = status.st_ctime_ns > status.st_mtime_ns and _is_since(status.st_ctime_ns, began_ns)
        except OSError:
            return True
        return here or changed(parent, depth)

    return changed


class KnownFiles:
    """Digests of files by their paths. Each is read again only when its time stamps, size or inode change."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._known: dict[str, tuple[list[int], str]] = {}
        with contextlib.suppress(msgspec.ValidationError):
            stored = read_state(file, FORMAT).get("files", {}) if file else {}
            self._known = msgspec.convert(stored, dict[str, tuple[list[int], str]])
        self._dirty = False
        self._lock = threading.Lock()

    def current(self, path: str) -> tuple[str | None, int]:
        """The digest, and when the file last changed."""
        before = stamp(path)
        if before is None:
            return None, 0
        if (known := self._known.get(path)) and known[0] == before:
            return known[1], before[0]
        try:
            content = file_digest(path)[:32]
        except OSError:
            return None, 0
        after = stamp(path) or before
        if after == before and time.time_ns() - after[0] > SETTLE_NS:
            with self._lock:
                self._known[path], self._dirty = (after, content), True
        return content, after[0]

    def save(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._dirty and self._file:
                write_state(self._file, FORMAT, files=dict(list(self._known.items())[-MOST_KNOWN_FILES:]))
                self._dirty = False


class Digests:
    """Contents of input files, by their portable paths."""

    def __init__(self, places: Places, known: KnownFiles) -> None:
        self._places, self.known = places, known

    def current(self, portable: str) -> tuple[str | None, int]:
        return self.known.current(self._places.real(portable))

    def holds(self, portable: str, recorded: str) -> bool:
        if recorded in (ABSENT, PRESENT):
            return os.path.exists(self._places.real(portable)) == (recorded == PRESENT)
        return self.current(portable)[0] == recorded

    def snapshot(self, read: Iterable[str], present: Iterable[str], began_ns: int) -> dict[str, str]:
        """The files of a compile that began at `began_ns`. One that was written since then matches nothing later."""
        inputs, way_changed, contents_count = {}, _way_watcher(began_ns), set(read)
        for portable in sorted({*contents_count, *present}):
            content, changed_ns = self.current(portable)
            if content is None or _is_since(changed_ns, began_ns) or way_changed(self._places.real(portable)):
                inputs[portable] = CHANGED_MEANWHILE
            else:
                inputs[portable] = content if portable in contents_count else PRESENT
        return inputs

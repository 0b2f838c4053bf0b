"""The inputs of a result, and whether they still hold.

| name                | its state                                                                  |
|---------------------|----------------------------------------------------------------------------|
| a portable path     | `ABSENT`, one of `_KINDS`, a digest of a folder's names, or one of a file  |
| `$NAME`             | a digest of that variable, or `ABSENT`                                     |
| `$PATH/as`          | the state of the first such file in the folders that the variable lists    |
| `=a.h`, NUL, `b.h`  | which of these equal files have one date, and which one inode              |
| `@tree:macro`       | a digest of what the object would call that root's folder; see `Naming`    |
"""

import contextlib
import enum
import functools
import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kernelkiln.base.files import digest, stamp_of
from kernelkiln.cache.digests import CHANGED_MEANWHILE, FileDigests, has_settled
from kernelkiln.cache.paths import PathMap
from kernelkiln.compilers.gcc.flags import FOLDER_LIST_VARIABLES
from kernelkiln.model.action import Inputs
from kernelkiln.model.path_use import PrefixMap

ABSENT = "absent"
# Two steps of one object were made in different folders.
ELSEWHERE = "elsewhere"
LISTING = "names "
_KINDS = ("file", "program", "folder", "device")
EQUAL_FILES = "="
# These stand for the working folder among the roots, and for the locale among the variables.
WORKING_FOLDER, LOCALE = "@cwd", "the locale"
_NAMING = re.compile(r"(@\w+):(\w+)")


class Naming(str, enum.Enum):
    """How a result has come to hold the name of a root's folder."""

    # A flag's value or a file's text spells it, so it is never taken for another.
    TEXT = "text"
    # Through `__FILE__` or debug information, which prefix maps apply to.
    MACRO = "macro"
    DEBUG = "debug"
    # In the same ways, where no prefix map applies.
    LITERAL = "literal"


class Change(NamedTuple):
    """An input that is not as `recorded`. Its name is empty if the record itself is lost."""

    name: str = ""
    recorded: str = ""

    @property
    def naming(self) -> tuple[str, Naming] | None:
        """The root that has moved, if that is the change."""
        found = _NAMING.fullmatch(self.name)
        return (found[1], Naming(found[2])) if found else None


def merged(*sets: Inputs) -> dict[str, str]:
    """Those of several steps. Where they disagree, the result matches nothing."""
    inputs: dict[str, str] = {}
    for name, state in (entry for each in sets for entry in each.items()):
        known = inputs.setdefault(name, state)
        if known.partition(" ")[0] in _KINDS and state != ABSENT:
            inputs[name] = state
        elif known != state and (state.partition(" ")[0] not in _KINDS or known == ABSENT):
            inputs[name] = ELSEWHERE if _NAMING.fullmatch(name) else CHANGED_MEANWHILE
    return inputs


def is_harmless_library(path: str) -> bool:
    """Those that kernelkiln preloads, and fakeroot's. They change no compile's result."""
    return os.path.basename(path).startswith(("kernelkiln-", "libfakeroot"))


def locale_name(environ: Mapping[str, str], category: str) -> str:
    """The locale that these variables choose for a category, such as LC_CTYPE."""
    return next(filter(None, map(environ.get, ("LC_ALL", category, "LANG"))), "C")


def locale_of(environ: Mapping[str, str]) -> str:
    """As far as gcc's messages show it: their language, and whether their quotes may be UTF-8."""
    ctype, messages = locale_name(environ, "LC_CTYPE"), locale_name(environ, "LC_MESSAGES")
    language = environ.get("LANGUAGE") or messages.partition(".")[0]
    is_english = language in ("C", "POSIX") or re.fullmatch(r"en\w*(?::en\w*)*", language)
    return f"{'' if is_english else language}.{ctype.partition('.')[2].lower().replace('-', '')}"


def _link_status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


def _is_same(before: os.stat_result | None, now: os.stat_result | None) -> bool:
    """A folder's times change with its entries, which are looked at one by one."""
    if before is None or now is None:
        return before is now
    is_same_file = (before.st_dev, before.st_ino, before.st_mode) == (now.st_dev, now.st_ino, now.st_mode)
    return is_same_file and (stat.S_ISDIR(now.st_mode) or stamp_of(before) == stamp_of(now))


class InputStates:
    """The inputs of compiles with these surroundings. Each is looked at once, so make another to look again."""

    def __init__(
        self, paths: PathMap, environ: Mapping[str, str], digests: FileDigests, prefix_maps: Sequence[PrefixMap] = ()
    ) -> None:
        self.paths, self.environ, self.digests, self._prefix_maps = paths, environ, digests, prefix_maps
        self._resolved, self._statuses = functools.cache(self._resolve), dict[str, os.stat_result | None]()
        # Whether anything was learned that the files' statuses do not vouch for.
        self._goes_past_statuses = False
        self.kind, self.contents = functools.cache(self._kind), functools.cache(self._contents)
        self._verdicts: dict[tuple[str, str], bool] = {}

    def link_status(self, path: str) -> os.stat_result | None:
        if path not in self._statuses:
            status = self._statuses[path] = _link_status(path)
            self._goes_past_statuses |= bool(
                status and not stat.S_ISDIR(status.st_mode) and not has_settled(stamp_of(status))
            )
        return self._statuses[path]

    def is_unchanged(self, most_paths: int) -> bool:
        """Whether a new look would find all the same. This is quicker than one, unless it has over `most_paths`."""
        if self._goes_past_statuses or len(self._statuses) > most_paths:
            return False
        return all(_is_same(status, _link_status(path)) for path, status in self._statuses.items())

    def _resolve(self, path: str) -> str:
        """As `os.path.realpath`, which would look at the same folders again for each of their files."""
        parent, _, name = path.rpartition("/")
        folder = self._resolved(parent) if parent else ""
        if name in ("", ".", ".."):
            return folder.rpartition("/")[0] if name == ".." else folder
        # A link that leads nowhere, or in a circle, stays as it is.
        if (status := self.link_status(path)) and stat.S_ISLNK(status.st_mode):
            with contextlib.suppress(OSError):
                if os.path.exists(path):
                    return self._resolved(os.path.join(f"{folder}/", os.readlink(path)))
            self._goes_past_statuses = True
        return f"{folder}/{name}"

    def _kind(self, path: str) -> str:
        status = self.link_status(path)
        if status and stat.S_ISLNK(status.st_mode):
            status = self.link_status(self._resolved(path) or "/")
        if status is None or stat.S_ISLNK(status.st_mode):
            return ABSENT
        mode = status.st_mode
        if stat.S_ISREG(mode):
            return "program" if mode & stat.S_IXUSR else "file"
        return "folder" if stat.S_ISDIR(mode) else "device"

    def _contents(self, path: str) -> str:
        """With where its links lead. Compilers name headers so, find their own files, and tell folders apart."""
        kind, resolved = self.kind(path), self._resolved(path)
        if kind in (ABSENT, "device"):
            return kind
        content = kind if kind == "folder" else self.digests.of(resolved, self.link_status(resolved)) or kind
        if resolved in (path, "") or content == CHANGED_MEANWHILE:
            return content
        target, plain = (self.paths.portable(each).replace("*", "", 1) for each in (resolved, os.path.normpath(path)))
        return content if target == plain else f"{content} {target}"

    def listing(self, path: str) -> str:
        self._goes_past_statuses = True
        try:
            return LISTING + digest(sorted(os.listdir(path)))
        except OSError:
            return ABSENT

    def sameness(self, paths: Sequence[str]) -> str:
        """For `#pragma once`, gcc takes equal files of one date for one file, and clang those of one inode."""
        statuses = [self.link_status(self._resolved(path)) for path in paths]
        dates, inodes = ([each and each[field] for each in statuses] for field in (stat.ST_MTIME, stat.ST_INO))
        return digest(list(map(dates.index, dates)), list(map(inodes.index, inodes)))

    def variable(self, name: str) -> str:
        """It may be a secret, so only its digest is kept."""
        text = locale_of(self.environ) if name == LOCALE else self.environ.get(name)
        if name == "LD_PRELOAD":
            text = ":".join(each for each in re.findall("[^ :]+", text or "") if not is_harmless_library(each)) or None
        if text is None:
            return ABSENT
        return digest(list(map(self.paths.portable, text.split(":"))) if name in FOLDER_LIST_VARIABLES else text)

    def first_in(self, variable: str, name: str) -> str:
        folders = self.environ[variable].split(":") if self.environ.get(variable) else []
        wanted = ("program",) if variable == "PATH" else ("program", "file")
        candidates = (self.paths.absolute(os.path.join(folder, name)) for folder in folders)
        return next((self.contents(path) for path in candidates if self.kind(path) in wanted), ABSENT)

    def _folder_of(self, root: str) -> str:
        """gcc calls its working folder by PWD, if that leads there."""
        if root != WORKING_FOLDER:
            return self.paths.roots.get(root, "")
        self._goes_past_statuses = True
        logical = self.environ.get("PWD", "/")
        return logical if os.path.realpath(logical) == self.paths.cwd else self.paths.cwd

    def is_mapped(self, root: str, how: Naming) -> bool:
        return self._called(root, how) != [self._folder_of(root)]

    def _called(self, root: str, how: Naming) -> list[str]:
        """Compilers disagree on which of several prefix maps counts, so all that apply are listed."""
        folder = self._folder_of(root)
        # Only the working folder is named without a file in it.
        start = folder if root == WORKING_FOLDER else f"{folder}/"
        maps = (each for each in self._prefix_maps if how.value in each.applies_to and start.startswith(each.old))
        return [each.new + start.removeprefix(each.old) for each in maps] or [folder]

    def naming(self, roots: Iterable[str], how: Naming) -> dict[str, str]:
        return {f"{root}:{how.value}": digest(self._called(root, how)) for root in roots}

    def is_relocatable(self, root: str) -> bool:
        roots = self.paths.roots_of([self.paths.portable(self.paths.cwd)]) if root == WORKING_FOLDER else {root}
        return not roots.isdisjoint(self.paths.relocatable)

    def state_like(self, name: str, recorded: str) -> str:
        """Its state now, told as exactly as the `recorded` one."""
        if name.startswith("$"):
            variable, _, file = name[1:].partition("/")
            return self.first_in(variable, file) if file else self.variable(variable)
        if name.startswith("@") and (naming := Change(name).naming):
            root, how = naming
            return recorded if how is not Naming.TEXT and self.is_relocatable(root) else self.naming([root], how)[name]
        if name.startswith(EQUAL_FILES):
            return self.sameness(list(map(self.paths.real, name[1:].split("\0"))))
        path = self.paths.real(name)
        if recorded in (ABSENT, "file", "program", "device"):
            return self.kind(path)
        return self.listing(path) if recorded.startswith(LISTING) else self.contents(path)

    def holds(self, name: str, recorded: str) -> bool:
        if (name, recorded) not in self._verdicts:
            self._verdicts[name, recorded] = self.state_like(name, recorded) == recorded != CHANGED_MEANWHILE
        return self._verdicts[name, recorded]

    def changes(self, inputs: Inputs) -> Iterable[Change]:
        return (Change(name, recorded) for name, recorded in inputs.items() if not self.holds(name, recorded))

    def all_hold(self, inputs: Inputs) -> bool:
        return not any(self.changes(inputs))

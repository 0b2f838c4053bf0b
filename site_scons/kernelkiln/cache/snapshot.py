"""From what a compile was seen to do, to the inputs that its result is stored under."""

import functools
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelkiln.cache.digests import CHANGED_MEANWHILE
from kernelkiln.cache.inputs import ABSENT, EQUAL_FILES, LOCALE, InputStates, Naming
from kernelkiln.cache.paths import PathMap
from kernelkiln.compilers.gcc.flags import TERMINAL_VARIABLE
from kernelkiln.model.observation import Observation, Seen

MAX_LINK_DEPTH = 40
CHANGED_FILE = "a file changed while it was compiled"
# They count only for a compile that has printed something.
_FOR_MESSAGES = (LOCALE, TERMINAL_VARIABLE, "GCC_COLORS", "GCC_URLS", "TERM_URLS", "COLUMNS")
# What is found through the first ones is an input itself, nvcc's are among the flags, and the others leave the object
# as it is. SOURCE_DATE_EPOCH reaches it only through the clock's macros.
_IGNORED_VARIABLE = re.compile(
    r"PATH|LD_LIBRARY_PATH|NVCC_(?:PRE|AP)PEND_FLAGS|SOURCE_DATE_EPOCH"
    r"|PWD|TE?MP(?:DIR)?|MAKEFLAGS|MALLOC_CONF|TERM|LANG(?:UAGE)?|LC_\w+|KERNELKILN_\w+|FAKEROOT\w+|FAKED_MODE"
)
# An interpreter takes its variables without asking for each.
_VARIABLE_IN_SCRIPT = re.compile(rb"(?<=\$)[A-Za-z_]\w*|(?<=\$\{)\w+|\b[A-Z][A-Z0-9_]+\b")
COMPARES_DATES = "it compares the dates of files"


class Snapshot(NamedTuple):
    """`flaw` says why a result with these `inputs` must not be cached."""

    inputs: dict[str, str]
    flaw: str


def _is_since(changed_ns: int, began_ns: int) -> bool:
    """A file system that keeps whole seconds is given the benefit of no doubt. A time far ahead is a wrong clock's."""
    since = began_ns - began_ns % 10**9 if changed_ns % 10**9 == 0 else began_ns
    return since <= changed_ns <= max(time.time_ns(), began_ns) + 60 * 10**9


@functools.lru_cache(1)
def _change_watcher(states: InputStates, began_ns: int) -> Callable[[str], bool]:
    """Tells whether a file, or a link or a folder on the way to it, was put there since `began_ns`."""

    @functools.cache
    def has_changed(path: str, depth: int = 0) -> bool:
        parent, status = path.rpartition("/")[0], states.link_status(path)
        if not path.strip("/") or depth > MAX_LINK_DEPTH:
            return False
        if status is None:
            return True
        is_new = _is_since(status.st_ctime_ns, began_ns)
        if stat.S_ISLNK(status.st_mode):
            try:
                is_new = is_new or has_changed(os.path.join(f"{parent}/", os.readlink(path)), depth + 1)
            except OSError:
                return True
        elif stat.S_ISDIR(status.st_mode):
            # New entries move both of a folder's times. Renaming it moves only one.
            is_new = is_new and status.st_ctime_ns > status.st_mtime_ns
        return is_new or has_changed(parent, depth)

    return has_changed


class _Scan(NamedTuple):
    """What a file's text holds: the folders of these roots, `#pragma once`, and `#pragma GCC dependency`."""

    roots: set[str]
    has_once: bool
    has_dependency: bool


@functools.lru_cache(2**14)
def _scan(paths: PathMap, path: str, _content: str) -> _Scan:
    try:
        text = Path(path).read_bytes()
    except OSError:
        text = b""
    return _Scan(paths.roots_in(text), b"once" in text, bool(re.search(rb"GCC\s+dependency\s*[<\"\\]", text)))


def _scans(states: InputStates, observed: Observation) -> dict[str, _Scan]:
    files = ((path, states.paths.absolute(path)) for path in observed.names(Seen.READ))
    return {
        path: _scan(states.paths, real, states.contents(real)) for path, real in files if states.kind(real) != "device"
    }


def spelled_roots(states: InputStates, observed: Observation) -> set[str]:
    """The roots whose folders are in the text of a file that was read."""
    return set().union(*(scan.roots for scan in _scans(states, observed).values()))


def _equal_files(states: InputStates, headers: Iterable[str]) -> dict[str, str]:
    """Those of an environment are left out: an installer gives its files any dates."""
    paths, by_content = states.paths, defaultdict(list)
    for path in headers:
        by_content[states.contents(paths.absolute(path)).partition(" ")[0]].append(paths.portable(path))
    groups = (sorted(names) for names in by_content.values() if names[1:])
    own = (names for names in groups if not paths.roots_of(names).intersection(paths.relocatable))
    return {EQUAL_FILES + "\0".join(names): states.sameness(list(map(paths.real, names))) for names in own}


def _outermost_missing(states: InputStates, paths: Iterable[str]) -> set[str]:
    """One missing folder stands for everything below it."""

    @functools.cache
    def outermost(path: str) -> str:
        parent = path.rpartition("/")[0]
        is_missing = parent.strip("/") and states.kind(states.paths.absolute(parent)) == ABSENT
        return outermost(parent) if is_missing else path

    return set(map(outermost, paths))


def _files(states: InputStates, observed: Observation, began_ns: int) -> Iterator[tuple[str, str]]:
    """Of two states of one path, the later says more."""
    absolute, has_changed = states.paths.absolute, _change_watcher(states, began_ns)
    for path in observed.names(Seen.FOUND):
        kind = states.kind(absolute(path))
        kind = states.contents(absolute(path)) if kind == "folder" else kind
        yield path, kind if kind != ABSENT or os.path.islink(absolute(path)) else CHANGED_MEANWHILE
    for path in observed.names(Seen.LISTED):
        listing = states.listing(absolute(path))
        is_current = listing == ABSENT or not _is_since(os.stat(absolute(path)).st_ctime_ns, began_ns)
        yield path, listing if is_current else CHANGED_MEANWHILE
    for path in observed.names(Seen.READ, Seen.EXECUTED, Seen.LIBRARY):
        contents = states.contents(real := absolute(path))
        yield path, CHANGED_MEANWHILE if contents == "device" or has_changed(real) else contents
    for path in _outermost_missing(states, observed.names(Seen.MISSING)):
        yield path, ABSENT if states.kind(absolute(path)) == ABSENT else CHANGED_MEANWHILE


def _searches(states: InputStates, observed: Observation) -> dict[str, str]:
    """Another PATH has other folders, so what counts is what a search finds. The loader's cannot be observed."""
    folders = {folder.rstrip("/") for folder in states.environ.get("PATH", "").split(":")}
    looked_for = (path.rpartition("/") for path in observed.names(Seen.FOUND, Seen.MISSING, Seen.EXECUTED, Seen.SCRIPT))
    searches = {("PATH", name) for folder, _, name in looked_for if folder in folders and name.strip(".")}
    searches |= {("LD_LIBRARY_PATH", os.path.basename(path)) for path in observed.names(Seen.LIBRARY)}
    return {f"${variable}/{name}": states.first_in(variable, name) for variable, name in searches}


def _variables(states: InputStates, observed: Observation) -> dict[str, str]:
    names = {"LD_PRELOAD", *observed.names(Seen.VARIABLE)}
    for script in map(states.paths.absolute, observed.names(Seen.SCRIPT)):
        if os.path.isfile(script):
            names.update(map(os.fsdecode, _VARIABLE_IN_SCRIPT.findall(Path(script).read_bytes())))
    names = {name for name in names if not _IGNORED_VARIABLE.fullmatch(name)}.difference(_FOR_MESSAGES)
    names.update(_FOR_MESSAGES if observed.has_messages else ())
    return {f"${name}": states.variable(name) for name in names}


def take_snapshot(states: InputStates, observed: Observation, began_ns: int, spelled: Collection[str] = ()) -> Snapshot:
    """For programs that began at `began_ns`. `spelled` are the roots whose folders their flags' values hold.

    A path that a text spells would be the same in another checkout, so a root that both has files among the inputs and
    is spelled must stay where it is.
    """
    paths = states.paths
    inputs = {paths.portable(path): state for path, state in _files(states, observed, began_ns)}
    scans = _scans(states, observed)
    spelled = set(spelled).union(*(scan.roots for scan in scans.values()))
    inputs |= states.naming(paths.roots_of(inputs) & spelled, Naming.TEXT)
    inputs |= _equal_files(states, (path for path, scan in scans.items() if scan.has_once))
    inputs |= _searches(states, observed) | _variables(states, observed)
    flaw = observed.flaw or COMPARES_DATES * any(scan.has_dependency for scan in scans.values())
    return Snapshot(inputs, flaw or CHANGED_FILE * (CHANGED_MEANWHILE in inputs.values()))

"""Guessing what a build with no graph to read will compile next. A wrong guess costs time, so few are made."""

import contextlib
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import mtime_ns
from kernelkiln.base.pacing import Pace
from kernelkiln.frontends.commands.command import CompileCommand, is_plain_path
from kernelkiln.frontends.commands.invocation import is_ordinary_file

MAX_GUESSES = 512
LISTING_SHARE = 0.005
MAX_SCRIPT_BYTES = 2**20


class Occasion(NamedTuple):
    """A compile that was asked for, the targets that its Make was given, and the build's scripts."""

    command: CompileCommand
    goals: tuple[str, ...] = ()
    scripts: tuple[str, ...] = ()


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def in_its_folder(asked: CompileCommand) -> Iterator[CompileCommand]:
    """The other files of the same language and owner beside it, with its flags, unless a macro among those names it."""
    stem, own = _stem(asked.source), os.path.join(asked.cwd, asked.source)
    suffix = os.path.splitext(own)[1]
    names_file = re.compile(rf"=\W*(?:\S*/)?{re.escape(stem)}(?:{re.escape(suffix)})?\W*$")
    if any(flag.name == "-D" and names_file.search(flag.value or "") for flag in asked.meaning):
        return
    before, found, behind = asked.output.rpartition(stem)
    for entry in sorted(os.scandir(os.path.dirname(own)), key=lambda entry: entry.name):
        source = asked.source.removesuffix(os.path.basename(own)) + entry.name
        is_file = entry.name.endswith(suffix) and entry.is_file() and os.access(entry, os.R_OK)
        if is_file and entry.stat().st_uid == os.stat(own).st_uid and is_plain_path(source):
            yield asked.for_other_file(source, f"{before}{_stem(source)}{behind}" if found else "")


def _words_in(scripts: Iterable[str]) -> set[str]:
    words: set[str] = set()
    for path in map(Path, scripts):
        with contextlib.suppress(OSError, ValueError):
            if is_ordinary_file(path) and path.stat().st_size <= MAX_SCRIPT_BYTES:
                words.update(re.findall(r"[\w+-]+", os.fsdecode(path.read_bytes())))
    return words


def _neighbours(occasion: Occasion) -> list[CompileCommand]:
    """Those of its folder that the build seems to want.

    Targets of Make must name them. So must the build's scripts, if they name the file that was asked for.
    """
    asked, goals, scripts = occasion
    names = set(map(_stem, goals)) if goals else _words_in(scripts)
    must_be_named = bool(goals) or _stem(asked.source) in names
    return [command for command in in_its_folder(asked) if not must_be_named or _stem(command.source) in names]


def _is_edited(command: CompileCommand) -> bool | None:
    """Whether its source is newer than its object. None if there is no object."""
    made_ns = mtime_ns(command.object_path) if command.output else None
    return None if made_ns is None else (mtime_ns(os.path.join(command.cwd, command.source)) or 0) > made_ns


def _is_due_too(command: CompileCommand, asked_is_edited: bool | None) -> bool:
    """Whether it is compiled for the reason that the asked file is."""
    is_edited = _is_edited(command)
    if asked_is_edited is None:
        return is_edited is not False
    # If the asked file has not changed itself, a header or a flag has, and that reaches all that were built.
    return bool(is_edited) if asked_is_edited else is_edited is not None


@dataclass
class _Candidates:
    """Listing them takes as long as there are files, so the list is used up before it is made again."""

    left: deque[CompileCommand] = field(default_factory=deque)
    listing: Pace = field(default_factory=lambda: Pace(LISTING_SHARE))


class Siblings:
    """One run's guesses. `last_run` has what the run before it compiled, each with the targets of its Make."""

    def __init__(self, last_run: Iterable[Occasion]) -> None:
        self._last_run: dict[object, dict[object, CompileCommand]] = defaultdict(dict)
        for command, goals, _ in last_run:
            if os.access(os.path.join(command.cwd, command.source), os.R_OK):
                self._last_run[command.cwd, goals][command.source, command.meaning] = command
        self._candidates: dict[object, _Candidates] = defaultdict(_Candidates)

    def guess(
        self,
        occasion: Occasion,
        by_folder: bool,
        is_planned: Callable[[CompileCommand], bool],
        is_repeat: bool = False,
    ) -> list[CompileCommand]:
        """What the last run compiled beside the same command, or else, if `by_folder`, its neighbours.

        If it `is_repeat` of a file that this run has compiled with other flags, its object says nothing of the others.
        """
        asked, place = occasion.command, (occasion.command.cwd, occasion.goals)
        known = self._last_run[place]
        is_repeated = len(known) > 1 and (asked.source, asked.meaning) in known
        if not is_repeated and not by_folder:
            return []
        candidates = self._candidates[place, is_repeated or (os.path.dirname(asked.source), asked.meaning)]
        if not candidates.left and candidates.listing.is_due:
            with candidates.listing.doing():
                candidates.left.extend(known.values() if is_repeated else _neighbours(occasion))
        asked_is_edited, guesses = None if is_repeat else _is_edited(asked), list[CompileCommand]()
        while candidates.left and len(guesses) < MAX_GUESSES:
            command = candidates.left.popleft()
            command = replace(command, program=asked.program) if command.is_cuda and asked.is_cuda else command
            if command.source != asked.source and not is_planned(command) and _is_due_too(command, asked_is_edited):
                guesses.append(command)
        return guesses

"""Guessing what a build with no graph to read will compile next. A wrong guess costs only time."""

import os
import re
from collections.abc import Iterator, Sequence

from kernelkiln.base.files import mtime_ns
from kernelkiln.frontends.commands.command import CompileCommand, is_plain_path

MAX_GUESSES = 512


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _in_its_folder(asked: CompileCommand) -> Iterator[CompileCommand]:
    """The other CUDA files of the same owner beside it, with its flags, unless a macro among those names it."""
    stem, own = _stem(asked.source), os.path.join(asked.cwd, asked.source)
    names_file = re.compile(rf"=\W*(?:\S*/)?{re.escape(stem)}(?:\.cu)?\W*$")
    if any(flag.name == "-D" and names_file.search(flag.value or "") for flag in asked.meaning):
        return
    before, found, behind = asked.output.rpartition(stem)
    for entry in sorted(os.scandir(os.path.dirname(own)), key=lambda entry: entry.name):
        source = asked.source.removesuffix(os.path.basename(own)) + entry.name
        is_file = entry.name.endswith(".cu") and entry.is_file() and os.access(entry, os.R_OK)
        if is_file and entry.stat().st_uid == os.stat(own).st_uid and is_plain_path(source):
            yield asked.for_other_file(source, f"{before}{_stem(source)}{behind}" if found else "")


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


def guess_siblings(asked: CompileCommand, last_run: Sequence[CompileCommand], by_folder: bool) -> list[CompileCommand]:
    """What `last_run` compiled beside the same command. If it has none of those, and `by_folder`, its neighbours."""
    is_repeated = any((c.cwd, c.source, c.meaning) == (asked.cwd, asked.source, asked.meaning) for c in last_run)
    known = [c for c in last_run if c.cwd == asked.cwd and os.access(os.path.join(c.cwd, c.source), os.R_OK)]
    if not is_repeated or len(known) < 2:
        known = list(_in_its_folder(asked)) if by_folder else []
    asked_is_edited = _is_edited(asked)
    due = [command for command in known if command.source != asked.source and _is_due_too(command, asked_is_edited)]
    return due[:MAX_GUESSES]

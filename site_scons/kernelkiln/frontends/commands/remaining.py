"""Which of a build tool's compiles can start, as it works through its graph."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import Flag
from kernelkiln.frontends.commands.command import CompileCommand, Invocation, read_compile
from kernelkiln.frontends.commands.lookahead import Upcoming


def understood(invocation: Invocation, environ: Mapping[str, str]) -> CompileCommand | None:
    """A command that nobody has asked for yet, if it could be served."""
    with contextlib.suppress(KilnError, OSError, ValueError):
        command = read_compile(invocation, environ)
        return command if invocation.is_heavy and not invocation.uses_streams("-MF") else None
    return None


class _Listed(NamedTuple):
    command: CompileCommand
    upcoming: Upcoming


class RemainingCompiles:
    """Each compile, which is named by its object, is looked at once: when all that it waits for has been built."""

    def __init__(self, upcoming: Iterable[Upcoming], environ: Mapping[str, str]) -> None:
        self._listed: dict[str, _Listed] = {}
        for each in upcoming:
            invocation = Invocation(os.path.realpath(each.cwd), each.words, future_files=each.response_files)
            if command := understood(invocation, environ):
                self._listed[command.object_path] = _Listed(command, each)
        self._lacking = {path: len(listed.upcoming.waits_for) for path, listed in self._listed.items()}
        self._waiting_for: dict[str, list[str]] = defaultdict(list)
        # By compiler, and then by flags.
        self._free: dict[str, dict[tuple[Flag, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
        for path, listed in self._listed.items():
            for file in listed.upcoming.waits_for:
                self._waiting_for[file].append(path)
            self._free_if_ready(path)

    def _free_if_ready(self, path: str) -> None:
        command, upcoming = self._listed[path]
        if not self._lacking[path]:
            self._free[upcoming.words[0]][command.meaning].append(path)

    def __contains__(self, command: CompileCommand) -> bool:
        return command.object_path in self._listed

    def is_as_listed(self, asked: CompileCommand) -> bool:
        return self._listed[asked.object_path].command.meaning == asked.meaning

    def take_with(self, asked: CompileCommand) -> list[CompileCommand]:
        """The compiles that are due, and wait for nothing more than the asked ones did.

        A launcher may pass other flags than the graph has. Files that the graph gives the same ones then get those.
        """
        listed, own = self._listed[asked.object_path]
        for path in (path for file in own.waits_for for path in self._waiting_for.pop(file, ())):
            self._lacking[path] -= 1
            self._free_if_ready(path)
        free, is_as_listed = self._free[own.words[0]], self.is_as_listed(asked)
        paths = [
            path for meaning in (list(free) if is_as_listed else [listed.meaning]) for path in free.pop(meaning, ())
        ]
        due = (self._listed[path].command for path in paths if self._listed[path].upcoming.is_due())
        return [each if is_as_listed else asked.for_other_file(each.source, each.output) for each in due]

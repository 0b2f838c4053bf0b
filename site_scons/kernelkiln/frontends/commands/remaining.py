"""Which of a build tool's compiles can start, as it works through its graph."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import Flag
from kernelkiln.frontends.commands.command import CompileCommand, read_compile
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.frontends.commands.lookahead import Upcoming

Foresee = Callable[[Invocation, Mapping[str, str]], Invocation]
"""Gives a command of the build as it will be compiled, after the changes that a run's variables ask for."""


def understood(invocation: Invocation, environ: Mapping[str, str]) -> CompileCommand | None:
    """A command that nobody has asked for yet, if it could be served."""
    with contextlib.suppress(KilnError, OSError, ValueError):
        command = read_compile(invocation, environ)
        is_compile = invocation.is_heavy or invocation.is_light
        return command if is_compile and not invocation.uses_streams("-MF") else None
    return None


class Listed(NamedTuple):
    """A compile of the graph that can be served."""

    command: CompileCommand
    upcoming: Upcoming


class RemainingCompiles:
    """Each compile, which is named by its object, is looked at once: when all that it waits for has been built."""

    def __init__(self, upcoming: Iterable[Upcoming], environ: Mapping[str, str], foresee: Foresee) -> None:
        self._listed: dict[str, Listed] = {}
        for each in upcoming:
            invocation = Invocation(os.path.realpath(each.cwd), each.words, future_files=each.response_files)
            if command := understood(foresee(invocation, environ), environ):
                self._listed[command.object_path] = Listed(command, each)
        self._lacking = {path: len(listed.upcoming.waits_for) for path, listed in self._listed.items()}
        self._waiting_for: dict[str, list[str]] = defaultdict(list)
        # By compiler, and then by flags.
        self._free: dict[str, dict[tuple[Flag, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
        self._current: dict[tuple[str, tuple[Flag, ...]], list[str]] = defaultdict(list)
        for path, listed in self._listed.items():
            for file in listed.upcoming.waits_for:
                self._waiting_for[file].append(path)
            self._free_if_ready(path)

    def _free_if_ready(self, path: str) -> None:
        command, upcoming = self._listed[path]
        if not self._lacking[path]:
            self._free[upcoming.words[0]][command.meaning].append(path)

    @property
    def listed(self) -> list[Listed]:
        """All of the graph's, whether or not they are due."""
        return list(self._listed.values())

    def __contains__(self, command: CompileCommand) -> bool:
        return command.object_path in self._listed

    def is_as_listed(self, asked: CompileCommand) -> bool:
        return self._listed[asked.object_path].command.meaning == asked.meaning

    def _take_due(self, program: str, meanings: Iterable[tuple[Flag, ...]], all_are_due: bool) -> list[CompileCommand]:
        """Each file's times are looked at once. What they do not show to be due is kept for `all_are_due`."""
        taken: list[str] = []
        for meaning in list(meanings):
            current = self._current[program, meaning]
            for path in self._free[program].pop(meaning, ()):
                (taken if self._listed[path].upcoming.is_due() else current).append(path)
            taken += self._current.pop((program, meaning)) if all_are_due else ()
        return [self._listed[path].command for path in taken]

    def take_unhindered(self, will_ask: Callable[[CompileCommand], bool]) -> list[CompileCommand]:
        """The compiles of any compiler that are due and wait for nothing, if it `will_ask` itself, with no launcher."""
        found = []
        for program, free in self._free.items():
            firsts = {meaning: self._listed[paths[0]] for meaning, paths in free.items()}
            direct = [
                key for key, (command, upcoming) in firsts.items() if not upcoming.has_launcher and will_ask(command)
            ]
            found += self._take_due(program, direct, all_are_due=False)
        return found

    def has_other_reason(self, asked: CompileCommand) -> bool:
        """Whether no file shows why it is compiled. Its flags have then changed, and so have its neighbours'."""
        return not self._listed[asked.object_path].upcoming.is_due()

    def take_with(self, asked: CompileCommand) -> list[CompileCommand]:
        """The compiles of its compiler that are due, and wait for nothing more than the asked ones did.

        A launcher may pass other flags than the graph has. Files that the graph gives the same ones then get those.
        """
        listed, own = self._listed[asked.object_path]
        for path in (path for file in own.waits_for for path in self._waiting_for.pop(file, ())):
            self._lacking[path] -= 1
            self._free_if_ready(path)
        alike = self._take_due(own.words[0], [listed.meaning], all_are_due=self.has_other_reason(asked))
        if not self.is_as_listed(asked):
            return [asked.for_other_file(each.source, each.output) for each in alike]
        others = self._take_due(own.words[0], self._free[own.words[0]], all_are_due=False)
        return [replace(each, program=asked.program) for each in (*alike, *others)]

"""What a run compiles before it is asked to. It only ever fills our own folders, so a wrong guess costs only time."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import Flag
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.frontends.commands.command import CompileCommand, Invocation, read_compile
from kernelkiln.frontends.commands.lookahead import Upcoming, look_ahead
from kernelkiln.frontends.commands.record import last_compiles
from kernelkiln.frontends.commands.siblings import guess_siblings
from kernelkiln.run.batches import Batch, Compile, Workspaces
from kernelkiln.run.intercept import Request
from kernelkiln.run.processes import Ancestry, is_running

# With this many sets of flags in one folder, each file probably has its own.
UNEVEN_FOLDER_FLAGS = 3


class Asked(NamedTuple):
    """A command that a compiler waits for."""

    command: CompileCommand
    request: Request
    around: Ancestry


class Place(NamedTuple):
    """Where a command is being compiled. If it `was_planned_earlier`, its files may have changed since."""

    batch: Batch
    position: int
    was_planned_earlier: bool


@dataclass
class _Graph:
    """What a running Ninja or Make has left, by object. `built` are the generated files that it has finished."""

    unplanned: dict[str, tuple[CompileCommand, Upcoming]]
    objects: frozenset[str]
    built: set[str] = field(default_factory=set)
    batches: list[Batch] = field(default_factory=list)


def _understood(cwd: str, words: Sequence[str], request: Request) -> CompileCommand | None:
    with contextlib.suppress(KilnError):
        invocation = Invocation(os.path.realpath(cwd), words)
        return read_compile(invocation, request.environ) if invocation.is_heavy else None
    return None


def _folder(command: CompileCommand) -> str:
    return os.path.dirname(os.path.normpath(os.path.join(command.cwd, command.source)))


class Foresight:
    """Plans each asked command together with those that will probably follow. The caller holds a lock."""

    def __init__(self, engine: Engine, work: Path, last_run: Path) -> None:
        self._engine, self._last_run = engine, last_run
        self.workspaces = Workspaces(engine, work)
        self.batches: list[Batch] = []
        self.has_read_graph = False
        self._graphs: dict[psutil.Process, _Graph] = {}
        self._places: dict[Compile, Place] = {}
        self._unasked: dict[Compile, Batch] = {}
        # By folder, the flags of the files that were asked for and had not been foreseen.
        self._surprises: dict[str, set[tuple[Flag, ...]]] = defaultdict(set)
        self._earlier: list[CompileCommand] | None = None

    def _compile_of(self, command: CompileCommand, asked: Asked) -> Compile:
        return Compile(
            self.workspaces.planner(command, asked.request, asked.around.cwds), command.source, command.meaning
        )

    def _start(self, asked: Asked, others: Iterable[CompileCommand], are_guesses: bool) -> list[Batch]:
        """Plan the asked command with those of the others that are not planned yet."""
        first = self._compile_of(asked.command, asked)
        by_planner: dict[Planner, dict[Compile, CompileCommand]] = defaultdict(dict)
        by_planner[first.planner][first] = asked.command
        for command in others:
            with contextlib.suppress(KilnError):
                if (key := self._compile_of(command, asked)) not in self._places:
                    by_planner[key.planner].setdefault(key, command)
        started = []
        for planner, commands in by_planner.items():
            # Files with like names share most, and the units do not depend on which file was asked for first.
            keys = sorted(commands, key=lambda key: key.source)
            batch = Batch([commands[key] for key in keys], planner, asked.request.program, self._engine, are_guesses)
            self._places |= {key: Place(batch, position, True) for position, key in enumerate(keys)}
            self._unasked |= {key: batch for key in keys if key != first}
            self.batches.append(batch)
            started.append(batch)
            batch.build.start(wanted=[keys.index(first)] if first in commands else ())
        return started

    def _graph(self, tool: psutil.Process, request: Request) -> _Graph:
        if tool not in self._graphs:
            upcoming = []
            with contextlib.suppress(psutil.Error):
                upcoming = look_ahead(tool.name(), tool.exe(), tool.cwd(), tool.cmdline()[1:], request.environ)
            commands = ((_understood(each.cwd, each.words, request), each) for each in upcoming)
            unplanned = {command.object_path: (command, each) for command, each in commands if command}
            self._graphs[tool] = _Graph(unplanned, frozenset(unplanned))
        return self._graphs[tool]

    def _plan_from_graph(self, graph: _Graph, asked: Asked) -> None:
        """Start all its compiles that wait for nothing more than the asked one did.

        A launcher may pass other flags than the graph has. Files that the graph gives the same ones then get those.
        """
        self.has_read_graph = True
        listed, own = graph.unplanned.pop(asked.command.object_path)
        graph.built |= own.waits_for
        is_as_listed = listed.meaning == asked.command.meaning
        others = []
        for path, (command, upcoming) in list(graph.unplanned.items()):
            is_alike = upcoming.words[0] == own.words[0] and (is_as_listed or command.meaning == listed.meaning)
            if is_alike and upcoming.waits_for <= graph.built and upcoming.is_due():
                others.append(command if is_as_listed else asked.command.for_other_file(command.source, command.output))
                del graph.unplanned[path]
        graph.batches += self._start(asked, others, are_guesses=asked.around.has_launcher or not is_as_listed)

    def _give_up(self, batch: Batch) -> None:
        """Stop what nobody waits for. What is already compiled stays known."""
        if batch.is_guess:
            batch.build.withdraw_guesses()
        else:
            batch.build.cancel()
        for key in [key for key, owner in self._unasked.items() if owner is batch]:
            if not batch.build.objects([self._places[key].position]):
                del self._places[key], self._unasked[key]

    def _is_worth_guessing(self, command: CompileCommand) -> bool:
        """Whether its neighbours may have its flags: they are the first that are seen in its folder, or seen again."""
        folder = _folder(command)
        seen = self._surprises[folder]
        is_worth = not seen or command.meaning in seen
        seen.add(command.meaning)
        if not is_worth and len(seen) >= UNEVEN_FOLDER_FLAGS:
            for batch, unasked in Counter(self._unasked.values()).items():
                was_never_right = unasked == len(batch.commands) - 1
                if batch.is_guess and was_never_right and _folder(batch.commands[0]) == folder:
                    self._give_up(batch)
        return is_worth

    def _guesses(self, asked: Asked) -> list[CompileCommand]:
        if self._earlier is None:
            entries = last_compiles(self._last_run)
            read = (
                _understood(entry.directory, entry.arguments, asked.request) for entry in entries if entry.arguments
            )
            self._earlier = [command for command in read if command]
        try:
            return guess_siblings(asked.command, self._earlier, self._is_worth_guessing(asked.command))
        except OSError:
            return []

    def place_of(self, asked: Asked) -> Place:
        key, around = self._compile_of(asked.command, asked), asked.around
        if key in self._places:
            self._unasked.pop(key, None)
            return self._places[key]
        graph = self._graph(around.tool, asked.request) if around.tool else None
        if graph and asked.command.object_path in graph.unplanned:
            self._plan_from_graph(graph, asked)
        elif around.may_compile_more and not (graph and asked.command.object_path in graph.objects):
            batches = self._start(asked, self._guesses(asked), are_guesses=True)
            if graph:
                graph.batches += batches
        else:
            self._start(asked, (), are_guesses=False)
        return self._places[key]._replace(was_planned_earlier=False)

    def place_anew(self, asked: Asked, old: Batch) -> Place:
        """The command's earlier compile failed or is out of date. Others of its batch that are out of date join it."""
        existing, outdated = ExistingObjects(old.workspace), []
        for key in [key for key, batch in self._unasked.items() if batch is old]:
            position = self._places[key].position
            if (found := old.build.objects([position])) and existing.input_change(found[0].stored.receipt):
                outdated.append(old.commands[position])
                del self._places[key], self._unasked[key]
        self._start(asked, outdated, old.is_guess)
        return self._places[self._compile_of(asked.command, asked)]._replace(was_planned_earlier=False)

    def drop_ended_tools(self) -> None:
        """What was compiled ahead for a tool that has stopped is no longer wanted."""
        for tool in [tool for tool in self._graphs if not is_running(tool)]:
            for batch in self._graphs.pop(tool).batches:
                self._give_up(batch)

    @property
    def compiled_in_vain(self) -> int:
        places = (self._places[key] for key in self._unasked)
        return sum(bool(b.build.objects([n])) and n not in b.build.restored for b, n, _ in places)

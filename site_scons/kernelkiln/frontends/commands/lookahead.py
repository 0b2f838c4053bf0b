"""The compiles that a running Ninja or Make is going to ask for. Only their files are read, and nothing is run."""

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelkiln.base.files import mtime_ns
from kernelkiln.compilers.arguments import LAUNCHERS
from kernelkiln.frontends.commands import ninja
from kernelkiln.frontends.commands.invocation import is_ordinary_file
from kernelkiln.frontends.commands.makefiles import read_makefile

_SHELL_SYNTAX = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\$`])*"|[^\\'"$`&|;<>(){}*?~#\n])*""", re.DOTALL)
_NINJA_OPTIONS_WITH_VALUE = ("-C", "-f", "-j", "-k", "-l", "-d", "-w", "-t", "--status")


@dataclass(frozen=True)
class Upcoming:
    """A command of the graph, without its launcher.

    It cannot start before the files in `waits_for` are built. `is_due` tells whether the tool will run it.
    The tool writes its `response_files` only just before, so what lies there now may be an earlier build's.
    Its object `is_for_a_tool` if a compile waits for something that is made of it, as for a generator's output.
    """

    cwd: str
    words: tuple[str, ...]
    has_launcher: bool
    waits_for: frozenset[str]
    is_due: Callable[[], bool]
    response_files: Mapping[str, str] = field(default_factory=dict)
    is_for_a_tool: bool = False


def simple_command(line: str, cwd: str) -> tuple[str, tuple[str, ...], bool] | None:
    """The folder and the words of `[cd FOLDER &&] [LAUNCHER] COMPILER ...`, and whether it has a launcher.

    None if only a shell could tell what it runs, or if that is nothing that could be served.
    """
    if "nvcc" not in line and " -c " not in line:
        return None
    first, joined, second = line.strip().partition(" && ")
    if not _SHELL_SYNTAX.fullmatch(first) or not _SHELL_SYNTAX.fullmatch(second):
        return None
    words = shlex.split(first)
    if joined:
        if len(words) != 2 or words[0] != "cd":
            return None
        cwd, words = os.path.normpath(os.path.join(cwd, words[1])), shlex.split(second)
    if words[1:2] == ["launch"] and os.path.basename(words[0]) == "kernelkiln":
        del words[:2]
    has_launcher = bool(words) and os.path.basename(words[0]) in LAUNCHERS
    return (cwd, tuple(words[has_launcher:]), has_launcher) if words[has_launcher:] else None


def ninja_arguments(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The build file and the targets."""
    file, targets, rest = "build.ninja", [], iter(arguments)
    for word in rest:
        if word in _NINJA_OPTIONS_WITH_VALUE:
            value = next(rest, "")
            file = value if word == "-f" else file
        elif word.startswith("-f"):
            file = word[2:]
        elif not word.startswith("-"):
            targets.append(ninja.canonical(word))
    return file, targets


def _read(cwd: str, path: str) -> str:
    if not is_ordinary_file(Path(cwd, path)):
        raise FileNotFoundError(path)
    return os.fsdecode(Path(cwd, path).read_bytes())


def _is_older(cwd: str, output: str, inputs: Iterable[str]) -> bool:
    made_ns = mtime_ns(os.path.join(cwd, output))
    times = (mtime_ns(os.path.join(cwd, path)) for path in inputs)
    return made_ns is None or any(changed_ns is None or changed_ns > made_ns for changed_ns in times)


def graph_in(cwd: str, file: str) -> ninja.Graph:
    return ninja.read_graph(file, functools.partial(_read, cwd))


class _NinjaBuild:
    def __init__(self, cwd: str, arguments: Sequence[str]) -> None:
        file, self._targets = ninja_arguments(arguments)
        self._cwd = cwd
        self._graph = graph_in(cwd, file)
        self._producers = self._graph.producers
        self._generated = functools.cache(self._find_generated)
        self._recorded: dict[str, list[str]] = {}
        with contextlib.suppress(OSError):
            self._recorded = ninja.read_deps_log(
                Path(cwd, self._graph.variables.get("builddir", ""), ".ninja_deps").read_bytes()
            )

    def _find_generated(self, path: str) -> frozenset[str]:
        """The built files that a path is or stands for."""
        edge = self._producers.get(path)
        if edge is None or edge.rule != "phony":
            return frozenset([path] if edge else [])
        return frozenset().union(*map(self._generated, (*edge.inputs, *edge.implicit, *edge.order_only)))

    def _is_due(self, edge: ninja.Edge) -> bool:
        """Ninja has more reasons, such as a changed command. These are the ones that show from outside."""
        files = [
            path
            for path in (*edge.inputs, *edge.implicit)
            if path not in self._producers or self._generated(path) == {path}
        ]
        return _is_older(self._cwd, edge.outputs[0], [*files, *self._recorded.get(edge.outputs[0], ())])

    def upcoming(self) -> list[Upcoming]:
        found, outputs = [], []
        for edge in self._graph.edges_for(self._targets):
            line = edge.variable("command")
            if edge.outputs and (command := simple_command(line, self._cwd)):
                waits_for = frozenset().union(*map(self._generated, (*edge.inputs, *edge.implicit, *edge.order_only)))
                file = os.path.normpath(os.path.join(self._cwd, edge.variable("rspfile", quoted=False)))
                response_files = {file: edge.variable("rspfile_content")}
                found.append(Upcoming(*command, waits_for, functools.partial(self._is_due, edge), response_files))
                outputs.append(edge.outputs[0])
        compiles = (each for each in found if "-c" in each.words or "-dc" in each.words)
        awaited = list({path for each in compiles for path in each.waits_for})
        needed = {path for edge in self._graph.edges_for(awaited) for path in edge.outputs} if awaited else set()
        return [replace(each, is_for_a_tool=output in needed) for each, output in zip(found, outputs, strict=True)]


def _from_cmake_make(cwd: str, arguments: Sequence[str]) -> list[Upcoming]:
    """CMake runs one Make for each target, after another one that has made the target's generated files."""
    file = next((word for word in arguments if word.endswith(".dir/build.make")), None)
    if file is None or f"{os.path.dirname(file)}/build" not in arguments:
        return []
    makefile, found = read_makefile(file, functools.partial(_read, cwd)), []
    for target, recipe in makefile.recipes.items():
        for line in recipe if target.endswith(".o") else ():
            if command := simple_command(makefile.expanded(line), cwd):
                is_due = functools.partial(_is_older, cwd, target, makefile.prerequisites[target])
                found.append(Upcoming(*command, frozenset(), is_due))
    return found


def look_ahead(name: str, cwd: str, arguments: Sequence[str]) -> list[Upcoming]:
    """The compiles of the build tool of this name. A graph that cannot be read has none."""
    try:
        return _NinjaBuild(cwd, arguments).upcoming() if name.startswith("ninja") else _from_cmake_make(cwd, arguments)
    except (OSError, ValueError, RecursionError, ninja.NotUnderstood):
        return []

"""The compiles that a running Ninja or Make is going to ask for."""

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import mtime_ns
from kernelkiln.base.tools import run_tool
from kernelkiln.frontends.commands import ninja

_SHELL_SYNTAX = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\$`])*"|[^\\'"$`&|;<>(){}*?~#\n])*""", re.DOTALL)
_NINJA_OPTIONS_WITH_VALUE = ("-C", "-f", "-j", "-k", "-l", "-d", "-w", "-t", "--status")
LAUNCHERS = ("ccache", "sccache")


@dataclass(frozen=True)
class Upcoming:
    """A command of the graph, without its launcher.

    It cannot start before the files in `waits_for` are built. `is_due` tells whether the tool will run it.
    """

    cwd: str
    words: tuple[str, ...]
    waits_for: frozenset[str]
    is_due: Callable[[], bool]


def simple_command(line: str, cwd: str) -> tuple[str, tuple[str, ...]] | None:
    """The folder and the words of `[cd FOLDER &&] PROGRAM ...`. None if only a shell could tell what it runs."""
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
    if words and os.path.basename(words[0]) in LAUNCHERS:
        del words[0]
    return (cwd, tuple(words)) if words and os.path.basename(words[0]) == "nvcc" else None


def _ninja_arguments(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The build file and the targets."""
    file, targets, rest = "build.ninja", [], iter(arguments)
    for word in rest:
        if word in _NINJA_OPTIONS_WITH_VALUE:
            value = next(rest, "")
            file = value if word == "-f" else file
        elif word.startswith("-f"):
            file = word[2:]
        elif not word.startswith("-"):
            targets.append(os.path.normpath(word))
    return file, targets


class _NinjaBuild:
    def __init__(self, cwd: str, arguments: Sequence[str]) -> None:
        file, self._targets = _ninja_arguments(arguments)
        self._cwd = cwd
        self._graph = ninja.read_graph(file, lambda path: os.fsdecode(Path(cwd, path).read_bytes()))
        self._producers = {output: edge for edge in self._graph.edges for output in edge.outputs}
        self._generated = functools.cache(self._find_generated)
        self._recorded: dict[str, list[str]] = {}
        with contextlib.suppress(OSError):
            self._recorded = ninja.read_deps_log(
                Path(cwd, self._graph.variables.get("builddir", ""), ".ninja_deps").read_bytes()
            )

    def _absolute(self, paths: Iterable[str]) -> list[str]:
        return [os.path.join(self._cwd, path) for path in paths]

    def _wanted(self) -> list[ninja.Edge]:
        pending = list(self._targets or self._graph.defaults or self._producers)
        edges: dict[int, ninja.Edge] = {}
        while pending:
            if (edge := self._producers.get(pending.pop())) and id(edge) not in edges:
                edges[id(edge)] = edge
                pending += [*edge.inputs, *edge.implicit, *edge.order_only]
        return [edge for edge in self._graph.edges if id(edge) in edges]

    def _find_generated(self, path: str) -> frozenset[str]:
        """The built files that a path is or stands for."""
        edge = self._producers.get(path)
        if edge is None or edge.rule != "phony":
            return frozenset([path] if edge else [])
        return frozenset().union(*map(self._generated, (*edge.inputs, *edge.implicit, *edge.order_only)))

    def _is_due(self, edge: ninja.Edge) -> bool:
        """Ninja has more reasons, such as a changed command. These are the ones that show from outside."""
        made_ns = mtime_ns(os.path.join(self._cwd, edge.outputs[0]))
        files = [
            path
            for path in (*edge.inputs, *edge.implicit)
            if path not in self._producers or self._generated(path) == {path}
        ]
        times = map(mtime_ns, self._absolute([*files, *self._recorded.get(edge.outputs[0], ())]))
        return made_ns is None or any(changed_ns is None or changed_ns > made_ns for changed_ns in times)

    def upcoming(self) -> list[Upcoming]:
        found = []
        for edge in self._wanted():
            line = edge.variable("command")
            if "nvcc" in line and edge.outputs and (command := simple_command(line, self._cwd)):
                waits_for = frozenset().union(*map(self._generated, (*edge.inputs, *edge.implicit, *edge.order_only)))
                found.append(Upcoming(*command, waits_for, functools.partial(self._is_due, edge)))
        return found


def _from_cmake_make(program: str, cwd: str, arguments: Sequence[str], environ: Mapping[str, str]) -> list[Upcoming]:
    """CMake runs one Make for each target. A dry run of it lists what is left, and starts no other program."""
    file = next((word for word in arguments if word.endswith(".dir/build.make")), None)
    if file is None or f"{os.path.dirname(file)}/build" not in arguments:
        return []
    own = {name: text for name, text in environ.items() if name not in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL")}
    listing = run_tool([program, "-n", "-f", file, f"{os.path.dirname(file)}/build"], own, Path(cwd))
    # A file that this Make has yet to generate could be one that a compile waits for.
    generates = "Generating" in listing.stdout
    found = []
    for line in listing.stdout.splitlines() if not listing.returncode and not generates else ():
        if command := simple_command(line, cwd):
            found.append(Upcoming(*command, frozenset(), lambda: True))
    return found


def look_ahead(
    name: str, program: str, cwd: str, arguments: Sequence[str], environ: Mapping[str, str]
) -> list[Upcoming]:
    """The nvcc commands of the build tool of this name. A graph that cannot be read has none."""
    try:
        if name.startswith("ninja"):
            return _NinjaBuild(cwd, arguments).upcoming()
        return _from_cmake_make(program, cwd, arguments, environ)
    except (OSError, ValueError, KilnError, RecursionError, ninja.NotUnderstood):
        return []

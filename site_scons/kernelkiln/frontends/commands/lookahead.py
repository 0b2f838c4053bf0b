"""The compiles that a running Ninja or Make is sure to ask for."""

import contextlib
import functools
import os
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import run_tool
from kernelkiln.compilers.nvcc import flags
from kernelkiln.frontends.commands import ninja

_SHELL_SYNTAX = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\$`])*"|[^\\'"$`&|;<>(){}*?~#\n])*""", re.DOTALL)
_NINJA_OPTIONS_WITH_VALUE = ("-C", "-f", "-j", "-k", "-l", "-d", "-w", "-t", "--status")
# BuildExtension's file has no link: setuptools then links all its objects into one module.
_TORCH_EXTENSION_VARIABLE = "cuda_post_cflags"


@dataclass(frozen=True)
class Upcoming:
    """A command of the graph.

    `links` names what its object feeds, and is None if the object must hold its own file and no other. It cannot
    start before the files in `waits_for` are built. `graph_files` say how it is compiled and what is linked with it.
    `is_due` tells whether the tool surely asks for it, and `least_mtime_ns` how old its object may be made to look.
    """

    cwd: str
    words: tuple[str, ...]
    links: tuple[str, ...] | None
    waits_for: frozenset[str]
    graph_files: tuple[str, ...]
    is_due: Callable[[], bool]
    least_mtime_ns: Callable[[], int]


def mtime_ns(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def _newest_ns(paths: Iterable[str]) -> int:
    return max(filter(None, map(mtime_ns, paths)), default=0)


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
        self._users: dict[str, list[ninja.Edge]] = defaultdict(list)
        for edge in self._graph.edges:
            for path in (*edge.inputs, *edge.implicit):
                self._users[path].append(edge)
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

    def _links(self, edge: ninja.Edge) -> tuple[str, ...] | None:
        """A linker takes only the members of an archive that it needs, so those keep their own objects."""
        users = [user for user in self._users[edge.outputs[0]] if user.rule != "phony"]
        if not edge.variable("depfile") or not edge.variable("deps"):
            return None
        if not all("link" in user.rule.lower() and not user.outputs[0].endswith(".a") for user in users):
            return None
        if not users and _TORCH_EXTENSION_VARIABLE not in self._graph.variables:
            return None
        return tuple(sorted(self._absolute(user.outputs[0] for user in users)))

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

    def _least_mtime_ns(self, edge: ninja.Edge, links: Sequence[str]) -> int:
        """Newer than what it is made from, and than the links that must follow."""
        return _newest_ns([*self._absolute([*edge.inputs, *edge.implicit, *self._graph.files]), *links]) + 1

    def upcoming(self) -> list[Upcoming]:
        found = []
        for edge in self._wanted():
            line = edge.variable("command")
            if "nvcc" in line and edge.outputs and (command := simple_command(line, self._cwd)):
                links = self._links(edge)
                waits_for = frozenset().union(*map(self._generated, (*edge.inputs, *edge.implicit, *edge.order_only)))
                is_due, least = (
                    functools.partial(self._is_due, edge),
                    functools.partial(self._least_mtime_ns, edge, links or ()),
                )
                found.append(
                    Upcoming(*command, links, waits_for, tuple(self._absolute(self._graph.files)), is_due, least)
                )
        return found


def _from_cmake_make(program: str, cwd: str, arguments: Sequence[str], environ: Mapping[str, str]) -> list[Upcoming]:
    """CMake runs one Make for each target. A dry run of it lists what is left, and starts no other program."""
    file = next((word for word in arguments if word.endswith(".dir/build.make")), None)
    if file is None or f"{os.path.dirname(file)}/build" not in arguments:
        return []
    folder = os.path.join(cwd, os.path.dirname(file))
    own = {name: text for name, text in environ.items() if name not in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL")}
    listing = run_tool([program, "-n", "-f", file, f"{os.path.dirname(file)}/build"], own, Path(cwd))
    link_file = Path(folder, "link.txt")
    link = os.fsdecode(link_file.read_bytes()) if link_file.exists() else ""
    is_linked = flags.has(flags.parse_host(link.split()), "-o") and not re.match(r"\S*ar\"? ", link)
    graph_files = tuple(os.path.join(folder, name) for name in ("build.make", "flags.make", "link.txt"))
    # A file that this Make has yet to generate could be one that a compile waits for.
    generates = "Generating" in listing.stdout
    found = []
    for line in listing.stdout.splitlines() if not listing.returncode and not generates else ():
        if command := simple_command(line, cwd):
            links = (folder,) if is_linked and "-MD" in command[1] else None
            found.append(Upcoming(*command, links, frozenset(), graph_files, lambda: True, time.time_ns))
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

"""Commands that are planned together, and the workspaces that they are compiled in."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import digest
from kernelkiln.base.pacing import Pace
from kernelkiln.base.tools import Probes
from kernelkiln.compilers.arguments import Flag, words_of
from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.build import Build
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.recipes import complete
from kernelkiln.engine.workspace import Workspace, toolkit_place
from kernelkiln.frontends.commands.command import CompileCommand, NotServed
from kernelkiln.frontends.commands.trees import movable_folders, temporary_ones
from kernelkiln.frontends.sources import file_item
from kernelkiln.model.assignment import StandIn
from kernelkiln.model.items import Item, Kind, Recipe
from kernelkiln.run.processes import Ancestry
from kernelkiln.settings import UNLIMITED
from kernelkiln.store.folders import Folders
from kernelkiln.store.inputs import Places
from kernelkiln.toolkits.spelling import targets_in_flags
from kernelkiln.toolkits.started import Compilers, StartedCompilers

REVIEW_SHARE = 0.05
# Shells, Make and test runners change these from one command to the next. Workers set their own TMPDIR.
_BOOKKEEPING = re.compile(r"_|OLDPWD|SHLVL|MAKE(?:FLAGS|LEVEL|OVERRIDES|_TERM\w+)|MFLAGS|TMPDIR|PYTEST_CURRENT_TEST")


class Caller(NamedTuple):
    """How a compiler was started."""

    environ: Mapping[str, str]
    stand_in: StandIn
    around: Ancestry


class Asked(NamedTuple):
    """A command that a compiler waits for. Its `program` is the name that it was started by, as PATH resolves it."""

    command: CompileCommand
    caller: Caller


def _environment(environ: Mapping[str, str], cwd: str) -> dict[str, str]:
    """gcc takes PWD for its folder's name, if that is what it names."""
    kept = {name: text for name, text in environ.items() if not _BOOKKEEPING.fullmatch(name)}
    return kept if os.path.realpath(kept.get("PWD") or "/") == cwd else kept | {"PWD": cwd}


class Workspaces:
    """A planner for each combination of folder, compilers and environment that a run meets."""

    def __init__(self, engine: Engine, work: Path) -> None:
        self._engine, self._work = engine, work
        self._probes = Probes(engine.settings.tools / "probes")
        self._compilers = StartedCompilers(self._probes)
        self.planners: dict[str, Planner] = {}
        self.ignores_temporary_folders = False

    def _compilers_of(self, command: CompileCommand, environ: Mapping[str, str], variables: str) -> Compilers:
        if command.is_cuda:
            choice = words_of(flag for flag in flags.parse(command.flags) if flag.name == "-ccbin")
            return self._compilers.of([command.program, *choice], command.cwd, environ, variables)
        found = self._compilers.of_host(command.program, command.cwd, environ, variables)
        if not found.host.is_gcc:
            raise NotServed("its compiler is not gcc")
        return found

    def planner(self, command: CompileCommand, caller: Caller) -> Planner:
        """For a command that was started so, or is expected to be."""
        cwd, settings, environ = command.cwd, self._engine.settings, _environment(caller.environ, command.cwd)
        variables = digest(sorted(environ.items()))
        toolkit, host, additions, unknown = self._compilers_of(command, environ, variables)
        if word := next((f.words[0] for f in command.meaning if f.words[0].partition("=")[0] in unknown), None):
            raise NotServed(f"{word} is newer than this kernelkiln")
        movable = movable_folders([cwd, *caller.around.cwds[1:]], [*words_of(command.meaning), toolkit.nvcc])
        fleeting = temporary_ones(movable, caller.environ) if caller.around.makes_wheel and not settings.paths else []
        compilers = command.program, toolkit.identity, host.path, host.identity, additions
        identity = digest(cwd, compilers, sorted(movable.items()), fleeting, variables, caller.stand_in)
        if identity not in self.planners:
            self.ignores_temporary_folders |= bool(fleeting)
            places = Places(Path(cwd), movable | toolkit_place(toolkit), movable, fleeting)
            # clang's dry run names the folder that it runs in.
            additions = places.portable_text(additions.replace(f'dir={cwd}"', '"').replace(f'"{cwd}"', '""'))
            host = replace(host, identity=digest(host.identity, additions))
            folders = Folders(self._work, str(len(self.planners)))
            stand_in = StandIn() if self._engine.budget.cluster else caller.stand_in
            workspace = Workspace(
                Path(cwd), folders, places, settings, environ, toolkit, host, self._probes, stand_in=stand_in
            )
            self.planners[identity] = Planner(workspace, self._engine.budget.capacity)
        return self.planners[identity]


class Compile(NamedTuple):
    """All that decides an object. Commands that agree in it get the same one, wherever they want it."""

    planner: Planner
    source: str
    meaning: tuple[Flag, ...]


def _items(commands: Sequence[CompileCommand], planner: Planner) -> list[Item]:
    workspace, places = planner.workspace, planner.workspace.places

    def portable(path: str) -> str:
        for name, folder in sorted(places.folders.items(), key=lambda place: -len(place[1])):
            path = path.replace(f"{folder}/", f"/{name}/")
        return path

    recipes: dict[tuple[Flag, ...], Recipe] = {}
    items = []
    for order, command in enumerate(commands):
        source, tree = os.path.normpath(places.absolute(command.source)), places.folders.get("@tree")
        if command.meaning not in recipes:
            recipe = Recipe(
                group=os.path.basename(os.path.dirname(source)),
                cost_key=f"run/{portable(os.path.dirname(command.source) + '/')}",
                kind=Kind.CUDA_FILE if command.is_cuda else Kind.CXX_FILE,
                targets=targets_in_flags(command.meaning) if command.is_cuda else (),
                command=(command.program, *command.flags),
                limit=UNLIMITED,
            )
            recipes[command.meaning] = complete(recipe, workspace, 1, planner.capacity.cores)
        # Two folders of one tree may each compile a file of one name, and one file may be compiled in two ways.
        place = os.path.relpath(source, tree) if tree and source.startswith(f"{tree}/") else ""
        identity = f"{place} {portable(command.source)} {recipes[command.meaning].key}"
        items.append(file_item(recipes[command.meaning], order, command.source, identity))
    return items


class Batch:
    """Distinct commands of one planner, which are named by their position.

    `unasked` are those that no compiler has asked for yet, and `waiting` counts the compilers that wait for each.
    """

    def __init__(self, commands: Mapping[Compile, CompileCommand], engine: Engine, is_guess: bool) -> None:
        # Files with like names share most, and the units do not depend on which file was asked for first.
        self.keys = sorted(commands, key=lambda key: key.source)
        self.commands, planner = [commands[key] for key in self.keys], self.keys[0].planner
        self.is_guess, self.workspace = is_guess, planner.workspace
        self.items = _items(self.commands, planner)
        self.build = Build(engine, planner, planner.plan(self.items), is_guess)
        self.unasked, self.waiting = set(range(len(self.keys))), Counter[int]()
        # Looking for all that are out of date takes as long as the batch is large.
        self.review = Pace(REVIEW_SHARE)

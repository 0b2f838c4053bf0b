"""Commands that are planned together, and the workspaces that they are compiled in."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import digest
from kernelkiln.base.tools import Probes
from kernelkiln.compilers.arguments import Flag, words_of
from kernelkiln.compilers.gcc.host import find_host_compiler
from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.build import Build
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.recipes import RESULT_VARIABLES, complete
from kernelkiln.engine.workspace import Workspace, toolkit_place
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.commands.trees import movable_folders
from kernelkiln.frontends.sources import file_item
from kernelkiln.model.items import Item, Kind, Recipe
from kernelkiln.run.intercept import Request
from kernelkiln.settings import UNLIMITED
from kernelkiln.store.folders import Folders
from kernelkiln.store.inputs import Places
from kernelkiln.toolkits.spelling import targets_in_flags
from kernelkiln.toolkits.toolkit import probe


class Workspaces:
    """A planner for each combination of folder, compilers and variables that a run meets."""

    def __init__(self, engine: Engine, work: Path) -> None:
        self._engine, self._work = engine, work
        self._probes = Probes(engine.settings.tools / "probes")
        self.planners: dict[str, Planner] = {}

    def planner(self, command: CompileCommand, request: Request, cwds: Sequence[str]) -> Planner:
        environ = request.environ
        named = flags.last_value(command.meaning, "-ccbin") or environ.get("NVCC_CCBIN") or "gcc"
        host = os.path.join(command.cwd, named) if "/" in named else named
        movable = movable_folders([command.cwd, *cwds[1:]], [*words_of(command.meaning), request.program])
        variables = [environ.get(name) for name in (*RESULT_VARIABLES, "PATH", "LD_LIBRARY_PATH")]
        identity = digest(command.cwd, request.program, host, sorted(movable.items()), variables)
        if identity not in self.planners:
            toolkit, root = probe(request.program, environ, self._probes), Path(command.cwd)
            places = Places(root, movable | toolkit_place(toolkit), movable)
            folders, settings = Folders(self._work, str(len(self.planners))), self._engine.settings
            compiler = find_host_compiler(host, environ, self._probes)
            workspace = Workspace(root, folders, places, settings, environ, toolkit, compiler, self._probes)
            self.planners[identity] = Planner(workspace, self._engine.budget.capacity)
        return self.planners[identity]


class Compile(NamedTuple):
    """All that decides an object. Commands that agree in it get the same one, wherever they want it."""

    planner: Planner
    source: str
    meaning: tuple[Flag, ...]


def _items(commands: Sequence[CompileCommand], planner: Planner, program: str) -> list[Item]:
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
                kind=Kind.CUDA_FILE,
                targets=targets_in_flags(command.meaning),
                command=(program, *command.flags),
                limit=UNLIMITED,
            )
            recipes[command.meaning] = complete(recipe, workspace, 1, planner.capacity.cores)
        # Two folders of one tree may each compile a file of one name, and one file may be compiled in two ways.
        place = os.path.relpath(source, tree) if tree and source.startswith(f"{tree}/") else ""
        identity = f"{place} {portable(command.source)} {recipes[command.meaning].key}"
        items.append(file_item(recipes[command.meaning], order, command.source, identity))
    return items


class Batch:
    """Distinct commands of one planner, which are named by their position."""

    def __init__(
        self, commands: Sequence[CompileCommand], planner: Planner, program: str, engine: Engine, is_guess: bool
    ) -> None:
        self.commands, self.is_guess, self.workspace = commands, is_guess, planner.workspace
        self.items = _items(commands, planner, program)
        self.build = Build(engine, planner, planner.plan(self.items), is_guess)

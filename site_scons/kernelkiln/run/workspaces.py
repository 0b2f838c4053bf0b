"""The workspaces that another tool's commands are compiled in."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import digest
from kernelkiln.base.tools import Probes
from kernelkiln.cache.paths import PathMap
from kernelkiln.compilers.arguments import words_of
from kernelkiln.compilers.gcc.flags import TERMINAL_VARIABLE
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.workspace import BuildState, Workspace, toolkit_root
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.commands.invocation import NotServed
from kernelkiln.frontends.commands.trees import (
    environments,
    is_environment,
    is_temporary,
    module_folders,
    toolkit_folder,
    tree_folders,
)
from kernelkiln.model.assignment import StandIn
from kernelkiln.model.items import Kind
from kernelkiln.run.other_caches import why_not_lazy
from kernelkiln.run.processes import Ancestry
from kernelkiln.state.folders import Folders
from kernelkiln.toolkits.started import Compilers, StartedCompilers
from kernelkiln.toolkits.toolkit import Toolkit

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


def _environment(environ: Mapping[str, str], command: CompileCommand) -> dict[str, str]:
    """gcc takes PWD for its folder's name, if that is what it names. We read nvcc's messages, so they get no colour."""
    kept, cwd = {name: text for name, text in environ.items() if not _BOOKKEEPING.fullmatch(name)}, command.cwd
    if command.is_cuda:
        kept.pop(TERMINAL_VARIABLE, None)
    return kept if os.path.realpath(kept.get("PWD") or "/") == cwd else kept | {"PWD": cwd}


class Workspaces:
    """A planner for each combination of folder, compilers and environment that a run meets."""

    def __init__(self, engine: Engine, work: Path, last_run: Path) -> None:
        self._engine, self._work, self.state = engine, work, BuildState(last_run, engine.settings)
        self._probes = Probes(engine.settings.tools / "probes")
        self._compilers = StartedCompilers(self._probes)
        self.planners: dict[str, Planner] = {}
        # Whether an object may be reused although it names another copy of the tree.
        self.ignores_trees = False

    def _compilers_of(self, command: CompileCommand, environ: Mapping[str, str], variables: str) -> Compilers:
        if command.is_cuda:
            choice = words_of(flag for flag in command.flags if flag.name == "-ccbin")
            return self._compilers.of([command.program, *choice], command.cwd, environ, variables)
        found = self._compilers.of_host(command.program, command.cwd, environ)
        if not (found.host.clang or (found.host.is_gcc and command.kind is not Kind.OFFLOADING_FILE)):
            raise NotServed("kernelkiln does not know this compiler")
        return found

    def _is_relocatable(self, name: str, folder: str, caller: Caller) -> bool:
        """Nobody cares where an environment lay, or a tree whose products are made to leave it."""
        settings, around = self._engine.settings, caller.around
        if settings.paths:
            return settings.paths == "any"
        leaves = around.makes_wheel and is_temporary(folder, caller.environ)
        return is_environment(name) or around.is_for_loading or leaves

    def _paths(self, command: CompileCommand, caller: Caller, toolkit: Toolkit) -> PathMap:
        fixed = toolkit_root(toolkit) if command.is_cuda else toolkit_folder(command)
        movable = environments(command)
        if caller.around.is_for_loading:
            trees = module_folders(command, [*fixed.values(), *movable.values()])
        else:
            trees = tree_folders([command.cwd, *caller.around.cwds[1:]])
        roots = {name: folder for name, folder in (movable | fixed).items() if folder not in trees.values()} | trees
        return PathMap(command.cwd, roots, [name for name in roots if self._is_relocatable(name, roots[name], caller)])

    def planner(self, command: CompileCommand, caller: Caller) -> Planner:
        """For a command that was started so, or is expected to be."""
        cwd, settings, environ = command.cwd, self._engine.settings, _environment(caller.environ, command)
        variables = digest(sorted(environ.items()))
        toolkit, host, unknown = self._compilers_of(command, environ, variables)
        if word := next((f.words[0] for f in command.meaning if f.words[0].partition("=")[0] in unknown), None):
            raise NotServed(f"{word} is newer than this kernelkiln")
        paths = self._paths(command, caller, toolkit)
        if settings.lazy and why_not_lazy(caller.around, caller.environ):
            settings = replace(settings, lazy=None)
        compilers = command.program, toolkit.identity, host.path, host.identity
        roots = sorted(paths.roots.items()), paths.relocatable
        identity = digest(cwd, compilers, roots, variables, caller.stand_in, settings.lazy)
        if identity not in self.planners:
            self.ignores_trees |= not all(map(is_environment, paths.relocatable))
            folders = Folders(self._work, str(len(self.planners)))
            stand_in = StandIn() if self._engine.budget.cluster else caller.stand_in
            surroundings = Path(cwd), folders, paths, settings, environ, toolkit, host, self._probes
            workspace = Workspace(*surroundings, stand_in=stand_in, shared_state=self.state)
            self.planners[identity] = Planner(workspace, self._engine.budget.capacity)
        return self.planners[identity]

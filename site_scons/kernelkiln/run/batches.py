"""Commands that are planned together, from the first that was asked for to the delivery of each."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from kernelkiln.base.files import digest, read_text
from kernelkiln.base.tools import Probes
from kernelkiln.compilers.gcc.host import NVCC_FLAG_VARIABLES, find_host_compiler
from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.build import Build
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.recipes import MAX_OPTIONS_FILE_BYTES, RESULT_VARIABLES, complete
from kernelkiln.engine.reuse import ExistingObjects, Ready
from kernelkiln.engine.workspace import Workspace, toolkit_place
from kernelkiln.frontends.commands.command import CompileCommand, read_compile
from kernelkiln.frontends.commands.lookahead import mtime_ns
from kernelkiln.frontends.commands.trees import movable_folders
from kernelkiln.frontends.sources import file_item
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.run.delivery import Delivery, GraphCommand
from kernelkiln.run.intercept import Request
from kernelkiln.settings import UNLIMITED
from kernelkiln.store.folders import Folders
from kernelkiln.store.inputs import Places
from kernelkiln.toolkits.spelling import targets_in_flags
from kernelkiln.toolkits.toolkit import probe


def opened_arguments(cwd: str, arguments: Sequence[str]) -> list[str]:
    return flags.with_response_files(arguments, lambda name: read_text(Path(cwd, name), MAX_OPTIONS_FILE_BYTES))


def understood(cwd: str, words: Sequence[str], request: Request) -> CompileCommand | None:
    before, after = (request.environ.get(name, "").split() for name in NVCC_FLAG_VARIABLES)
    return read_compile(cwd, words, opened_arguments(cwd, [*before, *words[1:], *after]))


class Workspaces:
    """A planner for each combination of folder, compilers and variables that a run meets."""

    def __init__(self, engine: Engine, work: Path) -> None:
        self._engine, self._work = engine, work
        self._probes = Probes(engine.settings.tools / "probes")
        self.planners: dict[str, Planner] = {}

    def planner(self, command: CompileCommand, request: Request, cwds: Sequence[str]) -> Planner:
        environ, opened = request.environ, opened_arguments(command.cwd, command.flags)
        named = flags.last_value(flags.parse(opened), "-ccbin") or environ.get("NVCC_CCBIN") or "gcc"
        host = os.path.join(command.cwd, named) if "/" in named else named
        movable = movable_folders([command.cwd, *cwds[1:]], [*opened, request.program])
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


def _items(members: Sequence[GraphCommand], planner: Planner, program: str) -> list[Item]:
    workspace = planner.workspace

    def portable(path: str) -> str:
        """An object's path may hold its source's absolute one anywhere in it."""
        for name, folder in sorted(workspace.places.folders.items(), key=lambda place: -len(place[1])):
            path = path.replace(f"{folder}/", f"/{name}/")
        return path

    recipes: dict[object, Recipe] = {}
    items = []
    for order, member in enumerate(members):
        command, links = member.command, member.upcoming.links if member.upcoming else None
        if (command.flags, links) not in recipes:
            group = os.path.basename(os.path.dirname(os.path.normpath(workspace.places.absolute(command.source))))
            targets = targets_in_flags(flags.parse(opened_arguments(command.cwd, command.flags)))
            limit = 1 if links is None or not command.depfile else UNLIMITED
            recipe = Recipe(
                group,
                f"run/{portable(os.path.dirname(command.source) + '/')}",
                Kind.CUDA_FILE,
                targets,
                (program, *command.flags),
                limit,
            )
            recipes[command.flags, links] = complete(recipe, workspace, 1, planner.capacity.cores)
        # Two folders of one tree may each compile a file of one name.
        source, tree = (
            os.path.normpath(workspace.places.absolute(command.source)),
            workspace.places.folders.get("@tree"),
        )
        place = os.path.relpath(source, tree) if tree and source.startswith(f"{tree}/") else portable(command.source)
        identity = f"{place} {portable(command.output)}"
        items.append(file_item(recipes[command.flags, links], order, command.source, identity))
    return items


class Batch:
    """Members are named by their position."""

    def __init__(self, members: Sequence[GraphCommand], planner: Planner, program: str, engine: Engine) -> None:
        self.members, self._workspace = members, planner.workspace
        self._began_ns = time.time_ns()
        self.items = _items(members, planner, program)
        self.build = Build(engine, planner, planner.plan(self.items, edited=self._was_edited))
        self._deliveries: dict[Unit, Delivery | None] = {}
        self._lock = threading.Lock()

    def _was_edited(self, item: Item) -> bool:
        command = self.members[item.order].command
        made_ns, source_ns = mtime_ns(command.object_path), mtime_ns(os.path.join(command.cwd, command.source))
        return bool(made_ns and source_ns and source_ns > made_ns)

    def disown(self, position: int) -> bool:
        """Give up a member's unit, because it was asked for with another command. False if that is too late."""
        with self._lock:
            for ready in self.build.wait([position]) or ():
                if self._deliveries.setdefault(ready.unit, None) and len(ready.unit.members) > 1:
                    for item in ready.unit.members:
                        Path(self.members[item.order].command.object_path).unlink(missing_ok=True)
                    return False
        return True

    def deliver(self, ready: Ready, position: int, check: bool) -> str | None:
        """The member's messages. With `check`, None if the unit's inputs changed before any of it was delivered."""
        with self._lock:
            if ready.unit not in self._deliveries:
                members = [self.members[item.order] for item in ready.unit.members]
                delivery = Delivery(self._workspace, ready, members, self._began_ns)
                is_stale = check and ExistingObjects(self._workspace).first_change(delivery.inputs)
                self._deliveries[ready.unit] = None if is_stale else delivery
            found = self._deliveries[ready.unit]
            return found.deliver([item.order for item in ready.unit.members].index(position)) if found else None

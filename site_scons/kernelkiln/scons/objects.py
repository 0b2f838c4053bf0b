"""`env.KernelObjects()`: CUDA files as objects for SCons' own builders."""

import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import SCons.Subst

from kernelkiln.base.errors import KilnError, ToolFailed
from kernelkiln.base.files import digest, read_state, stamp, write_state
from kernelkiln.base.tools import run_tool
from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.build import Build
from kernelkiln.engine.delivery import deliver
from kernelkiln.engine.device_code import device_link
from kernelkiln.engine.includes import Includes
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.workspace import Workspace
from kernelkiln.frontends.sources import FlaggedFile, file_items
from kernelkiln.model.items import Item
from kernelkiln.model.plan import Ready
from kernelkiln.report.failures import Provenance
from kernelkiln.report.plan import compiler_lines
from kernelkiln.scons import nodes
from kernelkiln.scons.gate import Gate
from kernelkiln.scons.nodes import Node
from kernelkiln.scons.process import process
from kernelkiln.toolkits.choice import Compilers

FORMAT = 1


def _shell_words(env: Any, variable: str, source: Node, target: Node) -> list[str]:
    """The words that a command of SCons' own would get for a variable, after its shell."""
    lines = env.subst_list(variable, 0, [target], [source])
    return shlex.split(" ".join(word for line in lines for word in SCons.Subst.escape_list(line, env["ESCAPE"])))


def _file_of(node: Node) -> Node:
    """Under `variant_dir`, a source that nothing builds is read where it lies."""
    return node if node.has_builder() else node.srcnode().rfile()


@dataclass(frozen=True)
class _Object:
    env: Any
    folder: Node
    source: Node
    target: Node

    def nvcc_flags(self) -> list[str]:
        """Read when the build starts, as SCons' builders do, so that later changes of the environment count."""
        env = self.env.Override({"CPPDEFPREFIX": "-D", "CPPDEFSUFFIX": ""})
        words = _shell_words(env, "$NVCCFLAGS", self.source, self.target)
        words += [
            "-D" + flags.escaped(word[2:]) for word in _shell_words(env, "$_CPPDEFFLAGS", self.source, self.target)
        ]
        folders = [self.source.dir] if self.source.dir.duplicate and self.source.dir.srcdir_list() else []
        for entry in env.subst_path(env.Flatten(env.get("CPPPATH", []))):
            folder = self.folder.Dir(entry) if isinstance(entry, str) else entry
            # The copies in a variant folder are kept current only by SCons' scanner, so the originals come first.
            folders += [*folder.srcdir_list(), folder] if folder.duplicate else [folder, *folder.srcdir_list()]
        paths = dict.fromkeys(each.get_path(env.fs.Top) for folder in folders for each in folder.get_all_rdirs())
        return words + [f"-I{flags.quoted_path(path)}" for path in paths]


class ObjectGraph:
    """The objects of every `KernelObjects` call that has the same compilers and build folder."""

    def __init__(self, env: Any, workspace: Workspace, compilers: Compilers) -> None:
        self._env, self._workspace, self._compilers, self._process = env, workspace, compilers, process()
        self._objects: list[_Object] = []
        self._build: Build
        self._placed_file = workspace.folders.state / "placed.json"
        placed = read_state(self._placed_file, FORMAT).get("objects")
        self._placed: dict[str, object] = placed if isinstance(placed, dict) else {}
        self.gate = Gate(env, f"{workspace.folders.slot}:plan", self, compilers)

    def add(self, env: Any, source: Node, target: Node) -> Node:
        order, path = len(self._objects), Path(target.get_abspath())
        if nodes.is_ours(target):
            known = next((known for known in self._objects if known.target is target), None)
            if known and known.nvcc_flags() == _Object(env, env.fs.getcwd(), source, target).nvcc_flags():
                return target
        if target.has_builder():
            raise KilnError(
                f"{target} would be built in two ways; give one KernelObjects() call an OBJSUFFIX of its own"
            )
        behaviour = self.gate.behaviour(partial(self._why_stale, order), partial(self._place, order), f"write {target}")
        nodes.product(env, path, behaviour, [self.gate.node])
        target.attributes.shared = 1
        target.add_dependency([_file_of(source)])
        self.gate.behind.append(target)
        self._objects.append(_Object(env, env.fs.getcwd(), source, target))
        return target

    def _items(self) -> list[Item]:
        files = []
        for each in self._objects:
            source, target = (node.get_path(self._env.fs.Top) for node in (_file_of(each.source), each.target))
            files.append(FlaggedFile(source, target, tuple(each.nvcc_flags())))
        return file_items(files, self._workspace, self._compilers.targets, self._process.engine.budget.capacity.cores)

    def needs(self, promised: Collection[str]) -> set[str]:
        items, absolute = self._items(), self._workspace.paths.absolute
        named = {
            os.path.normpath(absolute(name)) for item in items for name in flags.possible_files(item.recipe.command)
        }
        return Includes(self._workspace, promised).promised_to(items) | named.intersection(promised)

    def plan(self, about_to_change: Collection[str]) -> Build:
        engine, workspace = self._process.engine, self._workspace
        planner = Planner(workspace, engine.budget.capacity)
        plan = self._process.plan_aloud(
            lambda: planner.plan(self._items(), None, about_to_change),
            compiler_lines(self._compilers, engine.budget),
            self._compilers.notes,
            workspace.settings,
            "file",
        )
        self._process.progress.follow(plan, workspace, lambda item: Provenance(item.source))
        self._build = Build(engine, planner, plan)
        return self._build

    def start(self) -> None:
        from kernelkiln.engine.preflight import preflight

        self._process.note_start("KernelObjects", self._workspace, self._compilers)
        preflight(self._build.planner, self._build.plan)
        self._build.start()

    def name_of(self, item: Item) -> str:
        return item.source

    def _state(self, order: int, ready: Ready) -> list[object]:
        return [ready.stored.receipt.sha256, stamp(self._objects[order].target.get_abspath())]

    def _why_stale(self, order: int) -> str | None:
        found = self._build.objects([order])
        if found is None:
            return self.gate.why_compiled([order]) or "the cache has it"
        is_placed = self._placed.get(self._objects[order].target.get_abspath()) == self._state(order, found[0])
        if not is_placed:
            return "it is missing, or is not the object that was compiled"
        return self.gate.spills_past_the_limit([order]) or None

    def _place(self, order: int) -> bool:
        found, workspace = self._build.wait([order]), self._workspace
        if found is None:
            return False
        if excess := self.gate.spills_past_the_limit([order]):
            raise KilnError(excess)
        path = self._objects[order].target.get_abspath()
        deliver(workspace, found[0], Path(path))
        self._placed[path] = self._state(order, found[0])
        write_state(self._placed_file, FORMAT, objects=dict(self._placed))
        self._build.remove_unused(lambda _: True)
        return True

    def add_device_link(self, env: Any, objects: Sequence[Node]) -> Node:
        """Relocatable device code needs one more object."""
        first = next(each for each in self._objects if each.target is objects[0])
        target = objects[0].dir.File(f"device_link_{digest([str(node) for node in objects])[:8]}.o")
        workspace, compilers = self._workspace, self._compilers

        def link(target: Sequence[Node], source: Sequence[Node], env: Any) -> int:
            def run() -> None:
                scratch = workspace.folders.scratch / str(target[0].name)
                command, environ = device_link(workspace, compilers.targets, flags.parse(first.nvcc_flags()), scratch)
                command += [*map(str, objects), "-o", str(target[0])]
                command += [f"-L{folder}" for folder in compilers.toolkit.library_dirs]
                result = run_tool(command, environ, workspace.root)
                if result.returncode:
                    raise ToolFailed(f"linking the device code of {target[0]} failed", result.stdout)

            return process().guarded(run)

        node = env.Command(target, objects, env.Action(_DeviceLink(link), "link device code into $TARGET"))[0]
        node.attributes.shared = 1
        return node

    def is_relocatable(self, target: Node) -> bool:
        return any(
            flags.is_relocatable(flags.parse(each.nvcc_flags())) for each in self._objects if each.target is target
        )


class _DeviceLink:
    """SCons would sign a function by its closure, which differs from run to run."""

    def __init__(self, link: Any) -> None:
        self._link = link

    def __call__(self, target: object, source: object, env: object) -> int:
        return int(self._link(target, source, env))

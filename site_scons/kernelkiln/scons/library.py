"""One project's libraries as SCons nodes."""

import functools
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from kernelkiln.base.errors import KilnError, Problems
from kernelkiln.base.files import holds, write_if_changed
from kernelkiln.compilers.clangd import COMPILE_COMMANDS, is_our_database, write_headers
from kernelkiln.compilers.gcc.linking import library_candidates
from kernelkiln.compilers.nvcc.flags import possible_files
from kernelkiln.engine.build import Build
from kernelkiln.engine.includes import Includes
from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.items import Recipes
from kernelkiln.frontends.manifest.sources import find_sources
from kernelkiln.library import interface
from kernelkiln.library.contents import LinkedFile, LinkRole, libraries
from kernelkiln.library.editor import database_text, headers_folder
from kernelkiln.library.finishing import LibraryBuild
from kernelkiln.library.link import Linker, link_entries
from kernelkiln.library.products import Products
from kernelkiln.library.selection import LibraryPlanner, Selection
from kernelkiln.model.items import Item
from kernelkiln.report.plan import opening_lines
from kernelkiln.report.provenance import instance_provenance
from kernelkiln.scons import nodes
from kernelkiln.scons.gate import Gate
from kernelkiln.scons.goals import Goals
from kernelkiln.scons.nodes import Behaviour, Node
from kernelkiln.scons.process import process


def in_source_tree(paths: Iterable[str], root: Path, variant: Path) -> dict[str, str]:
    """Built files by the paths that they would have if SCons built beside the sources."""
    twins = {os.path.join(root, os.path.relpath(path, variant)): path for path in paths}
    return {path: path for path in twins.values()} | {os.path.normpath(twin): path for twin, path in twins.items()}


class LibraryGraph:
    """Generated headers, then the gate, then the libraries, then the package."""

    def __init__(self, env: Any, context: Context, selection: Selection, products: Products) -> None:
        self._env, self._context, self._selection, self._products = env, context, selection, products
        self._layout, self._name, self._process = products.layout, context.project.library, process()
        console = self._process.console
        self._linker = Linker(context, console.text if context.settings.verbose else lambda _: None)
        self._libraries = libraries(self._layout, selection.eligible)
        self._declared = self._process.declared.setdefault(context.root / self._name, set())
        self._built: LibraryBuild
        self.headers = [
            self._header(*entry) for entry in interface.header_files(context, self._layout, selection.eligible).items()
        ]
        self.gate = Gate(env, f"{self._name}:plan", self, context.compilers, self.headers)

    def needs(self, promised: Collection[str]) -> set[str]:
        context, instances = self._context, self._selection.needed
        variants = dict.fromkeys(instance.variant for instance in instances)
        words = [word for variant in variants for word in variant.options.flags] + link_entries(context, variants)
        named = {os.path.normpath(context.root / name) for name in (*possible_files(words), *library_candidates(words))}
        if unbuilt := {path for path in named.intersection(promised) if not os.path.exists(path)}:
            return unbuilt
        self._check_declared_in_time(promised)
        items = Recipes(context, 1).items(instances)
        return Includes(context.workspace, promised).promised_to(items) | named.intersection(promised)

    def _check_declared_in_time(self, promised: Collection[str]) -> None:
        """Manifests are read with the SConstruct, so what they say cannot depend on a file that is built later."""
        context = self._context
        logical = in_source_tree(promised, context.root, context.variant_dir or context.root)
        for family in context.project.families:
            folder = context.root / family.folder
            for path in (context.root / family.manifest, folder / (family.template_file or family.manifest)):
                if os.path.normpath(path) in promised:
                    raise KilnError(f"{path} is read before any builder runs; write it while the SConstruct is read")
            found = find_sources(family.source_patterns, folder, context.root, "", Problems(), logical)
            if late := sorted(set(found) - {source.path for source in family.sources}):
                raise KilnError(f"{family.manifest}: sources: declare the builder of {late[0]} before KernelLibrary()")

    def plan(self, about_to_change: Collection[str]) -> Build:
        context, engine = self._context, self._process.engine
        planning = LibraryPlanner(context, engine.budget)
        plan = self._process.plan_aloud(
            lambda: planning.plan(self._selection, not self._process.dry_run, about_to_change),
            opening_lines(context, engine.budget, self._selection),
            self._selection.notes,
            context.settings,
            "instance",
        )
        self._process.progress.follow(plan, context.workspace, functools.partial(instance_provenance, context))
        build = Build(engine, planning.planner, plan)
        self._built = LibraryBuild(context, self._selection, build, self._products, self._linker)
        return build

    def start(self) -> None:
        self._process.note_start(self._name, self._context.workspace, self._context.compilers)
        self._built.start()

    def name_of(self, item: Item) -> str:
        return item.name

    def _shown(self, path: Path) -> str:
        return self._context.workspace.argument(path)

    def _header(self, path: Path, text: str) -> Node:
        def why_stale() -> str | None:
            return None if holds(path, text) else "its content changes with the manifests"

        def write() -> int:
            return self._process.guarded(lambda: self._products.write({path: text}))

        self._declared.add(path)
        return nodes.product(self._env, path, Behaviour(why_stale, write, lambda: f"write {self._shown(path)}"))

    def _linking(self, path: Path) -> Behaviour:
        def why_stale() -> str | None:
            library = self._built.library_at(path)
            if library is None:
                return None
            return self.gate.why_compiled(library.orders) or self._built.why_stale(library)

        def link() -> bool:
            library = self._built.library_at(path)
            return library is None or self._built.link(library, self._process.console.text)

        return self.gate.behaviour(why_stale, link, f"link {self._shown(path)}")

    def _behind_gate(self, node: Node) -> Node:
        node.add_prerequisite([self.gate.node])
        self.gate.behind.append(node)
        return node

    def _step(self, name: str, behaviour: Behaviour, after: Sequence[Node] = ()) -> Node:
        return self._behind_gate(nodes.step(self._env, f"{self._name}:{name}", behaviour, after))

    def _library(self, library: LinkedFile, after: Sequence[Node] = (), linked_by: Node | None = None) -> Node:
        """If an earlier step links it, it is as stale as that step was, or SCons would call it up to date."""
        self._declared.add(library.path)
        own = linking = self._linking(library.path)
        if linked_by:
            linking = Behaviour(lambda: nodes.why_it_was_stale(linked_by) or own.why_stale(), own.work)
        node = self._behind_gate(nodes.product(self._env, library.path, linking, after))
        self.gate.show_items(node, ((instance.node, instance.order) for instance in library.instances))
        return node

    def compiles(self, name: str, orders: Collection[int] | None = None) -> Node:
        """A node that waits for these items, or for all."""

        def chosen() -> Collection[int]:
            return [item.order for item in self._built.build.plan.wanted] if orders is None else orders

        def why_stale() -> str | None:
            return self.gate.why_compiled(orders) or self.gate.spills_past_the_limit(chosen()) or None

        def wait() -> bool:
            objects = self._built.build.wait(chosen())
            if excess := self.gate.spills_past_the_limit(chosen()):
                raise KilnError(excess)
            return objects is not None

        return self._step(name, self.gate.behaviour(why_stale, wait))

    def share(self) -> Node:
        """A node that waits until all of a shard's objects are in the store."""

        def wait() -> bool:
            build = self._built.build
            orders, cache = [item.order for item in build.plan.wanted], build.planner.workspace.cache
            if build.wait(orders) is None:
                return False
            if cache.remote:
                cache.remote.finish(must_arrive=True)
            self._process.engine.say_trouble(cache)
            if error := self.gate.spills_past_the_limit(orders) or cache.why_share_is_lost:
                raise KilnError(error)
            return True

        return self._step("shard", self.gate.behaviour(lambda: "it fills the cache", wait))

    def _of_other_libraries(self) -> set[Path]:
        return {path for paths in self._process.declared.values() if paths is not self._declared for path in paths}

    def add_libraries(self) -> list[Node]:
        """The dispatcher is linked early, and its node comes last: whatever uses it finds the whole build finished."""
        dispatcher, *others = self._libraries
        early = self._step("link", self._linking(dispatcher.path))
        linked = [self._library(lib, [early] if self._linker.needs_dispatcher(lib) else []) for lib in others]
        for library, node in ((dispatcher, early), *zip(others, linked, strict=True)):
            node.add_prerequisite([self._env.fs.File(str(path)) for path in self._linker.siblings(library)])
        package = self.gate.behaviour(
            lambda: self._built.why_package_is_stale(self._of_other_libraries()),
            lambda: self._built.finish_package(self._of_other_libraries()),
            f"write {self._shown(self._layout.record)}",
        )
        after = [*linked, early, self.compiles("compile")]
        record = self._behind_gate(nodes.product(self._env, self._layout.record, package, after))
        return [self._library(dispatcher, [record], linked_by=early), *linked]

    def add_static_libraries(self, finished: Sequence[Node]) -> list[Node]:
        runtime = self._step(
            "runtime", self.gate.behaviour(lambda: "it is asked for", lambda: self._built.link_static_runtime())
        )
        held = (library for library in self._libraries if library.instances and library.role is not LinkRole.MODULE)
        return [runtime, *(self._library(library.static, finished) for library in held)]

    def add_wheel(self, finished: Sequence[Node]) -> Node:
        def pack() -> None:
            from kernelkiln.release.wheels import make_wheels

            for wheel in make_wheels(self._context.project, self._layout.build, self._context.root / "dist"):
                self._process.console.say(f"wrote {self._shown(wheel)}")

        return self._step("wheel", self.gate.behaviour(lambda: "it is asked for", pack, "pack the wheel"), finished)

    def add_editor_database(self) -> None:
        context, path = self._context, self._context.root / COMPILE_COMMANDS

        def write() -> None:
            if path.exists() and not is_our_database(path):
                raise KilnError(f"{path} was written by another tool; move it, and run again")
            write_headers(headers_folder(context))
            write_if_changed(path, database_text(context, Recipes(context, 1)))

        behaviour = Behaviour(
            lambda: "it is asked for", lambda: self._process.guarded(write), lambda: f"write {path.name}"
        )
        nodes.product(self._env, path, behaviour, self.headers)

    def add_names(self, goals: Goals, finished: Sequence[Node]) -> None:
        """An alias for each (instance, architecture). One that is asked for also relinks what holds it."""
        for name in goals.named:
            if "/" not in name:
                nodes.alias(name, finished)
        names = functools.cache(lambda: {instance.node for instance in self._selection.eligible})
        nodes.aliases_on_demand(lambda name: "@" in str(name) and name in names(), [self.compiles("instances")])

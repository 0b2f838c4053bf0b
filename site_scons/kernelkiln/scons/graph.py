"""A plan as SCons nodes.

Receipts decide what is stale, so nodes are ordered with `Requires` and SCons neither scans nor signs our inputs.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import SCons.Action
import SCons.Builder
import SCons.Node.Alias
from SCons.Environment import AliasBuilder

from kernelkiln.driver import interface
from kernelkiln.driver.link import Library
from kernelkiln.plan.model import Instance
from kernelkiln.scons.actions import Actions
from kernelkiln.scons.goals import Goals

Node = Any


class _Call:
    """SCons signs a function by its code and its closure. This one has the same signature for every node."""

    def __init__(self, run: Callable[[], int]) -> None:
        self._run = run

    def __call__(self, target: object, source: object, env: object) -> int:
        return self._run()


def _alias(name: str, after: Sequence[Node]) -> None:
    """`env.Alias` costs twenty times as much, and with no sources gives a node whose prerequisites SCons ignores."""
    node = SCons.Node.Alias.default_ans.Alias(name)
    if not node.has_builder():
        node.builder_set(AliasBuilder)
    if after:
        node.add_prerequisite(after)


class Graph:
    def __init__(self, env: Any, actions: Actions, dry_run: bool) -> None:
        self._env, self._actions, self._dry_run = env, actions, dry_run
        self._plan, self._context = actions.plan, actions.plan.context
        self._name = self._context.project.library
        self._unit_of: dict[int, Node] = {}

    def _action(self, work: Callable[[], object], text: str) -> Any:
        # The work prints its own lines when it ends, so SCons speaks only in a dry run.
        shown = (lambda *_, **__: text) if self._dry_run and text else None
        return SCons.Action.Action(_Call(partial(self._actions.guarded, work)), shown)

    def step(self, name: str, work: Callable[[], object], after: Sequence[Node] = (), text: str = "") -> Node:
        """A node with no file, which runs whenever it is asked for."""
        node = self._env.Alias(name.replace("$", "$$"), [], self._action(work, text))[0]
        self._env.AlwaysBuild(node)
        node.add_prerequisite(after)
        return node

    def file(
        self, path: Path, work: Callable[[], object], current: bool, after: Sequence[Node] = (), verb: str = "write"
    ) -> Node:
        builder = SCons.Builder.Builder(action=self._action(work, f"{verb} {self._context.argument(path)}"))
        node = builder(self._env, [self._env.fs.File(str(path))], [])[0]
        node.set_precious()
        node.set_nocache()
        node.set_always_build(not current)
        if after:
            node.add_prerequisite(after)
        return node

    def add_units(self) -> list[Node]:
        """Longest first, which is the order in which SCons starts them."""
        plan = self._plan
        work = [(unit, "compile") for unit in plan.units]
        work += [(ready.unit, "take from the cache") for ready in plan.ready if ready.cached]
        queue = [self.step(f"{self._name}:queue", self._actions.queue)] if work else []
        nodes = []
        for unit, verb in work:
            name = f"{self._name}:{unit.label}@{unit.recipe.arch}"
            nodes.append(self.step(name, partial(self._actions.wait, unit), queue, f"{verb} {unit}"))
            self._unit_of.update(dict.fromkeys((member.order for member in unit.members), nodes[-1]))
        return nodes

    def units_of(self, instances: Iterable[Instance]) -> list[Node]:
        return list({node: None for instance in instances if (node := self._unit_of.get(instance.order))})

    def _is_current(self, library: Library) -> bool:
        return self._actions.linker.is_current(library, self._actions.build.objects(library.instances))

    def _link(self, library: Library, after: Sequence[Node] = ()) -> Node:
        before = [*self.units_of(library.instances), *after]
        return self.file(library.path, partial(self._actions.link, library), self._is_current(library), before, "link")

    def add_libraries(self, lacking: Collection[str]) -> list[Node]:
        """Source files call each other, so a module that is `lacking` some is not linked. "" is the dispatcher.

        The dispatcher is linked early, and its node comes last: whatever uses it finds the whole build finished.
        """
        actions = self._actions
        dispatcher, *others = actions.libraries
        if "" in lacking:
            return self.units_of(self._plan.wanted)
        early = []
        if not self._is_current(dispatcher):
            link = partial(actions.link, dispatcher)
            early = [self.step(f"{self._name}:link", link, self.units_of(dispatcher.instances))]
        nodes = [
            self._link(library, early * actions.linker.needs_dispatcher(library))
            for library in others
            if library.module not in lacking
        ]
        return [self._link(dispatcher, [*nodes, *early] if lacking else [self._interface([*nodes, *early])]), *nodes]

    def add_static_libraries(self) -> list[Node]:
        runtime = self.step(f"{self._name}:runtime", partial(interface.link_static_runtime, self._context))
        return [runtime] + [
            self._link(library.static)
            for library in self._actions.libraries
            if library.instances and not library.module
        ]

    def _interface(self, linked: Sequence[Node]) -> Node:
        actions, context = self._actions, self._context
        headers = [
            self.file(path, partial(interface.write_files, {path: text}), interface.are_current({path: text}))
            for path, text in actions.headers.items()
        ]
        current = not self._unit_of and actions.package_is_current()
        return self.file(context.layout.record, actions.finish_package, current, [*linked, *headers])

    def add_names(self, goals: Goals, finished: Sequence[Node]) -> None:
        """An alias for each (instance, architecture). One that is asked for also relinks what holds it."""
        for name, instances in goals.named.items():
            if "/" not in name:
                _alias(name, [*self.units_of(instances), *finished])
        for instance in self._plan.wanted:
            _alias(instance.node, [unit] if (unit := self._unit_of.get(instance.order)) else ())

"""The node that plans some items once SCons has built what they need, and then queues their compiles."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

import SCons.Node

from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import some
from kernelkiln.compilers.contents import read_contents
from kernelkiln.engine.build import Build
from kernelkiln.engine.reasons import NEVER_BUILT
from kernelkiln.model.items import Item
from kernelkiln.model.plan import units_of
from kernelkiln.report.kernels import past_the_limit
from kernelkiln.report.plan import reasons
from kernelkiln.scons import nodes
from kernelkiln.scons.nodes import Behaviour, Node
from kernelkiln.scons.process import option, process
from kernelkiln.state.receipts import read_log
from kernelkiln.toolkits.choice import Compilers


class Work(Protocol):
    """What a gate stands before. Paths are absolute."""

    def needs(self, promised: Collection[str]) -> Iterable[str]:
        """Which of the files that other builders make are read."""

    def plan(self, about_to_change: Collection[str]) -> Build: ...

    def start(self) -> None: ...

    def name_of(self, item: Item) -> str:
        """What people call it."""


class Gate:
    """`behind` are the nodes that wait for it. What the SConstruct makes them depend on is built before the plan."""

    def __init__(self, env: Any, name: str, work: Work, compilers: Compilers, after: Sequence[Node] = ()) -> None:
        self._env, self._work, self._compilers = env, work, compilers
        self._build: Build | None = None
        self._error: KilnError | OSError | None = None
        self.behind: list[Node] = []
        self.node = nodes.step(env, name, Behaviour(self._why_stale, self._start, self._preview, self._inputs), after)

    @property
    def build(self) -> Build | None:
        """None until it is planned, and if planning failed."""
        return self._build

    def _inputs(self) -> list[Node]:
        """SCons asks again whenever one of them has been built, since that may include more."""
        self._build = self._error = None
        own = {self.node, *self.behind}
        declared = [node for waiting in self.behind for node in nodes.declared_inputs(waiting)]
        built = {node.get_abspath(): node for node in nodes.built_files(self._env.fs) if not nodes.is_ours(node)}
        try:
            needed = [built[path] for path in sorted(self._work.needs(built))] if built else []
        except (KilnError, OSError) as error:
            # A file that is still to be built may be the cause, and then SCons asks again.
            self._error, needed = error, [built[path] for path in built if os.path.basename(path) in str(error)]
        candidates = dict.fromkeys(node for node in (*declared, *needed) if node not in own)
        return [node for node in candidates if not nodes.leads_to(node, own)]

    def _about_to_change(self) -> set[str]:
        """In a dry run, the inputs that SCons would have built."""
        if not process().dry_run:
            return set()
        changing = (node for node in nodes.declared_inputs(self.node) + self.node.implicit if node.has_builder())
        stale = (node for node in changing if node.get_state() != SCons.Node.up_to_date)
        return {node.get_abspath() for node in stale if hasattr(node, "fs")}

    def _why_stale(self) -> str | None:
        try:
            if self._error:
                raise self._error
            self._build = self._work.plan(self._about_to_change())
        except (KilnError, OSError) as error:
            self._error = error
            if process().dry_run:
                # A dry run calls no action that could fail.
                self._start()
                raise SystemExit(2) from None
            return "it cannot be planned"
        process().adopt(self._build, self._work.name_of)
        return self.why_compiled() or ("the cache has objects for it" if self._build.plan.has_work else None)

    def why_compiled(self, orders: Collection[int] | None = None) -> str | None:
        """The reasons for compiling these items, or all."""
        if self._build is None:
            return "it cannot be planned"
        plan = self._build.plan
        found = reasons(plan) if orders is None else {str(plan.reasons[n]): [] for n in orders if n in plan.reasons}
        texts = [
            f"{some(names, 2)}: {why}" if names and why != NEVER_BUILT.cause else why for why, names in found.items()
        ]
        return "; ".join(texts[:5]) or None

    def spills_past_the_limit(self, orders: Iterable[int]) -> str:
        """An error's text, if these items' objects exceed `max_spills`. It counts for those that are up to date too."""
        most_bytes = self._build.planner.workspace.settings.max_spills if self._build else None
        if self._build is None or most_bytes is None:
            return ""
        kernels = (
            (self._work.name_of(ready.item), kernel)
            for ready in self._build.objects(orders) or ()
            for kernel in read_contents(ready.stored.object, read_log(ready.stored)).kernels
        )
        return past_the_limit(kernels, most_bytes)

    def _start(self) -> int:
        def start() -> None:
            if self._error:
                raise self._error
            self._work.start()

        return process().guarded(start, self._compilers)

    def _preview(self) -> str:
        if self._build is None:
            return ""
        plan = self._build.plan
        cached = [f"take from the cache {unit}" for unit in units_of(ready for ready in plan.ready if ready.cached)]
        return "\n".join([*(f"compile {unit}" for unit in plan.units), *cached])

    def behaviour(
        self, why_stale: Callable[[], str | None], work: Callable[[], object], preview: str = ""
    ) -> Behaviour:
        """For a node behind this gate. If asking fails, the work runs and reports why."""

        def ask() -> str | None:
            try:
                return why_stale() if self._build else "it cannot be planned"
            except (KilnError, OSError) as error:
                return str(error)

        return Behaviour(ask, lambda: process().guarded(work, self._compilers) if self._build else 1, lambda: preview)

    def show_items(self, parent: Node, names: Iterable[tuple[str, int]]) -> None:
        """Put items under a node for `--tree`. Otherwise they get no nodes: SCons would visit thousands for nothing."""
        if option("tree_printers"):
            for name, order in names:
                why = lambda order=order: self.why_compiled([order])  # noqa: E731
                child = nodes.step(self._env, name, Behaviour(why, int), [self.node])
                parent.add_dependency([child])
                self.behind.append(child)
            parent.add_dependency([self.node])

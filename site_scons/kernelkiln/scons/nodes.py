"""SCons nodes that ask us whether they are stale.

Receipts decide that, after SCons has built a node's inputs: its own scanners take seconds over thousands of objects.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import SCons.Action
import SCons.Builder
import SCons.Node
import SCons.Node.Alias
import SCons.Node.FS
from SCons.Environment import AliasBuilder

Node = Any


class Behaviour(NamedTuple):
    """What a node does. `work` returns an exit status, `preview` is for a dry run, and `inputs` are found late."""

    why_stale: Callable[[], str | None]
    work: Callable[[], int]
    preview: Callable[[], str] = str
    inputs: Callable[[], Sequence[Node]] | None = None


class _Call:
    """SCons signs a function by its code and its closure. This one has the same signature for every node."""

    def __call__(self, target: Sequence[Node], source: object, env: object) -> int:
        return int(target[0].attributes.behaviour.work())


def _preview(target: Sequence[Node], source: object, env: object) -> str | None:
    """The work prints its own lines when it ends, so SCons speaks only in a dry run."""
    return None if SCons.Action.execute_actions else target[0].attributes.behaviour.preview() or None


_BUILDER = SCons.Builder.Builder(action=SCons.Action.Action(_Call(), _preview))


def _is_up_to_date(node: Node) -> bool:
    node.attributes.why_stale = node.attributes.behaviour.why_stale()
    return node.attributes.why_stale is None


def why_it_was_stale(node: Node) -> str | None:
    """The answer that SCons got in this build, if it has asked."""
    return getattr(node.attributes, "why_stale", None)


def _explain(node: Node) -> str:
    why = why_it_was_stale(node) or "AlwaysBuild() is specified"
    return f"rebuilding `{node}' because {why}\n"


class _Step(SCons.Node.Alias.Alias):  # type: ignore[misc]
    """A node with no file."""

    is_up_to_date = _is_up_to_date
    explain = _explain
    build = SCons.Node.Node.build

    def make_ready(self) -> None:
        """An alias would sign its children here."""
        self.get_ninfo()

    def get_csig(self) -> str:
        return str(self.name)

    def scan(self) -> None:
        if self.implicit is None:  # type: ignore[has-type]
            self.implicit, self.implicit_set = list[Node](), set[Node]()
            self._children_reset()
            if find_inputs := self.attributes.behaviour.inputs:
                self.add_to_implicit(find_inputs())


class _Product(SCons.Node.FS.File):  # type: ignore[misc]
    __slots__ = ()
    is_up_to_date = _is_up_to_date
    explain = _explain


def step(env: Any, name: str, behaviour: Behaviour, after: Sequence[Node] = ()) -> Node:
    node = _Step(name)
    node.attributes.behaviour = behaviour
    _BUILDER(env, [node], [])
    if after:
        node.add_prerequisite(after)
    return node


def product(env: Any, path: Path, behaviour: Behaviour, after: Sequence[Node] = ()) -> Node:
    node = env.fs.File(str(path))
    node.__class__ = _Product
    node.attributes.behaviour = behaviour
    # Without this, SCons reads the node's children at the end to sign them.
    node.attributes.keep_targetinfo = True
    _BUILDER(env, [node], [])
    node.set_precious()
    node.set_nocache()
    if after:
        node.add_prerequisite(after)
    return node


def alias(name: str, after: Sequence[Node]) -> Node:
    """`env.Alias` costs twenty times as much, and with no sources gives a node whose prerequisites SCons ignores."""
    node = SCons.Node.Alias.default_ans.Alias(name)
    if not node.has_builder():
        node.builder_set(AliasBuilder)
    if after:
        node.add_prerequisite(after)
    return node


class _AliasesOnDemand(SCons.Node.Alias.AliasNameSpace):  # type: ignore[misc]
    """SCons' table of aliases, which makes ours when they are looked up. Nearly all of them never are."""

    promised: ClassVar[list[tuple[Callable[[str], bool], Sequence[Node]]]] = []

    def __missing__(self, name: str) -> Node:
        after = [node for is_named, nodes in self.promised if is_named(name) for node in nodes]
        if not after:
            raise KeyError(name)
        self[name] = SCons.Node.Alias.Alias(name)
        return alias(name, after)


def aliases_on_demand(is_named: Callable[[str], bool], after: Sequence[Node]) -> None:
    """As `alias` for each name that `is_named`."""
    table = SCons.Node.Alias.default_ans
    for name in filter(is_named, list(table)):
        alias(name, after)
    table.__class__ = _AliasesOnDemand
    _AliasesOnDemand.promised.append((is_named, after))


def is_ours(node: Node) -> bool:
    return isinstance(node, _Step | _Product)


def built_files(fs: Any) -> Iterator[Node]:
    """Every file that some builder makes."""
    pending = list({id(root): root for root in fs.Root.values()}.values())
    while pending:
        for name, node in list(pending.pop().entries.items()):
            if isinstance(node, SCons.Node.FS.Dir):
                if name not in (".", ".."):
                    pending.append(node)
            elif node.has_builder() or node.side_effect:
                yield node


def declared_inputs(node: Node) -> list[Node]:
    return [*node.sources, *(node.depends or ()), *(node.prerequisites or ())]


def leads_to(start: Node, goals: Iterable[Node]) -> bool:
    """Whether building `start` needs one of the goals, by what the SConscripts declare."""
    wanted, seen, pending = set(goals), {start}, [start]
    while pending:
        node = pending.pop()
        if node in wanted:
            return True
        new = set(declared_inputs(node)) - seen
        seen |= new
        pending += new
    return False

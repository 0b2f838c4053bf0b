"""Which shard each compile of another tool's build belongs to.

This follows from the tree and its flags alone. If the runners still disagree, a file is compiled twice, or by the
last job.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, file_digest
from kernelkiln.engine.planner import Planner
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.commands.remaining import Listed
from kernelkiln.frontends.commands.siblings import in_its_folder
from kernelkiln.model.items import Item, Kind
from kernelkiln.plan.costs import Weight
from kernelkiln.plan.pack import Group
from kernelkiln.plan.shard import deal
from kernelkiln.run.speculation.batches import items_of, portable_path, recipe_of
from kernelkiln.run.workspaces import Caller, Workspaces


class Owner(NamedTuple):
    """The shard of a file. One that `is_lone` was divided by itself, since no others could be foreseen."""

    number: int
    is_lone: bool


def _is_cheap(command: CompileCommand) -> bool:
    return not command.needs_worker and command.kind is not Kind.OFFLOADING_FILE


def _is_named_as_its_source(command: CompileCommand) -> bool:
    source, output = (os.path.basename(path).partition(".")[0] for path in (command.source, command.output))
    return source == output


class Division:
    """As shard `number` of so many sees it. A graph is divided as a whole. With no graph, each folder of sources is.

    `on_dividing` is given a name for each set of files, and whether that is a lone one.
    """

    def __init__(self, number: int, shards: int, workspaces: Workspaces) -> None:
        self.number, self.shards, self._workspaces = number, shards, workspaces
        self.on_dividing: Callable[[str, bool], None] = lambda *_: None
        self._by_object: dict[str, Owner | None] = {}
        self._by_source: dict[str, Owner | None] = {}

    def _groups(self, commands: Sequence[CompileCommand], planner: Planner, generated: Collection[str]) -> list[Group]:
        """What is generated may be there on one runner and not yet on another, so it is priced unread."""
        unread: dict[object, list[Item]] = defaultdict(list)
        items = []
        for item, command in zip(items_of(commands, planner), commands, strict=True):
            if command.source_path in generated:
                unread[item.recipe, os.path.dirname(item.source)].append(item)
            else:
                items.append(item)
        guessed = (Group(tuple(members), Weight.CUTLASS_2.value) for members in unread.values())
        return [*planner.from_sources_alone(items, generated), *guessed]

    def _divide(
        self, commands: Sequence[CompileCommand], caller: Caller, generated: Collection[str]
    ) -> dict[CompileCommand, Owner]:
        by_planner: dict[Planner, list[CompileCommand]] = defaultdict(list)
        for command in commands:
            with contextlib.suppress(KilnError):
                by_planner[self._workspaces.planner(command, caller)].append(command)
        names, command_of, groups = dict[CompileCommand, str](), dict[Item, CompileCommand](), []
        for planner, own in by_planner.items():
            names |= {command: portable_path(planner, command.source_path) for command in own}
            own.sort(key=names.__getitem__)
            for group in self._groups(own, planner, generated):
                command_of |= {item: own[item.order] for item in group.members}
                groups.append(group)
        groups.sort(key=lambda group: names[command_of[group.members[0]]])
        if not (is_lone := len(commands) == 1):
            name = digest(sorted((names[command], item.recipe.key) for item, command in command_of.items()))
        else:
            # A feature test lies in a folder with a random name.
            name = digest(os.path.basename(commands[0].source), file_digest(commands[0].source_path))
        self.on_dividing(name, is_lone)
        # Many small graphs or folders must not all begin with the same shard.
        turn = int(name if is_lone else digest(min(names.values(), default="")), 16)
        return {
            command_of[item]: Owner((number + turn) % self.shards + 1, is_lone)
            for number, share in enumerate(deal(groups, self.shards))
            for item in share
        }

    def divide_graph(self, listed: Sequence[Listed], caller: Caller) -> None:
        """A graph with only one file to divide counts as none."""
        awaited = {os.path.join(each.upcoming.cwd, path) for each in listed for path in each.upcoming.waits_for}
        self._by_object |= {each.command.object_path: None for each in listed if each.upcoming.is_for_a_tool}
        divided = [command for command, upcoming in listed if not (upcoming.is_for_a_tool or _is_cheap(command))]
        if divided[1:]:
            owners = self._divide(divided, caller, set(map(os.path.normpath, awaited)))
            self._by_object |= {command.object_path: owners.get(command) for command in divided}

    def owner(self, command: CompileCommand, caller: Caller) -> Owner | None:
        """None for what every shard compiles: cheap files, and those of tools that the build itself runs."""
        if command.object_path in self._by_object or _is_cheap(command):
            return self._by_object.get(command.object_path)
        if command.source_path not in self._by_source:
            alike = [each for each in in_its_folder(command) if not _is_cheap(each)]
            alike = alike if any(each.source == command.source for each in alike) else [command]
            owners = self._divide(alike, caller, ())
            self._by_source = {each.source_path: owners.get(each) for each in alike} | self._by_source
        owner = self._by_source[command.source_path]
        if owner is None or (_is_named_as_its_source(command) and not owner.is_lone):
            return owner
        # This source may be compiled in many ways, so its flags count too.
        turn = int(digest(recipe_of(command, self._workspaces.planner(command, caller)).key), 16)
        return owner._replace(number=(owner.number + turn) % self.shards + 1)

    def is_ours(self, command: CompileCommand, caller: Caller) -> bool:
        owner = self.owner(command, caller)
        return owner is None or owner.number == self.number

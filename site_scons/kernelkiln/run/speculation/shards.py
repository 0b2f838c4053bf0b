"""Which compiles of another tool's build belong to this shard.

The runners do not talk to each other, so this follows from the tree and its flags alone. If they still disagree, a file
is compiled twice, or by the last job.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest
from kernelkiln.engine.planner import Planner
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.commands.remaining import Listed
from kernelkiln.frontends.commands.siblings import in_its_folder
from kernelkiln.model.items import Item
from kernelkiln.plan.costs import Weight
from kernelkiln.plan.pack import Group
from kernelkiln.plan.shard import deal
from kernelkiln.run.speculation.batches import items_of, portable_path
from kernelkiln.run.workspaces import Caller, Workspaces


class Shard:
    """One of so many. A build tool's graph is divided as a whole. With no graph, each folder of sources is."""

    def __init__(self, number: int, shards: int, workspaces: Workspaces) -> None:
        self._number, self._shards, self._workspaces = number, shards, workspaces
        self._by_object: dict[str, bool] = {}
        self._by_source: dict[str, bool] = {}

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

    def _own(
        self, commands: Iterable[CompileCommand], caller: Caller, generated: Collection[str]
    ) -> set[CompileCommand]:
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
        # Many small graphs or folders must not all begin with the same shard.
        turn = int(digest(min(names.values(), default="")), 16)
        return {command_of[item] for item in deal(groups, self._shards)[(self._number + turn) % self._shards]}

    def divide_graph(self, listed: Sequence[Listed], caller: Caller) -> None:
        """Every shard compiles the tools that the build itself runs."""
        awaited = {os.path.join(each.upcoming.cwd, path) for each in listed for path in each.upcoming.waits_for}
        divided = [each.command for each in listed if not each.upcoming.is_for_a_tool]
        own = self._own(divided, caller, set(map(os.path.normpath, awaited)))
        for command, upcoming in listed:
            self._by_object[command.object_path] = upcoming.is_for_a_tool or command in own

    def owns(self, command: CompileCommand, caller: Caller) -> bool:
        if command.object_path in self._by_object:
            return self._by_object[command.object_path]
        if command.source_path not in self._by_source:
            alike = list(in_its_folder(command))
            alike = alike if any(each.source == command.source for each in alike) else [command]
            own = self._own(alike, caller, ())
            self._by_source = {each.source_path: each in own for each in alike} | self._by_source
        return self._by_source[command.source_path]

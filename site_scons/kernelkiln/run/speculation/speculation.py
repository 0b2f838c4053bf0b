"""What a run compiles before it is asked to. It only ever fills our own folders, so a wrong guess costs only time."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.commands.invocation import Invocation, is_compiler_itself
from kernelkiln.frontends.commands.lookahead import Upcoming, look_ahead
from kernelkiln.frontends.commands.record import last_compiles
from kernelkiln.frontends.commands.remaining import Foresee, RemainingCompiles, understood
from kernelkiln.frontends.commands.siblings import Occasion, Siblings
from kernelkiln.run.processes import is_running
from kernelkiln.run.speculation.batches import Batch, Compile, has_costly_headers
from kernelkiln.run.speculation.odds import Odds
from kernelkiln.run.workspaces import Asked, Caller, Workspaces
from kernelkiln.toolkits.started import which

if TYPE_CHECKING:
    from kernelkiln.run.sharding.division import Division

# With this many sets of flags or variables, each file probably has its own.
UNEVEN_WAYS = 3
_KeyOf = Callable[[CompileCommand], Compile | None]


class BatchSlot(NamedTuple):
    """Where a command is being compiled. If it `was_planned_earlier`, its files may have changed since."""

    batch: Batch
    position: int
    was_planned_earlier: bool


@dataclass
class _Source:
    """A folder or a build tool: the ways in which its unforeseen files were started, and the batches that followed."""

    surprises: set[object] = field(default_factory=set)
    untested: list[Batch] = field(default_factory=list)


@dataclass
class _Tool:
    """A running Ninja or Make, and the batches that were started for it."""

    remaining: RemainingCompiles
    source: _Source = field(default_factory=_Source)
    batches: list[Batch] = field(default_factory=list)


def _with_programs_found(commands: Iterable[CompileCommand], caller: Caller) -> Iterator[CompileCommand]:
    find = functools.cache(functools.partial(which, search_path=caller.environ.get("PATH", "")))
    for command in commands:
        if program := find(command.program, cwd=command.cwd):
            yield command if program == command.program else replace(command, program=program)


def _unhindered(remaining: RemainingCompiles, caller: Caller) -> list[CompileCommand]:
    @functools.cache
    def is_itself(program: str, cwd: str) -> bool:
        found = which(program, caller.environ.get("PATH", ""), cwd)
        return found is not None and is_compiler_itself(os.path.join(cwd, found))

    return remaining.take_unhindered(lambda command: is_itself(command.program, command.cwd))


def _likeness(key: Compile, command: CompileCommand) -> object:
    """Equal for compiles that are probably twins, or would be if they were nvcc's."""
    return key.planner, key.source, command.meaning_without_macro_values


class Speculation:
    """Plans each asked command together with those that will probably follow. Only the service's loop uses it."""

    def __init__(self, engine: Engine, work: Path, last_run: Path, foresee: Foresee) -> None:
        self._engine, self._last_run, self._foresee = engine, last_run, foresee
        self._odds = Odds(engine.budget.capacity.cores + engine.budget.capacity.slots)
        self.workspaces = Workspaces(engine, work, last_run)
        self.division: Division | None = None
        if engine.settings.shard:
            from kernelkiln.run.sharding import division

            self.division = division.Division(*engine.settings.shard, self.workspaces)
        self.batches: list[Batch] = []
        self.has_read_graph = False
        # All compiles of the graphs that were read, whether or not they were due, each with its tool's environment.
        self.listed: list[tuple[Upcoming, Mapping[str, str]]] = []
        self._tools: dict[psutil.Process, _Tool] = {}
        self._slots: dict[Compile, BatchSlot] = {}
        self._folders: dict[str, _Source] = defaultdict(_Source)
        self._siblings: Siblings | None = None
        self._planned_alike: set[object] = set()
        self._asked_alike: set[object] = set()
        self._asked_sources: set[tuple[str, str]] = set()

    def is_ours(self, command: CompileCommand, caller: Caller) -> bool:
        return self.division is None or self.division.is_ours(command, caller)

    def goes_to_worker(self, command: CompileCommand) -> bool:
        """Only nvcc's files go to a cluster."""
        return command.is_cuda if self._engine.budget.cluster else command.needs_worker

    def _keys_beside(self, caller: Caller) -> _KeyOf:
        """Gives the key that a command would have if it were started in this way."""
        planners: dict[object, Planner | None] = {}

        def key_of(command: CompileCommand) -> Compile | None:
            kind = command.cwd, command.program, command.meaning, os.path.dirname(command.source)
            if kind not in planners:
                planners[kind] = None
                with contextlib.suppress(KilnError):
                    planners[kind] = self.workspaces.planner(command, caller)
            planner = planners[kind]
            return Compile.of(command, planner) if planner else None

        return key_of

    def _start(
        self,
        caller: Caller,
        asked: Mapping[Compile, CompileCommand],
        others: Iterable[CompileCommand],
        are_guesses: bool,
        only_after_a_miss: bool = False,
    ) -> list[Batch]:
        """Plan the asked command, if there is one, with those of the others that are not planned yet.

        With `only_after_a_miss`, the others are only looked up if the cache has the asked one.
        """
        by_planner: dict[Planner, dict[Compile, CompileCommand]] = defaultdict(dict)
        by_planner |= {key.planner: {key: command} for key, command in asked.items()}
        key_of = self._keys_beside(caller)
        for command in _with_programs_found(filter(self.goes_to_worker, others), caller):
            if (key := key_of(command)) and key not in self._slots and self.is_ours(command, caller):
                by_planner[key.planner].setdefault(key, command)
        started = [Batch(commands, self._engine, are_guesses) for commands in by_planner.values()]
        is_hit = any(batch.keys[ready.item.order] in asked for batch in started for ready in batch.build.plan.ready)
        unplanned = [(batch, batch.build.drop_compiles()) for batch in started if is_hit and only_after_a_miss]
        # Started one by one, the first batch's short jobs would take the cores from the next one's long ones.
        with self._engine.submitting_together():
            for batch in started:
                batch.build.start(wanted=[batch.keys.index(key) for key in asked if key.planner is batch.build.planner])
        for batch in started:
            self._slots |= {key: BatchSlot(batch, position, True) for position, key in enumerate(batch.keys)}
            self._planned_alike.update(map(_likeness, batch.keys, batch.commands))
        for batch, positions in unplanned:
            for position in positions:
                self.forget(batch, position)
        self.batches += started
        return started

    def _tool(self, process: psutil.Process, caller: Caller) -> _Tool:
        if process not in self._tools:
            upcoming = []
            with contextlib.suppress(psutil.Error):
                upcoming = look_ahead(process.name(), process.cwd(), process.cmdline()[1:])
            self._tools[process] = _Tool(RemainingCompiles(upcoming, caller.environ, self._foresee))
            self.listed += ((each, caller.environ) for each in upcoming)
            if self.division:
                listed = self._tools[process].remaining.listed
                found = {each.object_path: each for each in _with_programs_found((c for c, _ in listed), caller)}
                known = (each for each in listed if each.command.object_path in found)
                self.division.divide_graph([e._replace(command=found[e.command.object_path]) for e in known], caller)
        return self._tools[process]

    def look_past(self, caller: Caller) -> None:
        """A compile that no worker does has shown a build tool, which may come to those that are only much later."""
        if self._engine.settings.ahead and caller.around.tool and caller.around.tool not in self._tools:
            tool = self._tool(caller.around.tool, caller)
            tool.batches += self._start(caller, {}, _unhindered(tool.remaining, caller), bool(caller.around.launcher))
            tool.source.untested += tool.batches
            self.has_read_graph |= bool(tool.batches)

    def forget(self, batch: Batch, position: int) -> None:
        """The next compiler that asks for this gets a new compile."""
        batch.unasked.discard(position)
        if (slot := self._slots.get(batch.keys[position])) and slot.batch is batch:
            del self._slots[batch.keys[position]]
            self._planned_alike.discard(_likeness(batch.keys[position], batch.commands[position]))

    def _give_up(self, batch: Batch) -> None:
        """Stop what nobody waits for. What is already compiled stays known."""
        batch.build.withdraw()
        for position in range(len(batch.keys)):
            if not batch.waiting[position] and not batch.build.objects([position]):
                self.forget(batch, position)

    def _note_surprise(self, source: _Source, way: object) -> bool:
        """Returns whether others may be started in this way too: it is the first that is seen, or is seen again."""
        is_usual = not source.surprises or way in source.surprises
        source.surprises.add(way)
        while not is_usual and len(source.surprises) >= UNEVEN_WAYS and source.untested:
            batch = source.untested.pop()
            if len(batch.unasked) >= len(batch.keys) - 1:
                self._give_up(batch)
        return is_usual

    def _last_runs_compiles(self, caller: Caller) -> Iterator[Occasion]:
        for entry in (entry for entry in last_compiles(self._last_run) if entry.arguments):
            invocation = self._foresee(Invocation(entry.directory, entry.arguments), caller.environ)
            for command in _with_programs_found(filter(None, [understood(invocation, caller.environ)]), caller):
                yield Occasion(command, tuple(entry.goals))

    def _guessing_pays(self, command: CompileCommand, key: Compile, kind: Hashable) -> bool:
        """A shard must know its share from the start, and a number for `fuse=` asks for units."""
        fuse, may_fuse = self._engine.settings.fuse, command.phase == "-c" and not command.is_program
        may_fuse &= self._engine.settings.most_members > 1
        shares_much = may_fuse and (isinstance(fuse, int) or has_costly_headers(command, key.planner))
        return self._odds.pays_after(kind, shares_much, may_fuse) or self.division is not None

    def _start_with_guesses(self, asked: Asked, key: Compile, own: Mapping[Compile, CompileCommand]) -> list[Batch]:
        command, caller = asked
        self._siblings = self._siblings or Siblings(self._last_runs_compiles(caller))
        key_of, guesses = self._keys_beside(caller), []
        path, way = os.path.dirname(command.source_path), (key.planner, command.meaning_without_macro_values)
        folder, occasion = self._folders[path], Occasion(command, caller.around.goals, caller.around.scripts)

        def is_planned(other: CompileCommand) -> bool:
            other_key = key_of(other)
            return other_key is None or _likeness(other_key, other) in self._planned_alike

        with contextlib.suppress(OSError):
            is_repeat = (command.cwd, command.source) in self._asked_sources
            is_likely = self._note_surprise(folder, way) or is_repeat
            by_folder = self._guessing_pays(command, key, (path, way)) and is_likely
            guesses = self._siblings.guess(occasion, by_folder, is_planned, is_repeat)
        batches = self._start(caller, own, guesses, are_guesses=True, only_after_a_miss=self.division is None)
        folder.untested += batches if guesses else []
        return batches

    def _plan(self, asked: Asked, key: Compile, companions: Sequence[CompileCommand]) -> None:
        (command, caller), looks_ahead = asked, self._engine.settings.ahead
        tool = self._tool(caller.around.tool, caller) if caller.around.tool and looks_ahead else None
        own = {key: command} if self.is_ours(command, caller) else {}
        if tool and command in tool.remaining:
            self.has_read_graph, remaining = True, tool.remaining
            is_sure = remaining.is_as_listed(command) and not caller.around.launcher
            self._note_surprise(tool.source, digest(sorted(key.planner.workspace.environ.items())))
            others = [*remaining.take_with(command), *(_unhindered(remaining, caller) if is_sure else ())]
            batches = self._start(caller, own, others, not is_sure or remaining.has_other_reason(command))
            tool.source.untested += (batch for batch in batches if batch.keys[1:])
        elif caller.around.may_compile_more and looks_ahead and not companions:
            batches = self._start_with_guesses(asked, key, own)
        else:
            batches = self._start(caller, own, companions, are_guesses=False)
        if tool:
            tool.batches += batches

    def _taken(self, key: Compile, was_planned_earlier: bool) -> BatchSlot:
        batch, position, _ = self._slots[key]
        batch.unasked.discard(position)
        batch.asked.add(position)
        return BatchSlot(batch, position, was_planned_earlier)

    def slot_of(self, asked: Asked, companions: Sequence[CompileCommand] = ()) -> BatchSlot | None:
        """None if it is another shard's. Its `companions` are the later sources of the same nvcc command."""
        key = Compile.of(asked.command, self.workspaces.planner(*asked))
        was_planned_earlier = key in self._slots
        if not was_planned_earlier:
            self._plan(asked, key, companions)
        self._asked_alike.add(_likeness(key, asked.command))
        self._asked_sources.add((asked.command.cwd, asked.command.source))
        return self._taken(key, was_planned_earlier) if key in self._slots else None

    def slot_for_other_shards_file(self, asked: Asked) -> BatchSlot:
        key = Compile.of(asked.command, self.workspaces.planner(*asked))
        if not (was_planned_earlier := key in self._slots):
            self._start(asked.caller, {key: asked.command}, (), are_guesses=False)
        return self._taken(key, was_planned_earlier)

    def slot_anew(self, asked: Asked, old: BatchSlot) -> BatchSlot:
        """The command's earlier compile failed or is out of date. Others of its batch that are out of date join it."""
        batch, key = old.batch, old.batch.keys[old.position]
        existing, outdated = ExistingObjects(batch.workspace), []
        if batch.review.is_due:
            with batch.review.doing():
                for position in sorted(batch.unasked):
                    if (found := batch.build.objects([position])) and existing.input_change(
                        found[0].item.recipe, found[0].stored.receipt
                    ):
                        outdated.append(batch.commands[position])
                        self.forget(batch, position)
        self._start(asked.caller, {key: asked.command}, outdated, batch.is_guess)
        return self._taken(key, was_planned_earlier=False)

    @contextlib.contextmanager
    def waiting_for(self, slot: BatchSlot) -> Iterator[None]:
        """While a compiler waits, its file is no guess and is not given up."""
        batch, position, _ = slot
        batch.waiting[position] += 1
        self._odds.count_waiting(1)
        batch.build.want(position)
        try:
            yield
        finally:
            batch.waiting[position] -= 1
            self._odds.count_waiting(-1)
            if not batch.waiting[position] and not batch.build.has_settled(position):
                batch.build.unwant(position)
                if len(batch.keys) == 1:
                    self._give_up(batch)

    def drop_ended_tools(self) -> None:
        """What was compiled ahead for a tool that has stopped is no longer wanted."""
        for process in [process for process in self._tools if not is_running(process)]:
            for batch in self._tools.pop(process).batches:
                self._give_up(batch)

    def never_needed(self, started_nodes: Collection[str]) -> list[tuple[Batch, int]]:
        """The files whose compiles began, and that no compiler asked for.

        One that was asked for with other values of its macros has probably served as a twin.
        """
        asked_nodes = {batch.items[position].node for batch in self.batches for position in batch.asked}
        found = {
            item.node: (batch, position)
            for batch in self.batches
            for position, (item, key, command) in enumerate(zip(batch.items, batch.keys, batch.commands, strict=True))
            if item.node in started_nodes
            and item.node not in asked_nodes
            and not (command.is_cuda and _likeness(key, command) in self._asked_alike)
        }
        return list(found.values())

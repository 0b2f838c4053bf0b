"""Answering the compilers of one run."""

import contextlib
import os
import shlex
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.frontends.commands.command import CompileCommand, is_heavy, is_nvcc, source_and_output
from kernelkiln.frontends.commands.lookahead import Upcoming, look_ahead
from kernelkiln.frontends.commands.record import Command, RunRecord
from kernelkiln.model.items import Item
from kernelkiln.report.failures import Provenance, out_of_memory
from kernelkiln.run.batches import Batch, Workspaces, opened_arguments, understood
from kernelkiln.run.delivery import GraphCommand
from kernelkiln.run.intercept import Reply, Request
from kernelkiln.run.processes import Ancestry, ancestry, is_running
from kernelkiln.run.verbatim import VerbatimCompiler
from kernelkiln.schedule.events import Cause, Event, Failed, Noted


@dataclass
class _Tool:
    """A running Ninja or Make. `built` are the generated files that it is known to have finished."""

    process: psutil.Process
    unplanned: dict[str, tuple[CompileCommand, Upcoming]]
    built: set[str] = field(default_factory=set)
    planned: dict[str, tuple[Batch, int]] = field(default_factory=dict)
    batches: list[Batch] = field(default_factory=list)


class Service:
    """Serves requests. `record` has the compiles and links that it saw, and the counts are of those that it served."""

    def __init__(self, engine: Engine, work: Path) -> None:
        self._engine, self.top_pid = engine, os.getpid()
        self.workspaces = Workspaces(engine, work)
        self._verbatim = VerbatimCompiler(engine, work / "commands")
        self._tools: dict[psutil.Process, _Tool] = {}
        self._batches: list[Batch] = []
        self._failures: dict[int, Failed] = {}
        self._fatal: Failed | None = None
        self._planning = threading.Lock()
        self.record = RunRecord(1, [], [])
        self.delivered = self.without_graph = self.pooled_cuda = self.pooled_host = 0
        self.has_read_graph = False
        engine.listeners.append(self._note_failure)

    def _note_failure(self, event: Event) -> None:
        if isinstance(event, Failed):
            self._failures |= {id(item): event for item in event.culprits}
            if event.cause in (Cause.DISK, Cause.EXECUTOR):
                self._fatal = event

    def __call__(self, request: Request) -> Reply | None:
        with contextlib.suppress(KilnError, OSError, ValueError):
            self._remember(request)
        if not is_heavy(request.cwd, request.words):
            return None
        try:
            return self._through_engine(request) or self._run_verbatim(request)
        except (KilnError, OSError) as error:
            return Reply(1, f"kernelkiln: error: {explain(error)}\n")

    def _through_engine(self, request: Request) -> Reply | None:
        """None for a command that is not understood. If it is wrong, nvcc itself then says why."""
        try:
            command = understood(request.cwd, request.words, request) if is_nvcc(request.program) else None
            if command is None:
                return None
            around = ancestry(request.pid, request.cwd, self.top_pid)
            batch, position = self._find_batch(command, request, around)
        except (KilnError, OSError) as error:
            self._engine.emit(Noted(f"running a command as it stands: {explain(error)}"))
            return None
        return self._compile(batch, position, command, request, around)

    def _remember(self, request: Request) -> None:
        """Response files may be gone when the record is read, so they are opened now."""
        words = [request.words[0]]
        for word in request.words[1:]:
            words += shlex.split(os.fsdecode(Path(request.cwd, word[1:]).read_bytes())) if word[:1] == "@" else [word]
        if is_nvcc(request.program):
            words[1:] = opened_arguments(request.cwd, words[1:])
        if found := source_and_output(request.cwd, words):
            entry = Command(request.cwd, found[0], arguments=words, output=found[1])
            (self.record.compiles if entry.file else self.record.links).append(entry)

    def _tool(self, process: psutil.Process, request: Request) -> _Tool:
        if process not in self._tools:
            upcoming = []
            with contextlib.suppress(psutil.Error):
                upcoming = look_ahead(
                    process.name(), process.exe(), process.cwd(), process.cmdline()[1:], request.environ
                )
            tool = self._tools[process] = _Tool(process, {})
            for each in upcoming:
                with contextlib.suppress(KilnError):
                    if is_heavy(each.cwd, each.words) and (command := understood(each.cwd, each.words, request)):
                        tool.unplanned[command.object_path] = command, each
        return self._tools[process]

    def _start(self, members: list[GraphCommand], planner: Planner, request: Request) -> Batch:
        batch = Batch(members, planner, request.program, self._engine)
        self._batches.append(batch)
        batch.build.start()
        return batch

    def _alone(self, command: CompileCommand, request: Request, around: Ancestry) -> Batch:
        return self._start([GraphCommand(command)], self.workspaces.planner(command, request, around.cwds), request)

    def _find_batch(self, command: CompileCommand, request: Request, around: Ancestry) -> tuple[Batch, int]:
        """The first request of a tool starts all its compiles that wait for nothing more than this one did."""
        with self._planning:
            tool, path = self._tool(around.tool, request) if around.tool else None, command.object_path
            if tool and path in tool.unplanned and _is_same(tool.unplanned[path][0], command):
                self._plan_ahead(tool, path, request, around)
            if tool and path in tool.planned:
                return tool.planned.pop(path)
            self.without_graph += 1
            return self._alone(command, request, around), 0

    def _plan_ahead(self, tool: _Tool, asked: str, request: Request, around: Ancestry) -> None:
        self.has_read_graph = True
        program = tool.unplanned[asked][0].words[0]
        tool.built |= tool.unplanned[asked][1].waits_for
        by_planner = defaultdict(list)
        for path, (command, upcoming) in list(tool.unplanned.items()):
            may_start = upcoming.waits_for <= tool.built and command.words[0] == program
            if path == asked or (may_start and upcoming.is_due()):
                by_planner[self.workspaces.planner(command, request, around.cwds)].append(
                    GraphCommand(command, upcoming)
                )
                del tool.unplanned[path]
        for planner, members in by_planner.items():
            batch = self._start(members, planner, request)
            tool.batches.append(batch)
            tool.planned |= {member.command.object_path: (batch, n) for n, member in enumerate(members)}

    def _compile(
        self, batch: Batch, position: int, command: CompileCommand, request: Request, around: Ancestry
    ) -> Reply:
        is_ahead = batch.members[position].upcoming is not None
        # A file that it missed may have been written since, by a step that the graph does not tie to it.
        failed_earlier = is_ahead and id(batch.items[position]) in self._failures
        if not _is_same(batch.members[position].command, command):
            if not batch.disown(position):
                raise KilnError(
                    f"the command for {command.output} is not the one in the build's graph; run with fuse=off"
                )
        elif found := batch.build.wait([position], request.is_abandoned):
            messages = batch.deliver(found[0], position, check=is_ahead)
            if messages is not None:
                self.delivered += 1
                return Reply(0, messages)
        elif not failed_earlier:
            return self._failure(batch.items[position])
        with self._planning:
            batch = self._alone(command, request, around)
        return self._compile(batch, 0, command, request, around)

    def _failure(self, item: Item) -> Reply:
        failure = self._failures.get(id(item), self._fatal)
        if failure is None:
            return Reply(1, "kernelkiln: the run was interrupted\n")
        if failure.cause is Cause.MEMORY:
            return Reply(1, f"{failure.log}kernelkiln: error: {out_of_memory(failure, Provenance(item.source))}\n")
        return Reply(failure.status or 1, failure.log if failure.log.endswith("\n") else f"{failure.log}\n")

    def _run_verbatim(self, request: Request) -> Reply:
        source = (source_and_output(request.cwd, request.words) or ("", ""))[0] or request.words[-1]
        ticket = self._verbatim.submit(request, source)
        self._engine.wait_until(lambda: not ticket.open_jobs or request.is_abandoned())
        if ticket.open_jobs:
            self._engine.cancel([ticket])
        if not ticket.compiled:
            return self._failure(ticket.unit.members[0])
        if is_nvcc(request.program):
            self.pooled_cuda += 1
        else:
            self.pooled_host += 1
        return Reply(0, self._verbatim.log(ticket.unit))

    def drop_ended_tools(self) -> None:
        """What was compiled ahead for a tool that has stopped is no longer wanted."""
        with self._planning:
            for process in [process for process in self._tools if not is_running(process)]:
                for batch in self._tools.pop(process).batches:
                    batch.build.cancel()

    def keep_lessons(self) -> None:
        for batch in self._batches:
            batch.build.keep_lessons()


def _is_same(planned: CompileCommand, asked: CompileCommand) -> bool:
    return planned.words[1:] == asked.words[1:] and os.path.realpath(planned.cwd) == os.path.realpath(asked.cwd)

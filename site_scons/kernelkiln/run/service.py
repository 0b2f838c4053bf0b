"""Answering the compilers of one run."""

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.compilers.arguments import words_of
from kernelkiln.engine.delivery import deliver
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.frontends.commands.command import Invocation, read_compile
from kernelkiln.frontends.commands.record import Command, RunRecord
from kernelkiln.model.items import Item, Unit
from kernelkiln.report.failures import Provenance, out_of_memory
from kernelkiln.run.empty_objects import remove_empty_neighbours
from kernelkiln.run.foresight import Asked, Foresight, Place
from kernelkiln.run.intercept import Reply, Request
from kernelkiln.run.processes import ancestry
from kernelkiln.run.verbatim import VerbatimCompiler
from kernelkiln.run.verification import Verification
from kernelkiln.schedule.events import Cause, Event, Failed, Noted, Restored


class Service:
    """Serves requests. `record` has the compiles and links that it saw, and the counts are of those that it served.

    A failure or a cache hit concerns the user only once a compiler asks for that file. It then goes to `tell`.
    """

    def __init__(self, engine: Engine, work: Path, last_run: Path, tell: Callable[[Event], None]) -> None:
        self._engine, self._tell, self.top_pid = engine, tell, os.getpid()
        self.foresight = Foresight(engine, work, last_run)
        self._verbatim = VerbatimCompiler(engine, work / "commands")
        self.verification = Verification(engine, self._verbatim, work / "plain")
        self._failures: dict[int, Failed] = {}
        self._fatal: Failed | None = None
        # Planning takes the engine's locks while it holds this one. Nothing else is locked under either of these.
        self._planning, self._delivering = threading.Lock(), threading.Lock()
        self.record = RunRecord(1, [], [])
        self.delivered = self.pooled_cuda = self.pooled_host = 0
        engine.listeners.append(self._note_failure)

    def _note_failure(self, event: Event) -> None:
        if isinstance(event, Failed):
            self._failures |= {id(item): event for item in event.culprits}
            if event.cause in (Cause.DISK, Cause.EXECUTOR):
                self._fatal = event

    def __call__(self, request: Request) -> Reply | None:
        invocation, source = Invocation(request.cwd, request.words, request.program), ""
        with contextlib.suppress(KilnError, OSError, ValueError):
            source = self._remember(invocation)
        if not invocation.is_heavy:
            return None
        try:
            return self._through_engine(invocation, request) or self._run_verbatim(invocation, request, source)
        except (KilnError, OSError) as error:
            return Reply(1, f"kernelkiln: error: {explain(error)}\n")

    def _remember(self, invocation: Invocation) -> str:
        """Response files may be gone when the record is read, so it has them opened. Returns the source, if any."""
        found = invocation.source_and_output()
        if found:
            words = [invocation.words[0], *words_of(invocation.opened)]
            entry = Command(invocation.cwd, found[0], arguments=words, output=found[1])
            (self.record.compiles if entry.file else self.record.links).append(entry)
        return found[0] if found else ""

    def _through_engine(self, invocation: Invocation, request: Request) -> Reply | None:
        """None for a command that is not understood. If it is wrong, nvcc itself then says why."""
        try:
            command = read_compile(invocation, request.environ)
            if command is None:
                return None
            asked = Asked(command, request, ancestry(request.pid, request.cwd, self.top_pid))
            with self._planning:
                place = self.foresight.place_of(asked)
        except (KilnError, OSError) as error:
            self._engine.emit(Noted(f"running a command as it stands: {explain(error)}"))
            return None
        return self._answer(asked, place)

    def _answer(self, asked: Asked, place: Place) -> Reply:
        (batch, position, was_planned_earlier), command = place, asked.command
        found = batch.build.wait([position], asked.request.is_abandoned)
        if asked.request.is_abandoned():
            return self._failure(batch.items[position])
        # A step that the graph does not tie to it may have written a header since, or one that was missing.
        if was_planned_earlier and (
            not found or ExistingObjects(batch.workspace).input_change(found[0].stored.receipt)
        ):
            with self._planning:
                place = self.foresight.place_anew(asked, batch)
            return self._answer(asked, place)
        if not found:
            return self._failure(batch.items[position])
        self.verification.check(asked, found[0], batch.workspace)
        with self._delivering:
            if command.depfile:
                remove_empty_neighbours(command.depfile.path)
            messages = deliver(batch.workspace, found[0], Path(command.object_path), command.depfile)
            self.delivered += 1
            if position in batch.build.restored:
                self._tell(Restored(Unit((found[0].item,))))
        return Reply(0, messages)

    def _failure(self, item: Item) -> Reply:
        failure = self._failures.get(id(item), self._fatal)
        if failure is None:
            return Reply(1, "kernelkiln: the run was interrupted\n")
        with self._delivering:
            self._tell(replace(failure, culprits=(item,)))
        if failure.cause is Cause.MEMORY:
            return Reply(1, f"{failure.log}kernelkiln: error: {out_of_memory(failure, Provenance(item.source))}\n")
        return Reply(failure.status or 1, failure.log if failure.log.endswith("\n") else f"{failure.log}\n")

    def _run_verbatim(self, invocation: Invocation, request: Request, source: str) -> Reply:
        ticket = self._verbatim.run(request, invocation, source or request.words[-1])
        if not ticket.compiled:
            return self._failure(ticket.unit.members[0])
        if invocation.compiler.is_cuda:
            self.pooled_cuda += 1
        else:
            self.pooled_host += 1
        return Reply(0, self._verbatim.log(ticket.unit))

    def drop_ended_tools(self) -> None:
        with self._planning:
            self.foresight.drop_ended_tools()

    def keep_lessons(self) -> None:
        for batch in self.foresight.batches:
            batch.build.keep_lessons()

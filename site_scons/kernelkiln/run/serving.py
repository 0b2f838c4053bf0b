"""Standing in for one compiler: getting its object, and telling it what to write."""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import PARTIAL_SUFFIX
from kernelkiln.base.pacing import Pace
from kernelkiln.compilers.nvcc.depfile import host_rule_text, rule_text
from kernelkiln.engine.delivery import headers_of, messages_of, time_to_give_ns
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.frontends.commands.command import CompileCommand, read_compile
from kernelkiln.frontends.commands.invocation import Invocation, NotServed
from kernelkiln.frontends.commands.one_step import read_one_step
from kernelkiln.model.items import Unit
from kernelkiln.model.plan import Ready
from kernelkiln.report.kernels import kernels_of, past_the_limit
from kernelkiln.run.account import Account
from kernelkiln.run.batches import Batch
from kernelkiln.run.callers import check_files, name_started_by, stand_in_for
from kernelkiln.run.empty_objects import remove_empty_neighbours
from kernelkiln.run.endings import Endings
from kernelkiln.run.foresight import Foresight, Place
from kernelkiln.run.placeholders import Placeholders
from kernelkiln.run.processes import ancestry
from kernelkiln.run.verdict import Tally
from kernelkiln.run.verification import Verification
from kernelkiln.run.wire import Delivery, Order, Request, message
from kernelkiln.run.workspaces import Asked, Caller
from kernelkiln.schedule.events import Event, Failed, Restored
from kernelkiln.store.caches import caches_of
from kernelkiln.store.journal import FileEntry

LOOKING_PAST_SHARE = 0.02
DONE = message(Order.EXIT, "", "0")


class WorkerFailed(Exception):
    """A worker's compile gave no object. `failure` is None if it was dropped."""

    def __init__(self, failure: Failed | None, place: Place) -> None:
        self.failure, self.place = failure, place


class Serving:
    """A cache hit concerns the user only once a compiler asks for that file. It then goes to `tell`."""

    def __init__(
        self,
        engine: Engine,
        foresight: Foresight,
        endings: Endings,
        work: Path,
        top_pid: int,
        account: Account,
        tell: Callable[[Event], None],
    ) -> None:
        self._engine, self._foresight, self._endings = engine, foresight, endings
        self._top_pid, self.account, self._tell = top_pid, account, tell
        self.verification = Verification(engine, endings, work / "plain")
        self._looking_past = Pace(LOOKING_PAST_SHARE)
        self.tally, self.placeholders = Tally(), Placeholders()
        # Nothing waits for a service that a launcher has started, so its compilers wait for the uploads.
        self.uploads_first = False

    def _caller(self, request: Request) -> Caller:
        return Caller(request.environ, stand_in_for(request), ancestry(request.pid, request.cwd, self._top_pid))

    def look_past(self, request: Request) -> None:
        if self._looking_past.is_due and not self._engine.budget.cluster:
            with self._looking_past.doing(), contextlib.suppress(KilnError, OSError):
                self._foresight.look_past(self._caller(request))

    def passes_over_link(self, request: Request, link: Invocation) -> bool:
        """Under `shard=`, what would be linked of a placeholder is one too. An archive may hold them."""
        with contextlib.suppress(KilnError, OSError, ValueError):
            if self.placeholders.are_read_by(link) and (name := link.linked_output):
                output = os.path.join(link.cwd, name)
                if link.words[0].endswith("ar"):
                    self.placeholders.note(output)
                    return False
                self.placeholders.give(output, self._caller(request).around.installs and not name.endswith(".o"))
                return True
        return False

    async def serve(self, request: Request, invocation: Invocation, connection: socket.socket) -> bytes:
        """Its last order. Raises `NotServed` or `WorkerFailed`."""
        one_step = read_one_step(invocation, request.environ)
        commands = one_step.compiles if one_step else [read_compile(invocation, request.environ)]
        if invocation.uses_streams(but_for="-MF"):
            raise NotServed("it names a descriptor, a pipe or a device")
        caller, program = self._caller(request), name_started_by(request)
        for command in commands:
            check_files(command, request)
        asked = [Asked(replace(command, program=program), caller) for command in commands]
        places = list(map(self._foresight.place_of, asked))
        made = [await self._made(each, place, connection) for each, place in zip(asked, places, strict=True) if place]
        if len(made) < len(asked) or (one_step and self.placeholders.are_read_by(invocation)):
            self.placeholders.give(commands[0].object_path, bool(one_step) and caller.around.installs)
            self.tally.of_other_shards += len(asked) - len(made)
            return DONE
        if one_step:
            # The link prints nvcc's own warnings again.
            said = "".join(messages_of(batch.workspace, ready) for batch, ready in made)
            words = one_step.link_words([str(ready.stored.object) for _, ready in made])
            reply = message(Order.START_AS, re.sub(r"(?m)^nvcc warning.*\n", "", said), str(len(words)), *words)
        else:
            reply = message(Order.DELIVER, *self._delivery(commands[0], *made[0]))
        files = [self._count(*each, commands[0].object_path) for each in made]
        if excess := past_the_limit(kernels_of(files), self._engine.settings.max_spills):
            self.tally.failed += 1
            return message(Order.EXIT, f"kernelkiln: error: {excess}\n", "1")
        if self.uploads_first and (remote := caches_of(self._engine.settings).remote):
            await asyncio.to_thread(remote.wait_for_uploads)
        return reply

    def _count(self, batch: Batch, ready: Ready, output: str) -> FileEntry:
        self.tally.delivered += 1
        if ready.item.order in batch.build.restored:
            self._tell(Restored(Unit((ready.item,))))
        return self.account.note_served(batch, ready.item.order, output)

    async def _made(self, asked: Asked, place: Place, connection: socket.socket) -> tuple[Batch, Ready]:
        ready = await self._compiled(place, connection)
        if place.was_planned_earlier and self._is_outdated(place, ready):
            place = self._foresight.place_anew(asked, place)
            ready = await self._compiled(place, connection)
        batch, position, _ = place
        if ready is None:
            self._foresight.forget(batch, position)
            failure = self._endings.failures.get(batch.items[position])
            raise WorkerFailed(failure and replace(failure, culprits=(batch.items[position],)), place)
        await self.verification.check(batch, ready)
        return batch, ready

    async def _compiled(self, place: Place, connection: socket.socket) -> Ready | None:
        """A compiler that waits sends nothing, so a socket that can be read has been closed."""
        (batch, position, _), loop = place, asyncio.get_running_loop()
        with self._endings.of(batch.items[position]) as ending, self._foresight.waiting_for(place):
            if not batch.build.has_settled(position):
                loop.add_reader(connection, ending.set)
                try:
                    await ending.wait()
                finally:
                    loop.remove_reader(connection)
            if not batch.build.has_settled(position):
                raise ConnectionResetError
        found = batch.build.objects([position])
        return found[0] if found else None

    def _is_outdated(self, place: Place, ready: Ready | None) -> bool:
        """A step that the graph does not tie to it may have written a header since, or one that was missing."""
        if ready:
            return bool(ExistingObjects(place.batch.workspace).input_change(ready.stored.receipt))
        failure = self._endings.failures.get(place.batch.items[place.position])
        return failure is None or "No such file" in failure.log or "file not found" in failure.log

    def _delivery(self, command: CompileCommand, batch: Batch, ready: Ready) -> Delivery:
        depfile, rule = command.depfile, None
        if depfile:
            headers = headers_of(batch.workspace, ready)
            if command.is_cuda:
                rule = rule_text(depfile, command.source, headers)
            else:
                rule = host_rule_text(depfile, headers, batch.workspace.host.clang)
            if rule is None:
                raise NotServed("only the compiler can tell what its depfile lists")
            remove_empty_neighbours(Path(command.cwd, depfile.path))
        return Delivery(
            stored=str(ready.stored.object),
            partial=os.path.join(os.path.dirname(command.output), f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}"),
            object=command.output,
            depfile=depfile.path if depfile else "",
            rule=rule or "",
            messages=messages_of(batch.workspace, ready),
            time_ns=str(time_to_give_ns(batch.workspace, ready) or ""),
        )

"""Standing in for one compiler: getting its object, and telling it what to write."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import read_state, write_state
from kernelkiln.base.pacing import Pace
from kernelkiln.compilers.nvcc.listing import NVCC_WARNING
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.frontends.commands.command import CompileCommand, read_compile
from kernelkiln.frontends.commands.invocation import NotServed
from kernelkiln.frontends.commands.one_step import read_one_step
from kernelkiln.model.items import Kind, Unit
from kernelkiln.model.plan import Ready
from kernelkiln.report.kernels import kernels_of, past_the_limit
from kernelkiln.run.processes import Ancestry, ancestry
from kernelkiln.run.service.account import Account
from kernelkiln.run.service.callers import check_files, name_started_by, stand_in_for
from kernelkiln.run.service.endings import Endings
from kernelkiln.run.service.holding import HeldCompilers, watching
from kernelkiln.run.service.in_place import InPlace
from kernelkiln.run.service.replies import reply_with_error, reply_with_object
from kernelkiln.run.speculation.batches import Batch
from kernelkiln.run.speculation.speculation import BatchSlot, Speculation
from kernelkiln.run.verdict import Tally
from kernelkiln.run.wire import Order, Request, message
from kernelkiln.run.workspaces import Asked, Caller
from kernelkiln.schedule.events import Cause, Event, Failed, Restored
from kernelkiln.sharing.module_ids import clashing_symbol
from kernelkiln.state.caches import cache_of
from kernelkiln.state.journal import FileEntry
from kernelkiln.state.receipts import read_log

if TYPE_CHECKING:
    from kernelkiln.run.lazy.objects import LazyObjects
    from kernelkiln.run.service.verification import Verification
    from kernelkiln.run.sharding.waiting import OtherShards

LOOKING_PAST_SHARE = 0.02


class WorkerFailed(Exception):
    """A worker's compile gave no object. `failure` is None if it was dropped.

    With a `reply`, the compiler can end as it would have by itself, and need not run.
    """

    def __init__(self, failure: Failed | None, slot: BatchSlot, reply: bytes | None) -> None:
        self.failure, self.slot, self.reply = failure, slot, reply


def _lacks_a_header(failure: Failed) -> bool:
    return "No such file" in failure.log or "file not found" in failure.log


class Serving:
    """A cache hit concerns the user only once a compiler asks for that file. It then goes to `tell`."""

    def __init__(
        self,
        engine: Engine,
        speculation: Speculation,
        in_place: InPlace,
        endings: Endings,
        work: Path,
        top_pid: int,
        account: Account,
        tell: Callable[[Event], None],
    ) -> None:
        self._engine, self._speculation, self._endings = engine, speculation, endings
        self._in_place, self._first_objects = in_place, work.parent / "first-objects.json"
        self._top_pid, self.account, self._tell = top_pid, account, tell
        # The code for these two is loaded only where it is needed.
        self.verification: Verification | None = None
        self.other_shards: OtherShards | None = None
        self._looking_past = Pace(LOOKING_PAST_SHARE)
        self.tally, self.held = Tally(), HeldCompilers()
        if engine.settings.verify:
            from kernelkiln.run.service import verification

            self.verification = verification.Verification(engine, endings, work / "plain")
        if speculation.division:
            from kernelkiln.run.sharding import waiting

            self.other_shards = waiting.OtherShards(engine, speculation, speculation.division, self.held, self.tally)
        # Nothing waits for a service that a launcher has started, so its compilers wait for the uploads.
        self.uploads_first = False
        self.lazy: LazyObjects | None = None

    def ancestry_of(self, request: Request) -> Ancestry:
        return ancestry(request.pid, request.invocation.cwd, self._top_pid)

    def _caller(self, request: Request) -> Caller:
        return Caller(request.environ, stand_in_for(request), self.ancestry_of(request))

    def look_past(self, request: Request, caller: Caller | None = None) -> None:
        """A shard must know the graph before its first compile."""
        if (self._looking_past.is_due or self._engine.settings.shard) and not self._engine.budget.cluster:
            with self._looking_past.doing(), contextlib.suppress(KilnError, OSError):
                self._speculation.look_past(caller or self._caller(request))

    async def serve(self, request: Request) -> bytes:
        """Its last order. Raises `NotServed`, `WorkerFailed`, `CompilerFailed` or `TooLate`."""
        invocation = request.invocation
        one_step = read_one_step(invocation, request.environ)
        commands = one_step.compiles if one_step else [read_compile(invocation, request.environ)]
        if invocation.uses_streams(but_for="-MF"):
            raise NotServed("it names a descriptor, a pipe or a device")
        caller, program = self._caller(request), name_started_by(request)
        for command in commands:
            check_files(command, request)
        asked = [Asked(replace(command, program=program), caller) for command in commands]
        if not self._speculation.goes_to_worker(commands[0]) and not invocation.uses_streams():
            self.look_past(request, caller)
            return await self._after_uploads(await self._serve_in_place(asked[0], request))
        if commands[0].kind is Kind.OFFLOADING_FILE:
            raise NotServed("it names a descriptor, a pipe or a device")
        slots = [self._speculation.slot_of(each, [other.command for other in asked[1:]]) for each in asked]
        made = [
            await self._made(each, slot, request, each is asked[0]) for each, slot in zip(asked, slots, strict=True)
        ]
        if not one_step:
            self._check_module_id(commands[0], made[0][1])
        objects = [await self._to_deliver(ready, batch.build.planner, request) for batch, ready in made]
        if one_step:
            said = "".join(read_log(ready.stored) for _, ready in made)
            words = one_step.link_words(objects)
            reply = message(Order.START_AS, NVCC_WARNING.sub("", said), str(len(words)), *words)
        else:
            reply = reply_with_object(commands[0], made[0][0].workspace, made[0][1], objects[0])
        files = [self._count(*each, commands[0].object_path) for each in made]
        if excess := past_the_limit(kernels_of(files), self._engine.settings.max_spills):
            self.note_failure(request)
            return message(Order.EXIT, "", "", "", f"kernelkiln: error: {excess}\n", "1")
        return await self._after_uploads(reply)

    async def _to_deliver(self, ready: Ready, planner: Planner, request: Request) -> str:
        return str(await self.lazy.to_deliver(ready, planner, request) if self.lazy else ready.stored.object)

    async def _serve_in_place(self, asked: Asked, request: Request) -> bytes:
        planner = self._speculation.workspaces.planner(*asked)
        if self.other_shards:
            await self.other_shards.wait_for(asked, request)
        ready = await self._in_place.serve(asked.command, planner, request)
        if self.other_shards:
            self.other_shards.note_compiled_in_place(asked)
        self.tally.delivered += 1
        if ready is None:
            # The progress lines follow the cluster's pool alone.
            self.tally.turns += bool(self._engine.budget.cluster)
            if self.lazy:
                self.lazy.note_own_process(request, "only nvcc's kernels can be deferred")
            return message(Order.END, "")
        self._tell(Restored(Unit((ready.item,))))
        stored = await self._to_deliver(ready, planner, request)
        return reply_with_object(asked.command, planner.workspace, ready, stored)

    async def _after_uploads(self, reply: bytes) -> bytes:
        if self.uploads_first and (remote := cache_of(self._engine.settings).remote):
            await asyncio.to_thread(remote.wait_for_uploads)
        return reply

    def note_failure(self, request: Request) -> None:
        if self.other_shards:
            self.other_shards.note_failure(request.pid)

    def failures_ahead(self) -> Iterator[tuple[str, Failed]]:
        """The files that a graph lists, and that did not compile before anybody asked."""
        for batch in (batch for batch in self._speculation.batches if not batch.is_guess):
            for position in sorted(batch.unasked):
                failure = self._endings.failures.get(batch.items[position])
                if failure and failure.cause is not Cause.DEADLINE and not _lacks_a_header(failure):
                    yield batch.commands[position].source, failure

    def _check_module_id(self, command: CompileCommand, ready: Ready) -> None:
        """nvcc gives a file that defines nothing a new id each time, so that one program can hold it twice."""
        if not (symbol := command.is_cuda and command.phase == "-c" and clashing_symbol(ready.stored.object)):
            return
        firsts = read_state(self._first_objects, 1).get("objects", {})
        first = firsts.get(symbol, command.object_path)
        if first != command.object_path and clashing_symbol(Path(first)) == symbol:
            raise NotServed("it defines no symbol, so each of its objects needs its own module id")
        others = {other: path for other, path in firsts.items() if path != command.object_path}
        with contextlib.suppress(OSError):
            write_state(self._first_objects, 1, objects=others | {symbol: command.object_path})

    def _count(self, batch: Batch, ready: Ready, output: str) -> FileEntry:
        self.tally.delivered += 1
        if ready.item.order in batch.build.restored:
            self._tell(Restored(Unit((ready.item,))))
        return self.account.note_served(batch, ready.item.order, output)

    async def _made(
        self, asked: Asked, slot: BatchSlot | None, request: Request, is_first: bool
    ) -> tuple[Batch, Ready]:
        """Unless it `is_first` of its command's sources, its error would have to follow the others' warnings."""
        if self.other_shards:
            await self.other_shards.wait_for(asked, request)
        slot = slot or self._speculation.slot_for_other_shards_file(asked)
        ready = await self._compiled(slot, request.connection)
        if slot.was_planned_earlier and self._is_outdated(slot, ready):
            slot = self._speculation.slot_anew(asked, slot)
            ready = await self._compiled(slot, request.connection)
        batch, position, _ = slot
        if ready is None:
            self._speculation.forget(batch, position)
            failure = self._endings.failures.get(batch.items[position])
            diagnosis = failure.diagnosis if failure and is_first else None
            reply = reply_with_error(asked.command, batch.workspace, diagnosis) if diagnosis else None
            raise WorkerFailed(failure and replace(failure, culprits=(batch.items[position],)), slot, reply)
        batch.delivered.add(position)
        if self.verification:
            await self.verification.check(batch, ready)
        return batch, ready

    async def _compiled(self, slot: BatchSlot, connection: socket.socket) -> Ready | None:
        batch, position, _ = slot
        with self._endings.of(batch.items[position]) as ending, self._speculation.waiting_for(slot):
            if not batch.build.has_settled(position):
                with watching(connection, ending):
                    await ending.wait()
            if not batch.build.has_settled(position):
                raise ConnectionResetError
        found = batch.build.objects([position])
        return found[0] if found else None

    def _is_outdated(self, slot: BatchSlot, ready: Ready | None) -> bool:
        """A step that the graph does not tie to it may have written a header since, or one that was missing."""
        if ready:
            # What cannot be cached is good for the first compiler that asks.
            is_used_up = slot.position in slot.batch.build.uncached and slot.position in slot.batch.delivered
            inputs = slot.batch.workspace.input_sets.inputs(ready.stored.receipt.inputs)
            own_inputs = ready.stored.receipt.own_inputs
            return is_used_up or inputs is None or not slot.batch.all_hold(slot.position, own_inputs, inputs)
        item = slot.batch.items[slot.position]
        if (failure := self._endings.failures.get(item)) and failure.diagnosis:
            return not slot.batch.all_hold(slot.position, failure.diagnosis.inputs)
        return failure is None or _lacks_a_header(failure)

"""Answering the compilers of one run. One loop does it all, and a compiler that waits costs it nothing."""

import asyncio
import contextlib
import os
import resource
import socket
import time
from collections.abc import Callable

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.compilers.arguments import words_of
from kernelkiln.engine.engine import Engine
from kernelkiln.frontends.commands.editor import EditorCommands
from kernelkiln.frontends.commands.probes import is_probe
from kernelkiln.frontends.commands.record import Command, RunRecord
from kernelkiln.frontends.commands.wrappers import only_passes_on, script_text
from kernelkiln.report.failures import Provenance, out_of_memory
from kernelkiln.run.dev_profile import DevProfile
from kernelkiln.run.own_gpus import OwnGpus
from kernelkiln.run.service.holding import TooLate
from kernelkiln.run.service.in_place import CompilerFailed
from kernelkiln.run.service.serving import Serving, WorkerFailed
from kernelkiln.run.service.turns import Turns
from kernelkiln.run.wire import Order, Request, message, receive_request
from kernelkiln.schedule.events import Cause, Event, Failed

# The pool's own descriptors: some to work with, and the pipes and files of each job.
OWN_DESCRIPTORS, DESCRIPTORS_PER_JOB = 48, 6
LEAST_CONNECTIONS = 4
ACCEPT_PAUSE_SECONDS = 0.1
LAST_ANSWERS_SECONDS = 0.1


def _most_connections(jobs: int) -> int:
    """Further compilers wait in the socket's queue, where they hold no descriptor of ours."""
    limit, in_use = resource.getrlimit(resource.RLIMIT_NOFILE)[0], len(os.listdir("/proc/self/fd"))
    free = limit - in_use - OWN_DESCRIPTORS
    return max(free - DESCRIPTORS_PER_JOB * jobs, free // (1 + DESCRIPTORS_PER_JOB), LEAST_CONNECTIONS)


def _check_in_time(failure: Failed | None) -> Failed | None:
    if failure is not None and failure.cause is Cause.DEADLINE:
        raise TooLate
    return failure


def _last_words(failure: Failed | None) -> str:
    return next(reversed(failure.log.strip().splitlines()), failure.cause.value)[:200] if failure else "it was dropped"


def _advice(failure: Failed | None) -> str:
    if failure is None or failure.cause is not Cause.MEMORY:
        return ""
    return f"kernelkiln: error: {out_of_memory(failure, Provenance(failure.culprits[0].source))}\n"


class Service:
    """`record` has the compiles and links that it saw. A failure goes to `tell` once the compiler has it too."""

    def __init__(
        self,
        engine: Engine,
        serving: Serving,
        turns: Turns,
        own_gpus: OwnGpus,
        dev_profile: DevProfile,
        tell: Callable[[Event], None],
    ) -> None:
        self._own_gpus, self._dev_profile, self._account = own_gpus, dev_profile, serving.account
        self._engine, self.serving, self._turns, self._tell = engine, serving, turns, tell
        self._answering: set[asyncio.Task[None]] = set()
        self.record, self.tally = RunRecord(1, [], []), serving.tally
        self.held, self.answered_at = serving.held, time.monotonic()
        self.for_editors = EditorCommands()
        # Once it is set, no compiler gets an answer.
        self.is_interrupting = False

    async def accept(self, listener: socket.socket) -> None:
        """Runs until it is cancelled."""
        loop = asyncio.get_running_loop()
        room = asyncio.Semaphore(_most_connections(self._engine.budget.capacity.cores))
        while await room.acquire():
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:
                room.release()
                await asyncio.sleep(ACCEPT_PAUSE_SECONDS)
                continue
            task = asyncio.create_task(self._converse(connection))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
            task.add_done_callback(lambda _: room.release())

    async def hang_up(self) -> None:
        """What has just ended is still answered and counted. Compilers that wait on go on by themselves."""
        if self._answering:
            await asyncio.wait(self._answering, timeout=LAST_ANSWERS_SECONDS)
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)

    async def _converse(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(ConnectionError):
            try:
                reply = await self._answer_or_hold(await receive_request(connection))
            except ConnectionError:
                raise
            except Exception as fault:
                self._engine.say_once(f"a compile goes on without kernelkiln, which failed: {fault!r}")
                reply = message(Order.GO_ON)
            await asyncio.get_running_loop().sock_sendall(connection, reply)

    async def _answer_or_hold(self, request: Request) -> bytes:
        try:
            if not self.is_interrupting:
                return await self._answer(request)
        except TooLate:
            self.tally.too_late.append(request.invocation.first_source)
        finally:
            self.answered_at = time.monotonic()
        await self.held.hold(request)

    async def _answer(self, request: Request) -> bytes:
        invocation = request.invocation
        if is_probe(invocation):
            self.tally.probes += 1
            return message(Order.GO_ON)
        self._account.recorder.secrets.add(request.environ)
        if script_text(invocation.program):
            return await self._answer_wrapper(request)
        if order := self._dev_profile.order_for(request) or self._own_gpus.order_for(request):
            return order
        lazy = self.serving.lazy
        if not (lazy and lazy.is_asking_again(request)):
            with contextlib.suppress(KilnError, OSError, ValueError):
                self._remember(request)
            if lazy and (order := lazy.order_for_link(request)):
                return order
        if not (invocation.is_heavy or invocation.is_light):
            return message(Order.GO_ON)
        self.tally.for_gpus += invocation.is_for_gpus
        try:
            return await self.serving.serve(request)
        except (ConnectionError, TooLate):
            raise
        except CompilerFailed as failed:
            return self._ending(request, _check_in_time(failed.failure))
        except WorkerFailed as failed:
            return await self._answer_after(failed, request)
        except (KilnError, OSError) as reason:
            not_cached = explain(reason).partition("\n")[0]
            if not invocation.is_nvcc:
                self.serving.look_past(request)
        except Exception as fault:
            not_cached = "kernelkiln failed"
            self._engine.say_once(f"a file is compiled without the cache, because kernelkiln failed: {fault!r}")
        failure = _check_in_time(await self._turns.take(request)) if invocation.is_heavy else None
        self._note_own_process(request, not_cached, has_failed=bool(failure))
        self.tally.turns += invocation.is_heavy
        return self._ending(request, failure) if invocation.is_heavy else message(Order.GO_ON)

    async def _answer_after(self, failed: WorkerFailed, request: Request) -> bytes:
        """Unless the worker has found an error in the source, the compiler runs itself, and has the last word."""
        before = _check_in_time(failed.failure)
        if failed.reply:
            self._note_failure_of(failed)
            self.serving.note_failure(request)
            return failed.reply
        failure = _check_in_time(await self._turns.take(request))
        if failure and before:
            self._note_failure_of(failed)
        else:
            not_cached = f"it was compiled directly, after kernelkiln's own compile had failed: {_last_words(before)}"
            self._note_own_process(request, not_cached, has_failed=bool(failure))
            self.tally.turns += not before
        return self._ending(request, failure)

    def _note_failure_of(self, failed: WorkerFailed) -> None:
        assert failed.failure
        self._tell(failed.failure)
        self._account.note_served(failed.slot.batch, failed.slot.position, "")
        self._account.note_failure(failed.slot.batch.workspace, failed.failure.log)

    def _note_own_process(self, request: Request, why: str, has_failed: bool) -> None:
        self._account.note_own_process(request.invocation, why, has_failed)
        if self.serving.lazy and request.invocation.is_heavy and not has_failed:
            self.serving.lazy.note_own_process(request, why)

    def _ending(self, request: Request, failure: Failed | None) -> bytes:
        if failure:
            self.serving.note_failure(request)
        return message(Order.END, _advice(failure))

    async def _answer_wrapper(self, request: Request) -> bytes:
        invocation = request.invocation
        is_compile = invocation.is_heavy or invocation.is_light
        if only_passes_on(invocation.program) and is_compile and not self._own_gpus.would_narrow(request):
            with contextlib.suppress(KilnError, OSError, ValueError):
                try:
                    reply = await self.serving.serve(request)
                except CompilerFailed as failed:
                    reply = self._ending(request, _check_in_time(failed.failure))
                except WorkerFailed as failed:
                    if not failed.reply:
                        return message(Order.GO_ON)
                    reply = await self._answer_after(failed, request)
                self._remember(request)
                self.tally.for_gpus += invocation.is_for_gpus
                return reply
        return message(Order.GO_ON)

    def _remember(self, request: Request) -> None:
        """Response files may be gone when the record is read, so it has them opened."""
        invocation = self._dev_profile.as_the_build_gave_it(request)
        self.for_editors.add(invocation, request.environ)
        found = invocation.source_and_output()
        if found:
            words = [invocation.words[0], *words_of(invocation.opened)]
            entry = Command(invocation.cwd, found[0], arguments=words, output=found[1])
            entry.goals = list(self.serving.ancestry_of(request).goals) if entry.file else []
            (self.record.compiles if entry.file else self.record.links).append(entry)
            if not entry.file:
                self._own_gpus.files.note_link(entry, request)

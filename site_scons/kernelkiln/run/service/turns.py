"""Compiles that run in their own process, and only wait for their turn."""

import contextlib
import itertools
import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from kernelkiln.compilers.endings import classify
from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.engine import Engine
from kernelkiln.executors.interfaces import GuestCompiler
from kernelkiln.executors.process_table import ProcessTable, status_of
from kernelkiln.frontends.commands.command import names_pytorch
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.plan.costs import Cost, Sample, Weight, fit, remember
from kernelkiln.run.service.endings import Endings
from kernelkiln.run.wire import Order, Report, Request, message, receive_report
from kernelkiln.schedule.events import Failed

POLL_SECONDS = 0.1
# A compile that is stopped, or that waits at a pipe, keeps its turn for this long.
STANDSTILL_SECONDS = 2.0
# A driver has this long to remove its temporary files.
STOP_SECONDS = 1.0


class Observing(Protocol):
    """Who wants a compile observed."""

    def begin(self) -> Sequence[str]:
        """Before each try: the observer, its log, and the files for standard error and standard output."""

    def note_success(self, report: Report) -> None: ...


@dataclass
class _Compiler:
    """A process that waits. One that `uses_streams` cannot run twice, so it is neither stopped nor tried again."""

    pid: int
    connection: socket.socket
    weight: Weight
    uses_streams: bool
    observing: Observing | None


def _weight(invocation: Invocation) -> Weight:
    text = " ".join(invocation.words)
    if invocation.is_nvcc and "cutlass" in text:
        return Weight.CUTLASS
    if names_pytorch(invocation.words):
        return Weight.TORCH if invocation.is_nvcc else Weight.HOST_TORCH
    return Weight.CCCL if invocation.is_nvcc or invocation.is_for_gpus else Weight.HOST


class _Turn:
    """One attempt of a compiler. It runs on its job's thread, which has the connection to itself meanwhile."""

    def __init__(self, compiler: _Compiler, turns: "Turns") -> None:
        self._compiler, self._turns, self.session = compiler, turns, compiler.pid
        self._must_stop, self._cpu_ticks = False, -1
        self.processes = [compiler.pid]

    def stop(self) -> None:
        self._must_stop = not self._compiler.uses_streams

    def _stands_still(self) -> bool:
        """Whether it has done nothing since this was last asked, and may be waiting for a compile that has no turn."""
        statuses = list(filter(None, map(status_of, self.processes)))
        before, self._cpu_ticks = self._cpu_ticks, sum(status.cpu_ticks for status in statuses)
        is_held = self._compiler.uses_streams or any(status.state in "Tt" for status in statuses)
        return is_held and before == self._cpu_ticks

    def _kill_its_steps(self) -> None:
        for pid in ProcessTable().tree(self.session)[1:]:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _wait(self) -> Report | None:
        """None if it will not report: it has ended, or goes on without its turn."""
        connection, stopped_at, looked_at = self._compiler.connection, None, time.monotonic()
        events = select.poll()
        events.register(connection, select.POLLIN)
        while not events.poll(POLL_SECONDS * 1000):
            now = time.monotonic()
            if self._turns.is_closing:
                return None
            if self._must_stop and stopped_at is None:
                connection.sendall(message(Order.STOP))
                stopped_at = now
            elif stopped_at is not None and now - stopped_at > STOP_SECONDS:
                self._kill_its_steps()
            if now - looked_at > STANDSTILL_SECONDS:
                looked_at = now
                if self._stands_still():
                    return None
        return receive_report(connection)

    def run(self) -> Attempt:
        began, uses_streams, observing = time.monotonic(), self._compiler.uses_streams, self._compiler.observing
        order = (
            message(Order.RUN_HERE)
            if uses_streams
            else message(Order.TRY, str(self._turns.kills_library), *(observing.begin() if observing else [""] * 4))
        )
        try:
            self._compiler.connection.sendall(order)
            report = self._wait()
        except ConnectionError:
            return Attempt(Ending.ERROR)
        seconds = time.monotonic() - began
        if report is None:
            return Attempt(Ending.COMPILED, seconds=seconds)
        if observing and not report.status:
            observing.note_success(report)
        ending = Ending.STOPPED if report.status and report.was_stopped else classify(report.status, "")
        if ending in (Ending.STOPPED, Ending.KILLED):
            self._kill_its_steps()
        return Attempt(ending, seconds=seconds, peak_bytes=report.peak_bytes, measured=True)


class Turns(GuestCompiler):
    """Each compile is priced like the earlier ones of this run that name the same libraries."""

    def __init__(self, engine: Engine, endings: Endings, kills_library: Path) -> None:
        self._engine, self._endings, self.kills_library = engine, endings, kills_library
        self._numbers = itertools.count()
        self._compilers: dict[Item, _Compiler] = {}
        self._samples: dict[Weight, list[Sample]] = {}
        # Once it is set, those that run are left to finish.
        self.is_closing = False

    async def take(
        self, request: Request, item: Item | None = None, observing: Observing | None = None
    ) -> Failed | None:
        """Returns when the compiler has had its last turn. It has an `item` if its result is going to be cached."""
        invocation = request.invocation
        cores, source, words = self._engine.budget.capacity.cores, invocation.first_source, invocation.words
        uses_streams = item is None and invocation.uses_streams()
        if item is None:
            threads = flags.threads(invocation.parsed, cores, cores) if invocation.is_nvcc else 1
            recipe = Recipe(os.path.basename(words[0]), "", Kind.COMMAND, (), words, threads=threads)
            item = Item(os.path.basename(source), recipe, "", next(self._numbers), source)
        self._compilers[item] = _Compiler(request.pid, request.connection, _weight(invocation), uses_streams, observing)
        await self._endings.run_early(self._engine, self, item)
        del self._compilers[item]
        return self._endings.failures.pop(item, None)

    def _of(self, unit: Unit) -> _Compiler:
        return self._compilers[unit.members[0]]

    def cost(self, unit: Unit) -> Cost:
        weight = self._of(unit).weight
        cost = fit(self._samples.get(weight, ()), weight.value)
        return replace(cost.scaled(memory=unit.recipe.threads), cores=unit.recipe.threads, measured=False)

    def shown(self, unit: Unit) -> tuple[str, ...]:
        return unit.recipe.command

    def guest(self, unit: Unit) -> _Turn:
        return _Turn(self._of(unit), self)

    def learn(self, unit: Unit, attempt: Attempt) -> None:
        if attempt.ending is Ending.COMPILED and attempt.measured:
            weight, peak_bytes = self._of(unit).weight, attempt.peak_bytes // unit.recipe.threads
            self._samples[weight] = remember(self._samples.get(weight, ()), [Sample(1, attempt.seconds, peak_bytes)])

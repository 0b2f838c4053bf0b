"""One program's tries on a farm, until it has a result that this machine would have given."""

import itertools
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import NamedTuple

from kernelkiln.cache.observer import Observer
from kernelkiln.compilers.endings import classify
from kernelkiln.executors.worker.programs import without_remarks
from kernelkiln.executors.worker.remote.audit import SandboxLog, lacked_something, observation_of
from kernelkiln.executors.worker.remote.packing import COMPLAINTS, LOG, PRINTED, USAGE, Shipment
from kernelkiln.executors.worker.remote.rehearsal import NVIDIAS_PROGRAMS, Rehearsals
from kernelkiln.executors.worker.remote.view import NotPortable, View
from kernelkiln.model.assignment import Assignment
from kernelkiln.model.directions import Go
from kernelkiln.model.observation import Observation
from kernelkiln.model.outcome import Ending
from kernelkiln.model.remote import Cancellation, FarmMessage, Remark, RemoteAction, RemoteEnd
from kernelkiln.model.task import Files

# A program is sent again so often for what it lacked, and so often with twice the memory.
MOST_ADDITIONS, MOST_DOUBLINGS = 3, 3
# Servers give these statuses to an action that a signal has killed.
_KILLED = (128 + signal.SIGKILL, signal.SIGKILL, -signal.SIGKILL)


class Usage(NamedTuple):
    """What the launcher measured. Each output was `written` so many seconds after the start."""

    status: int
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    written: Sequence[float]

    @classmethod
    def parse(cls, text: bytes) -> "Usage":
        status, seconds, cpu_seconds, peak_kib, *written = text.split()
        figures = float(seconds), float(cpu_seconds), int(peak_kib) * 1024
        return cls(os.waitstatus_to_exitcode(int(status)), *figures, list(map(float, written)))


class RemoteResult(NamedTuple):
    """The outputs lie in `folder`, by their numbers. The times of `end` are those of all tries."""

    folder: str
    said: str
    observed: Observation
    usage: Usage
    end: RemoteEnd


class NotThere(Exception):
    """The farm gave no result. The `remark` is made if the program then succeeds here."""

    def __init__(self, remark: Remark | None = None) -> None:
        self.remark = remark


class FarmLink:
    """A worker's way to the farm, through the build. Any thread may use it."""

    def __init__(self, assignment: Assignment, observer: Observer, say: Callable[[FarmMessage], None]) -> None:
        self.assignment, self.observer, self.say = assignment, observer, say
        self.rehearsals, self.numbers = Rehearsals(assignment.caching.observer), itertools.count()
        self._ends: dict[int, Future[RemoteEnd]] = {}

    def send(self, action: RemoteAction) -> "Future[RemoteEnd]":
        end = self._ends[action.number] = Future()
        end.add_done_callback(lambda _: self.say(Cancellation(action.number)) if end.cancelled() else None)
        self.say(action)
        return end

    def hear(self, end: RemoteEnd) -> None:
        if (future := self._ends.pop(end.number)).set_running_or_notify_cancel():
            future.set_result(end)


def _read(folder: str, name: str) -> bytes:
    return Path(folder, name).read_bytes() if os.path.exists(f"{folder}/{name}") else b""


class Sending:
    """`run` is for one thread, and `cancel` for another."""

    def __init__(self, link: FarmLink, order: Go, command: Sequence[str], files: Files, environ: Mapping[str, str]):
        self._link, self._order, self._command, self._files, self._environ = link, order, command, files, environ
        self._name, self._lock, self._is_cancelled = os.path.basename(command[0]), threading.Lock(), False
        self._in_flight: Future[RemoteEnd] | None = None
        self._server_seconds = self._transfer_seconds = 0.0

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            if self._in_flight:
                self._in_flight.cancel()

    def _new_folder(self) -> str:
        return os.path.abspath(tempfile.mkdtemp(prefix="farm", dir=self._link.assignment.scratch))

    def _try(self, shipment: Shipment, folder: str, memory_bytes: int) -> RemoteEnd:
        cores = self._order.threads if f"--split-compile={self._order.threads}" in self._command else 1
        action = shipment.action(next(self._link.numbers), self._order.task, folder, memory_bytes, cores)
        with self._lock:
            if self._is_cancelled:
                raise CancelledError
            self._in_flight = self._link.send(action)
        end = self._in_flight.result()
        self._server_seconds += end.server_seconds
        self._transfer_seconds += end.transfer_seconds
        return end._replace(server_seconds=self._server_seconds, transfer_seconds=self._transfer_seconds)

    def _usage(self, end: RemoteEnd, folder: str) -> Usage | None:
        """None if the program ran out of memory."""
        if end.is_out_of_memory:
            return None
        if end.status is None:
            raise NotThere
        try:
            usage = Usage.parse(_read(folder, USAGE))
        except ValueError:
            if end.status in _KILLED:
                return None
            raise NotThere(Remark(f"cannot start this machine's programs (status {end.status})", True)) from None
        ending = classify(usage.status, _read(folder, COMPLAINTS).decode(errors="replace"))
        return None if ending in (Ending.KILLED, Ending.EXHAUSTED) else usage

    def _result(self, shipment: Shipment, folder: str, log: SandboxLog, usage: Usage, end: RemoteEnd) -> RemoteResult:
        """A failure is never taken from the farm."""
        stands_in, printed = self._link.assignment.stand_in, _read(folder, PRINTED)
        is_whole = all(os.path.isfile(f"{folder}/{number}") for number in range(len(self._files.outputs)))
        if usage.status or not is_whole or len(usage.written) != len(self._files.outputs) or (stands_in and printed):
            raise NotThere(Remark(f"{self._name} failed on the farm for a file that it compiles here"))
        observed = observation_of(shipment, log, self._link.observer.own_folders)
        said = (printed + _read(folder, COMPLAINTS)).decode(errors="surrogateescape" if stands_in else "replace")
        if said and self._name not in NVIDIAS_PROGRAMS and not shipment.variables.speaks_alike:
            raise NotPortable("it prints messages, and the farm lacks this machine's locale")
        return RemoteResult(folder, without_remarks(said), observed, usage, end)

    def _tries(self) -> RemoteResult:
        assignment, memory_bytes, additions, doublings = self._link.assignment, self._order.farm_bytes, 0, 0
        assert assignment.farm
        rehearsed = self._link.rehearsals.of(self._command, self._files, self._environ, self._new_folder())
        view = View(os.getcwd(), assignment.scratch)
        shipment = Shipment(self._command, self._files, self._environ, view, rehearsed, assignment.farm)
        while True:
            end = self._try(shipment, folder := self._new_folder(), memory_bytes)
            if not (usage := self._usage(end, folder)):
                memory_bytes, doublings = 2 * memory_bytes, doublings + 1
                if doublings > MOST_DOUBLINGS:
                    raise NotThere(
                        Remark(f"the farm killed {self._name} for memory, even with {2**MOST_DOUBLINGS} times as much")
                    )
            elif lacked_something(shipment, log := SandboxLog(_read(folder, LOG))):
                if (additions := additions + 1) > MOST_ADDITIONS:
                    raise NotPortable("it needs more files each time that it is sent")
            else:
                return self._result(shipment, folder, log, usage, end)

    def run(self) -> RemoteResult:
        """Raises `NotThere`."""
        try:
            return self._tries()
        except NotPortable as reason:
            raise NotThere(Remark(f"{self._name} does not go to the farm where {reason}")) from None
        except (CancelledError, OSError):
            raise NotThere from None

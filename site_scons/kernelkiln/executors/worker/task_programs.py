"""The programs that one task runs, here or on a farm."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from kernelkiln.cache.observer import Observer
from kernelkiln.compilers.colours import chooses_colours, without_colours
from kernelkiln.compilers.gcc.flags import TERMINAL_VARIABLE
from kernelkiln.executors.worker.programs import run_program
from kernelkiln.executors.worker.timing import ProgramRun
from kernelkiln.model.observation import Observation
from kernelkiln.model.task import Files, KeepRunning, Load, StepFailed, Task, Watch

if TYPE_CHECKING:
    from kernelkiln.executors.worker.remote.slot import Slot

_RUN_GCC = (Load.PREPROCESSOR, Load.HOST_COMPILER, Load.WHOLE)


class TaskPrograms:
    """`observed` has what all have done, and `runs` has those that ran here.

    With `colours`, those take their messages to go to a terminal. The messages are still returned without colours,
    since they are read and cached. `coloured` has them as they were printed.
    """

    def __init__(
        self,
        task: Task,
        environ: Mapping[str, str],
        observer: Observer,
        stands_in: bool,
        slot: "Slot | None",
        colours: bool = False,
    ) -> None:
        self._load, self._environ, self._observer = task.load, environ, observer
        self._stands_in, self._slot, self._words = stands_in, slot, list[str]()
        self.observed, self.runs = Observation(), list[ProgramRun]()
        self._colours, self.coloured = colours, list[str]()

    def _note_messages(self, said: str) -> str:
        self.observed.has_messages |= bool(said) and self._stands_in and self._load in _RUN_GCC
        return said

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Time one program, however it ends."""
        began, succeeded = time.monotonic(), False
        try:
            yield
            succeeded = True
        finally:
            self.runs.append(ProgramRun(began, time.monotonic(), succeeded))

    def _as_on_a_terminal(self, run: Callable[[Mapping[str, str]], str], environ: Mapping[str, str]) -> str:
        try:
            self.coloured.append(run({**environ, TERMINAL_VARIABLE: environ.get("TERM", "")}))
        except StepFailed as failure:
            self.coloured.append(failure.output)
            raise StepFailed(failure.status, without_colours(failure.output)) from None
        return without_colours(self.coloured[-1])

    def run(
        self,
        arguments: Sequence[str],
        given: bytes = b"",
        watch: Watch | None = None,
        keep_running: KeepRunning | None = None,
    ) -> str:
        self._words += arguments

        def run(environ: Mapping[str, str]) -> str:
            return run_program(environ, arguments, given, watch, self._stands_in, keep_running)

        has_colours = self._colours and not chooses_colours(arguments)
        with self._observer.observing(arguments[0], self._environ, self.observed) as environ, self.running():
            said = self._as_on_a_terminal(run, environ) if has_colours else run(environ)
        if self._stands_in and self._load is Load.HOST_COMPILER and self.observed.has_side_files(self._words):
            raise StepFailed(1, "it writes another file beside its object\n")
        return self._note_messages(said)

    def send(
        self, arguments: Sequence[str], files: Files, watch: Watch | None, keep_running: KeepRunning | None
    ) -> str:
        assert self._slot
        run_here = functools.partial(self.run, arguments, b"", watch)
        result = self._slot.run(arguments, files, self._environ, run_here, keep_running)
        if isinstance(result, str):
            return result
        self._words += arguments
        self.observed.add(result.observed)
        return self._note_messages(result.said)

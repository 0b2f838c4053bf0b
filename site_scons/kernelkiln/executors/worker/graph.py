"""Running a graph of actions, side by side where cores allow. One loop decides, and its threads only report."""

import functools
import os
import queue
import re
import subprocess
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelkiln.model.action import Action, EarlyOutput, Load, StepFailed, Turn

POLL_SECONDS = 0.1


def run_program(
    environ: Mapping[str, str], arguments: Sequence[str], given: bytes = b"", stands_in: bool = False
) -> str:
    """A step that `stands_in` fails if it prints to standard output, since only its messages are passed on."""
    errors = subprocess.PIPE if stands_in else subprocess.STDOUT
    try:
        result = subprocess.run(arguments, env=environ, input=given, stdout=subprocess.PIPE, stderr=errors)
    except OSError as error:
        raise StepFailed(127, f"cannot run {arguments[0]}: {error.strerror}\n") from None
    said = result.stderr.decode(errors="surrogateescape") if stands_in else result.stdout.decode(errors="replace")
    # An older jemalloc remarks on a setting that it does not know.
    output = re.sub(r"<jemalloc>: Invalid conf pair.*\n", "", said)
    if result.returncode or (stands_in and result.stdout):
        raise StepFailed.of(arguments[0], result.returncode or 1, output)
    return output


def _is_there(output: EarlyOutput) -> bool:
    try:
        with open(output.path, "rb") as stream:
            stream.seek(max(os.fstat(stream.fileno()).st_size - 2 * len(output.ending), 0))
            return stream.read().rstrip().endswith(output.ending)
    except OSError:
        return False


@dataclass
class Done:
    """What one action took and said. `own_seconds` is the part that went into kernels."""

    action: Action
    seconds: float
    own_seconds: float
    messages: str


class _Ended(NamedTuple):
    action: Action
    outcome: str | BaseException


class GraphRunner:
    """Runs graphs on the cores that it is granted. `past_peak` is called when no parsing is left in one."""

    def __init__(
        self, environ: Mapping[str, str], cores: int, past_peak: Callable[[], None], stands_in: bool = False
    ) -> None:
        self._environ, self._stands_in, self._cores, self._past_peak = environ, stands_in, cores, past_peak
        self._inbox: queue.SimpleQueue[_Ended | None] = queue.SimpleQueue()
        self._began: dict[Action, float] = {}
        self.done: list[Done] = []

    def grant(self, cores: int) -> None:
        """Any thread may call it."""
        self._cores = cores
        self._inbox.put(None)

    def _perform(self, action: Action, idle_cores: int) -> None:
        environ = {**self._environ, **action.environ}
        turn = Turn(functools.partial(run_program, environ, stands_in=self._stands_in), environ, idle_cores)
        outcome: str | BaseException
        try:
            outcome = action.perform(turn) if action.perform else turn.run(action.arguments)
        except BaseException as error:
            outcome = error
        self._inbox.put(_Ended(action, outcome))

    def _start(self, action: Action, others_ready: int) -> None:
        idle_cores = max(self._cores - len(self._began) - 1 - others_ready, 0)
        try:
            threading.Thread(target=self._perform, args=(action, idle_cores), daemon=True).start()
        except RuntimeError:
            raise MemoryError from None
        self._began[action] = time.monotonic()

    def _next_ending(self, polls: bool) -> _Ended | None:
        try:
            return self._inbox.get(timeout=POLL_SECONDS if polls else None)
        except queue.Empty:
            return None

    def wait_until_idle(self) -> None:
        """After a failure, other actions may still be running."""
        while self._began:
            if ended := self._next_ending(polls=False):
                del self._began[ended.action]

    def run(self, actions: Sequence[Action]) -> None:
        """The first failure is raised at once."""
        self.done = []
        order = {action: number for number, action in enumerate(actions)}
        promised = {path for action in actions for path in action.outputs}
        readers, lacking = defaultdict(list), Counter[Action]()
        for action in actions:
            for path in promised.intersection(action.inputs):
                readers[path].append(action)
                lacking[action] += 1
        ready = [action for action in actions if not lacking[action]]
        parsing = {action for action in actions if action.demand in (Load.PARSING, Load.PARSING_THEN_KERNELS)}
        parsed_at: dict[Action, float] = {}

        def provide(action: Action, paths: Sequence[str]) -> None:
            for reader in (reader for path in paths for reader in readers.pop(path, ())):
                lacking[reader] -= 1
                ready.extend([] if lacking[reader] else [reader])
            parsed_at.setdefault(action, time.monotonic())
            if parsing == {action}:
                self._past_peak()
            parsing.discard(action)

        while ready or self._began:
            ready.sort(key=order.__getitem__)
            while ready and len(self._began) < self._cores:
                self._start(ready.pop(0), len(ready))
            watched = [(a, a.early_output) for a in self._began if a.early_output and a not in parsed_at]
            if ended := self._next_ending(polls=bool(watched)):
                action, began = ended.action, self._began.pop(ended.action)
                if isinstance(ended.outcome, BaseException):
                    raise ended.outcome
                provide(action, action.outputs)
                now = time.monotonic()
                since = {Load.KERNELS: began, Load.PARSING_THEN_KERNELS: parsed_at[action]}.get(action.demand, now)
                self.done.append(Done(action, now - began, now - since, ended.outcome))
            for action, output in watched:
                if _is_there(output):
                    provide(action, [output.path])
        self.done.sort(key=lambda done: order[done.action])

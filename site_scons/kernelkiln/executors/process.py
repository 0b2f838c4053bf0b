"""Workers as local processes."""

import contextlib
import functools
import json
import os
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Protocol

from kernelkiln.cache.action_cache import Remote
from kernelkiln.cache.store import Entry
from kernelkiln.compilers.endings import classify
from kernelkiln.executors.starting import ForkServer, WorkerProcess, start_anew
from kernelkiln.model.assignment import ANSWER_PREFIX, FETCH_PREFIX, FETCHED, MEMBER_PREFIX, OFFER_PREFIX, Assignment
from kernelkiln.model.directions import NEWS_PREFIX, News, Order, order_to_line
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.model.plan import Demand
from kernelkiln.model.remote import FARM_PREFIX, FarmMessage, message_from_line

_FOR_THE_DIRECTOR = (NEWS_PREFIX, MEMBER_PREFIX, FETCH_PREFIX, OFFER_PREFIX, FARM_PREFIX)


def encode(assignment: Assignment) -> str:
    return json.dumps(assignment._asdict()) + "\n"


def attempt_in(output: str) -> Attempt | None:
    """The attempt that a worker's output reports, or None if the worker died first."""
    try:
        return Attempt.from_json(json.loads(output.rpartition(ANSWER_PREFIX)[2].partition("\n")[0]))
    except (ValueError, TypeError):
        return None


class FarmOfWorker(Protocol):
    """Who runs one worker's actions."""

    def hear(self, message: FarmMessage) -> None: ...
    def close(self) -> None: ...


class Director(Protocol):
    """Who hears from a directed worker, on the thread that runs it. The build talks to the `remote` store for it."""

    remote: Remote | None

    @property
    def farm(self) -> FarmOfWorker | None: ...

    def hear(self, news: News) -> None: ...
    def take_member(self, position: int, attempt: Attempt) -> None: ...


class Worker:
    """The process of one compile. Its own session finds all its children, and keeps the terminal's Ctrl-C away."""

    def __init__(self, director: Director | None = None) -> None:
        self.session: int | None = None
        self.processes: list[int] = []
        self.stopped, self._director = False, director
        self._process: WorkerProcess | None = None
        self._lock = threading.Lock()

    def run(self, assignment: Assignment, start: Callable[[], WorkerProcess]) -> tuple[int, str]:
        """The exit status and the output."""
        if self.stopped:
            return -signal.SIGKILL, ""
        process = start()
        with self._lock:
            self._process, self.session = process, process.pid
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(encode(assignment).encode())
                process.stdin.flush()
        if self.stopped:
            self.stop()
        try:
            output = "".join(line for raw in process.stdout if not self._pass_on(line := raw.decode(errors="replace")))
        except BaseException:
            self.stop()
            raise
        finally:
            process.stdout.close()
            if self._director and self._director.farm:
                self._director.farm.close()
            status = process.wait()
            self._hang_up()
            with self._lock:
                self._process = None
        return status, output

    def _pass_on(self, line: str) -> bool:
        """Whether the line is for the director. A worker that is killed may leave half of one."""
        if not self._director or not line.startswith(_FOR_THE_DIRECTOR):
            return line == "\n"
        if not line.endswith("\n"):
            return True
        if line.startswith(NEWS_PREFIX):
            self._director.hear(News.from_json(json.loads(line.removeprefix(NEWS_PREFIX))))
        elif line.startswith(FARM_PREFIX):
            assert self._director.farm
            self._director.farm.hear(message_from_line(line))
        elif line.startswith((FETCH_PREFIX, OFFER_PREFIX)):
            assert self._director.remote
            entries = [Entry(*each) for each in json.loads(line.partition(" ")[2])]
            if line.startswith(OFFER_PREFIX):
                self._director.remote.offer(entries)
            else:
                self._director.remote.fetch(entries)
                self._send(FETCHED)
        else:
            position, answer = json.loads(line.removeprefix(MEMBER_PREFIX))
            self._director.take_member(position, Attempt.from_json(answer))
        return True

    def _hang_up(self) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            if self._process:
                self._process.stdin.close()

    def _send(self, line: str) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError, ValueError):
            if self._process:
                self._process.stdin.write(line.encode())
                self._process.stdin.flush()

    def send(self, order: Order) -> None:
        self._send(order_to_line(order))

    def stop(self) -> None:
        self.stopped = True
        self._hang_up()
        # One that somebody has stopped would never see that.
        with contextlib.suppress(ProcessLookupError):
            if process := self._process:
                os.killpg(process.pid, signal.SIGCONT)


class Executor(Protocol):
    """Where compiles run. `isolated` means that each has memory of its own, away from this machine's."""

    isolated: bool

    def run(self, worker: Worker, assignment: Assignment, demand: Demand, resubmissions: int) -> Attempt: ...
    def close(self) -> None: ...


class LocalExecutor:
    """Runs compiles on this machine. One that `has_many` jobs forks their workers, and must be closed."""

    isolated = False

    def __init__(self, environ: Mapping[str, str], has_many: bool = False) -> None:
        self._server = ForkServer(environ) if has_many else None
        self._start = self._server.start if self._server else functools.partial(start_anew, environ)

    def close(self) -> None:
        if self._server:
            self._server.close()

    def run(self, worker: Worker, assignment: Assignment, demand: Demand, resubmissions: int) -> Attempt:
        status, output = worker.run(assignment, self._start)
        if attempt := attempt_in(output):
            return attempt
        if worker.stopped:
            return Attempt(Ending.STOPPED)
        ending = classify(status or 1, output)
        return Attempt(Ending.EXECUTOR_FAILED if ending is Ending.ERROR else ending, output)

"""Workers as local processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from kernelkiln.compilers.endings import classify
from kernelkiln.model.assignment import ANSWER_PREFIX, PAST_PEAK_LINE, Answer, Assignment, MemberAnswer
from kernelkiln.model.outcome import Attempt, Ending, Refusal
from kernelkiln.model.plan import Demand

WORKER_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("worker") / "start.py"))


def encode(assignment: Assignment) -> str:
    return json.dumps(assignment._asdict()) + "\n"


def attempt_in(output: str) -> Attempt | None:
    """The attempt that a worker's output reports, or None if the worker died first."""
    try:
        answer = Answer(*json.loads(output.rpartition(ANSWER_PREFIX)[2].partition("\n")[0]))
    except (ValueError, TypeError):
        return None
    refusal = Refusal(*answer.refusal) if answer.refusal else None
    ending = Ending.FUSION_REFUSED if refusal else classify(answer.status, answer.log)
    whole = Attempt(ending, measured=True, **answer._asdict())
    members = tuple(MemberAnswer(*member) for member in answer.members)
    return replace(whole, inputs=tuple(answer.inputs), refusal=refusal, members=members)


class Worker:
    """The process of one compile. Its own session finds all its children, and keeps the terminal's Ctrl-C away."""

    def __init__(self) -> None:
        self.session: int | None = None
        self.processes: list[int] = []
        self.stopped = self.past_peak = False
        self._cores: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def run(self, assignment: Assignment, environ: Mapping[str, str]) -> tuple[int, str]:
        """The exit status and the output."""
        with self._lock:
            if self.stopped:
                return -signal.SIGKILL, ""
            pipe = subprocess.PIPE
            process = self._process = subprocess.Popen(
                WORKER_COMMAND, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environ, start_new_session=True
            )
            self.session = process.pid
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(encode(assignment).encode())
                process.stdin.flush()
        output = ""
        with process.stdout:
            for line in process.stdout:
                output += line.decode(errors="replace")
                if line.rstrip() == PAST_PEAK_LINE.encode():
                    self.past_peak = True
        # The leader is not yet reaped, so its number still names this group and no other.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        self._hang_up()
        return process.wait(), output

    def _hang_up(self) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def grant(self, cores: int) -> None:
        """Tell a running compile how many cores it may use."""
        with self._lock, contextlib.suppress(BrokenPipeError, ValueError):
            if self._process and self._process.stdin and cores != self._cores:
                self._cores = cores
                self._process.stdin.write(b"%d\n" % cores)
                self._process.stdin.flush()

    def stop(self) -> None:
        self.stopped = True
        self._hang_up()
        # One that somebody has stopped would never see that.
        with contextlib.suppress(ProcessLookupError):
            if self._process and self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGCONT)


class Executor(Protocol):
    """Where compiles run. `isolated` means that each has memory of its own, away from this machine's."""

    isolated: bool

    def run(self, worker: Worker, assignment: Assignment, demand: Demand, resubmissions: int) -> Attempt: ...


class LocalExecutor:
    """Runs compiles on this machine."""

    isolated = False

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def run(self, worker: Worker, assignment: Assignment, demand: Demand, resubmissions: int) -> Attempt:
        status, output = worker.run(assignment, self._environ)
        if attempt := attempt_in(output):
            return attempt
        if worker.stopped:
            return Attempt(Ending.STOPPED)
        ending = classify(status or 1, output)
        return Attempt(Ending.EXECUTOR_FAILED if ending is Ending.ERROR else ending, output)

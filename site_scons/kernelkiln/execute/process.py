"""Workers as local processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from kernelkiln.execute.outcome import Attempt, Ending, classify
from kernelkiln.execute.worker.order import ANSWER_PREFIX, Answer, Order
from kernelkiln.plan.costs import Demand

WORKER_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("worker") / "start.py"))


def encode(order: Order) -> str:
    return json.dumps(order._asdict()) + "\n"


def attempt_in(output: str) -> Attempt | None:
    """The attempt that a worker's output reports, or None if the worker died first."""
    try:
        answer = Answer(*json.loads(output.rpartition(ANSWER_PREFIX)[2].partition("\n")[0]))
    except (ValueError, TypeError):
        return None
    status, log, seconds, cpu_seconds, peak_bytes, inputs, began_ns, host = answer
    return Attempt(classify(status, log), log, seconds, cpu_seconds, peak_bytes, True, tuple(inputs), began_ns, host)


class Worker:
    """It leads a session of its own, which finds all its processes and keeps the terminal's Ctrl-C from them."""

    def __init__(self) -> None:
        self.session: int | None = None
        self.stopped = False
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def run(self, order: Order, environ: Mapping[str, str]) -> tuple[int, str]:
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
                process.stdin.write(encode(order).encode())
                process.stdin.flush()
        with process.stdout:
            output = process.stdout.read().decode(errors="replace")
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

    def stop(self) -> None:
        self.stopped = True
        self._hang_up()


class Executor(Protocol):
    """Where compiles run. `isolated` means that each has memory of its own, away from this machine's."""

    isolated: bool

    def run(self, worker: Worker, order: Order, demand: Demand, resubmissions: int) -> Attempt: ...


class LocalExecutor:
    isolated = False

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def run(self, worker: Worker, order: Order, demand: Demand, resubmissions: int) -> Attempt:
        status, output = worker.run(order, self._environ)
        if attempt := attempt_in(output):
            return attempt
        if worker.stopped:
            return Attempt(Ending.STOPPED)
        ending = classify(status or 1, output)
        return Attempt(Ending.REFUSED if ending is Ending.ERROR else ending, output)

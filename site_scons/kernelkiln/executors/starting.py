"""The two ways to start a worker's process: as a new program, or from a fork server."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, NamedTuple

WORKER_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("worker") / "start.py"))
CLOSING_SECONDS = 2


class WorkerProcess(NamedTuple):
    """A worker, which leads its own session. `wait` gives its exit status, once all that it has left is killed."""

    pid: int
    stdin: IO[bytes]
    stdout: IO[bytes]
    wait: Callable[[], int]


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def kill_group_after_exit(child: int) -> None:
    """The child is left unreaped, so its number still names its group and no other."""
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    _kill_group(child)


def start_anew(environ: Mapping[str, str]) -> WorkerProcess:
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        WORKER_COMMAND, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environ, start_new_session=True
    )

    def wait() -> int:
        kill_group_after_exit(process.pid)
        return process.wait()

    assert process.stdin and process.stdout
    return WorkerProcess(process.pid, process.stdin, process.stdout, wait)


class ForkServer:
    """Our side of worker/server.py, which starts with the first job. Once that has died, workers are started anew."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ, self._lock = environ, threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def _requests(self) -> socket.socket:
        with self._lock:
            if self._server is None:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    nothing, command = subprocess.DEVNULL, [*WORKER_COMMAND, "serve"]
                    server = subprocess.Popen(
                        command,
                        stdin=theirs.fileno(),
                        stdout=nothing,
                        stderr=nothing,
                        env=self._environ,
                        start_new_session=True,
                    )
                self._server = server, ours
            return self._server[1]

    def start(self) -> WorkerProcess:
        requests = self._requests()
        (their_stdin, stdin), (stdout, their_stdout), (reading, their_report) = os.pipe(), os.pipe(), os.pipe()
        theirs = their_stdin, their_stdout, their_report
        with contextlib.suppress(OSError):
            socket.send_fds(requests, [b"w"], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        report = open(reading, "rb")  # noqa: SIM115
        if not (pid := report.readline()):
            report.close()
            os.close(stdin)
            os.close(stdout)
            return start_anew(self._environ)

        def wait() -> int:
            with report:
                if status := report.readline():
                    return int(status)
            # Its parent was killed.
            _kill_group(int(pid))
            return -signal.SIGKILL

        return WorkerProcess(int(pid), open(stdin, "wb"), open(stdout, "rb"), wait)

    def close(self) -> None:
        """After the last job. The workers' CPU time counts as this process's only if the server is waited for."""
        if self._server:
            server, requests = self._server
            requests.close()
            try:
                server.wait(CLOSING_SECONDS)
            except subprocess.TimeoutExpired:
                _kill_group(server.pid)
                server.wait()

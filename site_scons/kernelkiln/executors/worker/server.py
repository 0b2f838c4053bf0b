"""The fork server: a process that has imported a worker's code, and forks a worker for each job.

Starting Python and importing that code takes a tenth of a second, which is a twentieth of a small file's compile.
"""

import contextlib
import os
import socket
from typing import NoReturn

import kernelkiln.sharing.alone  # noqa: F401
from kernelkiln.executors.starting import kill_group_after_exit
from kernelkiln.executors.worker import supervise


def _become_worker(stdin: int, stdout: int) -> None:
    os.setsid()
    for own, stream in ((stdin, 0), (stdout, 1), (stdout, 2)):
        os.dup2(own, stream)
    os.close(stdin)
    os.close(stdout)
    supervise.main()


def _keep_worker(stdin: int, stdout: int, report: int) -> NoReturn:
    """Be one worker's parent, and `report` its process id and then its exit status, a line each."""
    try:
        if not (pid := os.fork()):
            os.close(report)
            _become_worker(stdin, stdout)
        os.close(stdin)
        os.close(stdout)
        with contextlib.suppress(BrokenPipeError):
            os.write(report, b"%d\n" % pid)
        kill_group_after_exit(pid)
        os.write(report, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def serve() -> None:
    """Each message on standard input carries a worker's three descriptors. The server ends after its last worker."""
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            os.dup2(os.open(os.devnull, os.O_RDONLY | os.O_CLOEXEC), requests.detach())
            _keep_worker(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                continue
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)

"""Parting `kernelkiln run` into the service, and the front that runs the command. See native/front.c."""

import contextlib
import os
import resource
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from kernelkiln.report.console import Console
from kernelkiln.run.given import become
from kernelkiln.run.intercept import Programs
from kernelkiln.run.session import Session
from kernelkiln.run.waking import stay_awake

# Enough for the jobs of the largest machines, and as many compilers that wait.
AMPLE_DESCRIPTORS = 4096


def _leave_the_command_alone() -> None:
    """No signal to the command's group reaches the service, and it keeps none of the command's files open but one."""
    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor < 2:
                os.dup2(nothing, descriptor)
            elif descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


def _allow_more_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, AMPLE_DESCRIPTORS)), hard))


def _be_the_service(session: Session, line: int, starting: int, console: Console) -> NoReturn:
    status = 1
    try:
        _leave_the_command_alone()
        _allow_more_descriptors()
        stay_awake()
        os.close(starting)
        status = session.serve(line)
    except Exception as fault:
        status = status if session.verdict is None else session.verdict
        console.say(f"the service failed: {fault!r}")
    finally:
        os._exit(status)


def run_command(
    session: Session,
    programs: Programs,
    command: Sequence[str],
    environ: Mapping[str, str],
    console: Console,
    is_shard: bool,
) -> NoReturn:
    (reading, writing), (started, starting) = os.pipe(), os.pipe()
    service = os.fork()
    if service == 0:
        os.close(writing)
        _be_the_service(session, reading, starting, console)
    # The command starts only when the service has left its group, and cannot be left stopped.
    os.close(starting)
    os.read(started, 1)
    os.set_inheritable(writing, True)
    files = session.private, session.work, session.backdated.list_file
    words = ["kernelkiln run", str(service), str(writing), *map(str, files), str(int(is_shard)), *command]
    become(programs.front, words, {**environ, **session.variables})

"""Ending a build early, as Ctrl-C would.

All its processes are stopped first. So each has its own signal before it can see another end, and none takes that for a
failure.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable

import psutil

from kernelkiln.executors.process_table import ending_signal, ignored_signals
from kernelkiln.run.processes import is_running

# What has not ended by then is killed.
CLEANUP_SECONDS = 30.0
POLL_SECONDS = 0.02
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "busybox")
# See native/front.c.
_WITNESS = "witness"


def _children(process: psutil.Process, recursive: bool = False) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive)
    return []


def _send(process: psutil.Process, *numbers: int) -> None:
    with contextlib.suppress(psutil.Error):
        for number in numbers:
            process.send_signal(number)


def _freeze(tops: Iterable[psutil.Process]) -> list[psutil.Process]:
    """These and all below them. Parents come first."""
    frozen: dict[psutil.Process, None] = {}
    tops = list(tops)
    while new := [each for top in tops for each in (top, *_children(top, recursive=True)) if each not in frozen]:
        for process in new:
            _send(process, signal.SIGSTOP)
            frozen[process] = None
    return list(frozen)


def _interrupt(process: psutil.Process, choices: Iterable[int] = (signal.SIGINT, signal.SIGTERM)) -> None:
    """With the first signal that it does not ignore. A job in a script's background ignores SIGINT."""
    ignored = ignored_signals(process.pid)
    _send(process, next((number for number in choices if number not in ignored), signal.SIGKILL), signal.SIGCONT)


def _is_shell(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return os.path.basename(process.exe()) in _SHELLS
    return False


def _interrupt_shell(shell: psutil.Process) -> bool:
    """False while a child of it runs. bash goes on after SIGINT unless its child died of that, which Ninja does not."""
    children = _children(shell)
    if any(map(is_running, children)):
        return False
    if all(ending_signal(child.pid) == signal.SIGINT for child in children):
        _interrupt(shell)
    else:
        _interrupt(shell, [signal.SIGTERM])
    return True


def _command_of(front_pid: int) -> list[psutil.Process]:
    found = []
    for child in _children(psutil.Process(front_pid)):
        with contextlib.suppress(psutil.Error):
            found += [child] if child.pid != os.getpid() and child.name() != _WITNESS else []
    return found


def interrupt(front_pid: int, compilers: Callable[[], Collection[int]]) -> None:
    """Returns when the command's processes have ended. A new one of the waiting `compilers` shows that they go on."""
    processes = _freeze(_command_of(front_pid))
    shells, known = list(filter(_is_shell, processes)), {process.pid for process in processes} | set(compilers())
    for process in processes:
        if process not in shells:
            _interrupt(process)
    patient_until = time.monotonic() + CLEANUP_SECONDS
    while any(map(is_running, processes)) and time.monotonic() < patient_until and known.issuperset(compilers()):
        shells = [shell for shell in reversed(shells) if not _interrupt_shell(shell)][::-1]
        time.sleep(POLL_SECONDS)
    for process in _freeze(filter(is_running, processes)):
        _send(process, signal.SIGKILL)

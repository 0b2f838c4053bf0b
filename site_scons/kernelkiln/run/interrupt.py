"""Ending a build early, as Ctrl-C would.

All its processes are stopped first. So each has its own signal before it can see another end, and none takes that for a
failure. What has started a waiting compiler may be testing a feature, and never gets to see how that ends.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import psutil

from kernelkiln.compilers.arguments import LAUNCHERS
from kernelkiln.executors.process_table import caught_signals, ending_signal, ignored_signals
from kernelkiln.run.processes import BUILD_TOOL, is_running, parents_of

# What has not ended by then is killed.
CLEANUP_SECONDS = 30.0
# So is a program that waits this long for its compiler, as a pool of threads does.
STARTER_SECONDS = 5.0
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


def _name(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return process.name()
    return ""


def _interrupt_shell(shell: psutil.Process, must_end: bool) -> bool:
    """False while a child of it runs. bash goes on after SIGINT unless its child died of that, which Ninja does not.

    Any shell goes on after a trap. Hardly a script traps SIGUSR2, and bash still runs its trap for EXIT.
    """
    children = _children(shell)
    if any(map(is_running, children)):
        return False
    if must_end:
        _interrupt(shell, [signal.SIGUSR2 if signal.SIGTERM in caught_signals(shell.pid) else signal.SIGTERM])
    elif all(ending_signal(child.pid) == signal.SIGINT for child in children):
        _interrupt(shell)
    else:
        _interrupt(shell, [signal.SIGTERM])
    return True


def _command_of(front_pid: int) -> list[psutil.Process]:
    children = _children(psutil.Process(front_pid))
    return [child for child in children if child.pid != os.getpid() and _name(child) != _WITNESS]


class _Call(NamedTuple):
    """A compiler with the shells and launchers above it. `starter` is the next program, unless it is Make or Ninja."""

    processes: list[psutil.Process]
    starter: psutil.Process | None


def _call_of(compiler: psutil.Process, command: Collection[psutil.Process]) -> _Call:
    processes = [compiler]
    for parent in parents_of(compiler.pid):
        if parent not in command or BUILD_TOOL.fullmatch(_name(parent)):
            break
        if not (_is_shell(parent) or _name(parent) in LAUNCHERS):
            return _Call(processes, parent)
        processes.append(parent)
    return _Call(processes, None)


def runs_other_steps(front_pid: int, compilers: Collection[int]) -> bool:
    """Whether a Make or Ninja has a step with none of these compilers in it."""
    waiting = {*compilers, *(parent.pid for pid in compilers for parent in parents_of(pid))}
    tools = (each for each in _children(psutil.Process(front_pid), recursive=True) if BUILD_TOOL.fullmatch(_name(each)))
    return any(step.pid not in waiting and is_running(step) for tool in tools for step in _children(tool))


def interrupt(front_pid: int, compilers: Callable[[], Collection[int]]) -> None:
    """Returns when the command's processes have ended. A new one of the waiting `compilers` shows that they go on."""
    processes, waiting, began = _freeze(_command_of(front_pid)), set(compilers()), time.monotonic()
    known, command = {process.pid for process in processes} | waiting, set(processes)
    calls = [_call_of(process, command) for process in processes if process.pid in waiting]
    starters = {process: call.starter for call in calls for process in call.processes}

    def try_to_interrupt(process: psutil.Process) -> bool:
        if (starter := starters.get(process)) and is_running(starter):
            if time.monotonic() > began + STARTER_SECONDS:
                _send(starter, signal.SIGKILL)
            return False
        if _is_shell(process):
            return _interrupt_shell(process, must_end=process in starters)
        _interrupt(process)
        return True

    frozen = processes
    while any(map(is_running, processes)) and time.monotonic() < began + CLEANUP_SECONDS:
        if not known.issuperset(compilers()):
            break
        frozen = [process for process in frozen if not try_to_interrupt(process)]
        time.sleep(POLL_SECONDS)
    for process in _freeze(filter(is_running, processes)):
        _send(process, signal.SIGKILL)

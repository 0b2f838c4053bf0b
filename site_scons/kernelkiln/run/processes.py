"""What the processes around a compiler say about it."""

import contextlib
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass

import psutil

from kernelkiln.frontends.commands.lookahead import LAUNCHERS

# Finding a process's descendants reads the whole process table.
SAMPLE_SECONDS = 1.0
_SHELLS = ("sh", "bash", "dash", "ash", "nvcc")
BUILD_TOOL = re.compile(r"ninja.*|g?make")


@dataclass(frozen=True)
class Ancestry:
    """`tool` is the Ninja or Make that started the compiler, with only shells and launchers between.

    Behind a launcher, a command may never come, since the launcher may have its object. `may_compile_more` is false if
    the user asked for single objects, so that nothing else is to be expected.
    """

    cwds: list[str]
    tool: psutil.Process | None
    has_launcher: bool
    may_compile_more: bool


def _drives_a_build(process: psutil.Process) -> bool:
    name, arguments = process.name(), process.cmdline()[1:]
    if BUILD_TOOL.fullmatch(name):
        goals = [word for word in arguments if not word.startswith("-") and "=" not in word]
        return not (goals and goals[-1].endswith(".o"))
    return name not in (*LAUNCHERS, "nvcc") and not (name in _SHELLS and "-c" in arguments[:2])


def ancestry(pid: int, cwd: str, top_pid: int) -> Ancestry:
    """`top_pid` is the guard above the command, or the build tool, or this process if it is the build."""
    cwds, tool, is_direct, has_launcher, may_compile_more = [cwd], None, True, False, False
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).parents():
            cwds.append(process.cwd())
            if is_direct and BUILD_TOOL.fullmatch(process.name()):
                tool = process
            has_launcher = has_launcher or (is_direct and process.name() in LAUNCHERS)
            is_direct = is_direct and process.name() in (*_SHELLS, *LAUNCHERS)
            if process.pid != top_pid or process == tool or top_pid == os.getpid():
                may_compile_more = may_compile_more or _drives_a_build(process)
            if process.pid == top_pid:
                break
    return Ancestry(cwds, tool, has_launcher, may_compile_more)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class BuildMemory:
    """The memory of the build's own processes: all below `top_pid` but the pool's workers."""

    def __init__(self) -> None:
        self.top_pid: int | None = None
        self._sampled, self._bytes = float("-inf"), 0

    def __call__(self, worker_sessions: Collection[int]) -> int:
        if self.top_pid and time.monotonic() - self._sampled > SAMPLE_SECONDS:
            self._sampled, self._bytes = time.monotonic(), 0
            with contextlib.suppress(psutil.Error):
                top = psutil.Process(self.top_pid)
                for process in (top, *top.children(recursive=True)):
                    with contextlib.suppress(psutil.Error, OSError):
                        if os.getsid(process.pid) not in worker_sessions:
                            self._bytes += process.memory_info().rss
        return self._bytes

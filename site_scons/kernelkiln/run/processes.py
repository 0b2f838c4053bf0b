"""What the processes around a compiler say about it."""

import contextlib
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass

import psutil

# Finding a process's descendants reads the whole process table.
SAMPLE_SECONDS = 1.0
_SHELLS = ("sh", "bash", "dash", "ash", "nvcc")
BUILD_TOOL = re.compile(r"ninja.*|g?make")


@dataclass(frozen=True)
class Ancestry:
    """`tool` is the Ninja or Make that started the compiler, with only shells between.

    Behind a launcher such as ccache there is none: the launcher stores each object as that of one file.
    """

    cwds: list[str]
    tool: psutil.Process | None


def ancestry(pid: int, cwd: str, top_pid: int) -> Ancestry:
    cwds, tool, is_direct = [cwd], None, True
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).parents():
            cwds.append(process.cwd())
            if is_direct and BUILD_TOOL.fullmatch(process.name()):
                tool = process
            is_direct = is_direct and process.name() in _SHELLS
            if process.pid == top_pid:
                break
    return Ancestry(cwds, tool)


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

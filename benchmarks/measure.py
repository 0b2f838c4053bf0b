"""Wall time, CPU time and peak memory of a command's whole process tree."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.1
# Unless it enforces a cap, sampling a large tree of processes takes no more of a core than this.
SAMPLING_SHARE = 0.03


@dataclass(frozen=True)
class Measurement:
    """What one command took, and how it ended."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int
    kills: int
    status: int
    output: str

    def checked(self) -> Measurement:
        if self.status:
            sys.exit(f"a build failed:\n{self.output[-4000:]}")
        return self


def _resident(root: psutil.Process) -> dict[psutil.Process, int]:
    sizes = {}
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                sizes[process] = process.memory_info().rss
    return sizes


def measure(command: Sequence[str], cwd: Path, cap_bytes: int | None = None, give_up: bool = False) -> Measurement:
    """Past `cap_bytes` the largest process is killed, as by the kernel. With `give_up`, the others go with it."""
    peak, killed, done = [0], set[psutil.Process](), threading.Event()

    def watch(root: psutil.Process) -> None:
        pause_seconds = SAMPLE_SECONDS
        while not done.wait(pause_seconds):
            began_seconds = time.thread_time()
            sizes = {process: size for process, size in _resident(root).items() if process not in killed}
            pause_seconds = max((time.thread_time() - began_seconds) / SAMPLING_SHARE * (not cap_bytes), SAMPLE_SECONDS)
            peak[0] = max(peak[0], sum(sizes.values()))
            if cap_bytes and sum(sizes.values()) > cap_bytes:
                largest = max(sizes, key=sizes.__getitem__)
                killed.add(largest)
                for victim in sizes if give_up else [largest]:
                    with contextlib.suppress(psutil.Error):
                        victim.kill()

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        began = time.monotonic()
        process = subprocess.Popen(command, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        watcher = threading.Thread(target=watch, args=(psutil.Process(process.pid),))
        watcher.start()
        _, ending, usage = os.wait4(process.pid, 0)
        process.returncode = status = os.waitstatus_to_exitcode(ending)
        seconds = time.monotonic() - began
        done.set()
        watcher.join()
        log.seek(0)
        return Measurement(seconds, usage.ru_utime + usage.ru_stime, peak[0], len(killed), status, log.read())

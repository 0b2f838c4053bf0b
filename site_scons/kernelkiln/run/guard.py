"""The guard: a process that runs the build, and tidies up after it if kernelkiln dies or gives up.

It is this file run as a script. Its arguments are a socket's descriptor, the number of folders to remove, those, and
the command. It sends the command's exit status down the socket, and then stays until kernelkiln has released it or is
gone. It cannot leave with the command: a build fails when kernelkiln dies, and may end before the socket shows why.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

GRACE_SECONDS = 3
_RELEASE = b"r"
_SET_CHILD_SUBREAPER = 36


def _as_a_shell_gives_it(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def _receive_byte(line: socket.socket) -> bytes:
    """Empty once the other end is gone."""
    try:
        return line.recv(1)
    except ConnectionResetError:
        return b""


class Guard:
    """kernelkiln's hold on a guard that runs `command`."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str], folders: Sequence[Path]) -> None:
        self._line, other_end = socket.socketpair()
        with other_end:
            other_end.set_inheritable(True)
            arguments = [str(other_end.fileno()), str(len(folders)), *map(str, folders), *command]
            # Descriptors stay open for the command, as a Make above us may have passed its job server's.
            self._process = subprocess.Popen([sys.executable, __file__, *arguments], env=environ, close_fds=False)
        self.pid = self._process.pid
        self._status: int | None = None

    def wait(self, seconds: float) -> int | None:
        """The command's exit status, or None if it still runs after that time."""
        if self._status is None and select.select([self._line], [], [], seconds)[0]:
            sent = _receive_byte(self._line)
            self._status = sent[0] if sent else _as_a_shell_gives_it(self._process.wait())
        return self._status

    def stop(self) -> None:
        """Ends all that the command started, and removes the folders."""
        self._line.close()
        self._process.wait()

    def close(self) -> None:
        """What a finished command left running, such as a cache's server, stays. An unfinished one is stopped."""
        if self._status is not None:
            with contextlib.suppress(OSError):
                self._line.sendall(_RELEASE)
        self.stop()


def _end_descendants() -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        psutil.wait_procs(descendants, GRACE_SECONDS)


def main() -> None:
    line, count = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    folders, command = sys.argv[3 : 3 + count], sys.argv[3 + count :]
    line.set_inheritable(False)
    # Orphans then stay below this process, where they can be found.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signalled = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signalled.set())
    child = subprocess.Popen(command, close_fds=False)

    def send_status() -> None:
        with contextlib.suppress(OSError):
            line.sendall(bytes([_as_a_shell_gives_it(child.wait())]))

    threading.Thread(target=send_status, daemon=True).start()
    if _receive_byte(line) != _RELEASE or signalled.is_set():
        _end_descendants()
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()

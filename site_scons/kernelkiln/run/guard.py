"""A script: runs a command, and ends all that it started if kernelkiln dies or gives up.

Arguments: a descriptor that kernelkiln holds the other end of, the number of folders to remove, those, the command.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import threading

import psutil

GRACE_SECONDS = 3
_SET_CHILD_SUBREAPER = 36


def _end_descendants() -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        psutil.wait_procs(descendants, GRACE_SECONDS)


def main() -> None:
    lifeline, count = int(sys.argv[1]), int(sys.argv[2])
    folders, command = sys.argv[3 : 3 + count], sys.argv[3 + count :]
    # Orphans then stay below this process, where they can be found.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signalled, ending = threading.Event(), threading.Lock()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signalled.set())

    def watch() -> None:
        os.read(lifeline, 1)
        with ending:
            _end_descendants()
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)
            os._exit(128 + signal.SIGTERM)

    os.set_inheritable(lifeline, False)
    # Descriptors stay open for the command, as a Make above us may have passed its job server's.
    child = subprocess.Popen(command, close_fds=False)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    status = child.wait()
    # A build fails when kernelkiln dies, and may end before the watcher has woken.
    if select.select([lifeline], [], [], 0)[0]:
        watcher.join()
    with ending:
        if signalled.is_set():
            _end_descendants()
        os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()

"""One build at a time in a build folder."""

from pathlib import Path

from filelock import BaseFileLock, Timeout, UnixFileLock

from kernelkiln.base.tools import Notify


def lock_folder(folder: Path, notify: Notify) -> BaseFileLock:
    """A lock that is held until it is released or dropped. The kernel frees it when the process dies."""
    lock = UnixFileLock(folder / "lock", mode=0o666, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        notify(f"waiting for another build that is using {folder.parent}")
        lock.acquire()
    except NotImplementedError:
        notify(f"the file system of {folder.parent} has no locks; run one build at a time there")
    return lock

"""One build at a time in a build folder."""

import fcntl
import os
from pathlib import Path

from kernelkiln.base.tools import Notify


def lock_folder(folder: Path, notify: Notify) -> int:
    """Held until the descriptor is closed. The kernel drops it when the process dies, so none goes stale."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        notify(f"waiting for another build that is using {folder.parent}")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:
        notify(f"the file system of {folder.parent} has no locks; run one build at a time there")
    return descriptor

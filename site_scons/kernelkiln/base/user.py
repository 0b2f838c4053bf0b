"""The user that this process really runs as, and folders that are theirs alone."""

import contextlib
import functools
import os
import socket
import stat
import struct
from pathlib import Path
from typing import NamedTuple

_CREDENTIALS = struct.Struct("iII")


class User(NamedTuple):
    uid: int
    gid: int


def peer_of(connection: socket.socket) -> tuple[int, User]:
    """The process at the other end, and its user."""
    pid, *user = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, User(*user)


@functools.cache
def real_user() -> User:
    """As the kernel knows it. Under fakeroot, the C library says that it is root."""
    one, other = socket.socketpair()
    with one, other:
        return peer_of(one)[1]


def claim_folder(folder: Path, mode: int = 0o700) -> bool:
    """Make a folder in a place where anybody may write. False if somebody else has made it, or may write into it."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        # fakeroot calls every file ours, so the kernel is asked too.
        is_own = status.st_uid == os.geteuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK)
        if is_own and stat.S_ISDIR(status.st_mode):
            folder.chmod(mode)
            return True
    return False


def is_writable(folder: Path) -> bool:
    """Whether it is there and can be written, or can be made."""
    return os.access(next(each for each in (folder, *folder.parents) if os.path.exists(each)), os.W_OK | os.X_OK)

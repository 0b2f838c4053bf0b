"""A store in a folder, as on a network file system."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.base.files import write_atomic
from kernelkiln.cache.remote.client import CHUNK_BYTES, StoreFailed, Unavailable

_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EMFILE)


def _failure(doing: str, error: OSError) -> StoreFailed:
    return (Unavailable if error.errno in _PASSING_ERRORS else StoreFailed)(f"cannot be {doing} ({error.strerror})")


class FolderClient:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def log_in(self) -> None:
        """A folder needs no login."""

    def get(self, key: str) -> Iterator[bytes]:
        try:
            with contextlib.suppress(FileNotFoundError), (self._folder / key).open("rb") as stream:
                yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
        except OSError as error:
            raise _failure("read", error) from None

    def put(self, key: str, data: bytes) -> None:
        try:
            write_atomic(self._folder / key, data)
        except OSError as error:
            raise _failure("written", error) from None

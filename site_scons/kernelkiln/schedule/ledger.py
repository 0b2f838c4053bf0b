"""Lets builds on one machine see the memory that each other's compiles have yet to take."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Others:
    """What the user's other builds run, and the memory that they have yet to take."""

    promised_bytes: int = 0
    jobs: int = 0


def default_folder() -> Path:
    shared = Path("/dev/shm")
    return (shared if os.access(shared, os.W_OK) else Path(tempfile.gettempdir())) / f"kernelkiln-{os.getuid()}"


class Ledger:
    """One small file for each build, locked while it lives. Where none can be written, a build goes on without."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / f"{os.getpid()}-{os.urandom(4).hex()}"
        self._own: int | None = None
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.lstat().st_uid == os.getuid():
                with self._locked():
                    self._own = os.open(self._path, os.O_CREAT | os.O_WRONLY | os.O_EXCL, 0o600)
                    fcntl.flock(self._own, fcntl.LOCK_EX)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _others(self) -> Others:
        promised = jobs = 0
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError, ValueError), path.open("rb") as stream:
                try:
                    fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    if path != self._path:
                        their_bytes, their_jobs = map(int, stream.read().split())
                        promised, jobs = promised + their_bytes, jobs + their_jobs
                else:
                    path.unlink()
        return Others(promised, jobs)

    @contextlib.contextmanager
    def turn(self) -> Iterator[Others]:
        """Builds admit jobs one at a time, so that two never count on the same free memory."""
        with contextlib.ExitStack() as stack:
            others = Others()
            if self._own is not None:
                with contextlib.suppress(OSError):
                    stack.enter_context(self._locked())
                    others = self._others()
            yield others

    def publish(self, promised_bytes: int, jobs: int) -> None:
        if self._own is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._own, f"{promised_bytes:20} {jobs:10}".encode(), 0)

    def close(self) -> None:
        if self._own is not None:
            self._path.unlink(missing_ok=True)
            os.close(self._own)
            self._own = None

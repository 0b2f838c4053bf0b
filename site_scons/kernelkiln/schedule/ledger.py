"""Lets builds on one machine see the memory that each other's compiles have yet to take."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.user import claim_folder, real_user

# A build that has jobs writes its file at least twice a second. One that has been silent this long is stopped.
SILENT_SECONDS = 5.0
# Admitting jobs takes milliseconds, unless its build was stopped in the middle of it.
PATIENCE_SECONDS = 0.25
RETRY_SECONDS = 0.002


@dataclass(frozen=True)
class Others:
    """What the user's other builds run, and the memory that they have yet to take."""

    promised_bytes: int = 0
    jobs: int = 0


def default_folder() -> Path:
    shared = Path("/dev/shm")
    return (shared if os.access(shared, os.W_OK) else Path(tempfile.gettempdir())) / f"kernelkiln-{real_user().uid}"


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Ledger:
    """One small file for each build, locked while it lives. Where none can be written, a build goes on without."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / f"{os.getpid()}-{os.urandom(4).hex()}"
        self._own: int | None = None
        self._patience_seconds = PATIENCE_SECONDS
        with contextlib.suppress(OSError):
            if claim_folder(folder):
                # It is locked before it has a name that others read, or they would take it for a dead build's.
                hidden = self._path.with_name(f".{self._path.name}")
                own = os.open(hidden, os.O_CREAT | os.O_WRONLY | os.O_EXCL, 0o600)
                fcntl.flock(own, fcntl.LOCK_EX)
                hidden.rename(self._path)
                self._own = own

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Goes on without the lock if it is held for long, and does not wait for it again until it has been free."""
        descriptor, deadline = os.open(self._folder, os.O_RDONLY), time.monotonic() + self._patience_seconds
        try:
            while not (is_locked := _try_lock(descriptor, fcntl.LOCK_EX)) and time.monotonic() < deadline:
                time.sleep(RETRY_SECONDS)
            self._patience_seconds = PATIENCE_SECONDS if is_locked else 0
            yield
        finally:
            os.close(descriptor)

    def _others(self) -> Others:
        promised = jobs = 0
        for path in self._folder.glob("[!.]*"):
            with contextlib.suppress(OSError, ValueError), path.open("rb") as stream:
                if _try_lock(stream.fileno(), fcntl.LOCK_SH):
                    path.unlink()
                elif path != self._path and time.time() - path.stat().st_mtime < SILENT_SECONDS:
                    their_bytes, their_jobs = map(int, stream.read().split())
                    promised, jobs = promised + their_bytes, jobs + their_jobs
        return Others(promised, jobs)

    @contextlib.contextmanager
    def admitting(self) -> Iterator[Others]:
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

"""Requests to a store that may be slow, gone or closed to us."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from kernelkiln.base.addresses import without_credentials
from kernelkiln.base.endpoints import Endpoint
from kernelkiln.base.threads import Threads
from kernelkiln.cache.encoding import MOST_ENTRY_BYTES
from kernelkiln.cache.remote.client import Client, Forbidden, StoreFailed, Unavailable, Unusable
from kernelkiln.cache.remote.folder_client import FolderClient

T = TypeVar("T")
R = TypeVar("R")
READERS = 16
# Reading stops when a request has made no progress for this long, or the answers have been slow for this long.
PATIENCE_SECONDS = 4.0
SLOW_ANSWER_SECONDS = 1.5
LOGIN_SECONDS = 60.0
# It is tried again after this time, which doubles.
FIRST_REST_SECONDS = 30.0
READ_PAUSES_SECONDS = (0.2, 0.8)
MOST_FAILED_READS = 2 * READERS
POLL_SECONDS = 0.1


def client_for(address: str | Path | Endpoint) -> Client:
    """Each kind of store has libraries that take long to import."""
    if isinstance(address, Path):
        return FolderClient(address)
    if isinstance(address, Endpoint):
        from kernelkiln.cache.remote.grpc_client import GrpcClient

        return GrpcClient(address)
    if address.lower().startswith("http"):
        from kernelkiln.cache.remote.http_client import HttpClient

        return HttpClient(address)
    if address.lower().startswith("s3"):
        from kernelkiln.cache.remote.s3_client import S3Client

        return S3Client(address)
    from kernelkiln.cache.remote.obstore_client import ObstoreClient

    return ObstoreClient(without_credentials(address))


class Connection:
    """`read` and `write` try once, and raise `StoreFailed`. `get` is for the tasks of `soon`, and raises nothing.

    `trouble` says why reading first had to stop, and `failed_read` why a single key could not be had.
    """

    def __init__(self, connect: Callable[[], Client]) -> None:
        self._connect, self._connecting = functools.cache(connect), threading.Lock()
        self.trouble, self.failed_read, self.has_answered, self.is_slow = "", "", False, False
        self._unusable: Unusable | None = None
        # When each reading thread must have got further, and what to say if it has not.
        self._due: dict[int, tuple[float, str]] = {}
        self._slow_seconds = self._answered_at = self._rests_until = 0.0
        self._rest_seconds, self._failed_reads = FIRST_REST_SECONDS, 0
        self._has_entry, self._refusal = False, ""
        self._readers = Threads(READERS)

    @property
    def reads(self) -> bool:
        return not self._unusable and time.monotonic() >= self._rests_until

    @property
    def suspicion(self) -> str:
        """If it has refused all that it was asked for."""
        return (
            f"{self._refusal}, or it is empty and denies access to missing keys"
            if self._refusal and not self._has_entry
            else ""
        )

    def _stop_reading(self, why: str, is_slow: bool = False) -> None:
        self.trouble, self.is_slow = self.trouble or why, is_slow
        if self.reads:
            self._rests_until, self._rest_seconds = time.monotonic() + self._rest_seconds, 2 * self._rest_seconds
            self._slow_seconds = self._failed_reads = 0

    @contextlib.contextmanager
    def _client(self) -> Iterator[Client]:
        try:
            with self._connecting:
                if self._unusable:
                    raise Unusable(str(self._unusable))
                client = self._connect()
                client.log_in()
            yield client
        except Unusable as failure:
            self.trouble, self._unusable = self.trouble or str(failure), failure
            raise
        except StoreFailed:
            raise
        except Exception as fault:
            raise StoreFailed(f"has given an answer that kernelkiln cannot handle ({type(fault).__name__})") from None
        self.has_answered = True

    def _note_answer(self, began: float) -> None:
        now = time.monotonic()
        is_slow = now - began > SLOW_ANSWER_SECONDS
        self._slow_seconds = self._slow_seconds + now - max(began, self._answered_at) if is_slow else 0
        self._answered_at = now
        if self._slow_seconds > PATIENCE_SECONDS:
            self._stop_reading("is too slow", is_slow=True)

    def _expect(self, seconds: float, doing: str = "has not answered") -> None:
        self._due[threading.get_ident()] = time.monotonic() + seconds, f"{doing} within {seconds:.0f} s"

    def read(self, key: str) -> bytes:
        """Empty if it is missing."""
        chunks, size_bytes = list[bytes](), 0
        try:
            self._expect(LOGIN_SECONDS, "has got no login")
            with self._client() as client:
                self._expect(PATIENCE_SECONDS)
                began = time.monotonic()
                for chunk in client.get(key):
                    self._expect(PATIENCE_SECONDS)
                    began = time.monotonic() if chunks else began
                    chunks.append(chunk)
                    if (size_bytes := size_bytes + len(chunk)) > MOST_ENTRY_BYTES:
                        raise StoreFailed("sends more than any entry holds")
        except Forbidden as refusal:
            self._refusal = str(refusal)
            return b""
        finally:
            self._due.pop(threading.get_ident(), None)
        self._has_entry |= bool(size_bytes)
        self._note_answer(began)
        return b"".join(chunks)

    def write(self, key: str, data: bytes) -> None:
        with self._client() as client:
            client.put(key, data)
        self._has_entry = True

    def get(self, key: str) -> bytes:
        """Empty if it is missing, or cannot be had now. A key that fails costs only itself, while others work."""
        pauses_seconds = list(READ_PAUSES_SECONDS)
        while self.reads:
            try:
                data, self._failed_reads = self.read(key), 0
                return data
            except StoreFailed as failure:
                self._failed_reads += 1
                if isinstance(failure, Unavailable) and pauses_seconds:
                    time.sleep(max(pauses_seconds.pop(0), min(failure.pause_seconds, PATIENCE_SECONDS / 2)))
                    continue
                if not self.has_answered or self._failed_reads >= MOST_FAILED_READS:
                    self._stop_reading(str(failure))
                self.failed_read = self.failed_read or str(failure)
                break
        return b""

    def wait_for(self, future: Future[T]) -> T | None:
        """None if reading stops first. Whoever waits notices a store that is silent."""
        while not future.done() and self.reads:
            wait([future], POLL_SECONDS)
            for thread, (due, why) in list(self._due.items()):
                if time.monotonic() > due:
                    self._due.pop(thread, None)
                    self._stop_reading(why, is_slow=True)
        return future.result() if future.done() else None

    def soon(self, task: Callable[[], T]) -> Future[T]:
        return self._readers.submit(task)

    def each(self, task: Callable[[T], R], arguments: Iterable[T]) -> list[R | None]:
        """Side by side."""
        return list(map(self.wait_for, [self.soon(functools.partial(task, argument)) for argument in arguments]))

"""Requests to a store that may be slow, gone or closed to us. It is then given up, and nothing is raised."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from kernelkiln.cache.remote.clients import Client, Forbidden, StoreFailed

T = TypeVar("T")
R = TypeVar("R")
READERS, WRITERS = 16, 8
# A store is given up when a request has made no progress for this long, or its answers have been slow for this long.
PATIENCE_SECONDS = 4.0
SLOW_ANSWER_SECONDS = 1.5
LEAST_UPLOAD_BYTES_PER_SECOND = 2**17
POLL_SECONDS = 0.1


class _Threads:
    """They start at once and never hold the process up, since a build may close while Python shuts down."""

    def __init__(self, number: int) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], object]]] = queue.SimpleQueue()
        for _ in range(number):
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            future, task = self._tasks.get()
            try:
                future.set_result(task())
            except Exception as fault:
                future.set_exception(fault)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, task))
        return future


class Connection:
    """`get` and `put` are for the tasks of `each` and `later`. `trouble` says what first went wrong."""

    def __init__(self, connect: Callable[[], Client], may_write: bool) -> None:
        self.reads, self.writes, self.trouble = True, may_write, ""
        self._due: dict[int, tuple[float, bool]] = {}
        self._slow_seconds = self._answered_at = 0.0
        self._has_got, self._is_finishing, self._refusal = False, False, ""
        self._uploads: set[Future[None]] = set()
        self._readers, self._writers = _Threads(READERS), _Threads(WRITERS * may_write)
        try:
            self._client = connect()
        except StoreFailed as failure:
            self._give_up(str(failure))

    def _give_up(self, why: str, only_writing: bool = False) -> None:
        going_on = "going on without writing to it" if only_writing else "going on without it"
        self.trouble = self.trouble or f"{why}; {going_on}"
        self.reads, self.writes = self.reads and only_writing, False

    def _expect(self, seconds: float, is_upload: bool = False) -> None:
        self._due[threading.get_ident()] = time.monotonic() + seconds, is_upload

    def _note_answer(self, began: float) -> None:
        now = time.monotonic()
        is_slow = now - began > SLOW_ANSWER_SECONDS
        self._slow_seconds = self._slow_seconds + now - max(began, self._answered_at) if is_slow else 0
        self._answered_at = now
        if self._slow_seconds > PATIENCE_SECONDS:
            self._give_up("is too slow")

    def get(self, key: str) -> bytes:
        """Empty if it is missing."""
        began, chunks = time.monotonic(), list[bytes]()
        if not self.reads:
            return b""
        try:
            self._expect(PATIENCE_SECONDS)
            for chunk in self._client.get(key):
                self._expect(PATIENCE_SECONDS)
                began = began if not chunks else time.monotonic()
                chunks.append(chunk)
            self._has_got = self._has_got or bool(chunks)
        except Forbidden as refusal:
            self._refusal = str(refusal)
        except StoreFailed as failure:
            self._give_up(str(failure))
        finally:
            self._due.pop(threading.get_ident(), None)
        self._note_answer(began)
        return b"".join(chunks)

    def put(self, key: str, data: bytes) -> None:
        began, sending_seconds = time.monotonic(), len(data) / LEAST_UPLOAD_BYTES_PER_SECOND
        if not self.writes:
            return
        try:
            self._expect(PATIENCE_SECONDS + sending_seconds, is_upload=True)
            self._client.put(key, data)
            self._has_got = True
            if self._is_finishing:
                self._note_answer(began + sending_seconds)
        except StoreFailed as failure:
            self._give_up(str(failure), only_writing=True)
        finally:
            self._due.pop(threading.get_ident(), None)

    def wait_for(self, future: Future[T], is_upload: bool = False) -> T | None:
        """None if the store is given up first. Whoever waits notices that, so till then an upload may be slow."""
        patient_until = time.monotonic() + PATIENCE_SECONDS * is_upload
        while not future.done() and (self.writes if is_upload else self.reads):
            wait([future], POLL_SECONDS)
            for due, is_late_upload in list(self._due.values()):
                if time.monotonic() > max(due, patient_until) and (is_upload or not is_late_upload):
                    self._give_up(f"has not answered within {PATIENCE_SECONDS:.0f} s", only_writing=is_late_upload)
        return future.result() if future.done() else None

    def soon(self, task: Callable[[], T]) -> Future[T]:
        return self._readers.submit(task)

    def each(self, task: Callable[[T], R], arguments: Iterable[T]) -> list[R | None]:
        """Side by side."""
        futures = [self.soon(lambda argument=argument: task(argument)) for argument in arguments]  # type: ignore[misc]
        return list(map(self.wait_for, futures))

    def later(self, task: Callable[[], None]) -> None:
        if self.writes:
            self._uploads.add(upload := self._writers.submit(task))
            upload.add_done_callback(self._uploads.discard)

    def wait_for_uploads(self) -> None:
        for upload in list(self._uploads):
            self.wait_for(upload, is_upload=True)

    def finish(self) -> None:
        self._is_finishing = True
        self.wait_for_uploads()
        if self._refusal and not self._has_got:
            self.trouble = self.trouble or f"{self._refusal}, or it is empty and hides that"

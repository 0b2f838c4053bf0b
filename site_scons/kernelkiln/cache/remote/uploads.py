"""Uploads in the background. Each is tried until the store takes or refuses it, and none holds another up."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from kernelkiln.cache.remote.client import StoreFailed, Unavailable

WRITERS = 8
# GCS and R2 refuse to write one key more often.
KEY_INTERVAL_SECONDS = 1.1
PAUSE_GROWTH, LONGEST_PAUSE_SECONDS = 1.5, 60.0
LEAST_BYTES_PER_SECOND = 2**17
POLL_SECONDS = 0.1


@dataclass(eq=False)
class Upload:
    """`write` makes one try. It `has_arrived` once that has worked, and `failure` says why the last one did not."""

    key: str
    write: Callable[[], object]
    size_bytes: int
    has_ended: bool = False
    has_arrived: bool = False
    failure: str = ""
    pause_seconds: float = 0.0
    awaited: int = 0
    followers: list["Upload"] = field(default_factory=list)

    @property
    def was_refused(self) -> bool:
        return self.has_ended and not self.has_arrived


class Uploads:
    """Any thread may add to them and wait for them. `refusal` is the first failure that was final."""

    def __init__(self) -> None:
        self.refusal = ""
        self._change, self._numbers = threading.Condition(), itertools.count()
        self._queue: list[tuple[float, int, Upload]] = []
        self._pending: set[Upload] = set()
        # When the running tries began, and when each key may be written again.
        self._running: dict[Upload, float] = {}
        self._free_at: dict[str, float] = {}
        self._progress_at, self._is_stalled, self._has_time = 0.0, False, True
        for _ in range(WRITERS):
            threading.Thread(target=self._work, daemon=True).start()

    def _put(self, upload: Upload, due: float) -> None:
        heapq.heappush(self._queue, (due, next(self._numbers), upload))
        self._change.notify_all()

    def add(self, key: str, write: Callable[[], object], size_bytes: int = 0, after: Collection[Upload] = ()) -> Upload:
        """It is dropped unless all that it comes `after` arrive."""
        upload = Upload(key, write, size_bytes)
        with self._change:
            self._pending.add(upload)
            for earlier in (each for each in after if not each.has_ended):
                earlier.followers.append(upload)
                upload.awaited += 1
            if any(each.was_refused for each in after):
                self._end(upload, has_arrived=False)
            elif not upload.awaited:
                self._put(upload, time.monotonic())
        return upload

    def _end(self, upload: Upload, has_arrived: bool) -> None:
        upload.has_ended, upload.has_arrived = True, has_arrived
        self._pending.discard(upload)
        for follower in (each for each in upload.followers if not each.has_ended):
            follower.awaited -= 1
            if not has_arrived:
                self._end(follower, has_arrived=False)
            elif not follower.awaited:
                self._put(follower, time.monotonic())
        self._change.notify_all()

    def _take(self) -> Upload:
        with self._change:
            while True:
                now = time.monotonic()
                if not self._queue or self._queue[0][0] > now:
                    self._change.wait(self._queue[0][0] - now if self._queue else None)
                    continue
                upload = heapq.heappop(self._queue)[2]
                if any(other.key == upload.key for other in self._running):
                    self._put(upload, now + KEY_INTERVAL_SECONDS)
                elif (free_at := self._free_at.get(upload.key, 0)) > now:
                    self._put(upload, free_at)
                else:
                    self._running[upload] = now
                    return upload

    def _note_try(self, upload: Upload, failure: StoreFailed | None) -> None:
        now, upload.failure = time.monotonic(), str(failure or "")
        del self._running[upload]
        self._free_at[upload.key] = now + KEY_INTERVAL_SECONDS
        if isinstance(failure, Unavailable):
            longer_seconds = upload.pause_seconds * PAUSE_GROWTH if self._has_time else 0
            upload.pause_seconds = max(longer_seconds, KEY_INTERVAL_SECONDS)
            self._put(upload, now + min(max(upload.pause_seconds, failure.pause_seconds), LONGEST_PAUSE_SECONDS))
            return
        self._progress_at, self._is_stalled, self.refusal = now, False, self.refusal or upload.failure
        self._end(upload, has_arrived=failure is None)

    def _work(self) -> None:
        while True:
            upload, failure = self._take(), None
            try:
                upload.write()
            except StoreFailed as error:
                failure = error
            except Exception as fault:
                failure = StoreFailed(f"was not written, since kernelkiln failed ({type(fault).__name__})")
            with self._change:
                self._note_try(upload, failure)

    @property
    def pending(self) -> list[Upload]:
        with self._change:
            return list(self._pending)

    def hurry(self) -> None:
        """The build has ended. Pauses are short from now on, and whoever waits has new patience."""
        with self._change:
            soon, self._is_stalled, self._has_time = time.monotonic() + KEY_INTERVAL_SECONDS, False, False
            self._queue = sorted((min(due, soon), number, upload) for due, number, upload in self._queue)
            self._change.notify_all()

    def wait(self, patience_seconds: float, most_seconds: float = float("inf")) -> None:
        """Until all have ended, or none has for `patience_seconds`. Nobody then waits again before one does."""
        began = time.monotonic()
        with self._change:
            while self._pending and not self._is_stalled:
                first_tries = ((at, each) for each, at in self._running.items() if not each.failure)
                sent_by = (at + each.size_bytes / LEAST_BYTES_PER_SECOND for at, each in first_tries)
                patient_until = max(began, self._progress_at, *sent_by) + patience_seconds
                self._is_stalled = time.monotonic() > min(patient_until, began + most_seconds)
                self._change.wait(POLL_SECONDS)

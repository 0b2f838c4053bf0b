"""The place in the store where shards leave their status. A thread keeps this one's up, and reads the others'."""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from kernelkiln.base.files import digest
from kernelkiln.cache.remote.client import StoreFailed
from kernelkiln.cache.remote.connection import Connection, client_for
from kernelkiln.cache.remote.uploads import KEY_INTERVAL_SECONDS, Upload
from kernelkiln.cache.store import SHARDS, Entry
from kernelkiln.run.sharding.peers import Advice, Peers, State, Status
from kernelkiln.state.caches import Cache

# Shards know each other by the first sets of files that they divide. A parallel build may reach those in any order.
MOST_MEETINGS = 2
# An object is announced after this time even if its upload has not ended.
MOST_UPLOAD_SECONDS = 60.0
LEAVING_SECONDS = 5.0


class _Announcement(NamedTuple):
    names: list[str]
    uploads: list[Upload]
    latest: float


class Board:
    """Its store is the remote one, or else the cache's folder. Any thread may use it."""

    def __init__(self, number: int, shards: int, cache: Cache, writes_to_remote: bool) -> None:
        self._number, self._shards, self._began = number, shards, time.monotonic()
        self._remote = cache.remote if writes_to_remote else None
        folder = functools.partial(client_for, Path(cache.store.writable))
        self._connection = self._remote.connection if self._remote else Connection(folder)
        self._peers, self._lock, self._is_leaving = Peers(), threading.Lock(), threading.Event()
        self._meetings: dict[bool, list[str]] = {False: [], True: []}
        self._announcements: list[_Announcement] = []
        self._status = Status(os.urandom(8).hex(), 0, State.WORKING, [], [])
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self.is_waiting = False

    @property
    def now(self) -> float:
        return time.monotonic() - self._began

    def join(self, division: str, is_lone: bool) -> None:
        with self._lock:
            self._peers.expect(is_lone, self.now)
            if division not in (meetings := self._meetings[is_lone]) and len(meetings) < MOST_MEETINGS:
                meetings.append(division)
            if self._thread.ident is None:
                self._thread.start()

    def note_begun(self, name: str) -> None:
        with self._lock:
            self._status.begun.append(name)

    def note_done(self, names: Iterable[str]) -> None:
        """The others hear of them once the uploads so far have ended."""
        if names := list(names):
            uploads = self._remote.pending_uploads if self._remote else []
            with self._lock:
                self._announcements.append(_Announcement(names, uploads, self.now + MOST_UPLOAD_SECONDS))

    def advice(self, owner: int, name: str, is_lone: bool, asked_at: float) -> Advice:
        with self._lock:
            return self._peers.advice(owner, name, is_lone, asked_at, self.now)

    def _entry(self, division: str, number: int) -> Entry:
        return Entry(SHARDS, digest(division, number, self._shards))

    def _next_status(self, is_last: bool) -> bytes:
        status, later = self._status, []
        for each in self._announcements:
            if is_last or self.now > each.latest or all(upload.has_ended for upload in each.uploads):
                status.done += each.names
            else:
                later.append(each)
        self._announcements, status.beat = later, status.beat + 1
        status.state = State.ENDED if is_last else State.WAITING if self.is_waiting and not later else State.WORKING
        if status.state is State.WORKING:
            self._peers.note_work(self.now)
        return msgspec.json.encode(status)

    def _write(self, is_last: bool = False) -> list[str]:
        with self._lock:
            data, divisions = self._next_status(is_last), [*self._meetings[False], *self._meetings[True]]
        for entry in (self._entry(division, self._number) for division in divisions):
            with contextlib.suppress(StoreFailed):
                self._connection.write(entry.path, entry.encode(data))
        return divisions

    def _read(self, place: tuple[str, int]) -> None:
        entry = self._entry(*place)
        with contextlib.suppress(StoreFailed, msgspec.DecodeError):
            data = entry.decode(self._connection.read(entry.path))
            status = None if data is None else msgspec.json.decode(data, type=Status)
            with self._lock:
                self._peers.hear(entry.key, place[1], status, self.now)

    def _keep_in_touch(self) -> None:
        others = [number for number in range(1, self._shards + 1) if number != self._number]
        written_at = 0.0
        while not self._is_leaving.is_set():
            divisions, written_at = self._write(), self.now
            self._connection.each(self._read, itertools.product(divisions, others))
            self._is_leaving.wait(Peers.beat_seconds(self.now))
        time.sleep(max(written_at + KEY_INTERVAL_SECONDS - self.now, 0))
        self._write(is_last=True)

    def leave(self) -> None:
        """After the last upload."""
        if self._thread.is_alive():
            self._is_leaving.set()
            self._thread.join(LEAVING_SECONDS)

"""Listing a store's folder, and keeping it within its size. No look-up needs this."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import PARTIAL_SUFFIX
from kernelkiln.cache.kernel_files import KERNEL_FILE
from kernelkiln.cache.store import KINDS, LAYOUT, RESULTS, SHARDS, Entry, SizeCounter, Store
from kernelkiln.model.action import Result

# A store that has outgrown its limit is pruned to this share of it, so that the next builds need not prune again.
PRUNED_SHARE = 0.8
ABANDONED_SECONDS = 3600
_KEY, _PARTIAL = "[0-9a-f]{32}", rf"\.[0-9a-f]{{16}}{re.escape(PARTIAL_SUFFIX)}"
ENTRY = re.compile(rf"{LAYOUT}/(?:{'|'.join(KINDS)})/[0-9a-f]{{2}}/{_KEY}")
_COUNTED = re.compile(f"{ENTRY.pattern}|{KERNEL_FILE.pattern}")
# Nothing uses these any more.
FORMAT_1_ENTRY = re.compile(
    rf"v1/(?:inputs/{_KEY}\.json|units/{_KEY}/{_KEY}\.(?:json|o|log)|steps/[0-9a-f]{{2}}/{_KEY}\.step"
    rf"|history/(?:file|recipe)-{_KEY}\.json|claims)"
)
_ABANDONED = re.compile(rf"v[12]/(?:\w+/)+{_PARTIAL}|{LAYOUT}/{SHARDS}/[0-9a-f]{{2}}/{_KEY}")


class Usage(NamedTuple):
    """What a store holds: its objects, the units that they were compiled in, and the bytes of all entries."""

    units: int
    instances: int
    size_bytes: int


def listing(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """The files that kernelkiln wrote, by their paths in the folder. It may hold others' too."""
    for top in ("v1", LAYOUT):
        for parent, _, names in os.walk(folder / top):
            for path in (os.path.relpath(parent, folder) + "/" + name for name in names):
                with contextlib.suppress(OSError):
                    if any(kind.fullmatch(path) for kind in (_COUNTED, FORMAT_1_ENTRY, _ABANDONED)):
                        yield path, os.lstat(folder / path)


def entry_at(path: str) -> Entry:
    _, kind, _, key = path.split("/")
    return Entry(kind, key)


def usage(folder: Path) -> Usage:
    files, store = dict(listing(folder)), Store([str(folder)])
    entries = (entry_at(path) for path in files if ENTRY.fullmatch(path))
    results = {entry: store.read(entry) for entry in entries if entry.kind == RESULTS}
    notes = {entry: Result(*json.loads(data)).notes for entry, data in results.items() if data}
    units = [each["unit"] or entry for entry, each in notes.items() if "unit" in each]
    return Usage(len(set(units)), len(units), sum(status.st_size for status in files.values()))


def prune(folder: Path, limit_bytes: int) -> None:
    """Remove the least recently used entries if not all fit, and what is of no use."""
    files = sorted(listing(folder), key=lambda file: -file[1].st_mtime)
    entries = {path: status.st_size for path, status in files if _COUNTED.fullmatch(path)}
    room_bytes = limit_bytes if sum(entries.values()) <= limit_bytes else limit_bytes * PRUNED_SHARE
    total_bytes = kept_bytes = 0
    for path, status in files:
        total_bytes += entries.get(path, 0)
        # A young one may be another build's entry in the making, or the status of a running shard.
        is_young = _ABANDONED.fullmatch(path) and time.time() - status.st_mtime < ABANDONED_SECONDS
        if path in entries and total_bytes <= room_bytes:
            kept_bytes = total_bytes
        elif not is_young:
            (folder / path).unlink(missing_ok=True)
    if entries:
        SizeCounter(folder).set(kept_bytes)


def keep_within(folder: Path, limit_bytes: int) -> None:
    with contextlib.suppress(OSError):
        if SizeCounter(folder).read() > limit_bytes:
            prune(folder, limit_bytes)

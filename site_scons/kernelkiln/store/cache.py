"""The content-addressed cache of objects, and of the steps that workers keep.

Every file appears by rename, the receipt last, and every object is checked on read. So builds on any number of machines
can share the folder without locks.
"""

import contextlib
import functools
import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.files import PARTIAL_SUFFIX, file_digest, replacing
from kernelkiln.model.receipt import Receipt, Stored
from kernelkiln.model.shelving import STEP_SUFFIX
from kernelkiln.store.history import History
from kernelkiln.store.inputs import Inputs
from kernelkiln.store.receipts import InputSets, Member, ReceiptIndex, read_receipts, remove_stored, write_receipt

LAYOUT = "v1"
ABANDONED_SECONDS = 3600
_index_of = functools.cache(ReceiptIndex)


@dataclass(frozen=True)
class CacheSize:
    """What a cache holds."""

    units: int = 0
    instances: int = 0
    size_bytes: int = 0


class Cache:
    """Finished objects by their contents, in a folder that any number of builds may share."""

    def __init__(self, folder: Path, readonly: bool = False) -> None:
        self.folder, self.readonly = folder, readonly
        self.store = folder / LAYOUT
        self.input_sets, self.steps = InputSets(self.store / "inputs"), self.store / "steps"
        self.history = History(self.store / "history")

    def entries(self, recipe: str, members: Iterable[Member], lists_anew: bool = False) -> list[Stored]:
        """Those of a recipe that hold one of these members."""
        found = _index_of(self.store / "units" / recipe).entries(members, lists_anew)
        return [entry for entry in found if entry.receipt.recipe == recipe]

    def all_entries(self) -> list[Stored]:
        return [entry for folder in sorted(self.store.glob("units/*")) for entry in read_receipts(folder)]

    def all_steps(self) -> list[Path]:
        return sorted(self.steps.glob(f"*/*{STEP_SUFFIX}"))

    def holds(self, entry: Stored) -> bool:
        return entry.path.is_relative_to(self.store)

    def put(self, receipt: Receipt, made: Path | bytes, inputs: Inputs, log: str) -> Stored:
        """`made` is the object, or its file."""
        entry = Stored(receipt, self.store / "units" / receipt.recipe / f"{receipt.identity}.json")
        self.input_sets.put(inputs)
        with replacing(entry.object) as partial:
            if isinstance(made, Path):
                shutil.copyfile(made, partial)
            else:
                partial.write_bytes(made)
        write_receipt(entry, log)
        _index_of(entry.path.parent).add(entry)
        return entry

    def take(self, entry: Stored, destination: Path) -> bool:
        """Copy the object out. False if it is gone or damaged."""
        try:
            shutil.copyfile(entry.object, destination)
            sound = file_digest(destination) == entry.receipt.sha256
        except (FileNotFoundError, PermissionError):
            sound = False
        if not self.readonly:
            with contextlib.suppress(OSError):
                if sound:
                    os.utime(entry.path)
                else:
                    remove_stored(entry)
        return sound

    def _files(self) -> dict[Path, os.stat_result]:
        files = {}
        for folder, _, names in os.walk(self.store):
            for name in names:
                with contextlib.suppress(OSError):
                    files[Path(folder, name)] = os.stat(os.path.join(folder, name))
        return files

    def size_bytes(self) -> int:
        return sum(status.st_size for status in self._files().values())

    def usage(self) -> CacheSize:
        entries = self.all_entries()
        units = {entry.receipt.unit or entry.path for entry in entries}
        return CacheSize(len(units), sum(len(entry.receipt.members) for entry in entries), self.size_bytes())

    def keep_within(self, limit_bytes: int) -> None:
        with contextlib.suppress(OSError):
            if not self.readonly and self.size_bytes() > limit_bytes:
                self.prune(limit_bytes)

    def prune(self, limit_bytes: int) -> int:
        """Remove the least recently used objects and steps until the rest fit, and what dead builds left.

        Returns the number of objects removed.
        """
        files = self._files()
        entries = {entry.path: entry for entry in self.all_entries() if entry.path in files}
        steps = [path for path in files if path.suffix == STEP_SUFFIX]
        wanted: set[Path] = set()
        total = removed = 0
        for used in sorted([*entries, *steps], key=lambda path: -files[path].st_mtime):
            parts = [used]
            if entry := entries.get(used):
                parts = [entry.object, used, entry.log, self.input_sets.folder / f"{entry.receipt.inputs}.json"]
            own = [path for path in parts if path not in wanted]
            total += sum(files[path].st_size for path in own if path in files)
            if total <= limit_bytes:
                wanted.update(own)
                continue
            removed += bool(entry)
            for path in own:
                path.unlink(missing_ok=True)
        for path, status in files.items():
            # A young stray file may be another build's entry in the making.
            stray = path.suffix in (".o", ".log", ".json", PARTIAL_SUFFIX) and path not in wanted
            if stray and (time.time() - status.st_mtime > ABANDONED_SECONDS or not limit_bytes):
                path.unlink(missing_ok=True)
        return removed


@functools.cache
def open_cache(folder: Path, readonly: bool) -> Cache:
    """One for a process, so that each set of inputs is read once."""
    return Cache(folder, readonly)

"""Receipts on disk, and the sets of files that they name."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from kernelkiln.base.files import digest, read_state, write_atomic, write_state
from kernelkiln.base.pacing import Pace
from kernelkiln.model.receipt import Receipt, Stored
from kernelkiln.store.inputs import Inputs

INPUTS_FORMAT = 1
LISTING_SHARE = 0.005
FEW_RECEIPTS = 100
MOST_SETS_IN_MEMORY = 128
Member = tuple[str, str]
"""An item's name and key."""


def read_log(stored: Stored) -> str:
    try:
        return stored.log.read_text(errors="surrogateescape")
    except OSError:
        return ""


def write_receipt(stored: Stored, log: str) -> None:
    write_atomic(stored.log, log)
    write_atomic(stored.path, msgspec.json.encode(stored.receipt))


def remove_stored(stored: Stored) -> None:
    for path in (stored.object, stored.path, stored.log):
        path.unlink(missing_ok=True)


def is_untouched(stored: Stored) -> bool:
    """Whether its object is the one that the receipt was written for."""
    try:
        status = os.stat(str(stored.path).removesuffix("json") + "o")
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (stored.receipt.size_bytes, stored.receipt.mtime_ns)


_DECODER = msgspec.json.Decoder(Receipt)


def _receipt_names(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(".json")]
    except OSError:
        return []


def _read_named(folder: Path, names: Iterable[str]) -> list[Stored]:
    found = []
    for name in sorted(names):
        path = folder / name
        try:
            found.append(Stored(_DECODER.decode(path.read_bytes()), path))
        except (OSError, ValueError, msgspec.DecodeError):
            continue
    return found


def read_receipts(folder: Path) -> list[Stored]:
    """Those that are whole and of a known format."""
    return _read_named(folder, _receipt_names(folder))


class ReceiptIndex:
    """A folder's receipts by their members, so that asking for one costs the same however many there are.

    What other processes add to a large folder shows a little later.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._listing = folder, Pace(LISTING_SHARE)
        self._known: set[str] = set()
        self._names: dict[Member, list[str]] = {}

    def add(self, entry: Stored) -> None:
        for member in entry.receipt.members.items():
            self._names.setdefault(member, []).append(entry.path.name)
        self._known.add(entry.path.name)

    def entries(self, members: Iterable[Member], lists_anew: bool = False) -> list[Stored]:
        new: list[Stored] = []
        if lists_anew or self._listing.is_due or len(self._known) < FEW_RECEIPTS:
            with self._listing.doing():
                names = [name for name in _receipt_names(self._folder) if name not in self._known]
            for entry in (new := _read_named(self._folder, names)):
                self.add(entry)
        wanted = {name for member in members for name in self._names.get(member, ())}
        fresh = [entry for entry in new if entry.path.name in wanted]
        # The others may have been pruned or written again since.
        others = _read_named(self._folder, wanted - {entry.path.name for entry in fresh})
        return sorted([*fresh, *others], key=lambda entry: entry.path.name)


def inputs_identity(inputs: Inputs) -> str:
    return digest(sorted(inputs.items()))


class InputSets:
    """The sets of files that compiles read. Many read the same hundreds, so each set is stored once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[str, Inputs] = {}

    def get(self, identity: str) -> Inputs | None:
        with contextlib.suppress(KeyError):
            return self._read[identity]
        files = read_state(self.folder / f"{identity}.json", INPUTS_FORMAT).get("files")
        if not isinstance(files, dict) or inputs_identity(files) != identity:
            return None
        self._remember(identity, files)
        return files

    def _remember(self, identity: str, inputs: Inputs) -> None:
        if len(self._read) >= MOST_SETS_IN_MEMORY:
            self._read = {}
        self._read[identity] = inputs

    def put(self, inputs: Inputs) -> str:
        known = (identity for identity, files in list(self._read.items()) if files is inputs)
        identity = next(known, None) or inputs_identity(inputs)
        path = self.folder / f"{identity}.json"
        if self.get(identity) is None or not path.exists():
            write_state(path, INPUTS_FORMAT, files=inputs)
        self._remember(identity, inputs)
        return identity

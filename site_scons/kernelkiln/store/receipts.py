"""Receipts on disk, and the sets of files that they name."""

import os
from pathlib import Path

import msgspec

from kernelkiln.base.files import digest, read_state, write_atomic, write_state
from kernelkiln.model.receipt import Receipt, Stored
from kernelkiln.store.inputs import Inputs

INPUTS_FORMAT = 1


def read_log(stored: Stored) -> str:
    try:
        return stored.log.read_text(errors="replace")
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


def read_receipts(folder: Path) -> list[Stored]:
    """Those that are whole and of a known format."""
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(".json"))
    except OSError:
        return []
    found = []
    for name in names:
        path = folder / name
        try:
            found.append(Stored(_DECODER.decode(path.read_bytes()), path))
        except (OSError, ValueError, msgspec.DecodeError):
            continue
    return found


def inputs_identity(inputs: Inputs) -> str:
    return digest(sorted(inputs.items()))


class InputSets:
    """The sets of files that compiles read. Many read the same hundreds, so each set is stored once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[str, Inputs | None] = {}

    def get(self, identity: str) -> Inputs | None:
        if identity not in self._read:
            files = read_state(self.folder / f"{identity}.json", INPUTS_FORMAT).get("files")
            self._read[identity] = files if isinstance(files, dict) and inputs_identity(files) == identity else None
        return self._read[identity]

    def put(self, inputs: Inputs) -> str:
        known = (identity for identity, files in list(self._read.items()) if files is inputs)
        identity = next(known, None) or inputs_identity(inputs)
        path = self.folder / f"{identity}.json"
        if self.get(identity) is None or not path.exists():
            write_state(path, INPUTS_FORMAT, files=inputs)
        self._read[identity] = inputs
        return identity

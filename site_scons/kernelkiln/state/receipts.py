"""Receipts on disk."""

import contextlib
import os
from pathlib import Path

import msgspec

from kernelkiln.base.files import write_atomic
from kernelkiln.model.receipt import Receipt, Stored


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


def read_receipts(folder: Path) -> list[Stored]:
    """Those that are whole and of a known format."""
    found = []
    with contextlib.suppress(OSError):
        for path in (folder / name for name in sorted(os.listdir(folder)) if name.endswith(".json")):
            with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                found.append(Stored(_DECODER.decode(path.read_bytes()), path))
    return found

"""Receipts on disk."""

import contextlib
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from kernelkiln.base.files import stamp, write_atomic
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


class _Index(msgspec.Struct):
    """All the receipts of a folder by their files' names, as they were when the folder had this `stamp`."""

    stamp: list[int]
    receipts: dict[str, Receipt]


class _Stamp(msgspec.Struct):
    stamp: list[int]


_DECODER = msgspec.json.Decoder(Receipt)
_Head = TypeVar("_Head", _Index, _Stamp)


def _read_each(folder: Path) -> dict[str, Receipt]:
    found = {}
    with contextlib.suppress(OSError):
        for name in sorted(name for name in os.listdir(folder) if name.endswith(".json")):
            with (
                contextlib.suppress(OSError, ValueError, msgspec.DecodeError),
                open(f"{folder}/{name}", "rb", 0) as file,
            ):
                found[name] = _DECODER.decode(file.read())
    return found


def _read_index(folder: Path, index: Path, kind: type[_Head]) -> _Head | None:
    """None unless it is current. Receipts come and go by renaming and unlinking, which both change the folder's stamp.

    That stamp has moved for certain only if the index was written in a later tick of the file system's clock.
    """
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        found, now = msgspec.json.decode(index.read_bytes(), type=kind), stamp(folder)
        if now and found.stamp == now and index.stat().st_mtime_ns > now[0]:
            return found
    return None


def read_receipts(folder: Path, index: Path | None = None) -> list[Stored]:
    """Those that are whole and of a known format. A current `index` saves opening each."""
    indexed = _read_index(folder, index, _Index) if index else None
    receipts = indexed.receipts if indexed else _read_each(folder)
    return [Stored(receipt, folder / name) for name, receipt in receipts.items()]


def update_index(folder: Path, index: Path, has_written: bool) -> None:
    """The caller holds the build folder's lock, and knows whether it `has_written` receipts."""
    if (has_written or not _read_index(folder, index, _Stamp)) and (before := stamp(folder)):
        # The build does not need it, so a full disk is no error here.
        with contextlib.suppress(OSError, ValueError):
            write_atomic(index, msgspec.json.encode(_Index(before, _read_each(folder))))

"""Reading files as people save them, and writing files so that no reader sees half of one."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import show_size

PARTIAL_SUFFIX = ".partial"


def decode(data: bytes) -> str:
    """The text of a file as people save it: UTF-8, UTF-16 or Windows-1252, with any line ends."""
    from ftfy import guess_bytes

    try:
        text, _ = guess_bytes(data)
    except UnicodeDecodeError:
        raise KilnError("it is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit_bytes: int) -> str:
    """The text, whatever its byte order mark and line ends."""
    try:
        if path.stat().st_size > limit_bytes:
            raise KilnError(f"{path} is larger than the limit of {show_size(limit_bytes)}; split it")
        with path.open("rb") as stream:
            # A read takes memory for all that it asks for, and a pipe or a device has no size to ask for.
            return decode(stream.read(path.stat().st_size or limit_bytes))
    except OSError as error:
        raise KilnError(f"cannot read {path}: {error.strerror}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name beside `path`, which replaces it if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, data: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data.encode(errors="surrogateescape") if isinstance(data, str) else data)


def link_atomic(path: Path, target: str | Path) -> None:
    with replacing(path) as partial:
        partial.symlink_to(target)


def holds(path: Path, text: str) -> bool:
    try:
        return path.read_bytes() == text.encode(errors="surrogateescape")
    except OSError:
        return False


def write_if_changed(path: Path, text: str) -> None:
    if not holds(path, text):
        write_atomic(path, text)


def read_state(path: Path, version: int) -> dict[str, Any]:
    """A JSON file that can be made again: one that is missing, damaged or of another format reads as empty."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return data if isinstance(data, dict) and data.get("format") == version else {}


def write_state(path: Path, version: int, **fields: object) -> None:
    write_atomic(path, json.dumps({"format": version, **fields}, separators=(",", ":")))


def digest(*parts: object) -> str:
    """A short hash of strings, numbers and nested tuples or lists of them."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def file_digest(path: str | Path) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as stream:
        while block := stream.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()


def stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]


def stamp(path: str | Path) -> list[int] | None:
    """What changes whenever the file does, even if its modification time is put back. None if it is missing."""
    try:
        return stamp_of(os.stat(path))
    except (OSError, ValueError):
        return None


def mtime_ns(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None

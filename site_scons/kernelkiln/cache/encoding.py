"""An entry of the store as bytes: named parts, compressed, behind a checksum. It is the same here and remotely."""

import hashlib
import json
import zlib
from collections.abc import Mapping

_MAGIC = b"kernelkiln parcel 1\n"
_BODY_START = len(_MAGIC) + hashlib.sha256().digest_size
# An entry that is no blob only lists things.
MOST_ENTRY_BYTES, MOST_LIST_BYTES = 4 * 2**30, 64 * 2**20
_MOST_HEADER_BYTES = 1024
Parts = Mapping[str, bytes]


def _head(key: str, body: bytes | memoryview) -> bytes:
    """It covers the key, so an entry that lies under another one counts as damaged."""
    checksum = hashlib.sha256(key.encode())
    checksum.update(body)
    return _MAGIC + checksum.digest()


def pack(key: str, parts: Parts) -> bytes:
    sizes = json.dumps({name: len(part) for name, part in parts.items()})
    body = zlib.compress(b"".join([sizes.encode(), b"\n", *parts.values()]), level=1)
    return _head(key, body) + body


def is_sound(key: str, data: bytes) -> bool:
    return data[:_BODY_START] == _head(key, memoryview(data)[_BODY_START:])


def starts_as_entry(data: bytes) -> bool:
    return data.startswith(_MAGIC)


def _parts_in(body: memoryview, most_bytes: int) -> Parts | None:
    """Nothing is unpacked past the sizes that its first line states."""
    stream = zlib.decompressobj()
    header, _, contents = stream.decompress(body, _MOST_HEADER_BYTES).partition(b"\n")
    sizes = json.loads(header)
    stated_bytes = sum(sizes.values())
    if not len(contents) <= stated_bytes <= most_bytes:
        return None
    contents += stream.decompress(stream.unconsumed_tail, stated_bytes - len(contents) + 1)
    if len(contents) != stated_bytes or not stream.eof:
        return None
    parts, start = {}, 0
    for name, size in sizes.items():
        parts[name], start = contents[start : start + size], start + size
    return parts


def unpack(key: str, data: bytes, most_bytes: int = MOST_LIST_BYTES) -> Parts | None:
    """None if it is damaged, or states more than `most_bytes`."""
    try:
        return _parts_in(memoryview(data)[_BODY_START:], most_bytes) if is_sound(key, data) else None
    except (zlib.error, ValueError, TypeError, AttributeError):
        return None

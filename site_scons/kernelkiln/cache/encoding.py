"""An entry of the store as bytes: named parts, compressed, behind a checksum. It is the same here and remotely."""

import hashlib
import json
import zlib
from collections.abc import Mapping

_MAGIC = b"kernelkiln parcel 1\n"
_BODY_START = len(_MAGIC) + hashlib.sha256().digest_size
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


def unpack(key: str, data: bytes) -> Parts | None:
    """None if it is damaged."""
    if not is_sound(key, data):
        return None
    sizes, _, contents = zlib.decompress(memoryview(data)[_BODY_START:]).partition(b"\n")
    parts, start = {}, 0
    for name, size in json.loads(sizes).items():
        parts[name], start = contents[start : start + size], start + size
    return parts

"""The records that lazy objects carry, and that their runtime exchanges with kernelkiln. See native/lazy_records.h.

Each says what it is and how long, so they are found in any file that holds them: an object, an archive or a library.
"""

import enum
import functools
import json
import mmap
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.cache.action_cache import key_of
from kernelkiln.model.lazy import FORMAT, DevicePass, Laziness, LazyFile

MAGIC = b"\x89kiln\r\n\x1a"
HEADER = struct.Struct("<8sII16s")
ALIGNMENT = 8
_MODULE_KEY = struct.Struct("<QII")
# A text is cut where it enters or leaves a file: at about one such place in so many, and around each large file.
PLACES_PER_CHUNK, LARGE_FILE_BYTES = 16, 2**15
_FILE_CHANGE = re.compile(rb'(?=\n# 1 "[^\n]*" [12][ \n])')
_COMPRESSION_LEVEL = 4


class Kind(enum.IntEnum):
    """The numbers are stored."""

    END = 0
    FILE = 1
    CHUNK = 2
    # The offsets of a file's chunks, each from where it stands.
    CHUNK_OFFSETS = 3
    # For each compute capability, the number of the pass whose code runs on it.
    PASS_BY_GPU = 4
    # The file's name, as the inside of a JSON string.
    NAME = 5
    # Where kernelkiln and nvcc lay when the object was built.
    PROGRAM = 6
    NVCC = 7
    MODULE = 8
    WANTED_KERNEL = 9
    WANTED_PASSES = 10


class Record(NamedTuple):
    """`key` has 16 bytes."""

    kind: int
    data: bytes = b""
    key: bytes = b""

    def encode(self) -> bytes:
        """With at least one zero behind it, so that a text is a C string."""
        padding = bytes(ALIGNMENT - len(self.data) % ALIGNMENT)
        return HEADER.pack(MAGIC, self.kind, len(self.data), self.key) + self.data + padding


def records_in(data: bytes | mmap.mmap) -> Iterator[Record]:
    place = 0
    while 0 <= (place := data.find(MAGIC, place)) <= len(data) - HEADER.size:
        _, kind, size, key = HEADER.unpack_from(data, place)
        start = place + HEADER.size
        is_whole = kind <= max(Kind) and data[start + size : start + size + 1] == b"\0"
        yield from [Record(kind, data[start : start + size], key)] if is_whole else []
        place = start + size if is_whole else place + 1


def _packed(kind: Kind, data: bytes) -> Record:
    return Record(kind, zlib.compress(data, _COMPRESSION_LEVEL), bytes.fromhex(key_of(data)))


def _unpacked(record: Record | None) -> bytes:
    try:
        if record and key_of(data := zlib.decompress(record.data)) == record.key.hex():
            return data
    except zlib.error:
        pass
    raise KilnError("the text of its kernels is damaged; build or install it again")


def chunks_of(text: bytes) -> list[bytes]:
    """Where it is cut depends only on the text nearby, so files that share headers share chunks."""
    chunks: list[list[bytes]] = [[]]
    for piece in _FILE_CHANGE.split(text):
        is_at_large_file = max(map(len, [piece, *chunks[-1][-1:]])) >= LARGE_FILE_BYTES
        if chunks[-1] and (is_at_large_file or not zlib.crc32(piece[:256]) % PLACES_PER_CHUNK):
            chunks.append([])
        chunks[-1].append(piece)
    return list(map(b"".join, chunks))


@functools.cache
def chunk_record(chunk: bytes) -> Record:
    """The members of a unit have most chunks in common."""
    return _packed(Kind.CHUNK, chunk)


def file_record(file: LazyFile) -> Record:
    return _packed(Kind.FILE, json.dumps({"format": FORMAT, **file._asdict()}).encode())


def hash_of_name(name: str) -> int:
    """64-bit FNV-1a."""
    value = 14695981039346656037
    for byte in name.encode("latin-1"):
        value = (value ^ byte) * 1099511628211 % 2**64
    return value


class Payload(NamedTuple):
    """One lazy file, with the `chunks` of its texts. `key` identifies it, and `nvcc` is the one that built it."""

    key: str
    file: LazyFile
    chunks: Mapping[str, Record]
    nvcc: str = ""

    def text_of(self, device_pass: DevicePass) -> str:
        return b"".join(_unpacked(self.chunks.get(key)) for key in device_pass.chunks).decode("latin-1")


class Module(NamedTuple):
    """The fatbin of one kernel or of a whole file, for one pass of the file with that key."""

    file_key: str
    pass_number: int
    kernel: str
    fatbin: bytes

    @property
    def name(self) -> str:
        """That of its file in the cache."""
        return f"{self.file_key}-{hash_of_name(self.kernel):016x}-{self.pass_number}"

    def encode(self) -> bytes:
        checksum = zlib.crc32(self.fatbin, zlib.crc32(bytes.fromhex(self.file_key)))
        key = _MODULE_KEY.pack(hash_of_name(self.kernel), self.pass_number, checksum)
        return Record(Kind.MODULE, self.fatbin, key).encode()


def _file_in(record: Record) -> LazyFile:
    fields = json.loads(_unpacked(record))
    if fields["format"] != FORMAT:
        raise KilnError(f"its kernels are in format {fields['format']}; upgrade kernelkiln to compile them")
    passes = [DevicePass(*each) for each in fields["passes"]]
    return LazyFile(fields["name"], fields["module_id"], Laziness(*fields["laziness"]), passes)


def payloads_of(records: Iterable[Record]) -> list[Payload]:
    chunks: dict[str, Record] = {}
    payloads: list[Payload] = []
    for record in records:
        if record.kind == Kind.CHUNK:
            chunks[record.key.hex()] = record
        elif record.kind == Kind.FILE:
            payloads.append(Payload(record.key.hex(), _file_in(record), chunks))
        elif record.kind == Kind.NVCC and payloads:
            payloads[-1] = payloads[-1]._replace(nvcc=record.data.decode(errors="surrogateescape"))
    return payloads

"""The cubins and PTX texts in a fatbin."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"\x50\xed\x55\xba"
_HEADER = struct.Struct("<4sHHQ")
_IMAGE = struct.Struct("<H2xIQI8xI8xQ8xQ")
_KINDS = {1: "PTX", 2: "cubins", 8: "code for link-time optimisation"}
_LZ4, _ZSTANDARD, _SUFFIX_A, _SUFFIX_F = 0x2000, 0x8000, 0x100000, 0x200000


class Image(NamedTuple):
    """One, as it is stored. `size_bytes` includes its header."""

    kind: str
    arch: str
    size_bytes: int
    stored: bytes
    flags: int
    unpacked_bytes: int

    @property
    def is_cubin(self) -> bool:
        return self.kind == _KINDS[2]

    @property
    def is_ptx(self) -> bool:
        return self.kind == _KINDS[1]

    def unpacked(self) -> bytes:
        """Raises `ValueError` if it is damaged."""
        if not self.flags & (_LZ4 | _ZSTANDARD):
            return self.stored
        import cramjam

        try:
            if self.flags & _LZ4:
                return bytes(cramjam.lz4.decompress_block(self.stored, output_len=self.unpacked_bytes))
            return bytes(cramjam.zstd.decompress(self.stored))
        except cramjam.DecompressionError as error:
            raise ValueError(str(error)) from None


def images_in(section: bytes) -> Iterator[Image]:
    """A section that was linked has several fatbins, with zeros between."""
    place = 0
    while (place := section.find(MAGIC, place)) >= 0:
        _, _, header_bytes, size = _HEADER.unpack_from(section, place)
        place, end = place + max(header_bytes, _HEADER.size), place + header_bytes + size
        while place < end:
            kind, header_bytes, size, packed_bytes, number, flags, unpacked = _IMAGE.unpack_from(section, place)
            start, place = place + header_bytes, place + max(header_bytes, _IMAGE.size) + size
            arch = f"sm_{number}" + ("a" if flags & _SUFFIX_A else "f" if flags & _SUFFIX_F else "")
            stored = section[start : start + (packed_bytes if flags & (_LZ4 | _ZSTANDARD) else size)]
            yield Image(_KINDS.get(kind, "other device code"), arch, header_bytes + size, stored, flags, unpacked)

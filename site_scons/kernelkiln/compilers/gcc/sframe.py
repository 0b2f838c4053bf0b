"""An object's `.sframe`, in versions 1 and 2: a header, a descriptor for each function, and then all their rows."""

import struct
from collections.abc import Collection

from kernelkiln.compilers.gcc.objects import ObjectFile, Relocation, UnknownObject

SECTION = ".sframe"
# The version, and the length of an auxiliary header that follows this one.
_START = struct.Struct("<2xB4xB")
# The numbers of descriptors and of rows, the rows' length, and the offsets of both behind the headers.
_COUNTS = struct.Struct("<5I")
# In a descriptor, behind the function's address and size: the offset of its first row, and their number.
_ROWS, _ROWS_AT = struct.Struct("<II"), 8
_DESCRIPTOR_BYTES = {1: 17, 2: 20}


def check_version(data: bytes) -> None:
    if (version := _START.unpack_from(data)[0]) not in _DESCRIPTOR_BYTES:
        raise UnknownObject(f"the assembler writes {SECTION} in version {version}")


def part_for(file: ObjectFile, section: int, functions: Collection[int]) -> tuple[bytes, list[Relocation]]:
    """The section's bytes and relocations for the code in these sections alone."""
    data = file.sections[section].data
    version, auxiliary_bytes = _START.unpack_from(data)
    _, _, row_bytes, _, rows_offset = _COUNTS.unpack_from(data, _START.size)
    header_bytes, size = _START.size + _COUNTS.size + auxiliary_bytes, _DESCRIPTOR_BYTES[version]
    # Each descriptor starts with its function's address, which is its only relocation.
    described = sorted(file.relocations.get(section, ()))
    starts = [_ROWS.unpack_from(data, at + _ROWS_AT)[0] for at, *_ in described]
    all_rows = data[header_bytes + rows_offset :]
    descriptors, rows, row_count, relocations = bytearray(), bytearray(), 0, list[Relocation]()
    for (at, kind, to, addend), start, end in zip(described, starts, [*starts[1:], row_bytes], strict=False):
        if file.symbols[to].section in functions:
            descriptor, count = bytearray(data[at : at + size]), _ROWS.unpack_from(data, at + _ROWS_AT)[1]
            _ROWS.pack_into(descriptor, _ROWS_AT, len(rows), count)
            relocations.append((header_bytes + len(descriptors), kind, to, addend))
            descriptors += descriptor
            rows += all_rows[start:end]
            row_count += count
    header = bytearray(data[:header_bytes])
    _COUNTS.pack_into(header, _START.size, len(relocations), row_count, len(rows), 0, len(descriptors))
    return bytes(header + descriptors + rows), relocations

"""An object's `.eh_frame`, which has a record for each function and some that those have in common."""

import bisect
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernelkiln.compilers.gcc.objects import ObjectFile, Relocation

SECTION = ".eh_frame"


class Record(NamedTuple):
    """`common` is where the record starts that it builds on, and `function` its code's section, if it has those."""

    start: int
    end: int
    relocations: Sequence[Relocation]
    common: int | None
    function: int


def read_records(file: ObjectFile, section: int) -> list[Record]:
    data, relocations = file.sections[section].data, sorted(file.relocations.get(section, ()))
    records, start = [], 0
    while start + 8 <= len(data):
        length, distance = struct.unpack_from("<II", data, start)
        end = start + 4 + length
        own = relocations[bisect.bisect_left(relocations, (start,)) : bisect.bisect_left(relocations, (end,))]
        common = start + 4 - distance if distance else None
        records.append(Record(start, end, own, common, file.symbols[own[0][2]].section if distance else 0))
        start = end
    return records


def records_of(records: Sequence[Record], data: bytes, functions: Collection[int]) -> tuple[bytes, list[Relocation]]:
    """The section's bytes and relocations for these functions alone."""
    needed = {record.common for record in records if record.function in functions}
    kept, relocations, moved_to = bytearray(), list[Relocation](), {}
    for record in records:
        if record.function in functions or record.start in needed:
            start = moved_to[record.start] = len(kept)
            kept += data[record.start : record.end]
            if record.common is not None:
                struct.pack_into("<I", kept, start + 4, start + 4 - moved_to[record.common])
            relocations += [(each[0] - record.start + start, *each[1:]) for each in record.relocations]
    return bytes(kept), relocations

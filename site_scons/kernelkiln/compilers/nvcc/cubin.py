"""The kernels of a cubin, with the figures that `ptxas -v` prints. That flag would change the cubin's own bytes."""

import struct
from collections.abc import Iterator

from kernelkiln.compilers.gcc.objects import FUNCTION, SYMBOL, section_headers, string_at
from kernelkiln.model.contents import Kernel

_ENTRY = 0x10
_HAS_SIZE = 4
_MAX_THREADS, _REQUIRED_THREADS = 0x05, 0x10
_FRAME_SIZE, _REGISTERS, _CUDA_VERSION, _ANNOTATIONS = 0x11, 0x2F, 0x37, 0x55
_SPILL_OR_REFILL = 1
# From this CUDA on, ptxas lists the instructions that spill.
_FIRST_WITH_ANNOTATIONS = 126
# From this architecture on, an instruction has 16 bytes. A local store has its width in bits 73 to 75.
_FIRST_WITH_KNOWN_INSTRUCTIONS = 70
_LOCAL_STORE, _STORED_BYTES = 0x187, (1, 1, 2, 2, 4, 8, 16, 16)


def _attributes(info: bytes, wanted: int) -> Iterator[bytes]:
    """Each has its form, its number, and two bytes: its value, or the size of what follows."""
    place = 0
    while place + 4 <= len(info):
        form, number, size = struct.unpack_from("<BBH", info, place)
        start, place = place + 4, place + 4 + (size if form == _HAS_SIZE else 0)
        if number == wanted and form == _HAS_SIZE:
            yield info[start:place]


def _spill_bytes(info: bytes, code: bytes, stack_bytes: int, arch_number: int) -> int | None:
    """A kernel that spills has a stack frame."""
    notes = (note for value in _attributes(info, _ANNOTATIONS) for note in struct.iter_unpack("<II", value))
    version = int.from_bytes(next(_attributes(info, _CUDA_VERSION), b""), "little")
    if version < _FIRST_WITH_ANNOTATIONS or arch_number < _FIRST_WITH_KNOWN_INSTRUCTIONS:
        return None if stack_bytes else 0
    instructions = (int.from_bytes(code[at : at + 16], "little") for kind, at in notes if kind == _SPILL_OR_REFILL)
    return sum(_STORED_BYTES[bits >> 73 & 7] for bits in instructions if bits & 0x1FF == _LOCAL_STORE)


class Cubin:
    """One, for an architecture such as `sm_90a`."""

    def __init__(self, data: bytes, arch: str) -> None:
        _, headers, names = section_headers(data)
        self._data, self._arch = data, arch
        self._places = {string_at(names, header[0]): (header[4], header[5]) for header in headers}
        self._alignments = {string_at(names, header[0]): header[8] for header in headers}

    def _section(self, name: str) -> bytes:
        start, size = self._places.get(name, (0, 0))
        return self._data[start : start + size]

    @property
    def debug_share(self) -> float:
        """Every cubin has `.debug_frame`."""
        sizes = (size for name, (_, size) in self._places.items() if "debug" in name and "debug_frame" not in name)
        return min(sum(sizes) / len(self._data), 1)

    def shared_memory(self, kernel: str) -> tuple[int, int]:
        """Its static size, which ends where the dynamic memory starts, and its alignment."""
        name = f".nv.shared.{kernel}"
        return self._places.get(name, (0, 0))[1], self._alignments.get(name, 0)

    def thread_limits(self, kernel: str) -> list[tuple[int, ...]]:
        """The block sizes that its launch bounds allow at most, or require."""
        info = self._section(f".nv.info.{kernel}")
        return [struct.unpack("<3I", each) for n in (_MAX_THREADS, _REQUIRED_THREADS) for each in _attributes(info, n)]

    def kernels(self) -> Iterator[Kernel]:
        info, names = self._section(".nv.info"), self._section(".strtab")
        registers, frames = (
            dict(struct.unpack("<II", value) for value in _attributes(info, number))
            for number in (_REGISTERS, _FRAME_SIZE)
        )
        arch_number = int(self._arch[3:].rstrip("af"))
        for number, (name_at, kind, other, section, _, size) in enumerate(SYMBOL.iter_unpack(self._section(".symtab"))):
            if kind & 0xF == FUNCTION and other & _ENTRY and section:
                name, stack_bytes = string_at(names, name_at), frames.get(number, 0)
                own_info, code = self._section(f".nv.info.{name}"), self._section(f".text.{name}")
                spill_bytes = _spill_bytes(own_info, code, stack_bytes, arch_number)
                yield Kernel(name, self._arch, registers.get(number, 0), spill_bytes, stack_bytes, size)

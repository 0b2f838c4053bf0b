"""Reading the kernels and the sizes of an object, with no other program."""

import contextlib
import mmap
import struct
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from kernelkiln.compilers.gcc.objects import ALLOC, EXECUTE, NOBITS, UnknownObject, section_headers
from kernelkiln.compilers.nvcc import fatbin
from kernelkiln.compilers.nvcc.cubin import Cubin
from kernelkiln.compilers.nvcc.ptxas import parse_resources, serialised_kernels
from kernelkiln.compilers.nvcc.stub import FATBIN_SECTIONS
from kernelkiln.model.contents import DEVICE_DEBUG, HOST_CODE, HOST_DATA, HOST_DEBUG, TABLES, Contents, Kernel

_FATBIN_NAMES = tuple(f"{name}\0".encode() for name in FATBIN_SECTIONS)
_CUDA_MACHINE = struct.pack("<H", 190)


class _Reader:
    def __init__(self) -> None:
        self.kernels, self.sizes = list[Kernel](), Counter[str]()

    def read_cubin(self, data: bytes, arch: str, stored_bytes: int) -> None:
        cubin = Cubin(data, arch)
        debug_bytes = round(stored_bytes * cubin.debug_share)
        self.sizes.update({f"cubins for {arch}": stored_bytes - debug_bytes, DEVICE_DEBUG: debug_bytes})
        self.kernels += cubin.kernels()

    def read_fatbins(self, section: bytes) -> None:
        for image in fatbin.images_in(section):
            if image.is_cubin:
                self.read_cubin(image.unpacked(), image.arch, image.size_bytes)
            else:
                self.sizes[f"{image.kind} for {image.arch}"] += image.size_bytes

    def read_object(self, data: mmap.mmap) -> None:
        _, headers, names = section_headers(data)
        for name_at, kind, flags, _, start, size, *_ in headers[1:]:
            if not flags & ALLOC:
                self.sizes[HOST_DEBUG if names.startswith((b".debug", b".rela.debug"), name_at) else TABLES] += size
            elif flags & EXECUTE:
                self.sizes[HOST_CODE] += size
            elif names.startswith(_FATBIN_NAMES, name_at):
                self.read_fatbins(data[start : start + size])
            elif kind != NOBITS:
                self.sizes["HIP's device code" if names.startswith(b".hip_fatbin", name_at) else HOST_DATA] += size


def _with_log(kernels: list[Kernel], log: str) -> list[Kernel]:
    """What ptxas has said fills in what the cubin does not tell."""
    said = parse_resources(log) if any(kernel.spill_bytes is None for kernel in kernels) else {}
    serialised, found = serialised_kernels(log), []
    for kernel in kernels:
        spill_bytes = kernel.spill_bytes
        if spill_bytes is None and kernel.name in said:
            spill_bytes = said[kernel.name].spill_bytes
        found.append(replace(kernel, spill_bytes=spill_bytes, wgmma_serialised=kernel.name in serialised))
    return found


def read_contents(path: Path, log: str = "", arch: str = "") -> Contents:
    """Of an object, a fatbin, or a cubin for `arch`. What is of another kind or cannot be read is left out."""
    reader = _Reader()
    unreadable = (OSError, ValueError, IndexError, OverflowError, struct.error, UnknownObject)
    with contextlib.suppress(*unreadable), path.open("rb") as stream:  # noqa: SIM117
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:4] == fatbin.MAGIC:
                reader.read_fatbins(data[:])
            elif data[18:20] == _CUDA_MACHINE:
                reader.read_cubin(data[:], arch, len(data))
            else:
                reader.read_object(data)
    return Contents(_with_log(reader.kernels, log), dict(+reader.sizes))

"""Finding kernels that compiled to nothing, as Hopper code does for another architecture."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from kernelkiln.compilers.gcc.elf import kernel_sizes
from kernelkiln.toolkits.binary import Cuobjdump

# Only kernels this small are disassembled. A stub is a few instructions, or a printf and a trap.
LARGEST_STUB_BYTES = 1024
_MEANT_TO_BE_EMPTY = ("*EmptyKernel*",)
_WRITES_MEMORY = re.compile(
    r"(?:^| )(?:STG?|ATOMG?|REDG?|SUST|SUATOM|SURED|UTMA(?:STG|REDG)|UBLK(?:CP|RED)|MULTIMEM)\b"
)
_CUTLASS_EXCUSE = re.compile(
    rb"Arch conditional MMA instruction used without|Attempting to use \S+ without CUTE_ARCH_\w+"
)


def does_nothing(instructions: Sequence[str], calls_count: bool) -> bool:
    return not any(_WRITES_MEMORY.search(text) or (calls_count and "CALL" in text) for text in instructions)


def find_stubs(cubin: Path, tool: Cuobjdump, allowed: Sequence[str], relocatable: bool) -> Iterator[str]:
    """What is wrong, for each stub. In relocatable code a kernel's work may lie in a function that it calls."""
    globs = (*_MEANT_TO_BE_EMPTY, *allowed)
    sizes = {name: size for name, size in kernel_sizes(cubin).items() if not any(fnmatchcase(name, g) for g in globs)}
    small = {name for name, size in sizes.items() if size <= LARGEST_STUB_BYTES}
    listing = {}
    if 2 * len(small) > len(sizes):
        listing = tool.sass(cubin)
    else:
        for name in small:
            listing |= tool.sass(cubin, name)
    empty = [
        name
        for (_, name), bodies in listing.items()
        if (name in small or "<local>" in name) and not any(fnmatchcase(name, glob) for glob in globs)
        if any(len(body) * 16 <= LARGEST_STUB_BYTES and does_nothing(body, relocatable) for body in bodies)
    ]
    yield from (f"the kernel {name[:100]} is an empty stub" for name in empty)
    if sizes and not empty and (excuse := _CUTLASS_EXCUSE.search(cubin.read_bytes())):
        yield f"a kernel is a stub that aborts with '{excuse[0].decode()}'"

"""nvcc, as a `Compiler`."""

from collections.abc import Callable, Sequence

from kernelkiln.compilers.arguments import CXX_SUFFIXES, OPERAND, Flag, given, has
from kernelkiln.compilers.nvcc import flags


class Nvcc:
    """NVIDIA's compiler driver."""

    is_cuda = True

    def parse(self, words: Sequence[str]) -> list[Flag]:
        return flags.parse(words)

    def opened(self, parsed: Sequence[Flag], read: Callable[[str], str]) -> list[Flag]:
        return flags.with_options_files(parsed, read)

    def is_heavy(self, parsed: Sequence[Flag]) -> bool:
        return has(parsed, "-x") or any(name.endswith((".cu", *CXX_SUFFIXES)) for name in given(parsed, OPERAND))

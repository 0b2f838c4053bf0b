"""What is asked of a compiler whose commands another build tool runs."""

import os
from collections.abc import Callable, Sequence
from typing import Protocol

from kernelkiln.compilers.arguments import Flag
from kernelkiln.compilers.gcc.compiler import Gcc
from kernelkiln.compilers.nvcc.compiler import Nvcc


class Compiler(Protocol):
    """One family of compilers. Only `parse` sees words: all else takes its result."""

    is_cuda: bool

    def parse(self, words: Sequence[str]) -> list[Flag]: ...

    def opened(self, parsed: Sequence[Flag], read: Callable[[str], str]) -> list[Flag]:
        """The arguments, with what each response file holds in its place."""

    def is_heavy(self, parsed: Sequence[Flag]) -> bool:
        """Whether it compiles CUDA, HIP or C++."""


def compiler_named(program: str) -> Compiler:
    return Nvcc() if os.path.basename(program) == "nvcc" else Gcc()

"""g++ and clang, as a `Compiler`."""

import shlex
from collections.abc import Callable, Sequence

from kernelkiln.compilers.arguments import CXX_SUFFIXES, GPU_SUFFIXES, OPERAND, Flag, given, words_of
from kernelkiln.compilers.gcc.flags import parse_host

_HEAVY_SUFFIXES = (*CXX_SUFFIXES, *GPU_SUFFIXES, ".cppm", ".ixx")


class Gcc:
    """The host compiler."""

    is_cuda = False

    def parse(self, words: Sequence[str]) -> list[Flag]:
        return parse_host(words)

    def opened(self, parsed: Sequence[Flag], read: Callable[[str], str]) -> list[Flag]:
        if not any(name.startswith("@") for name in given(parsed, OPERAND)):
            return list(parsed)
        texts = (shlex.split(read(word[1:])) if word.startswith("@") else [word] for word in words_of(parsed))
        return parse_host(word for words in texts for word in words)

    def is_heavy(self, parsed: Sequence[Flag]) -> bool:
        is_named = any(name.endswith(_HEAVY_SUFFIXES) for name in given(parsed, OPERAND))
        return is_named or any(language.startswith(("c++", "cuda", "hip")) for language in given(parsed, "-x"))

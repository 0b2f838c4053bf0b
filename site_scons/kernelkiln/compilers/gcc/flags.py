"""As much of the grammar of gcc and clang as telling their words apart takes."""

from collections.abc import Iterable, Sequence

from kernelkiln.compilers.arguments import OPERAND, Flag

_HOST_JOINED = ("-isystem", "-iquote", "-idirafter", "-I", "-D", "-U", "-L", "-l", "-x", "-MF", "-MT", "-MQ", "-o")
_HOST_SEPARATE = (
    *(*_HOST_JOINED, "-include", "-imacros", "-isysroot", "--sysroot", "--param", "-target", "-B", "-z", "-u"),
    *("-Xlinker", "-Xclang", "-Xpreprocessor", "-Xassembler", "-mllvm", "-Xcuda-ptxas", "-Xcuda-fatbinary"),
)

FOLDER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")
FORCED_INCLUDE_FLAGS = ("-include", "-imacros")


def parse_host(words: Iterable[str]) -> list[Flag]:
    """The arguments of gcc or clang."""
    flags, rest = [], iter(words)
    for word in rest:
        if not word.startswith("-") or word == "-":
            flags.append(Flag(OPERAND, word, (word,)))
        elif word in _HOST_SEPARATE:
            value = next(rest, "")
            flags.append(Flag(word, value, (word, value)))
        elif name := next((name for name in _HOST_JOINED if word.startswith(name)), None):
            flags.append(Flag(name, word[len(name) :], (word,)))
        else:
            flags.append(Flag(word, None, (word,)))
    return flags


def forced_includes(host_words: Sequence[str]) -> list[str]:
    return [flag.value for flag in parse_host(host_words) if flag.name in FORCED_INCLUDE_FLAGS and flag.value]

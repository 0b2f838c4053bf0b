"""As much of the grammar of gcc and clang as telling their words apart takes."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from kernelkiln.compilers.arguments import OPERAND, Flag, given, words_of
from kernelkiln.model.path_use import PrefixMap

_HOST_JOINED = ("-isystem", "-iquote", "-idirafter", "-I", "-D", "-U", "-L", "-l", "-x", "-MF", "-MT", "-MQ", "-o")
_HOST_SEPARATE = (
    *(*_HOST_JOINED, "-include", "-imacros", "-isysroot", "--sysroot", "--param", "-target", "-B", "-z", "-u"),
    *("-Xlinker", "-Xclang", "-Xpreprocessor", "-Xassembler", "-mllvm", "-Xcuda-ptxas", "-Xcuda-fatbinary"),
)

FOLDER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")
FORCED_INCLUDE_FLAGS = ("-include", "-imacros")
FOLDER_LIST_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH")
# It has the value of TERM where a compiler's messages go to a terminal. See native/observe.c.
TERMINAL_VARIABLE = "KERNELKILN_TERMINAL"
# The values of these only say where files are. Any other flag's value may be code, as a macro's is.
_PATH_FLAGS = (*FOLDER_FLAGS, *FORCED_INCLUDE_FLAGS, "-isysroot", "--sysroot", "-L", "-B")
_WITH_JOINED_PATH = re.compile(
    r"(-B|-include|--sysroot=|-specs=|--gcc-toolchain=|--gcc-install-dir=|--[\w-]+-path=|-f\w+-prefix-map=)([^=]+)(.*)"
)
_PREFIX_MAP = re.compile(r"-f(file|macro|debug)-prefix-map=([^=]*)=(.*)")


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


def with_at_files(parsed: Sequence[Flag], read: Callable[[str], str]) -> list[Flag]:
    """The arguments, with what each `@FILE` holds in its place."""
    if not any(name.startswith("@") for name in given(parsed, OPERAND)):
        return list(parsed)
    texts = (shlex.split(read(word[1:])) if word.startswith("@") else [word] for word in words_of(parsed))
    return parse_host(word for words in texts for word in words)


def forced_includes(parsed: Iterable[Flag]) -> list[str]:
    return [flag.value for flag in parsed if flag.name in FORCED_INCLUDE_FLAGS and flag.value]


def with_host_paths(parsed: Iterable[Flag], change: Callable[[str], str]) -> list[str]:
    """Each flag as one text, with the paths changed that only say where a file is."""

    def changed(flag: Flag) -> str:
        if flag.name in _PATH_FLAGS and flag.value:
            return " ".join([*flag.words[:-1], flag.words[-1].removesuffix(flag.value) + change(flag.value)])
        found = _WITH_JOINED_PATH.fullmatch(flag.name)
        return found[1] + change(found[2]) + found[3] if found else shlex.join(flag.words)

    return list(map(changed, parsed))


def prefix_maps(parsed: Iterable[Flag]) -> list[PrefixMap]:
    found = filter(None, (_PREFIX_MAP.fullmatch(flag.name) for flag in parsed))
    return [PrefixMap(each[2], each[3], ["macro", "debug"] if each[1] == "file" else [each[1]]) for each in found]


def has_debug_information(parsed: Sequence[Flag]) -> bool:
    """Or counters of coverage. Both name the folder that the file was compiled in."""
    levels = [flag.name for flag in parsed if re.match(r"-g(?!no-)|--coverage|-fprofile-|-ftest-cov", flag.name)]
    return levels[-1:] not in ([], ["-g0"])


def names_this_machine(parsed: Iterable[Flag]) -> bool:
    """Whether a flag such as `-march=native` makes the result depend on the processor."""
    return any(re.search(r"(?:^|=)native\b", word) for flag in parsed for word in flag.words)

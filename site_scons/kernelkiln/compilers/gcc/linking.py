"""What linkers read, and what they looked for."""

import os
import re
from collections.abc import Sequence

from kernelkiln.compilers.arguments import OPERAND, words_of
from kernelkiln.compilers.gcc.flags import parse_host


def response_file(words: Sequence[str]) -> str:
    return "".join(re.sub(r"""([\\'"\s])""", r"\\\1", word) + "\n" for word in words)


def parse_link_depfile(text: str) -> list[str]:
    """GNU ld escapes nothing, and lld escapes as make does. Both repeat each input as a rule on a line of its own."""
    names = [line[:-1] for line in text.splitlines()[1:] if line.endswith(":")]
    return [name if os.path.exists(name) else re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in names]


def library_candidates(words: Sequence[str], more_folders: Sequence[str] = ()) -> list[str]:
    """Every file that an operand or an `-l` may stand for. One that appears changes the link."""
    parsed = parse_host(words)
    folders = [*(flag.value for flag in parsed if flag.name == "-L" and flag.value), *more_folders]
    names = [flag.value for flag in parsed if flag.name == "-l" and flag.value]
    files = [file for name in names for file in ([name[1:]] if name[0] == ":" else [f"lib{name}.so", f"lib{name}.a"])]
    operands = [flag.value for flag in parsed if flag.name == OPERAND and flag.value]
    return list(dict.fromkeys([*operands, *(os.path.join(folder, file) for folder in folders for file in files)]))


def device_link_inputs(words: Sequence[str]) -> list[str]:
    """The part of a link's arguments in which nvlink may find device code."""
    parsed = parse_host(words)
    archives = [flag for flag in parsed if flag.name == OPERAND and str(flag.value).endswith((".a", ".o"))]
    searched = [
        f"{flag.name}{flag.value}" for flag in parsed if flag.name in ("-L", "-l") and str(flag.value)[0] != ":"
    ]
    return [*words_of(archives), *searched]

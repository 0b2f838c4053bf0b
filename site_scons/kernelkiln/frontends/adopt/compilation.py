"""One compile command as what a manifest can say."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import OPERAND, Flag, has
from kernelkiln.compilers.gcc.flags import FOLDER_FLAGS, FORCED_INCLUDE_FLAGS, parse_host
from kernelkiln.compilers.nvcc import flags
from kernelkiln.model.arch import Target, merge
from kernelkiln.toolkits.spelling import targets_in_flags

# kernelkiln decides these itself.
_IMPLIED = ("-c", "-o", "-fPIC", "-forward-unknown-to-host-linker", *flags.DEPFILE_FLAGS, *flags.FORWARDING_FLAGS)
_IMPLIED_FOLDER = re.compile(
    r"/torch/include|/include/python3|/cuda[-\d.]*/(?:targets/.*/)?include|/nvidia/cu\d+/include"
)
_TORCH_MACROS = re.compile(
    r"TORCH_API_INCLUDE_EXTENSION_H|_GLIBCXX_USE_CXX11_ABI|PYBIND11_(?:COMPILER_TYPE|STDLIB|BUILD_ABI)"
)
_SAME_FOR_NVCC = re.compile(r"-(?:O\d|g|w|std=c\+\+(?:11|14|17|20))")


@dataclass(frozen=True)
class Compilation:
    """How a file is compiled. Paths are relative to the project's root where they lie within it."""

    flags: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    include: tuple[str, ...] = ()
    targets: tuple[Target, ...] = ()
    rdc: bool = False
    torch: bool = False


def _for_host(words: Sequence[str]) -> list[str]:
    return [f"-Xcompiler={flags.tool_word(word)}" for word in words]


class _Reader:
    """`path` turns a path of the command into the project's, and `leave` notes what is not carried over."""

    def __init__(self, file: str, path: Callable[[str], str], leave: Callable[[str], None]) -> None:
        self.file, self.path, self.leave = file, path, leave
        self.flags: list[str] = []
        self.forwarded: list[str] = []
        self.macros: dict[str, str | None] = {}
        self.include: list[str] = []
        self.torch = False

    def folder(self, name: str, given: str) -> None:
        path = self.path(given)
        self.torch = self.torch or "/torch/include" in f"/{path}"
        if _IMPLIED_FOLDER.search(f"/{path}"):
            return
        if name == "-I":
            self.include.append(path)
        else:
            self.flags += [name, flags.quoted_path(path)] if name == "-isystem" else _for_host([name, path])

    def common(self, name: str, value: str) -> None:
        """Of several `-D` and `-U` for one macro, the last decides."""
        if name in FOLDER_FLAGS:
            self.folder(name, value)
        elif name == "-D":
            macro, equals, body = value.partition("=")
            self.macros[macro] = body if equals else "1"
        elif name == "-U":
            self.macros[value] = None
        elif name == "-include":
            self.flags += [name, flags.quoted_path(self.path(value))]
        else:
            self.flags += _for_host([name, self.path(value)])

    def language(self, language: str) -> None:
        if language != flags.language_of(self.file, ()):
            self.flags += ["-x", language]

    def is_dropped(self, flag: Flag) -> bool:
        if flag.name in _IMPLIED or (flag.name == OPERAND and self.path(str(flag.value)) == self.file):
            return True
        if flag.name != "-D" and re.search(r"[`$\n\0]", " ".join(flag.words)):
            self.leave(f"the flag {' '.join(flag.words)}, which nvcc would hand to a shell")
            return True
        return False

    def read_nvcc(self, parsed: Sequence[Flag]) -> None:
        for flag in parsed:
            if self.is_dropped(flag) or flag.name in (*flags.TARGET_FLAGS, "-rdc", "-dc", "-dw"):
                continue
            if flag.name in ("-I", "-isystem", "-D", "-U", "-include"):
                for value in flags.values([flag], flag.name):
                    self.common(flag.name, value)
            elif flag.name == "-x":
                self.language(str(flag.value))
            elif flag.name == "-ccbin":
                self.leave(f"the host compiler; add cxx={flag.value} if g++ will not do")
            elif flag.name == "-t":
                self.leave("--threads, since the pool already fills the cores")
            elif flag.name in flags.OTHER_PRODUCT_FLAGS:
                self.leave(f"{flag.name}, since a manifest makes only objects")
            elif flag.name == "-Xcompiler":
                self.read_host(flags.passed_to_host([flag]), from_nvcc=True)
            elif flag.name == OPERAND or (not flag.known and has(parsed, *flags.FORWARDING_FLAGS)):
                self.forwarded += flag.words
            else:
                self.flags += flag.words
        self.read_host(self.forwarded, from_nvcc=True)

    def read_host(self, words: Sequence[str], from_nvcc: bool = False) -> None:
        """nvcc puts what it forwards before its own flags, so that stays forwarded."""
        parsed = parse_host(words)
        # nvcc puts its own `-O` and `-g` last, so they may stand for the host's only if no other form follows.
        repeated = {prefix for prefix in ("-O", "-g", "-std") if sum(f.name.startswith(prefix) for f in parsed) > 1}
        for flag in parsed:
            if self.is_dropped(flag):
                continue
            if flag.name in (*FOLDER_FLAGS, *FORCED_INCLUDE_FLAGS) and from_nvcc:
                self.flags += _for_host([flag.name, self.path(str(flag.value))])
            elif flag.name in (*FOLDER_FLAGS, *FORCED_INCLUDE_FLAGS, "-D", "-U") and not from_nvcc:
                self.common(flag.name, str(flag.value))
            elif flag.name == "-x":
                self.language(str(flag.value))
            elif not from_nvcc and _SAME_FOR_NVCC.fullmatch(flag.name) and not flag.name.startswith(tuple(repeated)):
                self.flags.append(flag.name)
            else:
                self.flags += _for_host(flag.words)


def read_command(
    words: Sequence[str], file: str, path: Callable[[str], str], leave: Callable[[str], None]
) -> Compilation:
    reader, program = _Reader(file, path, leave), os.path.basename(words[0])
    targets: Sequence[Target] = ()
    if "nvcc" in program:
        reader.read_nvcc(flags.parse(words[1:]))
        with contextlib.suppress(KilnError):
            targets = targets_in_flags(flags.parse(words[1:]))
    else:
        if "++" in program and file.endswith(".c") and "-x" not in words:
            reader.language("c++")
        reader.read_host(words[1:])
    macros = {
        name: body for name, body in reader.macros.items() if not (reader.torch and _TORCH_MACROS.fullmatch(name))
    }
    return Compilation(
        flags=(*reader.flags, *(f"-U{name}" for name, body in macros.items() if body is None)),
        defines=tuple((name, body) for name, body in macros.items() if body is not None),
        include=tuple(dict.fromkeys(reader.include)),
        targets=merge(targets),
        rdc="nvcc" in program and flags.is_relocatable(flags.parse(words[1:])),
        torch=reader.torch,
    )

"""Reading `compile_commands.json` into what a manifest can say about each file."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import read_text
from kernelkiln.base.quantities import MIB
from kernelkiln.cuda import spelling
from kernelkiln.cuda.arch import Target, merge
from kernelkiln.manifest.sources import SUFFIXES

MAX_DATABASE_BYTES = 256 * MIB
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_ARCH = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
_INCLUDE = ("-I", "-isystem", "-iquote", "--include-path", "--system-include")
_FORCED = ("-include", "--pre-include")
_OUTPUTS = ("-o", "--output-file", "-MF", "-MT", "-MQ", "--dependency-output")
_HOST = ("-Xcompiler", "--compiler-options")
_WITH_VALUE = (
    *_ARCH,
    *_INCLUDE,
    *_FORCED,
    *_OUTPUTS,
    *_HOST,
    "-D",
    "-U",
    "-x",
    "-ccbin",
    "--compiler-bindir",
    "-t",
    "--threads",
)
# kernelkiln decides these itself.
_IMPLIED = re.compile(
    r"-c|--compile|-MM?D|-MP|--generate-dependencies-with-compile|-forward-unknown-to-host-\w+|'?-fPIC'?"
)
_HOST_ONLY = re.compile(
    r"-(?:f(?!mad|tz|orward|atbin)|m(?!axrreg|64)|W(?!error|no-deprecated-(?:gpu|decl)|reorder|ext-)|pthread|pedantic|pipe|ggdb|Os).*"
)
_TORCH_MACROS = re.compile(
    r"TORCH_API_INCLUDE_EXTENSION_H|_GLIBCXX_USE_CXX11_ABI|PYBIND11_(?:COMPILER_TYPE|STDLIB|BUILD_ABI)"
)


class _Entry(msgspec.Struct):
    directory: str
    file: str
    command: str = ""
    arguments: list[str] = []


@dataclass(frozen=True)
class Compilation:
    """How a file is compiled. Paths are relative to the project's root where they lie within it."""

    flags: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    include: tuple[str, ...] = ()
    targets: tuple[Target, ...] = ()
    rdc: bool = False
    torch: bool = False


def _options(words: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if name in _WITH_VALUE or re.fullmatch(r"-X\w+|--\w+-options", name):
            yield name, value if equals else next(rest, "")
        elif joined := re.fullmatch(r"(-[IDU]|-isystem)(.+)", word):
            yield joined[1], joined[2]
        else:
            yield word, None


class Database:
    """`left` says what was not carried over, with the files that each remark concerns."""

    def __init__(self, path: Path, root: Path) -> None:
        self._root = root
        self.files: dict[str, Compilation] = {}
        self.left: dict[str, list[str]] = {}
        try:
            entries = msgspec.json.decode(read_text(path, MAX_DATABASE_BYTES), type=list[_Entry])
        except (msgspec.DecodeError, RecursionError) as error:
            raise KilnError(
                f"{path} is not a compilation database ({error}); "
                "have CMake write one with -DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
            ) from None
        for entry in entries:
            self._add(entry, path.parent / entry.directory)
        if not self.files:
            why = "".join(f"\n  {remark}: {files[0]}" for remark, files in self.left.items())
            raise KilnError(
                f"{path} compiles no C, C++ or CUDA file that is here; run init in the tree that it was made for{why}"
            )

    def _leave(self, remark: str, file: str) -> None:
        self.left.setdefault(remark, []).append(file)

    def _path(self, folder: Path, path: str) -> str:
        full = Path(os.path.normpath(folder / path))
        return os.path.relpath(full, self._root) if full.is_relative_to(self._root) else str(full)

    def _expanded(self, words: Sequence[str], folder: Path) -> Iterator[str]:
        """CMake keeps include folders in response files."""
        rest = iter(words)
        for word in rest:
            if word.startswith("@") or word.partition("=")[0] in ("--options-file", "-optf"):
                name = word[1:] if word.startswith("@") else word.partition("=")[2] or next(rest, "")
                yield from shlex.split(read_text(folder / name, 16 * MIB))
            else:
                yield word

    def _add(self, entry: _Entry, folder: Path) -> None:
        file = self._path(folder, entry.file)
        if not file.endswith(SUFFIXES):
            return self._leave("not C, C++ or CUDA", file)
        if "\0" in file or not (self._root / file).is_file():
            return self._leave("the file is missing; if it is generated, generate it and run init again", file)
        try:
            words = list(self._expanded(entry.arguments or shlex.split(entry.command), folder))
        except (ValueError, KilnError) as error:
            return self._leave(f"its command cannot be read ({error})", file)
        while words and os.path.basename(words[0]) in _LAUNCHERS:
            self._leave(f"the launcher; add launcher={os.path.basename(words.pop(0))} if you want it", file)
        if not words:
            return self._leave("it has no command", file)
        compilation = self._read(words, folder, file)
        if self.files.setdefault(file, compilation) != compilation:
            self._leave(
                "compiled more than once with different flags; the first is kept, and axes can give the rest", file
            )
        return None

    def _read(self, words: Sequence[str], folder: Path, file: str) -> Compilation:
        by_nvcc = "nvcc" in os.path.basename(words[0])
        flags: list[str] = []
        defines: dict[str, str] = {}
        include: dict[str, None] = {}
        targets: list[Target] = []
        rdc = torch = False
        for name, value in _options(words[1:]):
            text = name if value is None else f"{name}={value}"
            if name in _OUTPUTS or _IMPLIED.fullmatch(value if name in _HOST and value else name):
                continue
            if name in _ARCH:
                with contextlib.suppress(KilnError):
                    targets += spelling.parse(f"{name} {value}").targets
            elif name == "-D":
                macro, equals, body = (value or "").partition("=")
                defines[macro] = body if equals else "1"
            elif name in _INCLUDE:
                path = self._path(folder, value or "")
                torch = torch or "/torch/include" in f"/{path}"
                if not re.search(
                    r"/torch/include|/include/python3|/cuda[-\d.]*/(?:targets/.*/)?include|/nvidia/cu\d+/include",
                    f"/{path}",
                ):
                    include[path] = None
            elif name in _FORCED:
                flags += ["-include", self._path(folder, value or "")]
            elif re.fullmatch(r"-rdc=true|--relocatable-device-code=true|-dc|--device-c", text):
                rdc = True
            elif name == "-x":
                if value == "cu" and not file.endswith(".cu"):
                    self._leave("compiled as CUDA under another suffix; include it from a .cu file", file)
            elif name in ("-ccbin", "--compiler-bindir"):
                self._leave(f"the host compiler; add cxx={value} if g++ will not do", file)
            elif name in ("-t", "--threads"):
                self._leave("--threads, since the pool already fills the cores", file)
            elif re.search(r"[`$\n\0]", text):
                self._leave(f"the flag {text}, which nvcc would hand to a shell", file)
            elif value is None and not name.startswith("-") and self._path(folder, name) == file:
                continue
            elif value is None and (_HOST_ONLY.fullmatch(name) or not (by_nvcc or re.match(r"-(?:O\d|g$|std=)", name))):
                flags.append("-Xcompiler=" + name.replace(",", "\\,"))
            else:
                flags += [name] if value is None else [name, value]
        kept = tuple(item for item in defines.items() if not (torch and _TORCH_MACROS.fullmatch(item[0])))
        return Compilation(tuple(flags), kept, tuple(include), merge(targets), rdc, torch)

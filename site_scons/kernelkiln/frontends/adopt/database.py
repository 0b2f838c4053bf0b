"""Reading compilation databases, and the record of a `kernelkiln run`, into what manifests can say."""

import json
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
from kernelkiln.compilers.arguments import OPERAND, Flag
from kernelkiln.compilers.gcc.flags import parse_host
from kernelkiln.compilers.nvcc import flags
from kernelkiln.frontends.adopt.compilation import Compilation, read_command
from kernelkiln.frontends.commands.record import Command, RunRecord
from kernelkiln.frontends.manifest.sources import SUFFIXES

MAX_DATABASE_BYTES = 256 * MIB
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_LINKED_ANYWAY = re.compile(r"cudart(?:_static)?|cudadevrt|rt|pthread|dl|m|stdc\+\+|c10.*|torch.*")
_CMAKE_TARGET = re.compile(r"CMakeFiles/([^/]+)\.dir/")
_MAIN = re.compile(rb"^\s*(?:int|auto)\s+main\s*\(", re.MULTILINE)


@dataclass(frozen=True)
class Binary:
    """What files are linked into: a library by its `name`, or a Python module by its full name, with what it links."""

    name: str = ""
    is_module: bool = False
    link: tuple[str, ...] = ()


class Database:
    """`files` has each file's compilation for each binary. `left` says what was not carried over, and from where."""

    def __init__(self, paths: Sequence[Path], root: Path) -> None:
        self._root = root
        self.files: dict[tuple[Binary, str], Compilation] = {}
        self.left: dict[str, list[str]] = {}
        self.knows_links = False
        for path in paths:
            self._read(path, named=len(paths) > 1)
        if not self.files:
            why = "".join(f"\n  {remark}: {files[0]}" for remark, files in self.left.items())
            raise KilnError(
                f"{paths[0]} compiles no C, C++ or CUDA file that is here; "
                f"run init in the tree that it was made for{why}"
            )

    def _read(self, path: Path, named: bool) -> None:
        try:
            data = msgspec.convert(json.loads(read_text(path, MAX_DATABASE_BYTES)), list[Command] | RunRecord)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise KilnError(
                f"{path} is not a compilation database ({error}); "
                "have CMake write one with -DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
            ) from None
        links = data.links if isinstance(data, RunRecord) else []
        self.knows_links = self.knows_links or bool(links)
        binaries = self._binaries(links)
        # With no other sign, each of several databases is taken for one library.
        name = path.stem if path.stem != "compile_commands" else path.resolve().parent.name
        default = Binary(name) if named else Binary()
        for entry in data.compiles if isinstance(data, RunRecord) else data:
            self._add(entry, path.parent / entry.directory, binaries, default)

    def _binaries(self, links: Sequence[Command]) -> dict[str, list[Binary | None]]:
        """What each object was linked into. None stands for a program."""
        found: dict[str, list[Binary | None]] = {}
        for link in links:
            folder = Path(link.directory)
            parsed = parse_host(self._expanded(link.arguments, folder)[1:])
            operands = [os.path.normpath(folder / str(f.value)) for f in parsed if f.name == OPERAND]
            binary = self._binary(link, parsed, operands)
            for operand in operands:
                if binary not in found.setdefault(operand, []):
                    found[operand].append(binary)
        return found

    def _binary(self, link: Command, parsed: Sequence[Flag], operands: Sequence[str]) -> Binary | None:
        output, folder = os.path.normpath(Path(link.directory, link.output)), Path(link.directory)
        if not re.search(r"\.(?:a|so)(?:\.\d+)*$", output):
            return None
        names = [str(flag.value) for flag in parsed if flag.name == "-l"]
        names += [
            m[1] for path in operands if path != output and (m := re.search(r"/lib([^/]+?)\.(?:a|so)[.\d]*$", path))
        ]
        entries = [name for name in names if not _LINKED_ANYWAY.fullmatch(name)]
        searched = (self._path(folder, str(flag.value)) for flag in parsed if flag.name == "-L")
        entries += [
            f"-L{path}" for path in searched if entries and not re.search(r"torch/lib|cuda|nvidia|/python", path)
        ]
        module = re.search(
            r"(?:/lib\.[^/]+|\.build-lib|^" + re.escape(str(self._root)) + r")/([\w/]+)\.(?:cpython-.*|abi3\.)?so$",
            output,
        )
        name = os.path.basename(output).partition(".")[0]
        if module and not (name.startswith("lib") and output.endswith(f"{name}.so")):
            return Binary(module[1].replace("/", "."), True, tuple(dict.fromkeys(entries)))
        return Binary(name.removeprefix("lib"), False, tuple(dict.fromkeys(entries)))

    def _leave(self, remark: str, file: str) -> None:
        if file not in self.left.setdefault(remark, []):
            self.left[remark].append(file)

    def _path(self, folder: Path, path: str) -> str:
        full = Path(os.path.normpath(folder / path))
        return os.path.relpath(full, self._root) if full.is_relative_to(self._root) else str(full)

    def _expanded(self, words: Sequence[str], folder: Path) -> list[str]:
        """CMake keeps include folders and objects in response files."""

        def read(name: str) -> str:
            return read_text(folder / name, 16 * MIB)

        def host_files() -> Iterator[str]:
            for word in words:
                yield from shlex.split(read(word[1:])) if word[:1] == "@" and (folder / word[1:]).exists() else [word]

        return flags.with_response_files(list(host_files()), read)

    def _add(self, entry: Command, folder: Path, binaries: dict[str, list[Binary | None]], default: Binary) -> None:
        file = self._path(folder, entry.file)
        if not file.endswith(SUFFIXES):
            return self._leave("not C, C++ or CUDA", file)
        if "\0" in file or not (self._root / file).is_file():
            return self._leave("the file is missing; if it is generated, generate it and run init again", file)
        try:
            words = self._expanded(entry.arguments or shlex.split(entry.command), folder)
        except (ValueError, KilnError) as error:
            return self._leave(f"its command cannot be read ({error})", file)
        while words and os.path.basename(words[0]) in _LAUNCHERS:
            self._leave(f"the launcher; add launcher={os.path.basename(words.pop(0))} if you want it", file)
        if not words:
            return self._leave("it has no command", file)
        compilation = read_command(words, file, lambda path: self._path(folder, path), lambda r: self._leave(r, file))
        output = entry.output or next((str(flag.value) for flag in parse_host(words) if flag.name == "-o"), "")
        target = _CMAKE_TARGET.search(output)
        library = Binary(target[1]) if target else default
        guessed = None if _MAIN.search((self._root / file).read_bytes()) else library
        for binary in binaries.get(os.path.normpath(folder / output), [guessed]):
            if binary is None:
                self._leave("part of a program; build it with Program() in the SConstruct", file)
                continue
            module = dict(compilation.defines).get("TORCH_EXTENSION_NAME") if compilation.torch else None
            if module and not binary.is_module:
                self._leave("the package of its module, which a database does not hold; write it into `module`", file)
            key = (Binary(module, True) if module and not binary.is_module else binary, file)
            if self.files.setdefault(key, compilation) != compilation:
                self._leave("compiled more than once with different flags; the first is kept", file)
        return None

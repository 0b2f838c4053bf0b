"""What one command of another build tool asks for. It is parsed once, as an `Invocation`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kernelkiln.base.files import read_text
from kernelkiln.compilers.arguments import CXX_SUFFIXES, OPERAND, Flag, given, has, words_of
from kernelkiln.compilers.gcc.host import NVCC_FLAG_VARIABLES
from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.protocol import compiler_named
from kernelkiln.engine.delivery import Depfile
from kernelkiln.engine.recipes import MAX_OPTIONS_FILE_BYTES

# CMake and autoconf try compilers out in these.
_PROBE = re.compile(r"CMakeScratch|CMakeTmp|CompilerId|\bconftest\.|meson-private")
_ONLY_PRINTS = ("-E", "-M", "-MM", "-dryrun", "-v", "-V", "-h", "-run", "-###", "--version", "--help", "-clean")
# These make the host compiler write files that are named after its output.
_WRITES_BESIDE = re.compile(
    r"-(?:gsplit-dwarf|-coverage|ftest-coverage|fprofile-|save-temps|fstack-usage|fdump-|ftime-trace|M|Wp,(?!-[DU])|Wa,-a)"
)
_NAMES_FILES = (OPERAND, "-o", "-c", *flags.DEPFILE_FLAGS)


class Invocation:
    """A compiler's or a linker's command. `program` is the file that runs, where `words[0]` is another name for it."""

    def __init__(self, cwd: str, words: Sequence[str], program: str = "") -> None:
        self.cwd, self.words = cwd, tuple(words)
        self.compiler = compiler_named(program or words[0])
        self.parsed = self.compiler.parse(words[1:])
        self._operands = given(self.parsed, OPERAND)

    @cached_property
    def opened(self) -> list[Flag]:
        """Its arguments, with response files as they are when this is first asked."""
        return self._open(self.parsed)

    def _open(self, parsed: Sequence[Flag]) -> list[Flag]:
        return self.compiler.opened(parsed, lambda name: read_text(Path(self.cwd, name), MAX_OPTIONS_FILE_BYTES))

    def with_variables(self, environ: Mapping[str, str]) -> list[Flag]:
        """All that nvcc takes for its arguments."""
        before, after = (self._open(flags.parse(environ.get(name, "").split())) for name in NVCC_FLAG_VARIABLES)
        return [*before, *self.opened, *after]

    @property
    def _is_probe(self) -> bool:
        return has(self.parsed, *_ONLY_PRINTS) or bool(_PROBE.search(" ".join([self.cwd, *self._operands])))

    @property
    def is_heavy(self) -> bool:
        """Whether it compiles CUDA or C++ from files to files, and is no probe."""
        files = (*self._operands, *given(self.parsed, "-o"))
        uses_streams = any(name == "-" or name.startswith(("/dev/", "/proc/")) for name in files)
        return not uses_streams and not self._is_probe and self.compiler.is_heavy(self.parsed)

    def source_and_output(self) -> tuple[str, str] | None:
        """A compile's source and object, or with no source what a link or `ar` writes. None for anything else."""
        operands, output = given(self.opened, OPERAND), "".join(given(self.opened, "-o")[-1:])
        if self._is_probe or has(self.opened, "-dlink"):
            return None
        if self.words[0].endswith("ar"):
            return next((("", name) for name in operands if name.endswith(".a")), None)
        if has(self.opened, "-c", "-dc", "-dw"):
            sources = [name for name in operands if name.endswith((".cu", ".c", *CXX_SUFFIXES))]
            return (sources[0], output) if len(sources) == 1 else None
        return ("", output) if output else None


@dataclass(frozen=True)
class CompileCommand:
    """An nvcc command for one object.

    `flags` are all but those that name its source, object and depfile. `meaning` is the same, with response files
    opened and the environment's flags added.
    """

    cwd: str
    source: str
    output: str
    flags: tuple[str, ...]
    meaning: tuple[Flag, ...]
    depfile: Depfile | None = None

    @property
    def object_path(self) -> str:
        return os.path.normpath(os.path.join(self.cwd, self.output))

    def for_other_file(self, source: str, output: str) -> "CompileCommand":
        return replace(self, source=source, output=output, depfile=None)


def is_plain_path(source: str) -> bool:
    """Whether it passes through the shell that nvcc hands it to."""
    return not re.search(r'["$`,\\\n]', source)


def _without_files(parsed: Sequence[Flag]) -> list[Flag]:
    kept = [flag for flag in parsed if flag.name not in (*_NAMES_FILES, "-dc", "-dw")]
    return kept + (flags.parse(["-rdc=true"]) if has(parsed, "-dc") else [])


def read_compile(invocation: Invocation, environ: Mapping[str, str]) -> CompileCommand | None:
    """None unless it is nvcc's, and understood in full."""
    if not invocation.compiler.is_cuda:
        return None
    cwd, parsed, whole = invocation.cwd, invocation.parsed, invocation.with_variables(environ)
    sources, outputs = given(parsed, OPERAND), given(parsed, "-o")
    if len(sources) != 1 or len(outputs) > 1 or not has(parsed, "-c", "-dc", "-dw"):
        return None
    if has(whole, *flags.OTHER_PRODUCT_FLAGS, *flags.SIDE_PRODUCT_FLAGS, "-MQ"):
        return None
    if [flag for flag in whole if flag.name in _NAMES_FILES] != [flag for flag in parsed if flag.name in _NAMES_FILES]:
        return None
    source, output = sources[0], outputs[0] if outputs else os.path.splitext(os.path.basename(sources[0]))[0] + ".o"
    is_cuda = (flags.last_value(whole, "-x") or os.path.splitext(source)[1][1:]) == "cu"
    if not is_cuda or not is_plain_path(source) or output.startswith("/dev/"):
        return None
    if any(map(_WRITES_BESIDE.match, flags.passed_to_host(whole))):
        return None
    depfile = None
    if has(parsed, "-MD", "-MMD"):
        name = flags.last_value(parsed, "-MF") or os.path.splitext(output)[0] + ".d"
        depfile = Depfile(Path(cwd, name), flags.last_value(parsed, "-MT") or output, has(parsed, "-MP"))
    return CompileCommand(
        cwd, source, output, tuple(words_of(_without_files(parsed))), tuple(_without_files(whole)), depfile
    )

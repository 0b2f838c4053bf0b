"""One command of another build tool, parsed once."""

import os
import re
import stat
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import CXX_SUFFIXES, GPU_SUFFIXES, OPERAND, Flag, given, has, is_stream, words_of
from kernelkiln.compilers.gcc.flags import parse_host, with_at_files
from kernelkiln.compilers.gcc.host import NVCC_FLAG_VARIABLES
from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.recipes import MAX_OPTIONS_FILE_BYTES
from kernelkiln.frontends.commands.wrappers import only_passes_on, script_text

_SOURCE_SUFFIXES = (".c", *GPU_SUFFIXES, *CXX_SUFFIXES)
_HEAVY_SUFFIXES = (*CXX_SUFFIXES, *GPU_SUFFIXES, ".cppm", ".ixx")
_PRODUCT_SUFFIXES = {"-c": ".o", "-dc": ".o", "-dw": ".o", "-fatbin": ".fatbin", "-cubin": ".cubin", "-ptx": ".ptx"}
# Other programs have such words in their names too, as clang-format and c++filt.
_DRIVER = re.compile(r"nvcc|(?:.*-)?(?:g?cc|[gc]\+\+|clang(?:\+\+)?)(?:-(?:mp-)?[\d.]+)?(?:-posix|\.\w+)?")
_COMPILES_NOTHING = ("-E", "-M", "-MM", "-dryrun", "-V", "-h", "-###", "--version", "--help", "-clean")


class NotServed(KilnError):
    """Only the compiler's own process can be trusted with a command. The text says why."""


def is_ordinary_file(path: Path) -> bool:
    """Whether we may read it. What a pipe or a descriptor holds is for the process that was given it."""
    return not is_stream(os.path.normpath(path)) and path.is_file()


def is_compiler_itself(path: str) -> bool:
    """Most scripts, and a launcher, under a compiler's name start another program, which is the one to ask."""
    real = Path(os.path.realpath(path))
    if not _DRIVER.fullmatch(real.name) or not is_ordinary_file(real) or not os.access(real, os.R_OK):
        return False
    return not script_text(str(real)) or only_passes_on(str(real))


def _is_pipe_or_device(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


class Invocation:
    """A compiler's or a linker's command. `program` is the file that runs, where `words[0]` is another name for it.

    `future_files` are response files that the build tool will write before it runs the command.
    """

    def __init__(
        self, cwd: str, words: Sequence[str], program: str = "", future_files: Mapping[str, str] | None = None
    ) -> None:
        self.cwd, self.words, self._future_files = cwd, tuple(words), future_files or {}
        self.program = program or words[0]
        self.is_nvcc = os.path.basename(self.program) == "nvcc"
        self._is_driver = bool(_DRIVER.fullmatch(os.path.basename(self.program)))
        self.parsed = (flags.parse if self.is_nvcc else parse_host)(words[1:])

    def with_words(self, words: Sequence[str]) -> "Invocation":
        return Invocation(self.cwd, words, self.program, self._future_files)

    @cached_property
    def opened(self) -> list[Flag]:
        """Its arguments, with response files as they are when this is first asked."""
        return self.open(self.parsed)

    @cached_property
    def _as_far_as_readable(self) -> list[Flag]:
        try:
            return self.opened
        except (KilnError, OSError, ValueError):
            return self.parsed

    def _read(self, name: str) -> str:
        """As the compiler reads it: a byte order mark is part of its first word."""
        path = os.path.normpath(os.path.join(self.cwd, name))
        if path in self._future_files:
            return self._future_files[path]
        file = Path(self.cwd, name)
        if not is_ordinary_file(file) or file.stat().st_size > MAX_OPTIONS_FILE_BYTES:
            raise NotServed(f"the response file {name} is no ordinary file")
        return os.fsdecode(file.read_bytes())

    def open(self, parsed: Sequence[Flag]) -> list[Flag]:
        """These arguments, with what each response file holds in its place."""
        return (flags.with_options_files if self.is_nvcc else with_at_files)(parsed, self._read)

    def with_variables(self, environ: Mapping[str, str]) -> list[Flag]:
        """All that nvcc takes for its arguments."""
        before, after = (
            self.open(flags.parse(flags.split_variable(environ.get(name, "")))) for name in NVCC_FLAG_VARIABLES
        )
        return [*before, *self.opened, *after]

    @cached_property
    def compiles_nothing(self) -> bool:
        """Whether it only asks the compiler something, or preprocesses."""
        return has(self._as_far_as_readable, *_COMPILES_NOTHING)

    @cached_property
    def is_heavy(self) -> bool:
        """Whether it compiles CUDA, HIP or C++. A program that `-run` starts may never end."""
        parsed = self._as_far_as_readable
        is_named = any(name.endswith(_HEAVY_SUFFIXES) for name in given(parsed, OPERAND))
        is_stated = any(self.is_nvcc or name.startswith(("c++", "cuda", "hip")) for name in given(parsed, "-x"))
        return self._is_driver and (is_named or is_stated) and not self.compiles_nothing and not has(parsed, "-run")

    @cached_property
    def is_light(self) -> bool:
        """Whether it compiles C or assembly. That is served if it can be, and needs no turn."""
        parsed = self._as_far_as_readable
        is_named = any(name.endswith((".c", ".S", ".s")) for name in given(parsed, OPERAND))
        return self._is_driver and is_named and not self.compiles_nothing and not has(parsed, "-run")

    @property
    def is_for_gpus(self) -> bool:
        parsed = self._as_far_as_readable
        is_named = any(name.endswith(GPU_SUFFIXES) for name in given(parsed, OPERAND))
        return is_named or bool({"cu", "cuda", "hip"}.intersection(given(parsed, "-x")))

    @property
    def sources(self) -> list[str]:
        return [name for name in given(self._as_far_as_readable, OPERAND) if name.endswith(_SOURCE_SUFFIXES)]

    @property
    def first_source(self) -> str:
        """What messages call the command."""
        return next(iter(self.sources), self.words[-1])

    def uses_streams(self, but_for: str = "") -> bool:
        """Whether it may read or write what only its own process can, or only once: a descriptor, pipe or device."""
        words = words_of(flag for flag in self._as_far_as_readable if flag.name not in (but_for, *flags.MACRO_FLAGS))
        names = {name for word in words for name in re.split(r"^-MF|^-o|^-include|[=,@]", word) if name}
        paths = (os.path.normpath(os.path.join(self.cwd, name)) for name in names if name[0] != "-")
        return "-" in names or any(is_stream(path) or _is_pipe_or_device(path) for path in paths)

    @property
    def outputs(self) -> list[str]:
        """The files that it writes, but for those on the way."""
        if named := given(self.opened, "-o")[-1:]:
            return named
        if suffix := next((suffix for flag, suffix in _PRODUCT_SUFFIXES.items() if has(self.opened, flag)), ""):
            names = [Path(source).stem + suffix for source in self.sources]
        else:
            names = ["a_dlink.o" if has(self.opened, "-dlink") else "a.a" if has(self.opened, "-lib") else "a.out"]
        return [os.path.join(*given(self.opened, "-odir")[-1:], name) for name in names]

    def source_and_output(self) -> tuple[str, str] | None:
        """A compile's source and object, or with no source what a link or `ar` writes. None for anything else."""
        operands, output = given(self.opened, OPERAND), "".join(given(self.opened, "-o")[-1:])
        if self.compiles_nothing or has(self.opened, "-dlink"):
            return None
        if self.words[0].endswith("ar"):
            return next((("", name) for name in operands if name.endswith(".a")), None)
        if has(self.opened, "-c", "-dc", "-dw"):
            sources = [name for name in operands if name.endswith(_SOURCE_SUFFIXES)]
            return (sources[0], output or self.outputs[0] * has(self.opened, "-odir")) if len(sources) == 1 else None
        return ("", output) if output else None

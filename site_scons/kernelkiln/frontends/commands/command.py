"""What one command of another build tool asks for. It is parsed once, as an `Invocation`."""

import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import CXX_SUFFIXES, OPERAND, Flag, given, has, is_stream, words_of
from kernelkiln.compilers.gcc.effects import CHANGES_ONLY_CODE
from kernelkiln.compilers.gcc.host import NVCC_FLAG_VARIABLES
from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.nvcc.depfile import Depfile
from kernelkiln.compilers.nvcc.effects import flag_with_other_effects
from kernelkiln.compilers.protocol import compiler_named
from kernelkiln.engine.recipes import MAX_OPTIONS_FILE_BYTES

# CMake and autoconf try compilers out in these.
_PROBE = re.compile(r"CMakeScratch|CMakeTmp|CompilerId|\bconftest\.|meson-private")
# Other programs have such words in their names too, as clang-format and c++filt.
_DRIVER = re.compile(r"nvcc|(?:.*-)?(?:g?cc|[gc]\+\+|clang(?:\+\+)?)(?:-(?:mp-)?[\d.]+)?(?:-posix|\.\w+)?")
_COMPILES_NOTHING = ("-E", "-M", "-MM", "-dryrun", "-V", "-h", "-###", "--version", "--help", "-clean")
_SERVED_SUFFIXES = (".cpp", ".cc", ".cxx")
_PHASE_FLAGS = ("-c", "-dc", "-dw")
_NAMES_FILES = (OPERAND, "-o", *_PHASE_FLAGS, *flags.DEPFILE_FLAGS)
# With these, gcc itself writes a depfile.
_DEPFILE_VARIABLES = ("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES")


class NotServed(KilnError):
    """Only the compiler's own process can be trusted with a command. The text says why."""


def is_ordinary_file(path: Path) -> bool:
    """Whether we may read it. What a pipe or a descriptor holds is for the process that was given it."""
    return not is_stream(os.path.normpath(path)) and path.is_file()


def is_compiler_itself(path: str) -> bool:
    """A script or a launcher under a compiler's name starts another program, and that is the one that will ask."""
    real = Path(os.path.realpath(path))
    if not _DRIVER.fullmatch(real.name) or not is_ordinary_file(real) or not os.access(real, os.R_OK):
        return False
    with real.open("rb") as stream:
        return stream.read(2) != b"#!"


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
        self.compiler = compiler_named(program or words[0])
        self._is_driver = bool(_DRIVER.fullmatch(os.path.basename(program or words[0])))
        self.parsed = self.compiler.parse(words[1:])

    @cached_property
    def opened(self) -> list[Flag]:
        """Its arguments, with response files as they are when this is first asked."""
        return self._open(self.parsed)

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

    def _open(self, parsed: Sequence[Flag]) -> list[Flag]:
        return self.compiler.opened(parsed, self._read)

    def with_variables(self, environ: Mapping[str, str]) -> list[Flag]:
        """All that nvcc takes for its arguments."""
        before, after = (
            self._open(flags.parse(flags.split_variable(environ.get(name, "")))) for name in NVCC_FLAG_VARIABLES
        )
        return [*before, *self.opened, *after]

    @property
    def _is_probe(self) -> bool:
        parsed = self._as_far_as_readable
        return has(parsed, *_COMPILES_NOTHING) or bool(_PROBE.search(" ".join([self.cwd, *given(parsed, OPERAND)])))

    @property
    def is_heavy(self) -> bool:
        """Whether it compiles CUDA or C++, and is no probe. A program that `-run` starts may never end."""
        parsed = self._as_far_as_readable
        return self._is_driver and not self._is_probe and not has(parsed, "-run") and self.compiler.is_heavy(parsed)

    def uses_streams(self, but_for: str = "") -> bool:
        """Whether it may read or write what only its own process can, or only once: a descriptor, pipe or device."""
        words = words_of(flag for flag in self._as_far_as_readable if flag.name not in (but_for, *flags.MACRO_FLAGS))
        names = {name for word in words for name in re.split(r"^-MF|^-o|^-include|[=,@]", word) if name}
        paths = (os.path.normpath(os.path.join(self.cwd, name)) for name in names if name[0] != "-")
        return "-" in names or any(is_stream(path) or _is_pipe_or_device(path) for path in paths)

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
    """A command for one object, of nvcc or of g++. `program` is its first word.

    `flags` are all but those that name its source, object and depfile, with response files opened. `meaning` is the
    same, with the environment's flags added.
    """

    cwd: str
    source: str
    output: str
    flags: tuple[str, ...]
    meaning: tuple[Flag, ...]
    depfile: Depfile | None = None
    program: str = "nvcc"
    is_cuda: bool = True

    @property
    def object_path(self) -> str:
        return os.path.normpath(os.path.join(self.cwd, self.output))

    @property
    def meaning_without_macro_values(self) -> tuple[object, ...]:
        """Equal for the commands of modules that differ only in their names."""
        return tuple((flag.value or "").partition("=")[0] if flag.name == "-D" else flag for flag in self.meaning)

    def for_other_file(self, source: str, output: str) -> "CompileCommand":
        return replace(self, source=source, output=output, depfile=None)


def is_plain_path(path: str) -> bool:
    """Whether it passes through the shell that nvcc hands it to."""
    return bool(path) and not re.search(r'^[-@]|["$`,\\\n]', path)


def _without_files(parsed: Sequence[Flag]) -> list[Flag]:
    kept = [flag for flag in parsed if flag.name not in _NAMES_FILES]
    return kept + (flags.parse(["-rdc=true"]) if has(parsed, "-dc") and not has(parsed, "-rdc") else [])


def _check_form(own: Sequence[Flag], whole: Sequence[Flag]) -> None:
    """Workers pass neither `--threads` nor the flags that name files on, so nvcc must have no objection to those."""
    names = [flag.name for flag in whole if flag.name in _NAMES_FILES and flag.value is not None]
    if [flag for flag in whole if flag.name in _NAMES_FILES] != [flag for flag in own if flag.name in _NAMES_FILES]:
        raise NotServed("its environment names files")
    if not has(whole, *_PHASE_FLAGS) or (has(whole, "-dc") and has(whole, "-dw")) or names.count(OPERAND) != 1:
        raise NotServed("it does not make one object of one file")
    disagrees = (has(whole, "-MD") and has(whole, "-MMD")) or len(set(given(whole, "-t"))) > 1
    if len(set(names)) < len(names) or "-MQ" in names or disagrees:
        raise NotServed("it repeats a flag")
    if has(whole, "-MF", "-MT", "-MP") and not has(whole, "-MD", "-MMD"):
        raise NotServed("it describes a depfile, and asks for none")
    if has(whole, "-dc", "-dw") and set(given(whole, "-rdc")) - {"true" if has(whole, "-dc") else "false"}:
        raise NotServed("its flags for relocatable code disagree")


def _with_suffix(path: str, suffix: str) -> str:
    """To nvcc, a name that only starts with a dot has a suffix too."""
    return re.sub(r"\.[^./]*\Z", "", path) + suffix


def _depfile(parsed: Sequence[Flag], output: str) -> Depfile | None:
    if not has(parsed, "-MD", "-MMD"):
        return None
    (path,), (target,) = given(parsed, "-MF") or [_with_suffix(output, ".d")], given(parsed, "-MT") or [output]
    if not (path and target):
        raise NotServed("its depfile or target has no name")
    return Depfile(path, target, has(parsed, "-MP"), has(parsed, "-MD"))


def names_pytorch(words: Iterable[str]) -> bool:
    """Whether a command has PyTorch's headers on its path. They make the smallest C++ file a long compile."""
    return any("/torch/include" in word for word in words)


def _read_host_compile(invocation: Invocation, environ: Mapping[str, str]) -> CompileCommand:
    parsed = invocation.opened
    if not names_pytorch(words_of(parsed)):
        raise NotServed("it is neither nvcc's nor PyTorch's")
    _check_form(parsed, parsed)
    (source,), meaning = given(parsed, OPERAND), _without_files(parsed)
    (output,) = given(parsed, "-o") or [_with_suffix(os.path.basename(source), ".o")]
    if not source.endswith(_SERVED_SUFFIXES) or not (is_plain_path(source) and is_plain_path(output)):
        raise NotServed("its file is no plain C++")
    unknown = (word for word in words_of(meaning) if not CHANGES_ONLY_CODE.fullmatch(word))
    if cause := next(unknown, "") or next(filter(environ.get, _DEPFILE_VARIABLES), ""):
        raise NotServed(f"{cause} may do more than change the object")
    kept, depfile = tuple(words_of(meaning)), _depfile(parsed, output)
    return CompileCommand(invocation.cwd, source, output, kept, tuple(meaning), depfile, invocation.words[0], False)


def read_compile(invocation: Invocation, environ: Mapping[str, str]) -> CompileCommand:
    """Raises `NotServed` unless it is understood in full."""
    if not invocation.compiler.is_cuda:
        return _read_host_compile(invocation, environ)
    own, whole = invocation.opened, invocation.with_variables(environ)
    _check_form(own, whole)
    (source,) = given(own, OPERAND)
    (output,) = given(own, "-o") or [_with_suffix(os.path.basename(source), ".o")]
    if (flags.last_value(whole, "-x") or os.path.splitext(source)[1][1:]) != "cu":
        raise NotServed("its file is no CUDA")
    if not (is_plain_path(source) and is_plain_path(output)):
        raise NotServed("nvcc's shell would change the name of a file")
    meaning = _without_files(whole)
    if cause := flag_with_other_effects(meaning) or next(filter(environ.get, _DEPFILE_VARIABLES), ""):
        raise NotServed(f"{cause} may do more than change the object")
    kept = tuple(words_of(_without_files(own)))
    return CompileCommand(
        invocation.cwd, source, output, kept, tuple(meaning), _depfile(own, output), invocation.words[0]
    )

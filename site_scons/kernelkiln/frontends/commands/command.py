"""The compiles that a worker can stand in for, and the reason why any other is left to its own process."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelkiln.base.files import stamp
from kernelkiln.compilers.arguments import CXX_SUFFIXES, OPERAND, Flag, given, has, words_of
from kernelkiln.compilers.gcc.effects import host_flag_with_other_effects
from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.nvcc.depfile import Depfile
from kernelkiln.compilers.nvcc.effects import flag_with_other_effects
from kernelkiln.frontends.commands.invocation import Invocation, NotServed
from kernelkiln.model.items import Kind

MOST_LIGHT_BYTES = 32 * 2**10
# nvcc's other products that are served, each by its flag, which is also its suffix.
_OTHER_PHASES = ("-ptx", "-cubin", "-fatbin")
_PHASE_FLAGS = ("-c", "-dc", "-dw", *_OTHER_PHASES)
_NAMES_FILES = (OPERAND, "-o", "-odir", *_PHASE_FLAGS, *flags.DEPFILE_FLAGS)
# With these, gcc or clang itself writes a list of headers.
_DEPFILE_VARIABLES = ("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "CC_PRINT_HEADERS")
_LANGUAGES = {".c": "c", ".cu": "cuda", ".hip": "hip", **dict.fromkeys(CXX_SUFFIXES, "c++")}
_KINDS = {"c": Kind.C_FILE, "c++": Kind.CXX_FILE, "cuda": Kind.OFFLOADING_FILE, "hip": Kind.OFFLOADING_FILE}


@dataclass(frozen=True)
class CompileCommand:
    """A command that makes one file of one source. `program` is its first word, and `phase` names its product.

    `flags` are all but those that name its source, product and depfile, with response files opened. `meaning` is all
    that decides the result: those, the environment's, the kind of its product, and the kind of its depfile if the
    compiler runs its own steps.
    If it `is_program`, its source is the only one of an nvcc command that also links.
    """

    cwd: str
    source: str
    output: str
    flags: tuple[Flag, ...]
    meaning: tuple[Flag, ...]
    depfile: Depfile | None = None
    program: str = "nvcc"
    kind: Kind = Kind.CUDA_FILE
    phase: str = "-c"
    is_program: bool = False

    @property
    def is_cuda(self) -> bool:
        return self.kind.is_cuda

    @property
    def object_path(self) -> str:
        return os.path.normpath(os.path.join(self.cwd, self.output))

    @property
    def source_path(self) -> str:
        return os.path.normpath(os.path.join(self.cwd, self.source))

    @property
    def meaning_without_macro_values(self) -> tuple[object, ...]:
        """Equal for the commands of modules that differ only in their names."""
        return tuple((flag.value or "").partition("=")[0] if flag.name == "-D" else flag for flag in self.meaning)

    @property
    def needs_worker(self) -> bool:
        """Otherwise it runs in its own process: it is too quick to gain from starting early, or is clang's GPU code."""
        if self.is_cuda or self.kind is Kind.OFFLOADING_FILE:
            return self.is_cuda
        size_bytes = (stamp(self.source_path) or [0] * 3)[2]
        return size_bytes > MOST_LIGHT_BYTES or names_pytorch(words_of(self.flags))

    def for_other_file(self, source: str, output: str) -> "CompileCommand":
        return replace(self, source=source, output=output, depfile=None)


def is_plain_path(path: str) -> bool:
    """Whether it passes through the shell that nvcc hands it to."""
    return bool(path) and not re.search(r'^[-@]|["$`,\\\n]', path)


def names_pytorch(words: Iterable[str]) -> bool:
    """Whether a command has PyTorch's headers on its path. They make the smallest C++ file a long compile."""
    return any("/torch/include" in word for word in words)


def _without_files(parsed: Sequence[Flag]) -> list[Flag]:
    kept = [flag for flag in parsed if flag.name not in _NAMES_FILES]
    return kept + (flags.parse(["-rdc=true"]) if has(parsed, "-dc") and not has(parsed, "-rdc") else [])


def _check_form(own: Sequence[Flag], whole: Sequence[Flag], is_cuda: bool) -> None:
    """Workers pass neither `--threads` nor the flags that name files on, so nvcc must have no objection to those."""
    names = [flag.name for flag in whole if flag.name in _NAMES_FILES and flag.value is not None]
    phases = {flag.name for flag in whole if flag.name in _PHASE_FLAGS}
    if [flag for flag in whole if flag.name in _NAMES_FILES] != [flag for flag in own if flag.name in _NAMES_FILES]:
        raise NotServed("nvcc's flag variables name an input or output file")
    if any(language.endswith("-header") for language in given(whole, "-x")):
        raise NotServed("it makes a precompiled header")
    if not phases and not has(whole, "-S", "-fsyntax-only", "-cuda", "-optix-ir", "-ltoir", "-lib"):
        raise NotServed("it compiles and links in one step")
    is_one_phase = phases and len(phases - {"-c"}) <= 1 and not (has(whole, "-c") and has(whole, *_OTHER_PHASES))
    if not is_one_phase or names.count(OPERAND) != 1 or (phases != {"-c"} and not is_cuda):
        raise NotServed("it does not make one object of one file")
    disagrees = (has(whole, "-MD") and has(whole, "-MMD")) or len(set(given(whole, "-t"))) > 1
    if len(set(names)) < len(names) or ("-MQ" in names and (is_cuda or "-MT" in names)) or disagrees:
        raise NotServed("it repeats a flag")
    if has(whole, "-MF", "-MT", "-MQ", "-MP") and not has(whole, "-MD", "-MMD"):
        raise NotServed("it has depfile options but no -MD or -MMD")
    if has(whole, "-dc", "-dw") and set(given(whole, "-rdc")) - {"true" if has(whole, "-dc") else "false"}:
        raise NotServed("its flags for relocatable code disagree")


def _with_suffix(path: str, suffix: str) -> str:
    """To nvcc, a name that only starts with a dot has a suffix too."""
    return re.sub(r"\.[^./]*\Z", "", path) + suffix


def _depfile(parsed: Sequence[Flag], source: str, output: str) -> Depfile | None:
    """Whatever the product, the default target is an object. nvcc puts its output directory before any target."""
    if not has(parsed, "-MD", "-MMD"):
        return None
    (path,) = given(parsed, "-MF") or [_with_suffix(output, ".d")]
    named = given(parsed, "-MT") or given(parsed, "-MQ") or given(parsed, "-o")
    (target,) = named or [_with_suffix(os.path.basename(source), ".o")]
    if not (path and target):
        raise NotServed("its depfile or target has no name")
    return Depfile(path, "/".join([*given(parsed, "-odir"), target]), has(parsed, "-MP"), has(parsed, "-MD"))


def _as_nvccs(command: CompileCommand) -> CompileCommand:
    language = flags.language_of(command.source, command.meaning)
    if language != "cu" and (command.phase != "-c" or not command.source.endswith((".c", *CXX_SUFFIXES))):
        raise NotServed("its file is neither CUDA, C nor C++")
    if cause := flag_with_other_effects(command.meaning):
        raise NotServed(f"{cause} may have effects that the cache cannot replay")
    more = [command.phase] * (command.phase != "-c") + [f"-x={language}"] * (language != "cu")
    if more and command.depfile:
        # nvcc then preprocesses once more, for the host, and that pass has its own errors and warnings.
        more.append("-MD" if command.depfile.has_system_headers else "-MMD")
    return replace(command, meaning=(*command.meaning, *flags.parse(more)))


def _as_hosts(command: CompileCommand, parsed: Sequence[Flag]) -> CompileCommand:
    names = [flag.name for flag in parsed]
    language = "".join(given(parsed, "-x")[-1:]) or _LANGUAGES.get(os.path.splitext(command.source)[1], "")
    if language not in _KINDS or "-x" in names[names.index(OPERAND) :]:
        raise NotServed("its file is neither C, C++, CUDA nor HIP")
    if cause := host_flag_with_other_effects(command.meaning):
        raise NotServed(f"{cause} may have effects that the cache cannot replay")
    if command.depfile and command.depfile.path == "-":
        raise NotServed("it prints its depfile")
    more = [Flag("-x", language, ("-x", language)), *(flag for flag in parsed if flag.name in ("-MD", "-MMD"))]
    if _KINDS[language] is Kind.OFFLOADING_FILE:
        # clang names the file's private symbols by a hash of its whole command.
        more += [flag for flag in parsed if flag.name == "-o"]
    return replace(command, kind=_KINDS[language], meaning=(*command.meaning, *more))


def read_compile(invocation: Invocation, environ: Mapping[str, str]) -> CompileCommand:
    """Raises `NotServed` unless it is understood in full."""
    own, is_cuda = invocation.opened, invocation.is_nvcc
    whole = invocation.with_variables(environ) if is_cuda else own
    _check_form(own, whole, is_cuda)
    (source,), phase = given(own, OPERAND), next((flag.name for flag in own if flag.name in _OTHER_PHASES), "-c")
    name = _with_suffix(os.path.basename(source), ".o" if phase == "-c" else f".{phase[1:]}")
    (output,) = given(own, "-o") or ["/".join([*given(own, "-odir"), name])]
    if not all(map(is_plain_path, (source, output, *given(own, "-odir")))):
        raise NotServed("the name of a file has a character that nvcc's shell would change")
    if variable := next(filter(environ.get, _DEPFILE_VARIABLES), ""):
        raise NotServed(f"{variable} may have effects that the cache cannot replay")
    kept, meaning = tuple(_without_files(own)), tuple(_without_files(whole))
    depfile = _depfile(own, source, output)
    command = CompileCommand(invocation.cwd, source, output, kept, meaning, depfile, invocation.words[0])
    return _as_nvccs(replace(command, phase=phase)) if is_cuda else _as_hosts(command, own)

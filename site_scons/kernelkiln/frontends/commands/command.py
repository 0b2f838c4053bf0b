"""What one command of another build tool asks for."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.compilers.nvcc import flags

# CMake and autoconf try compilers out in these.
_PROBE = re.compile(r"CMakeScratch|CMakeTmp|CompilerId|\bconftest\.|meson-private")
_CXX_SUFFIXES = (".cpp", ".cc", ".cxx", ".C", ".c++")
_ONLY_PRINTS = ("-E", "-M", "-MM", "-dryrun", "-v", "-V", "-h", "-run", "-###", "--version", "--help", "-clean")
# These make the host compiler write files that are named after its output.
_WRITES_BESIDE = re.compile(
    r"-(?:gsplit-dwarf|-coverage|ftest-coverage|fprofile-|save-temps|fstack-usage|fdump-|ftime-trace|M|Wp,|Wa,-a)"
)


@dataclass(frozen=True)
class CompileCommand:
    """An nvcc command for one object. `flags` are all but those that name its source, object and depfile."""

    cwd: str
    words: tuple[str, ...]
    source: str
    output: str
    flags: tuple[str, ...]
    depfile: str
    depfile_target: str
    phony_targets: bool

    @property
    def object_path(self) -> str:
        return os.path.normpath(os.path.join(self.cwd, self.output))


def is_nvcc(program: str) -> bool:
    return os.path.basename(program) == "nvcc"


def read_compile(cwd: str, words: Sequence[str], opened: Sequence[str]) -> CompileCommand | None:
    """None unless it is understood in full. `opened` are its arguments with options files in their place."""
    parsed, whole = flags.parse(words[1:]), flags.parse(opened)
    sources = flags.values(parsed, flags.OPERAND)
    outputs = flags.values(parsed, "-o")
    own = (flags.OPERAND, "-o", "-c", *flags.DEPFILE_FLAGS)
    if len(sources) != 1 or len(outputs) > 1 or not flags.has(parsed, "-c", "-dc", "-dw"):
        return None
    if flags.has(whole, *flags.OTHER_PRODUCT_FLAGS, "-MQ") or flags.has_side_products(opened):
        return None
    if [flag for flag in whole if flag.name in own] != [flag for flag in parsed if flag.name in own]:
        return None
    source, output = sources[0], outputs[0] if outputs else os.path.splitext(os.path.basename(sources[0]))[0] + ".o"
    if flags.language_of(source, opened) != "cu" or re.search(r'["$`,\\\n]', source) or output.startswith("/dev/"):
        return None
    if any(map(_WRITES_BESIDE.match, flags.host_flags(opened))):
        return None
    kept = flags.words_of(flag for flag in parsed if flag.name not in (*own, "-dc", "-dw"))
    if flags.has(parsed, "-dc"):
        kept.append("-rdc=true")
    depfile = ""
    if flags.has(parsed, "-MD", "-MMD"):
        depfile = flags.last_value(parsed, "-MF") or os.path.splitext(output)[0] + ".d"
    target = flags.last_value(parsed, "-MT") or output
    return CompileCommand(cwd, tuple(words), source, output, tuple(kept), depfile, target, flags.has(parsed, "-MP"))


def is_heavy(cwd: str, words: Sequence[str]) -> bool:
    """Whether it compiles CUDA or C++ from files to files, and is no probe."""
    parsed = flags.parse(words[1:]) if is_nvcc(words[0]) else flags.parse_host(words[1:])
    operands, outputs = ([str(f.value) for f in parsed if f.name == name] for name in (flags.OPERAND, "-o"))
    uses_streams = any(name == "-" or name.startswith(("/dev/", "/proc/")) for name in (*operands, *outputs))
    if uses_streams or flags.has(parsed, *_ONLY_PRINTS) or _PROBE.search(" ".join([cwd, *operands])):
        return False
    if is_nvcc(words[0]):
        return flags.has(parsed, "-x") or any(name.endswith((".cu", *_CXX_SUFFIXES)) for name in operands)
    return flags.has(parsed, "-c") and any(name.endswith(_CXX_SUFFIXES) for name in operands)


def source_and_output(cwd: str, words: Sequence[str]) -> tuple[str, str] | None:
    """A compile's source and object, or with no source what a link or `ar` writes. None for anything else."""
    parsed = flags.parse(words[1:]) if is_nvcc(words[0]) else flags.parse_host(words[1:])
    operands = [str(flag.value) for flag in parsed if flag.name == flags.OPERAND]
    output = next((str(flag.value) for flag in reversed(parsed) if flag.name == "-o"), "")
    if flags.has(parsed, *_ONLY_PRINTS, "-dlink") or _PROBE.search(" ".join([cwd, *operands])):
        return None
    if words[0].endswith("ar"):
        return next((("", name) for name in operands if name.endswith(".a")), None)
    if flags.has(parsed, "-c", "-dc", "-dw"):
        sources = [name for name in operands if name.endswith((".cu", ".c", *_CXX_SUFFIXES))]
        return (sources[0], output) if len(sources) == 1 else None
    return ("", output) if output else None

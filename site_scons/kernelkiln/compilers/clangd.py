"""A compile's flags in clang's words, for clangd. It rejects nvcc's flags, and those that only gcc has."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelkiln.base.files import write_if_changed
from kernelkiln.compilers.arguments import Flag, has, words_of
from kernelkiln.model.version import Version

COMPILE_COMMANDS = "compile_commands.json"
# clang's CUDA wrapper includes these, and newer or smaller toolkits lack them. Empty files take their place.
_ABSENT_HEADERS = ("texture_fetch_functions.h", "curand_mtgp32_kernel.h")
# nvcc declares min and max for the host too, for any two types of one of these pairs. The second is a mixed result's.
_HOST_MIN_AND_MAX = "host_min_and_max.h"
_PAIRS = (("int", "unsigned"), ("long", "unsigned long"), ("long long", "unsigned long long"), ("float", "double"))
# CUB and libcu++ declare variadic device functions, which older clangs take only with this.
_WITH_VARIADICS = ("-Xclang", "-fcuda-allow-variadic-functions")
_CUDA = ("-xcuda", "--cuda-host-only", "-nocudalib", "--no-cuda-version-check", "-Wno-unknown-cuda-version")
# CUDA 12 dropped texture references, which older clangs still declare functions for.
_WITHOUT_TEXTURES = "-D__CLANG_CUDA_TEXTURE_INTRINSICS_H__"
_FEATURES = {
    "__CUDACC_EXTENDED_LAMBDA__": ("-extended-lambda", "-expt-extended-lambda"),
    "__CUDACC_RELAXED_CONSTEXPR__": ("-expt-relaxed-constexpr",),
}
# These decide what a file means, and every clang knows them.
_MATTERS = re.compile(
    r"-[IDU]|-i(?:system|quote|dirafter|nclude|macros|sysroot)|--sysroot(?:=.*)?|--?std=.*|-O[\dsz]?|-nostdinc(?:\+\+)?"
    r"|-pthread|-f(?:no-)?(?:PIC|pic|exceptions|rtti|(?:un)?signed-char|ms-extensions|char8_t|fast-math)"
    r"|-Wp,-[DU].*|-march=(?:native|x86-64(?:-v[234])?|nocona|nehalem|haswell|broadwell|skylake(?:-avx512)?|znver[123])"
    r"|-m(?:32|64|sse[\d.]*|ssse3|avx2?|avx512(?:f|bw|vl|dq|cd|vnni|bf16|vbmi)|fma|f16c|bmi2?)"
)


def write_headers(folder: Path) -> None:
    """Those that `cuda_flags` need."""
    for name in _ABSENT_HEADERS:
        write_if_changed(folder / name, "")
    declarations = (
        f"__attribute__((host)) {a if a == b else pair[1]} {name}({a}, {b});\n"
        for name in ("min", "max")
        for pair in _PAIRS
        for a, b in itertools.product(pair, pair)
    )
    write_if_changed(folder / _HOST_MIN_AND_MAX, "".join(declarations))


def cuda_flags(toolkit_root: str, version: Version, include_folders: Iterable[str], headers: Path) -> list[str]:
    """`headers` is the folder of `write_headers`."""
    folders = [f"-idirafter{headers}", *(f"-isystem{folder}" for folder in include_folders)]
    as_nvcc = [_WITHOUT_TEXTURES, *_WITH_VARIADICS, "-include", str(headers / _HOST_MIN_AND_MAX)]
    parts = zip(("MAJOR", "MINOR", "BUILD"), version.parts, strict=False)
    as_nvcc += [f"-D__CUDACC_VER_{name}__={number}" for name, number in parts]
    return [*_CUDA, *as_nvcc, f"--cuda-path={toolkit_root}", *folders]


def flags_that_matter(host_flags: Sequence[Flag]) -> list[str]:
    """C++23 gets the name that older clangs know too."""
    words = words_of(flag for flag in host_flags if _MATTERS.fullmatch(flag.name))
    return [re.sub(r"^(--?std=\w+\+\+)23$", r"\g<1>2b", word) for word in words]


def feature_macros(nvcc_flags: Sequence[Flag]) -> list[str]:
    """Those that nvcc defines for its flags."""
    return [f"-D{macro}" for macro, names in _FEATURES.items() if has(nvcc_flags, *names)]


def is_our_database(path: Path, mark: str = "-fPIC") -> bool:
    """Whether every entry has just our keys, and is clang's with the `mark`. The default is that of manifests."""
    try:
        return all(
            entry.keys() == {"directory", "file", "arguments"}
            and entry["arguments"][0] in ("clang", "clang++")
            and mark in entry["arguments"]
            for entry in json.loads(path.read_bytes())
        )
    except (OSError, ValueError, AttributeError, TypeError, LookupError):
        return False

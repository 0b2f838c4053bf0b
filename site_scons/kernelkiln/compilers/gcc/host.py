"""The host compiler."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, file_digest
from kernelkiln.base.tools import Probes, run_tool, tool_output

NVCC_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
HEADER_PATH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")
_NAMES_COMPILER = re.compile(r"(?<!\S)(?:-ccbin|--compiler-bindir)[ =]+(\S+)")


@dataclass(frozen=True)
class HostCompiler:
    """A C++ compiler. `gcc` is its major version if it is gcc, and `glibc` the version of the headers that it finds.

    `programs` are the binary tools that come with it.
    """

    path: str
    banner: str
    identity: str
    gcc: int | None
    glibc: str | None
    programs: dict[str, str]

    @property
    def is_gcc(self) -> bool:
        return self.gcc is not None

    @property
    def clang(self) -> int | None:
        """Its major version, if it is clang."""
        found = None if self.is_gcc else re.search(r"clang version (\d+)", self.banner)
        return int(found[1]) if found else None


def named_in_nvcc_flags(environ: Mapping[str, str]) -> str | None:
    """The compiler that the environment forces on every nvcc run, as conda's activation does."""
    found = _NAMES_COMPILER.findall(" ".join(environ.get(name, "") for name in NVCC_FLAG_VARIABLES))
    return found[-1] if found else None


def without_named_compiler(environ: Mapping[str, str]) -> dict[str, str]:
    own = {name: _NAMES_COMPILER.sub("", environ[name]).strip() for name in NVCC_FLAG_VARIABLES if name in environ}
    return {**environ, **own}


def nvcc_command(nvcc: str, host: HostCompiler, environ: Mapping[str, str]) -> tuple[str, ...]:
    return (nvcc,) if named_in_nvcc_flags(environ) else (nvcc, "-ccbin", host.path)


def _ask(path: str, environ: Mapping[str, str]) -> tuple[HostCompiler, list[str]]:
    def program(name: str) -> str:
        return run_tool([path, f"-print-prog-name={name}"], environ).stdout.strip() or name

    banner, proper = tool_output([path, "--version"], environ).partition("\n")[0], program("cc1plus")
    files = [path, proper] if os.path.isabs(proper) and os.path.isfile(proper) else [path]
    listing = run_tool([path, "-x", "c++", "-E", "-dD", "-include", "features.h", os.devnull], environ).stdout
    macros = dict(re.findall(r"^#define (__GNUC__|__clang__|__GLIBC__|__GLIBC_MINOR__) (\d+)", listing, re.MULTILINE))
    compiler = HostCompiler(
        path=path,
        banner=banner,
        identity=digest([file_digest(file) for file in files]),
        gcc=int(macros["__GNUC__"]) if "__GNUC__" in macros and "__clang__" not in macros else None,
        glibc=f"{macros['__GLIBC__']}.{macros['__GLIBC_MINOR__']}" if "__GLIBC_MINOR__" in macros else None,
        programs={name: program(name) for name in ("ar", "nm", "objcopy")},
    )
    return compiler, [*files, *re.findall(r'^# 1 "(.*/features\.h)"', listing, re.MULTILINE)]


def find_host_compiler(wanted: str | None, environ: Mapping[str, str], probes: Probes) -> HostCompiler:
    name = named_in_nvcc_flags(environ) or wanted
    if name and os.path.isdir(name):
        name = os.path.join(name, "g++")
    # CXX often reads "ccache g++" or "g++ -pthread".
    words = [name, *(word for word in name.split() if not word.endswith("ccache"))] if name else ["g++", "c++"]
    path = next(filter(None, (shutil.which(word, path=environ.get("PATH")) for word in words)), None)
    if path is None:
        raise KilnError(f"the host compiler '{name or 'g++'}' was not found; install g++, or name one with cxx=")
    return host_compiler_at(os.path.abspath(path), environ, probes)


def host_compiler_at(path: str, environ: Mapping[str, str], probes: Probes) -> HostCompiler:
    question = ("host compiler", path, [environ.get(name) for name in HEADER_PATH_VARIABLES])
    return probes.recall(question, HostCompiler, lambda: _ask(path, environ))

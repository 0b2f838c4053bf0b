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


@dataclass(frozen=True)
class HostCompiler:
    path: str
    banner: str
    identity: str

    @property
    def is_gcc(self) -> bool:
        return bool(re.match(r"\S*(?:[gc]\+\+|gcc)\S* \(", self.banner))


def named_in_nvcc_flags(environ: Mapping[str, str]) -> str | None:
    """The compiler that the environment forces on every nvcc run, as conda's activation does."""
    flags = " ".join(environ.get(name, "") for name in NVCC_FLAG_VARIABLES)
    found = re.findall(r"(?:-ccbin|--compiler-bindir)[ =]+(\S+)", flags)
    return found[-1] if found else None


def nvcc_command(nvcc: str, host: HostCompiler, environ: Mapping[str, str]) -> tuple[str, ...]:
    return (nvcc,) if named_in_nvcc_flags(environ) else (nvcc, "-ccbin", host.path)


def _ask(path: str, environ: Mapping[str, str]) -> tuple[HostCompiler, list[str]]:
    banner = tool_output([path, "--version"], environ).partition("\n")[0]
    proper = run_tool([path, "-print-prog-name=cc1plus"], environ).stdout.strip()
    files = [path, proper] if os.path.isabs(proper) and os.path.isfile(proper) else [path]
    return HostCompiler(path, banner, digest([file_digest(file) for file in files])), files


def find_host_compiler(wanted: str | None, environ: Mapping[str, str], probes: Probes) -> HostCompiler:
    name = named_in_nvcc_flags(environ) or wanted
    if name and os.path.isdir(name):
        name = os.path.join(name, "g++")
    # CXX often reads "ccache g++" or "g++ -pthread".
    words = [name, *(word for word in name.split() if not word.endswith("ccache"))] if name else ["g++", "c++"]
    path = next(filter(None, (shutil.which(word, path=environ.get("PATH")) for word in words)), None)
    if path is None:
        raise KilnError(f"the host compiler '{name or 'g++'}' was not found; install g++, or name one with cxx=")
    absolute = os.path.abspath(path)
    return probes.recall(("cxx", absolute), HostCompiler, lambda: _ask(absolute, environ))

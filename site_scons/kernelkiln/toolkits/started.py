"""The toolkit and the host compiler that one start of nvcc would use, as nvcc itself tells."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Probes, run_tool, tool_output
from kernelkiln.compilers.gcc.host import HostCompiler, host_compiler_at
from kernelkiln.compilers.nvcc import flags
from kernelkiln.toolkits.toolkit import NO_TOOLKIT, Toolkit, probe


class Compilers(NamedTuple):
    """`unknown_options` are those of this nvcc that our table lacks."""

    toolkit: Toolkit
    host: HostCompiler
    unknown_options: frozenset[str]


def which(name: str, search_path: str, cwd: str) -> str | None:
    """A program as a shell in `cwd` would name it when it starts it."""
    paths = [name] if "/" in name else (os.path.join(folder or ".", name) for folder in search_path.split(":"))
    return next((path for path in paths if shutil.which(os.path.join(cwd, path))), None)


def leads_to_a_toolkit(environ: Mapping[str, str]) -> bool:
    """Whether another tool's build finds one in this environment."""
    return bool(environ.get("CUDA_HOME") or shutil.which("nvcc", path=environ.get("PATH")))


def _host_step(nvcc: Sequence[str], cwd: str, environ: Mapping[str, str]) -> tuple[str, str]:
    """The host compiler's name, and the PATH on which nvcc looks for it. Its own folder comes first there."""
    listing = tool_output([*nvcc, "--dryrun", "-x", "cu", "-c", os.devnull], environ, Path(cwd))
    step = re.search(r"^#\$ (?!\w+=)(.*) -E ", listing, re.MULTILINE)
    paths = re.findall(r"^#\$ PATH=(.*)", listing, re.MULTILINE) or [environ.get("PATH", os.defpath)]
    return shlex.split(step[1])[0] if step else "gcc", paths[-1]


class StartedCompilers:
    """Answers for one run. Programs are looked up anew each time, since a command may install or switch them."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._host_steps: dict[object, tuple[str, str]] = {}

    def _unknown_options(self, toolkit: Toolkit, environ: Mapping[str, str]) -> frozenset[str]:
        def ask() -> tuple[list[str], list[str]]:
            listed = flags.options_in_help(run_tool([toolkit.nvcc, "--help"], environ).stdout)
            return [name for long, _, short in listed for name in (long, short) if name], []

        names = self._probes.recall(("options", toolkit.identity), list[str], ask)
        return frozenset(name for name in names if not flags.is_in_table(name))

    def of(self, nvcc: Sequence[str], cwd: str, environ: Mapping[str, str], environ_digest: str) -> Compilers:
        """`nvcc` is the name that it was started by, with the flags that choose a host compiler."""
        toolkit = probe(os.path.join(cwd, nvcc[0]), environ, self._probes)
        start = (*nvcc, cwd, environ_digest, toolkit.identity)
        if start not in self._host_steps:
            self._host_steps[start] = _host_step(nvcc, cwd, environ)
        name, search_path = self._host_steps[start]
        found = which(name, search_path, cwd)
        if found is None:
            raise KilnError(f"its host compiler {name} was not found")
        host = host_compiler_at(os.path.join(cwd, found), {**environ, "PATH": search_path}, self._probes)
        return Compilers(toolkit, host, self._unknown_options(toolkit, environ))

    def of_host(self, name: str, cwd: str, environ: Mapping[str, str]) -> Compilers:
        """For a C++ compiler that was started by this name."""
        return Compilers(NO_TOOLKIT, host_compiler_at(os.path.join(cwd, name), environ, self._probes), frozenset())

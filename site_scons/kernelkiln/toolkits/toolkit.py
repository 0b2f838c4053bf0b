"""Asking an nvcc what it is and what it supports."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, file_digest
from kernelkiln.base.tools import Probes, run_tool, tool_output
from kernelkiln.model.arch import RENAMED_IN_13, Target, merge, named
from kernelkiln.model.version import Version
from kernelkiln.toolkits import catalog
from kernelkiln.toolkits.spelling import TargetRequest


@dataclass(frozen=True)
class Toolkit:
    """An nvcc and what belongs to it. `identity` depends on the real programs' contents, not on where they lie."""

    nvcc: str
    root: str
    bin: str
    nvcc_version: str
    ptxas_version: str
    supported: tuple[str, ...]
    include_dirs: tuple[str, ...]
    library_dirs: tuple[str, ...]
    identity: str

    @property
    def version(self) -> Version:
        return Version(self.nvcc_version)

    def spelled(self, target: Target) -> Target:
        """The target under this toolkit's name for it."""
        for old, new in RENAMED_IN_13.items():
            if target.number in (old, new) and target.sm not in self.supported:
                other = replace(target, number=old + new - target.number)
                if other.sm in self.supported:
                    return other
        return target

    def supports(self, target: Target) -> bool:
        return self.spelled(target).sm in self.supported

    def resolve(self, request: TargetRequest) -> tuple[tuple[Target, ...], list[str]]:
        """The targets to build, and notes on those that were renamed."""
        targets, notes = [], []
        for target in request.targets:
            if not self.supports(target):
                raise KilnError(self._why_unsupported(target))
            targets.append(self.spelled(target))
            if targets[-1] != target:
                notes.append(f"CUDA {self.version.release} calls {target.sm} {targets[-1].sm}")
        if request.every:
            plain = sorted(target for target in map(named, self.supported) if not target.suffix)
            first_of_major = {target.number // 10: target for target in reversed(plain)}
            targets += plain if request.every == "all" else first_of_major.values()
            if request.newest_has_ptx:
                targets.append(replace(max(first_of_major.values()), ptx=True))
        return merge(targets), notes

    def _why_unsupported(self, target: Target) -> str:
        this = f"CUDA {self.version.release}"
        first = catalog.first_toolkit(target)
        if catalog.is_dropped(target, self.version):
            return f"{this} dropped {target.sm}; use CUDA {catalog.LAST_OF_12} with cuda={catalog.LAST_OF_12}"
        if first is not None and first > self.version:
            return f"{target.sm} needs CUDA {first} or newer, and {self.nvcc} is {this}; add cuda={first}"
        return f"{this} has no {target.sm}; it has {', '.join(self.supported)}"


# That of a C++ compile, which needs none.
NO_TOOLKIT = Toolkit("", "/usr/lib", "", "0.0", "0.0", (), (), (), "")


def parse_release(text: str) -> str | None:
    match = re.search(r"release \d+\.\d+, V(\d+(?:\.\d+)+)", text)
    return match[1] if match else None


def parse_supported(ptxas_help: str) -> tuple[str, ...]:
    names = set(re.findall(r"'(sm_\d{2,3}[af]?)'", ptxas_help))
    return tuple(target.sm for target in sorted(map(named, names)))


def _folders(root: Path, *patterns: str) -> tuple[str, ...]:
    found = {os.path.realpath(path): str(path) for pattern in patterns for path in sorted(root.glob(pattern))}
    return tuple(found.values())


def _ask(nvcc: str, environ: Mapping[str, str]) -> tuple[Toolkit, list[str]]:
    version = parse_release(tool_output([nvcc, "--version"], environ))
    if version is None:
        raise KilnError(f"{nvcc} is not nvcc: its --version names no CUDA release. Set cuda= to a toolkit's folder")
    # The nvcc on PATH may be a wrapper. A dry run names the folders of the real programs.
    listing = run_tool([nvcc, "--dryrun", "-x", "cu", "-E", os.devnull], environ).stdout
    told = dict(re.findall(r"^#\$ (\w+)=(.*?)\s*$", listing, re.MULTILINE))
    folder = Path(told.get("_HERE_") or Path(nvcc).resolve().parent)
    search = os.pathsep.join([told.get("CICC_PATH", ""), str(folder), told.get("PATH", "")])
    programs = {name: shutil.which(name, path=search) for name in ("nvcc", "ptxas", "cicc", "cudafe++", "fatbinary")}
    ptxas = programs["ptxas"]
    if ptxas is None:
        raise KilnError(f"the toolkit of {nvcc} has no ptxas; reinstall it, or add cuda={catalog.DEFAULT_TOOLKIT}")
    root = folder.parent
    files = [path for path in programs.values() if path] + [str(path) for path in root.glob("nvvm/libdevice/*.bc")]
    files += [str(path) for path in folder.glob("nvcc.profile")]
    machine = "sbsa" if os.uname().machine == "aarch64" else os.uname().machine
    toolkit = Toolkit(
        nvcc=nvcc,
        root=str(root),
        bin=str(folder),
        nvcc_version=version,
        ptxas_version=parse_release(tool_output([ptxas, "--version"], environ)) or version,
        supported=parse_supported(tool_output([ptxas, "--help"], environ)),
        include_dirs=_folders(
            root, "include", f"targets/{machine}-*/include", "include/cccl", f"targets/{machine}-*/include/cccl"
        ),
        library_dirs=_folders(root, "lib", "lib64", "lib/*-linux-gnu", f"targets/{machine}-*/lib"),
        identity=digest(version, sorted({file_digest(path) for path in {nvcc, *files}})),
    )
    return toolkit, [nvcc, *files]


def probe(nvcc: str, environ: Mapping[str, str], probes: Probes) -> Toolkit:
    return probes.recall(("toolkit", nvcc), Toolkit, lambda: _ask(nvcc, environ))

"""A project and its variables, resolved into the toolkit, compiler and targets of one build."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Notify, Probes
from kernelkiln.engine.workspace import Workspace, toolkit_place
from kernelkiln.frontends.manifest.expand import expand
from kernelkiln.frontends.manifest.instances import Expansion
from kernelkiln.frontends.manifest.project import Project
from kernelkiln.settings import Settings
from kernelkiln.store.folders import Folders
from kernelkiln.store.inputs import Places
from kernelkiln.toolchain.arch import Target
from kernelkiln.toolchain.compilers import Compilers, find_compilers
from kernelkiln.toolchain.fetch import Fetcher
from kernelkiln.toolchain.host import HostCompiler
from kernelkiln.toolchain.toolkit import Toolkit
from kernelkiln.toolchain.torch import Torch, find_torch
from kernelkiln.toolchain.version import PATTERN


@dataclass(frozen=True)
class Cutlass:
    """A copy of CUTLASS. `version` is set where it is one that we fetch."""

    root: Path
    version: str | None = None


@dataclass(frozen=True)
class Context:
    """A project with its variables resolved. `variant_dir` is where SCons builds the root, if that is elsewhere."""

    project: Project
    settings: Settings
    environ: Mapping[str, str]
    compilers: Compilers
    cutlass: Cutlass | None
    torch: Torch | None
    slot: str = ""
    variant_dir: Path | None = None

    @property
    def root(self) -> Path:
        return self.project.root

    @property
    def toolkit(self) -> Toolkit:
        return self.compilers.toolkit

    @property
    def host(self) -> HostCompiler:
        return self.compilers.host

    @property
    def targets(self) -> tuple[Target, ...]:
        return self.compilers.targets

    @cached_property
    def places(self) -> Places:
        folders = {"@build": str(self.settings.build), "@python": sysconfig.get_path("include")}
        folders |= toolkit_place(self.toolkit)
        if self.cutlass:
            folders["@cutlass"] = str(self.cutlass.root)
        if self.torch:
            folders["@torch"] = self.torch.root
        return Places(self.root, folders)

    @cached_property
    def workspace(self) -> Workspace:
        folders, probes = Folders(self.settings.build, self.slot), self.compilers.locator.probes
        return Workspace(
            self.root,
            folders,
            self.places,
            self.settings,
            self.environ,
            self.toolkit,
            self.host,
            probes,
            maps_paths=True,
        )

    @cached_property
    def expansion(self) -> Expansion:
        return expand(self.project.families, self.targets, self.toolkit.version, self.toolkit.supported)


def _cutlass(project: Project, environ: Mapping[str, str], fetcher: Fetcher) -> Cutlass | None:
    wanted, origin = project.table.cutlass, "pyproject.toml"
    if not wanted:
        return None
    if environ.get("CUTLASS_DIR"):
        wanted, origin = environ["CUTLASS_DIR"], "CUTLASS_DIR"
    elif PATTERN.fullmatch(wanted):
        return Cutlass(fetcher.cutlass_root(wanted), wanted)
    folder = Path(os.path.abspath(project.root / os.path.expanduser(wanted)))
    for root in (folder, folder / "cutlass_library/source", folder / "source", folder.parent):
        if (root / "include/cutlass/cutlass.h").exists():
            return Cutlass(root)
    raise KilnError(f"{folder} (from {origin}) has no include/cutlass/cutlass.h; name CUTLASS's root, or a version")


def _torch(project: Project, environ: Mapping[str, str], probes: Probes, toolkit: Toolkit) -> Torch | None:
    if not any(family.torch for family in project.families):
        return None
    torch = find_torch(environ, probes)
    if torch is None:
        raise KilnError(
            f"the project sets torch = true, and {sys.executable} has no PyTorch. Install it; "
            "under pip, also add --no-build-isolation or list torch in [build-system] requires"
        )
    if conflict := torch.conflict(toolkit.version):
        raise KilnError(conflict)
    return torch


def resolve(project: Project, settings: Settings, environ: Mapping[str, str], notify: Notify) -> Context:
    compilers = find_compilers(settings, environ, project.table.matrix.targets, notify)
    cutlass = _cutlass(project, environ, compilers.locator.fetcher)
    torch = _torch(project, environ, compilers.locator.probes, compilers.toolkit)
    return Context(project, settings, environ, compilers, cutlass, torch)

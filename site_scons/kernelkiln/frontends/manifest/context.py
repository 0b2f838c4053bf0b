"""A project and its variables, resolved into the toolkit, compiler and targets of one build."""

import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Notify, Probes
from kernelkiln.cache.paths import PathMap
from kernelkiln.compilers.gcc.host import HostCompiler
from kernelkiln.compilers.gcc.linking import library_candidates
from kernelkiln.engine.workspace import Workspace, toolkit_root
from kernelkiln.frontends.manifest.cutlass import Cutlass, find_cutlass
from kernelkiln.frontends.manifest.expand import expand
from kernelkiln.frontends.manifest.instances import Expansion
from kernelkiln.frontends.manifest.project import Project
from kernelkiln.model.arch import Target
from kernelkiln.settings import Settings
from kernelkiln.state.folders import Folders
from kernelkiln.toolkits.choice import Compilers, find_compilers
from kernelkiln.toolkits.libraries import WHEELS, CudaLibrary, find_library, header_folders
from kernelkiln.toolkits.toolkit import Toolkit
from kernelkiln.toolkits.torch import Torch, find_torch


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
    def cuda_libraries(self) -> dict[str, CudaLibrary]:
        """Those of CUDA's libraries that manifests name in `link`, unless their own `-L` folders have them."""
        found = {}
        for family in self.project.families:
            entries = family.options.link
            for name in (entry[2:] for entry in entries if entry.startswith("-l") and entry[2:] in WHEELS):
                own = library_candidates([*(entry for entry in entries if entry.startswith("-L")), f"-l{name}"])
                if name not in found and not any((self.root / path).exists() for path in own):
                    found[name] = find_library(name, self.toolkit, self.compilers.locator.fetcher)
        return {name: library for name, library in found.items() if library}

    @cached_property
    def library_headers(self) -> list[Path]:
        """Folders with headers that the toolkit lacks. PyTorch's own include several of CUDA's libraries'."""
        folders = [library.include for library in self.cuda_libraries.values() if library.include]
        folders += header_folders(self.toolkit, ("cublas", "cusparse", "cusolver", "curand")) if self.torch else []
        return list(dict.fromkeys(folders))

    @cached_property
    def paths(self) -> PathMap:
        folders = {"@build": str(self.settings.build), "@python": sysconfig.get_path("include")}
        folders |= toolkit_root(self.toolkit)
        if self.cutlass:
            folders["@cutlass"] = str(self.cutlass.root)
        if self.torch:
            folders["@torch"] = self.torch.root
        folders |= {f"@nvidia{number}": str(folder) for number, folder in enumerate(self.library_headers)}
        return PathMap(self.root, folders, relocatable=folders)

    @cached_property
    def workspace(self) -> Workspace:
        folders, probes = Folders(self.settings.build, self.slot), self.compilers.locator.probes
        return Workspace(
            self.root,
            folders,
            self.paths,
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


def _torch(project: Project, environ: Mapping[str, str], probes: Probes) -> Torch | None:
    if not any(family.torch for family in project.families):
        return None
    torch = find_torch(environ, probes)
    if torch is None:
        raise KilnError(
            f"the project sets torch = true, and {sys.executable} has no PyTorch. Install it; "
            "under pip, also add --no-build-isolation or list torch in [build-system] requires"
        )
    return torch


def resolve(project: Project, settings: Settings, environ: Mapping[str, str], notify: Notify) -> Context:
    torch = _torch(project, environ, Probes(settings.tools / "probes"))
    flags = [flag for family in project.families for flag in family.options.flags]
    groups = project.table.matrix.targets
    compilers = find_compilers(settings, environ, groups, notify, flags, torch.cuda if torch else None)
    if torch and (conflict := torch.conflict(compilers.toolkit.version)):
        raise KilnError(conflict)
    cutlass = find_cutlass(project, environ, compilers.locator.fetcher)
    if environ.get("CUTLASS_DIR") and not cutlass:
        note = "CUTLASS_DIR is not used: pyproject.toml does not set `cutlass`"
        compilers = replace(compilers, notes=(*compilers.notes, note))
    return Context(project, settings, compilers.environ, compilers, cutlass, torch)

"""A project and its variables, resolved into the toolkit, compiler and targets of one build."""

import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Notify, Probes
from kernelkiln.cuda import spelling
from kernelkiln.cuda.arch import Target
from kernelkiln.cuda.fetch import Fetcher
from kernelkiln.cuda.gpus import gpu_numbers
from kernelkiln.cuda.host import HostCompiler, find_host_compiler
from kernelkiln.cuda.locate import Locator
from kernelkiln.cuda.toolkit import Toolkit
from kernelkiln.cuda.torch import Torch, find_torch
from kernelkiln.cuda.version import PATTERN
from kernelkiln.driver.layout import Layout
from kernelkiln.execute.cache import Cache
from kernelkiln.execute.inputs import Places
from kernelkiln.manifest.models import Matrix
from kernelkiln.manifest.project import Project
from kernelkiln.manifest.variables import Settings
from kernelkiln.plan.expand import expand
from kernelkiln.plan.model import Expansion


@dataclass(frozen=True)
class Cutlass:
    """`version` is set where the folder is one that we fetch."""

    root: Path
    version: str | None = None


@dataclass(frozen=True)
class Context:
    project: Project
    settings: Settings
    environ: Mapping[str, str]
    locator: Locator
    toolkit: Toolkit
    toolkit_origin: str
    host: HostCompiler
    targets: tuple[Target, ...]
    targets_origin: str
    notes: tuple[str, ...]
    cutlass: Cutlass | None
    torch: Torch | None

    @property
    def root(self) -> Path:
        return self.project.root

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.settings.build, self.project.library)

    @cached_property
    def cache(self) -> Cache | None:
        return Cache(self.settings.cache, self.settings.cache_readonly) if self.settings.cache else None

    @cached_property
    def places(self) -> Places:
        folders = {"@build": str(self.settings.build), "@python": sysconfig.get_path("include")}
        # A toolkit that a distribution spreads over /usr must not claim the host compiler's headers.
        folders |= {"@cuda": self.toolkit.root} if self.toolkit.root != "/usr" else {}
        folders |= {"@cutlass": str(self.cutlass.root)} if self.cutlass else {}
        folders |= {"@torch": self.torch.root} if self.torch else {}
        return Places(self.root, folders)

    @cached_property
    def expansion(self) -> Expansion:
        return expand(self.project.families, self.targets, self.toolkit.version, self.toolkit.supported)

    def argument(self, path: Path) -> str:
        """A path as a command that runs in the project's root names it."""
        return str(path).removeprefix(f"{self.root}/")


def make_locator(settings: Settings, environ: Mapping[str, str], notify: Notify) -> Locator:
    return Locator(
        environ, Fetcher(settings.tools, settings.offline, environ, notify), Probes(settings.tools / "probes")
    )


def _about_arch(settings: Settings, error: KilnError) -> KilnError:
    return KilnError(f"arch={(settings.arch or 'native')[:200]} (from {settings.origin('arch')}): {error}")


def requested_targets(settings: Settings, matrix: Matrix) -> tuple[spelling.Request, str]:
    if settings.arch is None and not gpu_numbers():
        raise KilnError("no architecture is named, and there is no GPU to ask; add one, such as arch=sm_90a")
    try:
        request = spelling.parse(settings.arch or "native", matrix.targets, gpu_numbers)
    except KilnError as error:
        raise _about_arch(settings, error) from None
    return request, settings.origin("arch") if settings.arch else "the GPUs present"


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


def check_path_for_nvcc(path: str) -> str:
    if found := re.search(r'["$`,\\\n]', path):
        raise KilnError(f"nvcc hands paths to a shell, and cannot take the {found[0]!r} in {path}; rename or move it")
    return path


def resolve(project: Project, settings: Settings, environ: Mapping[str, str], notify: Notify) -> Context:
    request, targets_origin = requested_targets(settings, project.table.matrix)
    locator = make_locator(settings, environ, notify)
    host = find_host_compiler(settings.cxx, environ, locator.probes)
    found = locator.choose(settings.cuda, settings.origin("cuda"), request.targets)
    try:
        targets, notes = found.toolkit.resolve(request)
    except KilnError as error:
        raise _about_arch(settings, error) from None
    return Context(
        project=project,
        settings=settings,
        environ=environ,
        locator=locator,
        toolkit=found.toolkit,
        toolkit_origin=found.origin,
        host=host,
        targets=targets,
        targets_origin=targets_origin,
        notes=tuple(notes),
        cutlass=_cutlass(project, environ, locator.fetcher),
        torch=_torch(project, environ, locator.probes, found.toolkit),
    )

"""Choosing a toolkit."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Probes
from kernelkiln.toolchain import catalog
from kernelkiln.toolchain.arch import Target
from kernelkiln.toolchain.fetch import Fetcher
from kernelkiln.toolchain.toolkit import Toolkit, probe
from kernelkiln.toolchain.version import PATTERN, Version

VARIABLES = ("CUDACXX", "CUDA_HOME", "CUDA_PATH")
USUAL_PLACES = ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda")
INSTALLED = "installed"


@dataclass(frozen=True)
class Found:
    toolkit: Toolkit
    origin: str


@dataclass(frozen=True)
class Locator:
    environ: Mapping[str, str]
    fetcher: Fetcher
    probes: Probes
    system_root: Path = Path("/")

    def choose(self, wanted: str | None, origin: str, targets: Sequence[Target]) -> Found:
        """A toolkit that the user named is taken as it is. Otherwise the first that has all the targets."""
        if wanted and PATTERN.fullmatch(wanted):
            version = Version(wanted)
            match = next((found for found in self.installed() if found.toolkit.version.release == version), None)
            return Found(match.toolkit if match else self._probe(self.fetcher.toolkit(version)), origin)
        if wanted and wanted != INSTALLED:
            nvcc = self._nvcc_at(wanted)
            if nvcc is None:
                raise KilnError(f"cuda={wanted} (from {origin}) has no nvcc; give a toolkit's folder, or a version")
            return Found(self._probe(nvcc), origin)
        if (compiler := self.environ.get("CUDACXX")) and not self._nvcc_at(compiler):
            raise KilnError(f"CUDACXX={compiler} is not a program; point it at nvcc, or unset it")

        first = None
        for found in self.installed():
            if found.origin in VARIABLES or all(map(found.toolkit.supports, targets)):
                return found
            first = first or found
        version = max([catalog.DEFAULT_TOOLKIT, *filter(None, map(catalog.first_toolkit, targets))])
        would_help = all(catalog.may_support(version, target) for target in targets)
        if first and (not would_help or self.fetcher.offline or wanted == INSTALLED):
            return first
        if wanted == INSTALLED:
            raise KilnError(
                "no CUDA toolkit is installed. Install one with "
                f"pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={version}.*', or set CUDA_HOME"
            )
        if any(catalog.is_dropped(target, version) for target in targets):
            version = catalog.LAST_OF_12
        return Found(self._probe(self.fetcher.toolkit(version)), "the user's cache")

    def installed(self) -> Iterator[Found]:
        """Every working toolkit on this machine, the most deliberate choice first."""
        seen = set()
        for nvcc, origin in self._candidates():
            try:
                toolkit = self._probe(nvcc)
            except KilnError:
                if origin in VARIABLES:
                    raise
                continue
            if (home := os.path.realpath(toolkit.root)) not in seen:
                seen.add(home)
                yield Found(toolkit, origin)

    def _candidates(self) -> Iterator[tuple[Path, str]]:
        places = [(self.environ[name], name) for name in VARIABLES if self.environ.get(name)] + [("nvcc", "PATH")]
        yield from ((nvcc, origin) for place, origin in places if (nvcc := self._nvcc_at(place)))
        for pattern in USUAL_PLACES:
            for nvcc in sorted(self.system_root.glob(f"{pattern}/bin/nvcc"), reverse=True):
                yield nvcc, "its usual folder"
        for folder in filter(os.path.isdir, sys.path):
            yield from ((nvcc, "the Python environment") for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc"))
        yield from ((nvcc, "the user's cache") for nvcc in self.fetcher.fetched_toolkits())

    def _nvcc_at(self, place: str) -> Path | None:
        place = os.path.expanduser(place)
        for candidate in (os.path.join(place, "bin", "nvcc"), os.path.join(place, "nvcc"), place):
            if found := shutil.which(candidate, path=self.environ.get("PATH", "")):
                return Path(os.path.abspath(found))
        return None

    def _probe(self, nvcc: Path) -> Toolkit:
        # nvcc looks for its siblings beside the name it was called by, so a lone link to it does not work.
        real = nvcc.resolve()
        lone_link = nvcc.is_symlink() and real.name == "nvcc" and not nvcc.with_name("nvcc.profile").exists()
        return probe(str(real if lone_link else nvcc), self.environ, self.probes)

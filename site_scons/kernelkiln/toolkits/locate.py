"""Choosing a toolkit."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Probes
from kernelkiln.model.version import PATTERN, Version
from kernelkiln.toolkits import catalog, fit
from kernelkiln.toolkits.fetch import Fetcher
from kernelkiln.toolkits.fit import Requirements
from kernelkiln.toolkits.toolkit import Toolkit, probe

VARIABLES = ("CUDACXX", "CUDA_HOME", "CUDA_PATH")
USUAL_PLACES = ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda")
INSTALLED, AUTO = "installed", "auto"


@dataclass(frozen=True)
class Found:
    """A toolkit, and what led to it."""

    toolkit: Toolkit
    origin: str


@dataclass(frozen=True)
class Locator:
    """Looks for toolkits on one machine."""

    environ: Mapping[str, str]
    fetcher: Fetcher
    probes: Probes
    system_root: Path = Path("/")

    def choose(
        self,
        wanted: str | None,
        origin: str,
        needs: Requirements,
        compiles: Callable[[Toolkit], bool] = lambda _: True,
    ) -> Found:
        """A toolkit that the user named is taken as it is. Otherwise the first that suits, or one that is fetched.

        Each installed one is tried with `compiles`, so that one with a clash that the catalog lacks is passed over too.
        """
        if wanted and PATTERN.fullmatch(wanted):
            version = Version(wanted)
            match = next((found for found in self.installed() if found.toolkit.version.release == version), None)
            return (
                self._usable(Found(match.toolkit, origin), needs, compiles)
                if match
                else self._fetch(version, needs, origin)
            )
        if wanted and wanted not in (INSTALLED, AUTO):
            nvcc = self._nvcc_at(wanted)
            if nvcc is None:
                raise KilnError(f"cuda={wanted} (from {origin}) has no nvcc; give a toolkit's folder, or a version")
            return self._usable(Found(self._probe(nvcc), origin), needs, compiles)
        if (compiler := self.environ.get("CUDACXX")) and not self._nvcc_at(compiler):
            raise KilnError(f"CUDACXX={compiler} is not a program; point it at nvcc, or unset it")
        first = unexplained = None
        for found in self.installed():
            toolkit = found.toolkit
            if found.origin in VARIABLES:
                return self._usable(found, needs, compiles)
            runs = all(map(toolkit.supports, needs.targets)) and not any(fit.run_time_clashes(toolkit.version, needs))
            if runs and compiles(toolkit):
                return found
            if runs and not any(fit.host_clashes(toolkit.version, needs)):
                unexplained = unexplained or found
            first = first or found
        # Nothing says that another release would do better, and the build will show the compiler's own message.
        if unexplained:
            return unexplained
        # A build for a newer driver is better than none.
        best = fit.best_release(needs) or fit.best_release(replace(needs, driver=None))
        is_no_better = best is None or (first and first.toolkit.version.release == best)
        if first and (is_no_better or self.fetcher.offline or wanted == INSTALLED):
            return self._usable(first, needs, compiles)
        if best is None:
            nearest = min(fit.releases_by_preference(needs), key=lambda release: len(fit.clashes(release, needs)))
            raise KilnError(
                f"no CUDA release suits this build. The nearest is {nearest}: " + "; ".join(fit.clashes(nearest, needs))
            )
        if wanted == INSTALLED:
            raise KilnError(
                "no CUDA toolkit is installed. Install one with "
                "pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"
                f"=={max(best, catalog.DEFAULT_TOOLKIT)}.*', or set CUDA_HOME"
            )
        return self._fetch(best, needs, "the user's cache")

    def _usable(self, found: Found, needs: Requirements, compiles: Callable[[Toolkit], bool]) -> Found:
        if (clash := next(fit.host_clashes(found.toolkit.version, needs), None)) and not compiles(found.toolkit):
            raise KilnError(f"the toolkit in {found.toolkit.root} (from {found.origin}) cannot compile here: {clash}")
        return found

    def _fetch(self, version: Version, needs: Requirements, origin: str) -> Found:
        if len(version.parts) == 1:
            suiting = (r for r in fit.releases_by_preference(needs) if r == version and not fit.clashes(r, needs))
            version = next(suiting, version)
        if clash := next(fit.host_clashes(version, needs), None):
            raise KilnError(f"cuda={version} (from {origin}) cannot compile here: {clash}")
        return Found(self._probe(self.fetcher.toolkit(version)), origin)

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

    def at(self, place: str) -> list[Toolkit]:
        """The one in this folder or with this nvcc, if there is one."""
        return [self._probe(nvcc)] if (nvcc := self._nvcc_at(place)) else []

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

"""The programs that compile a lazy file's kernels. They need no host compiler, so a server need not have one."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.model.lazy import Laziness
from kernelkiln.model.version import PATTERN, Version
from kernelkiln.toolkits.locate import AUTO, INSTALLED, Locator
from kernelkiln.toolkits.toolkit import Toolkit

# Debian keeps these apart from nvcc.
_DEBIANS_FOLDER = "/usr/lib/nvidia-cuda-toolkit"


class DeviceTools(NamedTuple):
    """`programs` has the paths of cicc, ptxas and fatbinary."""

    programs: dict[str, str]
    variables: dict[str, str]

    def path_of(self, program: str) -> str:
        if program not in self.programs:
            raise KilnError(f"its kernels ask for {program}, which is no compiler of CUDA's; build it again")
        return self.programs[program]


def device_tools(toolkit: Toolkit) -> DeviceTools | None:
    """None if it lacks one."""
    search = os.pathsep.join([f"{toolkit.root}/nvvm/bin", toolkit.bin, f"{_DEBIANS_FOLDER}/bin"])
    programs = {name: shutil.which(name, path=search) or "" for name in ("cicc", "ptxas", "fatbinary")}
    libdevice = next(filter(os.path.isdir, [f"{toolkit.root}/nvvm/libdevice", f"{_DEBIANS_FOLDER}/libdevice"]), "")
    return DeviceTools(programs, {"NVVMIR_LIBRARY_DIR": libdevice}) if libdevice and all(programs.values()) else None


def _candidates(locator: Locator, wanted: str | None, builder: str, release: Version) -> Iterator[Toolkit]:
    if wanted and wanted not in (AUTO, INSTALLED) and not PATTERN.fullmatch(wanted):
        yield from locator.at(wanted)
        return
    with contextlib.suppress(KilnError, OSError):
        # Anybody could have put a program at a path that is left over from another machine.
        if builder and Path(builder).stat().st_uid in (0, os.geteuid()):
            yield from locator.at(builder)
    with contextlib.suppress(KilnError):
        yield from (found.toolkit for found in locator.installed())
    if wanted and wanted != INSTALLED:
        yield from locator.at(str(locator.fetcher.toolkit(release)))


def find_device_tools(locator: Locator, wanted: str | None, builder: str, laziness: Laziness) -> DeviceTools:
    """Those of the versions that built the file, with the nvcc `builder`. Only `cuda=` lets one be fetched."""
    version, seen = laziness.nvcc_version, dict[str, None]()
    for toolkit in _candidates(locator, wanted, builder, Version(Version(version).release)):
        is_same = (toolkit.nvcc_version, toolkit.ptxas_version) == (version, laziness.ptxas_version)
        if is_same and (tools := device_tools(toolkit)):
            return tools
        seen[f"{toolkit.root} {'lacks cicc or libdevice' if is_same else f'has {toolkit.nvcc_version}'}"] = None
    if Version(version) >= "13":
        install = f"pip install nvidia-cuda-nvcc=={laziness.ptxas_version} nvidia-nvvm=={version}"
    else:
        install = f"conda install -c conda-forge cuda-nvcc={version}"
    raise KilnError(
        f"it needs the toolkit that built it, CUDA {version}, and {'; '.join(seen) or 'none is installed'}. "
        f"Type `{install}`, or set KERNELKILN_CUDA to that toolkit's folder, or to auto to fetch it"
    )

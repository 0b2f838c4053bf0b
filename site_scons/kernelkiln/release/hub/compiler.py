"""The host compiler of a release for the hub, whose libraries must load with an old glibc."""

import sysconfig
from collections.abc import Mapping
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import link_atomic
from kernelkiln.base.tools import Notify, tool_output
from kernelkiln.compilers.gcc.host import named_in_nvcc_flags
from kernelkiln.model.version import Version
from kernelkiln.release.hub.rules import GLIBC
from kernelkiln.settings import Settings
from kernelkiln.toolkits.choice import host_compiler, make_locator

# From here on, `dlopen` and the threads' functions have new symbol versions, and the CUDA runtime calls them.
_NEVER_FITS_FROM = "2.34"


def show_python_headers(compiler: Path, python_include: Path) -> None:
    """Debian's Python.h includes a file from /usr/include, where a compiler with headers of its own does not look."""
    sysroot = Path(tool_output([compiler, "-print-sysroot"]).strip())
    for config in python_include.parent.glob(f"*-linux-gnu/{python_include.name}/pyconfig.h"):
        link = sysroot / "usr/include" / config.parent.relative_to(python_include.parent)
        if not link.is_symlink():
            link_atomic(link, config.parent)


def compiler_variables(settings: Settings, environ: Mapping[str, str], notify: Notify) -> dict[str, str]:
    """A `cxx` that is fetched, unless the machine's own compiler will do or the user has named one."""
    locator = make_locator(settings, environ, notify)
    host = host_compiler(settings, environ, locator.probes)[0]
    if not host.glibc or Version(host.glibc) <= GLIBC:
        return {}
    if not settings.cxx and not named_in_nvcc_flags(environ):
        compiler = locator.fetcher.compiler_for_glibc(GLIBC)
        show_python_headers(compiler, Path(sysconfig.get_path("include")))
        return {"cxx": str(compiler)}
    if Version(host.glibc) >= _NEVER_FITS_FROM:
        origin = "nvcc's flags in the environment" if named_in_nvcc_flags(environ) else settings.origin("cxx")
        raise KilnError(
            f"the hub takes libraries for glibc {GLIBC}, and {host.path} (from {origin}) links against {host.glibc}; "
            "name no compiler, and one that fits is fetched"
        )
    return {}

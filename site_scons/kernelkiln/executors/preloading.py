"""Small libraries that are preloaded into the compilers."""

import re
from collections.abc import Mapping
from pathlib import Path

from kernelkiln import sharing
from kernelkiln.base.quantities import MIB
from kernelkiln.base.tools import run_tool

# Compilers chase pointers through gigabytes of heap. Below this peak, huge pages do not pay.
HUGE_PAGES_LEAST_PEAK_BYTES = 512 * MIB
FORK_SOURCE = Path(sharing.__file__).with_name("forking.c")


def _is_usable(source: Path, compiler: str, library: str, root: Path, environ: Mapping[str, str]) -> bool:
    """Build `library`, and tell whether programs that start in `root` can load it."""
    if re.search(r"[\s:$]", library):
        return False
    command = [compiler, "-pipe", "-x", "c", "-O1", "-shared", "-fPIC", str(source), "-o", library, "-ldl"]
    if not (root / library).exists() and run_tool(command, environ, root).returncode:
        return False
    # The loader complains, and goes on, where the build folder is mounted noexec.
    return "LD_PRELOAD" not in run_tool([compiler, "--version"], {**environ, "LD_PRELOAD": library}, root).stdout


def _put_first(added: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    return {name: ":".join(filter(None, [text, environ.get(name)])) for name, text in added.items()}


def prompt_stub_variables(compiler: str, library: str, root: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that make cicc write the host's stub at once. Empty if `library` cannot be made or loaded."""
    if not _is_usable(Path(__file__).with_name("prompt_stub.c"), compiler, library, root, environ):
        return {}
    return _put_first({"LD_PRELOAD": library}, environ)


def huge_page_variables(compiler: str, library: str, root: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that give programs transparent huge pages. Empty if `library` cannot be made or loaded."""
    if not _is_usable(Path(__file__).with_name("huge_pages.c"), compiler, library, root, environ):
        return {}
    return _put_first({"LD_PRELOAD": library, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}, environ)


def fork_library(compiler: str, library: str, root: Path, environ: Mapping[str, str]) -> str:
    """`library`, which makes a front end fork. Empty if it cannot be made or loaded."""
    return library if _is_usable(FORK_SOURCE, compiler, library, root, environ) else ""

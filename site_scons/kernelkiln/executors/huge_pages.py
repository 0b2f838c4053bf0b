"""Transparent huge pages for compilers, which chase pointers through gigabytes of heap."""

import re
from collections.abc import Mapping
from pathlib import Path

from kernelkiln.base.quantities import MIB
from kernelkiln.base.tools import run_tool

LEAST_PEAK_BYTES = 512 * MIB


def huge_page_variables(compiler: str, library: str, root: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Build `library`, and give the variables that make programs started in `root` use it. Empty if that fails."""
    if re.search(r"[\s:$]", library):
        return {}
    source = Path(__file__).with_suffix(".c")
    if (
        not (root / library).exists()
        and run_tool(
            [compiler, "-pipe", "-x", "c", "-O1", "-shared", "-fPIC", source, "-o", library], environ, root
        ).returncode
    ):
        return {}
    added = {"LD_PRELOAD": library, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    variables = {name: ":".join(filter(None, [text, environ.get(name)])) for name, text in added.items()}
    # The loader complains, and goes on, where the build folder is mounted noexec.
    return {} if "LD_PRELOAD" in run_tool([compiler, "--version"], {**environ, **variables}, root).stdout else variables

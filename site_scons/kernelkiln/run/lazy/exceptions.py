"""Where `lazy=` does not apply, whatever the file."""

import re
from collections.abc import Mapping

from kernelkiln.run.other_caches import why_kept_elsewhere
from kernelkiln.run.processes import Ancestry

TESTS_THE_COMPILER = "a build tool's own test must fail where plain nvcc fails"
_OF_A_TEST = re.compile(r"/(?:CMakeTmp|CMakeScratch|CompilerId\w+|meson-private)(?:/|$)|^conftest\.")


def why_not_lazy_here(cwd: str, source: str, around: Ancestry, environ: Mapping[str, str]) -> str:
    """Empty if a compiler that was started so may get a lazy object."""
    if _OF_A_TEST.search(cwd) or _OF_A_TEST.search(source):
        return TESTS_THE_COMPILER
    return why_kept_elsewhere(around, environ, "a whole one")

"""Where `lazy=` does not apply, whatever the file."""

import re
from collections.abc import Mapping

from kernelkiln.run.other_caches import why_kept_elsewhere
from kernelkiln.run.processes import Ancestry

TESTS_THE_COMPILER = "a build tool's own test must fail where plain nvcc fails"
_FOLDER_OF_TESTS = re.compile(r"/(?:CMakeTmp|CMakeScratch|CompilerId\w+|meson-private)(?:/|$)")


def why_not_lazy_here(cwd: str, source: str, around: Ancestry, environ: Mapping[str, str]) -> str:
    """Empty if a compiler that was started so may get a lazy object."""
    if _FOLDER_OF_TESTS.search(cwd) or _FOLDER_OF_TESTS.search(source):
        return TESTS_THE_COMPILER
    return why_kept_elsewhere(around, environ, "a whole one")

"""The test compiles with which a configure step finds out what a compiler can do.

They are tiny, and the build tool draws lasting conclusions from them, so a run leaves them to the compiler.
"""

import os
import re

from kernelkiln.compilers.arguments import OPERAND, given
from kernelkiln.frontends.commands.invocation import Invocation

# The folders and names that CMake, Meson, SCons, Autoconf and Rust's `cc` crate give them.
_OF_A_PROBE = re.compile(
    r"/(?:CMakeTmp|CMakeScratch|CMakeFiles/[^/]+/CompilerId\w+|meson-private|\.sconf_temp)/"
    r"|/conftest\.\w+$|/flag_check\.\w+$"
)


def is_probe(invocation: Invocation) -> bool:
    names = ["", *given(invocation.parsed, OPERAND), *given(invocation.parsed, "-o")]
    return any(_OF_A_PROBE.search(os.path.join(invocation.cwd, name)) for name in names)

"""What `profile=` adds to nvcc's flags."""

import re
from collections.abc import Sequence

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import Flag
from kernelkiln.compilers.nvcc import flags
from kernelkiln.model.version import Version

# The higher levels gain no more on light kernels, and make CUTLASS compile several times slower.
DEVELOPMENT_FLAG = "--Ofast-compile=min"
FIRST_WITH_FAST_COMPILE = "12.9"


def sets_level_of_ptxas(parsed: Sequence[Flag]) -> bool:
    """ptxas refuses `--Ofast-compile` beside a level of its own."""
    words = (word for text in flags.values(parsed, "-Xptxas") for word in flags.tool_words(text))
    return any(re.match(r"-O|--opt-level|--Ofast-compile", word) for word in words)


def profile_flags(profile: str, cuda: Version) -> list[str]:
    if profile == "dev" and cuda < FIRST_WITH_FAST_COMPILE:
        raise KilnError("profile=dev needs CUDA 12.9 or newer; add cuda=13.0, or drop it")
    return {"release": [], "dev": [DEVELOPMENT_FLAG], "debug": ["-G", "-g"]}[profile]

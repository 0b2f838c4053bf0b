"""What `profile=` adds to nvcc's flags."""

from kernelkiln.base.errors import KilnError
from kernelkiln.model.version import Version

# The higher levels gain no more on light kernels, and make CUTLASS compile several times slower.
DEVELOPMENT_FLAG = "--Ofast-compile=min"
FIRST_WITH_FAST_COMPILE = "12.9"


def profile_flags(profile: str, cuda: Version) -> list[str]:
    if profile == "dev" and cuda < FIRST_WITH_FAST_COMPILE:
        raise KilnError("profile=dev needs CUDA 12.9 or newer; add cuda=13.0, or drop it")
    return {"release": [], "dev": [DEVELOPMENT_FLAG], "debug": ["-G", "-g"]}[profile]

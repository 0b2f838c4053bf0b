"""Kernels' names as people wrote them."""

import contextlib
import functools
import re
import subprocess
from collections.abc import Iterable

from kernelkiln.compilers.gcc.mangling import read_name

MOST_CHARACTERS = 100


@functools.cache
def template_of(kernel: str) -> str:
    """Its name without any arguments, which all instances of a template share."""
    return "::".join(filter(None, read_name(kernel).path)) or kernel


def _without_signature(name: str) -> str:
    name, depth = name.replace("(anonymous namespace)::", "").removeprefix("void "), 0
    for bracket in reversed(list(re.finditer(r"[()]", name))) if name.endswith(")") else ():
        depth += 1 if bracket[0] == ")" else -1
        if not depth:
            return name[: bracket.start()]
    return name


def signatures(kernels: Iterable[str]) -> dict[str, str]:
    """By their mangled names. Without binutils' c++filt, they stay as they are."""
    names = list(dict.fromkeys(kernels))
    with contextlib.suppress(OSError, ValueError):
        if names:
            asked = subprocess.run(
                ["c++filt", "--no-recurse-limit"], input="\n".join(names), capture_output=True, text=True
            )
            return dict(zip(names, asked.stdout.splitlines(), strict=True))
    return {name: name for name in names}


def demangled(kernels: Iterable[str]) -> dict[str, str]:
    """Their signatures, without the result type and the parameters."""
    return {kernel: _without_signature(text) for kernel, text in signatures(kernels).items()}


def shortened(name: str) -> str:
    """Instances of one template often differ only near their end."""
    half = MOST_CHARACTERS // 2
    return name if len(name) <= MOST_CHARACTERS else f"{name[:half]}...{name[-half:]}"

"""What nvcc's `-gencode`, `-arch` and `-code` ask for, one cubin or PTX text at a time."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import Flag
from kernelkiln.compilers.nvcc.flags import last_value, values
from kernelkiln.model.arch import Target, named

_GENCODE = re.compile(r"arch=(compute_\w+),code=(.+)")
_PUNCTUATION = re.compile(r"""[\s"'\\\[\]]""")


class Code(NamedTuple):
    """`name` is such as `sm_86`, `compute_80` or `lto_80`. It is made from the pass for `virtual`."""

    virtual: str
    name: str

    @property
    def target(self) -> Target:
        """Code for link-time optimisation counts as PTX."""
        return named(self.name.replace("lto_", "compute_"))

    @property
    def words(self) -> tuple[str, str]:
        return "-gencode", f"arch={self.virtual},code={self.name}"


def _virtual(real: str) -> str:
    return "compute_" + real.partition("_")[2]


def _of_gencode(value: str) -> list[Code]:
    found = _GENCODE.fullmatch(_PUNCTUATION.sub("", value))
    if not found:
        raise KilnError(f"-gencode {value} is not understood")
    return [Code(found[1], name) for name in found[2].split(",")]


def _of_arch(arch: str, every: Callable[[str], Sequence[str]]) -> list[Code]:
    """A real architecture brings its PTX, and one with a suffix the plain PTX too."""
    if arch in ("all", "all-major"):
        cubins = [Code(_virtual(name), name) for name in every(arch)]
        newest_major = f"compute_{max(code.target.number for code in cubins) // 10}0"
        return [*cubins, Code(newest_major, newest_major)]
    virtual, plain = _virtual(arch), _virtual(arch).rstrip("af")
    if arch.startswith("sm_"):
        return [Code(virtual, arch), Code(virtual, virtual), Code(plain, plain)]
    return [Code(virtual, arch)]


def codes_in(parsed: Sequence[Flag], every: Callable[[str], Sequence[str]]) -> list[Code]:
    """`every` names the cubins of `all` or `all-major`. Raises `KilnError` unless each code is known here."""
    codes = [code for value in values(parsed, "-gencode") for code in _of_gencode(value)]
    arch = last_value(parsed, "-arch")
    if listed := ",".join(values(parsed, "-code")):
        codes += _of_gencode(f"arch={arch},code={listed}")
    elif arch:
        codes += _of_arch(arch, every)
    return [code for code in dict.fromkeys(codes) if code.target]

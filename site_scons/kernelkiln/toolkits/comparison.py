"""How one of our objects differs from the one that plain nvcc makes of the same file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelkiln.compilers.gcc.objects import UnknownObject
from kernelkiln.toolkits.binary import Cuobjdump
from kernelkiln.toolkits.host_code import HostCode, read_host_code
from kernelkiln.toolkits.kernel_code import ONLY_ORDER, Kernels, how_it_differs, read_kernels
from kernelkiln.toolkits.linkage import Linkage, linkage_differences

MAX_LINE_CHARACTERS = 1200


@dataclass
class Comparison:
    """How much was compared, and each difference under its file's name. `reordered` kernels count as none."""

    kernels: int = 0
    symbols: int = 0
    differences: list[str] = field(default_factory=list)
    reordered: list[str] = field(default_factory=list)

    def add(self, other: "Comparison") -> None:
        self.kernels, self.symbols = self.kernels + other.kernels, self.symbols + other.symbols
        self.differences += other.differences
        self.reordered += other.reordered


def _kernel_differences(plain: Kernels, ours: Kernels) -> Iterator[tuple[str, str]]:
    for key in sorted(plain.keys() | ours.keys()):
        if key in plain and key in ours:
            how = how_it_differs(plain[key], ours[key])
        else:
            how = "is missing" if key in plain else "is one too many"
        if how:
            yield f"{key[1][: MAX_LINE_CHARACTERS // 2]} on {key[0]}", how


def _host_code_differences(plain: HostCode, ours: HostCode) -> Iterator[str]:
    for name, content in plain.contents.items():
        if name in ours.contents and content != ours.contents[name]:
            what = "code" if name in plain.functions else "data"
            yield f"{name[: MAX_LINE_CHARACTERS // 2]} has different host {what}"


def _linkage_differences(plain: Path, ours: Path, code: tuple[HostCode, HostCode]) -> list[str]:
    """Of an object for link-time optimisation, which is never fused, only the strong symbols can be read."""
    try:
        return list(linkage_differences(Linkage(plain), Linkage(ours)))
    except UnknownObject:
        return [f"only one of the objects has the symbol {name}" for name in sorted(code[0].strong ^ code[1].strong)]


def compare(label: str, plain: Path, ours: Path, tool: Cuobjdump, with_host_code: bool) -> Comparison:
    """Host code can be compared only where plain nvcc had all the flags that the cut gives the host compiler."""
    kernels, host = (read_kernels(plain, tool), read_kernels(ours, tool)), (read_host_code(plain), read_host_code(ours))
    result, found = Comparison(len(kernels[1]), len(host[1].strong)), []
    for kernel, how in _kernel_differences(*kernels):
        if how == ONLY_ORDER:
            result.reordered.append(f"{label}: {kernel} {how}")
        else:
            found.append(f"{kernel} {how}")
    found += _linkage_differences(plain, ours, host)
    found += _host_code_differences(*host) if with_host_code else ()
    result.differences = [f"{label}: {text[:MAX_LINE_CHARACTERS]}" for text in found]
    return result

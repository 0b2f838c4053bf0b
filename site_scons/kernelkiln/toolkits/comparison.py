"""How one of our objects differs from the one that plain nvcc makes of the same file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelkiln.toolkits.binary import Cuobjdump, Sass
from kernelkiln.toolkits.host_code import HostCode, read_host_code

MAX_NAME_CHARACTERS = 1000


def kernel_differences(plain: Sass, ours: Sass) -> Iterator[str]:
    for arch, name in sorted(plain.keys() | ours.keys()):
        if plain.get((arch, name)) != ours.get((arch, name)):
            how = "is missing" if (arch, name) not in ours else "has different SASS"
            how = how if (arch, name) in plain else "is one too many"
            yield f"{name[:MAX_NAME_CHARACTERS]} on {arch} {how}"


def _symbol_differences(plain: HostCode, ours: HostCode) -> Iterator[str]:
    """Whether an inline function is emitted at all is the host compiler's choice, so only strong symbols must exist."""
    for name in sorted(plain.strong ^ ours.strong):
        yield f"the symbol {name[:MAX_NAME_CHARACTERS]} " + (
            "is missing" if name in plain.strong else "is one too many"
        )


def _host_code_differences(plain: HostCode, ours: HostCode) -> Iterator[str]:
    for name, content in plain.contents.items():
        if name in ours.contents and content != ours.contents[name]:
            yield f"{name[:MAX_NAME_CHARACTERS]} has different host {'code' if name in plain.functions else 'data'}"


@dataclass
class Comparison:
    """How much was compared, and each difference under its file's name."""

    kernels: int = 0
    symbols: int = 0
    differences: list[str] = field(default_factory=list)

    def add(self, other: "Comparison") -> None:
        self.kernels, self.symbols = self.kernels + other.kernels, self.symbols + other.symbols
        self.differences += other.differences


def compare(label: str, plain: Path, ours: Path, tool: Cuobjdump, with_host_code: bool) -> Comparison:
    """Host code can be compared only where plain nvcc, too, gave each function a section of its own."""
    sass, host = (tool.sass(plain), tool.sass(ours)), (read_host_code(plain), read_host_code(ours))
    found = [*kernel_differences(*sass), *_symbol_differences(*host)]
    found += _host_code_differences(*host) if with_host_code else ()
    return Comparison(len(sass[1]), len(host[1].strong), [f"{label}: {text}" for text in found])

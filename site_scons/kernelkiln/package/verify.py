"""Comparing two builds of the same sources."""

from dataclasses import dataclass, field

from kernelkiln.base.quantities import some
from kernelkiln.cuda.binary import Cuobjdump, Sass
from kernelkiln.cuda.elf import dynamic_symbols
from kernelkiln.package.contents import Contents


@dataclass
class Comparison:
    kernels: int = 0
    symbols: int = 0
    differences: list[str] = field(default_factory=list)


def sass_differences(first: Sass, second: Sass) -> list[str]:
    return [
        f"{name[:150]} on {arch} "
        + ("has different SASS" if (arch, name) in first.keys() & second.keys() else "is in one build only")
        for arch, name in sorted(first.keys() | second.keys())
        if first.get((arch, name)) != second.get((arch, name))
    ]


def compare(first: Contents, second: Contents, tool: Cuobjdump) -> Comparison:
    """Weak symbols are left out: whether an inline function is emitted at all is the host compiler's choice."""
    result = Comparison()
    for (library, one), (_, other) in zip(first.libraries, second.libraries, strict=True):
        ours, theirs = dynamic_symbols(one).strong, dynamic_symbols(other).strong
        if ours != theirs:
            result.differences.append(f"{library.file}: only one build exports {some(sorted(ours ^ theirs))}")
        sass = tool.sass(one)
        result.differences += [f"{library.file}: {text}" for text in sass_differences(sass, tool.sass(other))]
        result.kernels, result.symbols = result.kernels + len(sass), result.symbols + len(ours)
    return result

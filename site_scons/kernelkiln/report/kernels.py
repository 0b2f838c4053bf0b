"""Kernels' registers, spills and sizes: what has changed, and what is past the limit."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from kernelkiln.base.quantities import count
from kernelkiln.model.contents import Kernel
from kernelkiln.report.names import demangled, shortened
from kernelkiln.state.journal import FileEntry, KernelChange

MOST_SHOWN = 8
_FIGURES = {"registers": "registers", "spill_bytes": "spilled bytes", "code_bytes": "bytes of code"}


def kernel_of(change: KernelChange) -> Kernel:
    kernel = change.after or change.before
    assert kernel
    return kernel


def what_changed(change: KernelChange) -> str:
    if not (change.before and change.after):
        return "is new" if change.after else "is gone"
    pairs = ((word, getattr(change.before, field), getattr(change.after, field)) for field, word in _FIGURES.items())
    return ", ".join(f"{word} {old} -> {new}".replace("None", "unknown") for word, old, new in pairs if old != new)


def by_importance(changes: Iterable[KernelChange]) -> list[KernelChange]:
    """The largest change in registers comes first, then in spills, then in size. New or gone kernels are last."""

    def rank(change: KernelChange) -> list[int]:
        before, after = change.before, change.after
        return [-abs((getattr(after, f) or 0) - (getattr(before, f) or 0)) if before and after else 0 for f in _FIGURES]

    return sorted(changes, key=rank)


def change_lines(changes: Sequence[KernelChange], verbose: bool) -> Iterator[str]:
    shown = by_importance(changes)[: None if verbose else MOST_SHOWN]
    names = demangled(kernel_of(change).name for change in shown)
    for change in shown:
        kernel = kernel_of(change)
        yield f"kernel {shortened(names[kernel.name])} [{kernel.arch}] in {change.file}: {what_changed(change)}"
    if rest := len(changes) - len(shown):
        yield f"{count(rest, 'more kernel')} changed; `kernelkiln report` lists all"


def changes_json(changes: Sequence[KernelChange]) -> list[dict[str, Any]]:
    names = demangled(kernel_of(change).name for change in changes)

    def figures(kernel: Kernel | None) -> dict[str, int | None] | None:
        return {field: getattr(kernel, field) for field in _FIGURES} if kernel else None

    return [
        {"kernel": names[kernel.name], "arch": kernel.arch, "file": change.file}
        | {"before": figures(change.before), "after": figures(change.after)}
        for change in by_importance(changes)
        for kernel in [kernel_of(change)]
    ]


def kernels_json(files: Iterable[FileEntry]) -> list[dict[str, Any]]:
    pairs = list(kernels_of(files))
    names = demangled(kernel.name for _, kernel in pairs)
    return [{"kernel": names[kernel.name], "file": file, **msgspec.structs.asdict(kernel)} for file, kernel in pairs]


def past_the_limit(kernels: Iterable[tuple[str, Kernel]], most_bytes: int | None) -> str:
    """An error's text, or "" if all are within it. Each kernel comes with its file's name.

    Where nothing tells the spills, the stack frame that holds them must be within the limit.
    """

    def size(kernel: Kernel) -> int:
        return kernel.stack_bytes if kernel.spill_bytes is None else kernel.spill_bytes

    past = [] if most_bytes is None else [pair for pair in kernels if size(pair[1]) > most_bytes]
    if not past:
        return ""
    past.sort(key=lambda pair: -size(pair[1]))
    names = demangled(kernel.name for _, kernel in past[:MOST_SHOWN])
    lines = [f"max_spills={most_bytes} is exceeded by {count(len(past), 'kernel')}:"]
    for file, kernel in past[:MOST_SHOWN]:
        told = f"spills {kernel.spill_bytes} bytes, with {kernel.registers} registers"
        untold = f"has {kernel.stack_bytes} bytes of stack; add -Xptxas -v to tell spills from arrays"
        name = shortened(names[kernel.name])
        lines.append(f"{name} [{kernel.arch}] in {file} {untold if kernel.spill_bytes is None else told}")
    lines.append("Keep less in registers, loosen __launch_bounds__ or -maxrregcount, or raise the limit.")
    return "\n  ".join(lines)


def kernels_of(files: Iterable[FileEntry]) -> Iterator[tuple[str, Kernel]]:
    return ((file.name, kernel) for file in files for kernel in file.contents.kernels)

"""A row for each file or instance of a build, and what makes their objects large."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelkiln.model.contents import TABLES
from kernelkiln.report.families import Family
from kernelkiln.report.measures import Measures, Seconds
from kernelkiln.state.journal import FileEntry


@dataclass(frozen=True)
class InstanceRow:
    """`seconds` are its own and a share of its unit's, in the build that compiled it. `steps` are those of this build.

    Registers and spills are those of its worst kernel.
    """

    name: str
    arch: str
    seconds: float
    kernels: int
    code_bytes: int
    registers: int
    spill_bytes: int
    wgmma_serialised: bool
    outcome: str
    object_bytes: int
    steps: Seconds


def instance_row(file: FileEntry, measures: Measures) -> InstanceRow:
    kernels, steps = file.contents.kernels, measures.by_node.get(file.node, {}) if file.why else {}
    return InstanceRow(
        name=file.name,
        arch=file.arch,
        seconds=round(sum(steps.values()) or file.seconds, 2),
        kernels=len({kernel.name for kernel in kernels}),
        code_bytes=sum(kernel.code_bytes for kernel in kernels),
        registers=max((kernel.registers for kernel in kernels), default=0),
        spill_bytes=max((kernel.spill_bytes or 0 for kernel in kernels), default=0),
        wgmma_serialised=any(kernel.wgmma_serialised for kernel in kernels),
        outcome=file.outcome.value,
        object_bytes=sum(file.contents.sizes.values()),
        steps=steps,
    )


def instance_rows(files: Sequence[FileEntry], measures: Measures) -> list[InstanceRow]:
    """Those that spill or serialise come first."""
    rows = (instance_row(file, measures) for file in files)
    return sorted(rows, key=lambda row: (not row.wgmma_serialised, -row.spill_bytes, row.name, row.arch))


class TemplateSize(NamedTuple):
    """A kernel template's code before compression. `repeated_bytes` are of kernels that another object has too."""

    template: str
    kernels: int
    code_bytes: int
    repeated_bytes: int


def sizes_by_kind(files: Sequence[FileEntry]) -> dict[str, int]:
    """Of the objects, without the tables that a link replaces. The largest first."""
    sizes = Counter[str]()
    for file in files:
        sizes.update(file.contents.sizes)
    return {kind: size for kind, size in sizes.most_common() if kind != TABLES}


def sizes_by_template(files: Sequence[FileEntry], families: Mapping[str, Family]) -> list[TemplateSize]:
    by_template = defaultdict(list)
    for file in files:
        for kernel in file.contents.kernels:
            by_template[families[kernel.name].name].append(kernel)
    rows = []
    for template, kernels in by_template.items():
        size = sum(kernel.code_bytes for kernel in kernels)
        rows.append(
            TemplateSize(template, len(kernels), size, size - sum(kernel.code_bytes for kernel in set(kernels)))
        )
    return sorted(rows, key=lambda row: -row.code_bytes)

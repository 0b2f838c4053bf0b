"""Time, size, registers and spills of each instance in a build folder."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.compilers.gcc import elf
from kernelkiln.compilers.nvcc.ptxas import parse_resources
from kernelkiln.frontends.manifest.launchers import entry_symbol
from kernelkiln.store.folders import Folders
from kernelkiln.store.receipts import Stored
from kernelkiln.toolkits.binary import Cuobjdump


@dataclass(frozen=True)
class InstanceRow:
    """`seconds` is an equal share of its unit's. Where its own kernels cannot be told apart, the rest is `of_unit`."""

    name: str
    arch: str
    seconds: float
    kernels: int
    code_bytes: int | None
    registers: int
    spill_bytes: int
    wgmma_serialised: bool
    of_unit: bool


def _rows(stored: Stored, library: str, tool: Cuobjdump | None) -> Iterator[InstanceRow]:
    receipt, resources = stored.receipt, parse_resources(stored.read_log())
    sizes: dict[str, int] = {}
    if tool and resources:
        with tempfile.TemporaryDirectory() as folder:
            for cubin in tool.extract_cubins(stored.object, Path(folder, "cubins")):
                sizes |= elf.kernel_sizes(cubin)
    fused = len(receipt.members) > 1
    entries = {name: entry_symbol(library, name) for name in receipt.members}
    launched = elf.launched_kernels(stored.object, entries.values(), resources) if fused else {}
    for name in receipt.members:
        own = launched.get(entries[name])
        kernels = {kernel: resources[kernel] for kernel in own or resources}
        yield InstanceRow(
            name=name,
            arch=receipt.arch,
            seconds=round(receipt.seconds / len(receipt.members), 2),
            kernels=len(kernels),
            code_bytes=sum(sizes.get(kernel, 0) for kernel in kernels) if tool else None,
            registers=max((kernel.registers for kernel in kernels.values()), default=0),
            spill_bytes=max((kernel.spill_bytes for kernel in kernels.values()), default=0),
            wgmma_serialised=any(kernel.wgmma_serialised for kernel in kernels.values()),
            of_unit=fused and not own,
        )


def instance_rows(folders: Folders, library: str, tool: Cuobjdump | None) -> list[InstanceRow]:
    """Those that spill or serialise come first. An instance that is in several objects shows its newest."""
    units = [stored for stored in folders.all_stored() if stored.object_is_untouched()]
    units.sort(key=lambda stored: stored.receipt.mtime_ns)
    rows = {(row.name, row.arch): row for stored in units for row in _rows(stored, library, tool)}
    return sorted(rows.values(), key=lambda row: (not row.wgmma_serialised, -row.spill_bytes, row.name, row.arch))

"""Time, size, registers and spills of each instance in a build folder."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.compilers.gcc import elf
from kernelkiln.compilers.nvcc.ptxas import parse_resources
from kernelkiln.model.receipt import Stored
from kernelkiln.store.folders import Folders
from kernelkiln.store.receipts import is_untouched, read_log
from kernelkiln.toolkits.binary import Cuobjdump


@dataclass(frozen=True)
class InstanceRow:
    """`seconds` are its own and a share of its unit's. The rest is `of_unit` in an object of format 1 with several."""

    name: str
    arch: str
    seconds: float
    kernels: int
    code_bytes: int | None
    registers: int
    spill_bytes: int
    wgmma_serialised: bool
    of_unit: bool


def _rows(stored: Stored, tool: Cuobjdump | None) -> Iterator[InstanceRow]:
    receipt, resources = stored.receipt, parse_resources(read_log(stored))
    sizes: dict[str, int] = {}
    if tool and resources:
        with tempfile.TemporaryDirectory() as folder:
            for cubin in tool.extract_cubins(stored.object, Path(folder, "cubins")):
                sizes |= elf.kernel_sizes(cubin)
    for name in receipt.members:
        yield InstanceRow(
            name=name,
            arch=receipt.arch,
            seconds=round(receipt.seconds / len(receipt.members), 2),
            kernels=len(resources),
            code_bytes=sum(sizes.get(kernel, 0) for kernel in resources) if tool else None,
            registers=max((kernel.registers for kernel in resources.values()), default=0),
            spill_bytes=max((kernel.spill_bytes for kernel in resources.values()), default=0),
            wgmma_serialised=any(kernel.wgmma_serialised for kernel in resources.values()),
            of_unit=len(receipt.members) > 1,
        )


def instance_rows(folders: Folders, tool: Cuobjdump | None) -> list[InstanceRow]:
    """Those that spill or serialise come first. An instance that is in several objects shows its newest."""
    units = [stored for stored in folders.all_stored() if is_untouched(stored)]
    units.sort(key=lambda stored: stored.receipt.mtime_ns)
    rows = {(row.name, row.arch): row for stored in units for row in _rows(stored, tool)}
    return sorted(rows.values(), key=lambda row: (not row.wgmma_serialised, -row.spill_bytes, row.name, row.arch))

"""What `ptxas -v` says of each kernel."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """What ptxas reports of one kernel."""

    registers: int
    spill_bytes: int
    wgmma_serialised: bool


def serialised_kernels(log: str) -> set[str]:
    """ptxas says this without `-v` too."""
    return set(re.findall(r"wgmma\S* instructions are serialized.*?function '(\w+)'", log))


def parse_resources(log: str) -> dict[str, Resources]:
    """By mangled name. A kernel compiled for several targets shows its worst figures."""
    serialised = serialised_kernels(log)
    found: dict[str, Resources] = {}
    for part in log.split("Compiling entry function '")[1:]:
        name = part.partition("'")[0]
        registers = re.search(r"Used (\d+) registers", part)
        spills = re.search(r"(\d+) bytes spill stores", part)
        before = found.get(name, Resources(0, 0, False))
        found[name] = Resources(
            max(before.registers, int(registers[1]) if registers else 0),
            max(before.spill_bytes, int(spills[1]) if spills else 0),
            name in serialised,
        )
    return found

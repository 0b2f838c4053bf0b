"""What an object holds."""

import msgspec

HOST_CODE, HOST_DATA, HOST_DEBUG, TABLES = "host code", "host data", "host debug information", "symbols and relocations"
DEVICE_DEBUG = "device debug information"


class Kernel(msgspec.Struct, frozen=True, array_like=True):
    """One kernel for one architecture, by its mangled name. `spill_bytes` is None where nothing tells."""

    name: str
    arch: str
    registers: int
    spill_bytes: int | None
    stack_bytes: int
    code_bytes: int
    wgmma_serialised: bool = False


class Contents(msgspec.Struct):
    """Its kernels, and its bytes by what they are for."""

    kernels: list[Kernel] = []
    sizes: dict[str, int] = {}

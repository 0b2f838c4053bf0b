"""What a lazy object knows of its device code, and the orders to compile that code later."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

FORMAT = 1
# In place of a kernel's name: all the kernels and variables of a file, as one module.
WHOLE_FILE = ""


class Laziness(NamedTuple):
    """How deferred kernels are compiled: by these versions of the toolkit, and with `is_whole` all at once."""

    nvcc_version: str
    ptxas_version: str
    is_whole: bool = False


class DevicePass(NamedTuple):
    """One virtual architecture of a file. Its `commands` are cicc, each ptxas and fatbinary, which share a folder.

    `targets` name the code that they make. `chunks` are the keys of its text, in order. `kernels` has the key that
    switches each kernel's body on, or None for a body that is always on.
    """

    targets: Sequence[str]
    commands: Sequence[Sequence[str]]
    chunks: Sequence[str]
    kernels: Mapping[str, int | None]

    @property
    def arch(self) -> str:
        return self.targets[0]


class LazyFile(NamedTuple):
    """A CUDA file whose kernels are deferred. `name` has no folder."""

    name: str
    module_id: str
    laziness: Laziness
    passes: Sequence[DevicePass]

    @property
    def kernels(self) -> set[str]:
        return {name for each in self.passes for name in each.kernels}

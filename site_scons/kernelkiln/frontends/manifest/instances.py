"""What manifests declare for some targets: instances, and the variants of their families that they belong to."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kernelkiln.frontends.manifest.axes import Value
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.options import Options
from kernelkiln.model.arch import Target
from kernelkiln.model.items import Kind, arch_name


@dataclass(frozen=True, eq=False)
class Variant:
    """A family with the targets and options that some of its instances have. Equal variants are one object."""

    family: Family
    kind: Kind
    targets: tuple[Target, ...]
    options: Options
    most_members: int

    @cached_property
    def arch(self) -> str:
        return arch_name(self.targets)


class Instance(NamedTuple):
    """A point of a family on one architecture, with its `call` and `body`, or one of the family's `source` files.

    `order` is its place among the expansion's instances, and also the order of its item.
    """

    name: str
    variant: Variant
    key: str
    order: int
    point: tuple[Value, ...] = ()
    call: str = ""
    body: str = ""
    source: str = ""
    precompiled: bool = True

    @property
    def node(self) -> str:
        return f"{self.name}@{self.variant.arch}"


@dataclass(frozen=True)
class Skip:
    """Code that is not compiled for an architecture. `names` is empty when that is the whole family."""

    family: str
    arch: str
    why: str
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Expansion:
    """All the instances of a project. `launcher_targets` has the targets of each family with launchers."""

    targets: tuple[Target, ...]
    instances: tuple[Instance, ...]
    skipped: tuple[Skip, ...]
    notes: tuple[str, ...]
    launcher_targets: dict[str, tuple[Target, ...]]

"""Instances, and the units that compile them."""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kernelkiln.base.files import digest
from kernelkiln.cuda.arch import Target
from kernelkiln.manifest.axes import Value
from kernelkiln.manifest.family import Family
from kernelkiln.manifest.options import Options

HOST = "host"
MAX_LABEL_CHARACTERS = 120


class Kind(enum.Enum):
    LAUNCHER = "launcher"
    CUDA_FILE = "cuda"
    CXX_FILE = "c++"
    C_FILE = "c"

    @property
    def uses_nvcc(self) -> bool:
        return self in (Kind.LAUNCHER, Kind.CUDA_FILE)


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that instances must share to be compiled together. Equal recipes are one object.

    `prologue` holds the directives hoisted from fused files, and `folder` is where those files lie.
    `limit` is the most instances in a unit, or 0 for no limit.
    """

    family: Family
    kind: Kind
    targets: tuple[Target, ...]
    options: Options
    limit: int
    prologue: str = ""
    folder: str = ""

    @cached_property
    def arch(self) -> str:
        return "+".join(target.name for target in self.targets) or HOST


class Instance(NamedTuple):
    """One (instance, architecture). `key` changes with its own code: a launcher's `call` and `body`, or a file."""

    name: str
    recipe: Recipe
    key: str
    order: int
    point: tuple[Value, ...] = ()
    call: str = ""
    body: str = ""
    source: str = ""
    precompiled: bool = True

    @property
    def node(self) -> str:
        return f"{self.name}@{self.recipe.arch}"


@dataclass(frozen=True, eq=False)
class Unit:
    """One compiler run."""

    members: tuple[Instance, ...]

    @property
    def recipe(self) -> Recipe:
        return self.members[0].recipe

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @cached_property
    def label(self) -> str:
        """A file name: short enough for any file system, and the same wherever the unit is built."""
        first, others = self.members[0].name, len(self.members) - 1
        if not others and len(first) <= MAX_LABEL_CHARACTERS:
            return first
        return f"{first[:MAX_LABEL_CHARACTERS]}-{others + 1}-{digest(self.names)[:8]}"

    def __str__(self) -> str:
        others = f" +{len(self.members) - 1}" if len(self.members) > 1 else ""
        return f"{self.members[0].name}{others} [{self.recipe.arch}]"

    def divided(self, parts: int) -> list["Unit"]:
        """Runs of neighbours, as equal in size as can be."""
        size, longer = divmod(len(self.members), parts)
        cuts = [index * size + min(index, longer) for index in range(parts + 1)]
        return [Unit(self.members[cuts[index] : cuts[index + 1]]) for index in range(parts)]


@dataclass(frozen=True)
class Skip:
    """Code that is not compiled for an architecture. `names` is empty when that is the whole family."""

    family: str
    arch: str
    why: str
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Expansion:
    """`launcher_targets` gives, for each family with launchers, the targets that it is compiled for."""

    targets: tuple[Target, ...]
    instances: tuple[Instance, ...]
    skipped: tuple[Skip, ...]
    notes: tuple[str, ...]
    launcher_targets: dict[str, tuple[Target, ...]]

"""What the engine works on: items, the recipes that compile them, and the units that they are compiled in."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from kernelkiln.base.files import digest
from kernelkiln.model.arch import Target
from kernelkiln.model.path_use import PathUse

HOST = "host"
MAX_LABEL_CHARACTERS = 120


class Kind(enum.Enum):
    """What an item is. A `COMMAND` is another build tool's, which runs as it stands and leaves no receipt."""

    GENERATED = "generated"
    CUDA_FILE = "cu"
    CXX_FILE = "c++"
    C_FILE = "c"
    OFFLOADING_FILE = "clang's CUDA or HIP"
    COMMAND = "command"

    @property
    def is_cuda(self) -> bool:
        """Whether nvcc compiles it."""
        return self in (Kind.GENERATED, Kind.CUDA_FILE)


def arch_name(targets: tuple[Target, ...]) -> str:
    return "+".join(target.name for target in targets) or HOST


@dataclass(frozen=True, eq=False)
class Recipe:
    """How items are compiled. Items share a unit only if they share a recipe, and equal recipes are one object."""

    # The items' name in reports, and the start of their keys among the learned costs.
    group: str
    cost_key: str
    kind: Kind
    targets: tuple[Target, ...]
    # The compiler and its flags in order, without the source and the output.
    command: tuple[str, ...] = ()
    # The most members of a unit.
    limit: int = 1
    # A command to try if an item does not compile with the first, and what to tell the user then.
    fallback: tuple[str, ...] = ()
    fallback_warning: str = ""
    # What generated code starts with.
    preamble: str = ""
    # Digests of all that decides the result besides files, each named for what its change means.
    parts: Mapping[str, str] = field(default_factory=dict)
    # What some of those were made from, for telling people what changed.
    spelled_parts: Mapping[str, list[str]] = field(default_factory=dict)
    # For planning: where headers are looked for, in order, and those that flags include.
    search_folders: tuple[str, ...] = ()
    forced_includes: tuple[str, ...] = ()
    # Its flags as the key has them, and how they let paths reach its objects.
    portable_flags: tuple[str, ...] = ()
    path_use: PathUse = PathUse()  # noqa: RUF009
    # The flag or setting under which a unit could not be cut, if there is one, and whether that is why `limit` is 1.
    against_cutting: str = ""
    would_fuse: bool = False
    # Whether nvcc must run its steps itself.
    runs_whole: bool = False
    threads: int = 1
    memory_hint_bytes: int | None = None
    # The flag that names its product: an object, or nvcc's PTX, cubin or fatbin.
    phase: str = "-c"
    # For a compiler that runs its steps itself: `-MD` or `-MMD`. Empty if nvcc was asked for no depfile.
    depfile_flag: str = "-MD"
    # A digest of the compilers, for the actions of its steps. Empty where steps are not cached.
    step_platform: str = ""
    # Whether the host compile may come before the fatbin, which is then put into its object.
    may_patch_object: bool = False
    # Its macros, if its device code is relocatable. Module ids then tell apart even files that have no code.
    relocatable_macros: tuple[str, ...] | None = None
    # Why its kernels cannot be left for their first use, and whether they are.
    against_deferring: str = "its product is no object of nvcc's own steps"
    is_lazy: bool = False
    # Why it cannot be compiled in pieces.
    against_dividing: str = ""
    # The flag with which its device code is optimised less, if there is one.
    reduced_optimisation: str = ""

    @cached_property
    def arch(self) -> str:
        return arch_name(self.targets)

    @cached_property
    def key(self) -> str:
        return digest(sorted(self.parts.items()))


class Item(NamedTuple):
    """One thing to compile: the file `source`, or generated `text`.

    `key` changes with its name, its path or its text. `order` numbers the items of one build.
    """

    name: str
    recipe: Recipe
    key: str
    order: int
    source: str = ""
    text: str = ""

    @property
    def node(self) -> str:
        return f"{self.name}@{self.recipe.arch}"

    @property
    def argument(self) -> str:
        """Its source, as a command names it."""
        return f"./{self.source}" if self.source.startswith(("-", "@")) else self.source

    @property
    def generated_file(self) -> str:
        """All its code, if it is generated."""
        return self.recipe.preamble + self.text

    @property
    def place(self) -> str:
        """What the compiler's messages call it."""
        return self.source or generated_place(self.name)


def generated_place(name: str) -> str:
    return f"<instance {name}>"


@dataclass(frozen=True, eq=False)
class Unit:
    """Items that share one compile.

    They are fused into one translation unit, unless the unit `forks`. Then they share only the parse of the headers
    that they start with. Either way, each gets an object of its own.
    """

    members: tuple[Item, ...]
    forks: bool = False

    @property
    def is_forked(self) -> bool:
        return self.forks and len(self.members) > 1

    @property
    def is_fused(self) -> bool:
        return not self.forks and len(self.members) > 1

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
        return [Unit(self.members[cuts[index] : cuts[index + 1]], self.forks) for index in range(parts)]

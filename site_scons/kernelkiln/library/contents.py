"""Which library holds which instance."""

import enum
import sysconfig
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from kernelkiln.frontends.manifest.instances import Instance
from kernelkiln.library.layout import Layout


class Role(enum.Enum):
    DISPATCHER = "dispatcher"
    ARCH = "arch"
    MODULE = "module"
    SEPARATE = "separate"


@dataclass(frozen=True, eq=False)
class Library:
    """One file that is linked."""

    path: Path
    role: Role
    instances: tuple[Instance, ...]
    arch: str = ""
    destination: str = ""

    @property
    def static(self) -> "Library":
        return replace(self, path=self.path.with_suffix(".a"))

    @property
    def orders(self) -> list[int]:
        return [instance.order for instance in self.instances]


def libraries(layout: Layout, instances: Iterable[Instance]) -> list[Library]:
    """The dispatcher comes first. It also holds the files under `sources`, unless they have a place of their own."""
    files, by_arch, elsewhere = [], defaultdict(list), defaultdict(list)
    for instance in instances:
        if not instance.source:
            by_arch[instance.variant.arch].append(instance)
        elif destination := instance.variant.family.destination:
            elsewhere[destination].append(instance)
        else:
            files.append(instance)
    found = [Library(layout.dispatcher, Role.DISPATCHER, tuple(files))]
    found += [
        Library(layout.arch_library(arch), Role.ARCH, tuple(held), arch) for arch, held in sorted(by_arch.items())
    ]
    for module, held in elsewhere.items():
        if not held[0].variant.family.module:
            # The dispatcher's own name is taken.
            name = module if layout.lib / module != layout.dispatcher else f"lib{layout.library}_sources.so"
            found.append(Library(layout.lib / name, Role.SEPARATE, tuple(held), "", module))
            continue
        limited = all(instance.variant.options.uses_limited_api for instance in held)
        suffix = ".abi3.so" if limited else sysconfig.get_config_var("EXT_SUFFIX")
        found.append(Library(layout.python / (module.replace(".", "/") + suffix), Role.MODULE, tuple(held), "", module))
    return found

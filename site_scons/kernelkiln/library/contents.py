"""Which library holds which instance."""

import enum
import sysconfig
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from kernelkiln.frontends.manifest.instances import Instance
from kernelkiln.library.layout import Layout


class LinkRole(enum.Enum):
    """What a linked file is for."""

    DISPATCHER = "dispatcher"
    ARCH = "arch"
    MODULE = "module"
    SEPARATE = "separate"


@dataclass(frozen=True, eq=False)
class LinkedFile:
    """One file that is linked."""

    path: Path
    role: LinkRole
    instances: tuple[Instance, ...]
    arch: str = ""
    destination: str = ""

    @property
    def static(self) -> "LinkedFile":
        return replace(self, path=self.path.with_suffix(".a"))

    @property
    def orders(self) -> list[int]:
        return [instance.order for instance in self.instances]


def libraries(layout: Layout, instances: Iterable[Instance]) -> list[LinkedFile]:
    """The dispatcher comes first. It also holds the files under `sources`, unless they have a place of their own."""
    files, by_arch, elsewhere = [], defaultdict(list), defaultdict(list)
    for instance in instances:
        if not instance.source:
            by_arch[instance.variant.arch].append(instance)
        elif destination := instance.variant.family.destination:
            elsewhere[destination].append(instance)
        else:
            files.append(instance)
    found = [LinkedFile(layout.dispatcher, LinkRole.DISPATCHER, tuple(files))]
    found += [
        LinkedFile(layout.arch_library(arch), LinkRole.ARCH, tuple(held), arch)
        for arch, held in sorted(by_arch.items())
    ]
    for module, held in elsewhere.items():
        if not held[0].variant.family.module:
            # The dispatcher's own name is taken.
            name = module if layout.lib / module != layout.dispatcher else f"lib{layout.library}_sources.so"
            found.append(LinkedFile(layout.lib / name, LinkRole.SEPARATE, tuple(held), "", module))
            continue
        limited = all(instance.variant.options.uses_limited_api for instance in held)
        suffix = ".abi3.so" if limited else sysconfig.get_config_var("EXT_SUFFIX")
        found.append(
            LinkedFile(layout.python / (module.replace(".", "/") + suffix), LinkRole.MODULE, tuple(held), "", module)
        )
    return found

"""What the targets on the command line ask of one library."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.instances import Instance
from kernelkiln.library.layout import Layout


@dataclass(frozen=True)
class Goals:
    """The instances of each target that is ours, and whether nothing else is asked for."""

    named: dict[str, list[Instance]]
    only_ours: bool

    @property
    def instances(self) -> list[Instance]:
        return [instance for instances in self.named.values() for instance in instances]


def read_goals(targets: Sequence[str], context: Context, selected: Sequence[Instance], layout: Layout) -> Goals:
    """An instance is built whether or not it is precompiled. A family, or a library's file, means what is selected."""
    asked = set(targets)
    named: dict[str, list[Instance]] = defaultdict(list)
    if asked:
        for instance in context.expansion.instances:
            for name in asked.intersection((instance.name, instance.node)):
                named[name].append(instance)
        exact = set(named)
        files = {os.path.normpath(context.root / target): target for target in asked}
        for instance in selected:
            family, arch = instance.variant.family.name, instance.variant.arch
            file = None if instance.source else files.get(str(layout.arch_library(arch)))
            for name in asked.intersection((family, f"{family}@{arch}", file)) - exact:
                named[name].append(instance)
    return Goals(dict(named), bool(asked) and asked == set(named))

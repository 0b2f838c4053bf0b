"""What the targets on the command line ask of one library."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.driver.planning import Planner
from kernelkiln.plan.model import Instance


@dataclass(frozen=True)
class Goals:
    """`named` goes from each of our targets to its instances. They are the `focus` if nothing else is asked for."""

    named: dict[str, list[Instance]]
    focus: list[Instance] | None

    @property
    def instances(self) -> list[Instance]:
        return [instance for instances in self.named.values() for instance in instances]


def read_goals(targets: Sequence[str], planner: Planner) -> Goals:
    """An instance is built whether or not it is precompiled. A family, or a library's file, means what is selected."""
    context, asked = planner.context, set(targets)
    named: dict[str, list[Instance]] = defaultdict(list)
    if asked:
        for instance in context.expansion.instances:
            for name in asked.intersection((instance.name, instance.node)):
                named[name].append(instance)
        exact = set(named)
        files = {os.path.normpath(context.root / target): target for target in asked}
        for instance in planner.selected:
            family, arch = instance.recipe.family.name, instance.recipe.arch
            file = None if instance.source else files.get(str(context.layout.arch_library(arch)))
            for name in asked.intersection((family, f"{family}@{arch}", file)) - exact:
                named[name].append(instance)
    only_ours = bool(asked) and asked == set(named)
    return Goals(dict(named), [i for instances in named.values() for i in instances] if only_ours else None)

"""Which of a project's instances a build wants, and the engine's plan for them."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from kernelkiln.base.errors import KilnError, Problems
from kernelkiln.base.quantities import count, some
from kernelkiln.engine.budget import Budget
from kernelkiln.engine.planner import Planner
from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.expand import instance_name
from kernelkiln.frontends.manifest.instances import Instance
from kernelkiln.frontends.manifest.items import Recipes
from kernelkiln.frontends.manifest.select import select
from kernelkiln.frontends.usage import read_usage
from kernelkiln.model.plan import Plan


@dataclass(frozen=True)
class Selection:
    """The `eligible` instances are kept if they are current, and those in `focus`, if there is one, are compiled.

    `selected` is what the variables alone ask for.
    """

    selected: tuple[Instance, ...]
    eligible: tuple[Instance, ...]
    focus: frozenset[int] | None
    notes: tuple[str, ...]

    @cached_property
    def needed(self) -> list[Instance]:
        return [instance for instance in self.eligible if self.focus is None or instance.order in self.focus]


def selected_instances(context: Context) -> Selection:
    """What `precompile`, `only` and `usage` ask for."""
    project, settings, notes = context.project, context.settings, [*context.compilers.notes, *context.expansion.notes]
    used = None if settings.usage is None else read_usage(settings.usage, project.library, notes.append)
    if used is not None:
        if not used:
            notes.append(f"the usage log names no instance of the library {project.library}")
        declared = {instance_name(family, point) for family in project.families for point in family.space.points()}
        if gone := sorted(used - declared):
            notes.append(f"the usage log names {count(len(gone), 'instance')} no longer declared: {some(gone)}")
    selected, left_out = _whole_modules(context, select(context.expansion, settings.only, used))
    return Selection(selected, selected, None, (*notes, *left_out))


def _whole_modules(context: Context, instances: Iterable[Instance]) -> tuple[tuple[Instance, ...], list[str]]:
    """A module that lacks one of its families could not be imported, so none of it is built."""
    present = {instance.variant.family.name for instance in context.expansion.instances if instance.source}
    lacking = {f.destination: f.name for f in context.project.families if f.destination and f.name not in present}
    notes = [f"left out {module}: its family {name} is skipped" for module, name in lacking.items()]
    kept = tuple(i for i in instances if not (i.source and i.variant.family.destination in lacking))
    if lacking and not kept:
        raise KilnError(f"nothing is left to build: {'; '.join(notes)}. Name a target that it has with arch=")
    return kept, notes


def with_goals(selection: Selection, named: Collection[Instance], only_those: bool) -> Selection:
    """The selection with instances that were asked for by name."""
    eligible = sorted({i.order: i for i in (*selection.selected, *named)}.values(), key=lambda i: i.order)
    focus = frozenset(instance.order for instance in named) if only_those else None
    return Selection(selection.selected, tuple(eligible), focus, selection.notes)


class LibraryPlanner:
    """Takes a selection through the engine's planner."""

    def __init__(self, context: Context, budget: Budget) -> None:
        self.context, self.budget = context, budget
        self.recipes = Recipes(context, budget.capacity.cores)
        self.planner = Planner(context.workspace, budget.capacity)

    def _fetch_cutlass_for(self, instances: Iterable[Instance]) -> None:
        cutlass, fetcher = self.context.cutlass, self.context.compilers.locator.fetcher
        if cutlass and cutlass.version and not fetcher.has_cutlass(cutlass.version):
            survey = Planner(self.context.workspace, self.budget.capacity).includes.survey
            if any(survey(item).may_use_cutlass for item in self.recipes.items(instances)):
                fetcher.cutlass(cutlass.version)

    def _check_sources(self, instances: Iterable[Instance], promised: Collection[str]) -> None:
        problems = Problems()
        for instance in instances:
            path = os.path.normpath(self.context.root / instance.source) if instance.source else None
            if path and path not in promised and not os.path.isfile(path):
                what = f"{instance.source} does not exist, and no builder makes it; correct the name"
                problems.add(f"{instance.variant.family.manifest}: sources", what)
        problems.raise_any()

    def plan(self, selection: Selection, fetch: bool = True, about_to_change: Collection[str] = ()) -> Plan:
        self._check_sources(selection.needed, about_to_change)
        if fetch:
            self._fetch_cutlass_for(selection.needed)
        items = self.recipes.items(selection.eligible)
        if self.context.settings.shard:
            items = self.planner.share(items)
        return self.planner.plan(items, selection.focus, about_to_change)

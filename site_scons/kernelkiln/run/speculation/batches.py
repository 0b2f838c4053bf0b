"""Commands that are planned together."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelkiln.base.pacing import Pace
from kernelkiln.cache.inputs import InputStates
from kernelkiln.cache.paths import PathMap
from kernelkiln.compilers.arguments import Flag, given, has
from kernelkiln.engine.build import Build
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.recipes import Arguments, as_lazy, complete
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.sources import file_item
from kernelkiln.model.action import Inputs
from kernelkiln.model.items import Item, Recipe
from kernelkiln.plan.costs import Weight
from kernelkiln.settings import UNLIMITED
from kernelkiln.toolkits.spelling import targets_in_flags

REVIEW_SHARE = 0.05
# An earlier look at the files is used again only while it has no more than so many times the paths that are needed.
LOOK_RATIO = 2


class Compile(NamedTuple):
    """All that decides an object. Commands that agree in it get the same one, wherever they want it."""

    planner: Planner
    source: str
    meaning: tuple[Flag, ...]

    @classmethod
    def of(cls, command: CompileCommand, planner: Planner) -> "Compile":
        return cls(planner, command.source, command.meaning)


def portable_path(planner: Planner, path: str) -> str:
    for name, folder in sorted(planner.workspace.paths.roots.items(), key=lambda place: -len(place[1])):
        path = path.replace(f"{folder}/", f"/{name}/")
    return path


def recipe_of(command: CompileCommand, planner: Planner) -> Recipe:
    targets = targets_in_flags(command.meaning) if command.is_cuda else ()
    language = "".join(given(command.meaning, "-x")[-1:])
    runs_whole = command.is_cuda and (command.phase != "-c" or language not in ("", "cu"))
    depfile_flags = [name for name in ("-MMD", "-MD") if has(command.meaning, name)]
    recipe = Recipe(
        group=os.path.basename(os.path.dirname(command.source_path)),
        cost_key=f"run/{portable_path(planner, os.path.dirname(command.source) + '/')}",
        kind=command.kind,
        targets=targets,
        # Each program has a `main` of its own.
        limit=1 if command.is_program else UNLIMITED,
        runs_whole=runs_whole,
        phase=command.phase,
        depfile_flag=next(iter(depfile_flags), "" if runs_whole else "-MD"),
    )
    return complete(
        recipe, planner.workspace, Arguments([command.program], command.flags, command.meaning), planner.capacity.cores
    )


def item_of(command: CompileCommand, recipe: Recipe, paths: PathMap, order: int) -> Item:
    """Two folders of one tree may each compile a file of one name, and one file may be compiled in two ways."""
    identity = f"{paths.within_outermost_root(command.source)} {paths.portable(command.source)} {recipe.key}"
    return file_item(recipe, order, command.source, identity)


def has_costly_headers(command: CompileCommand, planner: Planner) -> bool:
    """Whether it includes PyTorch or CUTLASS."""
    (item,) = items_of([command], planner)
    return planner.includes.survey(item).weight not in (Weight.HOST, Weight.LIGHT, Weight.CCCL)


def items_of(commands: Sequence[CompileCommand], planner: Planner) -> list[Item]:
    """Each one's order is its position."""
    recipes = {meaning: recipe_of(each, planner) for meaning, each in {each.meaning: each for each in commands}.items()}
    workspace = planner.workspace
    items = [item_of(each, recipes[each.meaning], workspace.paths, order) for order, each in enumerate(commands)]
    if not workspace.settings.lazy:
        return items
    lazy = {recipe: as_lazy(recipe, workspace) for recipe in recipes.values()}
    return [
        item if planner.why_not_lazy(item) else item_of(command, lazy[item.recipe], workspace.paths, item.order)
        for command, item in zip(commands, items, strict=True)
    ]


class Batch:
    """Distinct commands of one planner, which are named by their position.

    `unasked` are those that no compiler has asked for yet, and `waiting` counts the compilers that wait for each.
    """

    def __init__(self, commands: Mapping[Compile, CompileCommand], engine: Engine, is_guess: bool) -> None:
        # Files with like names share most, and the units do not depend on which file was asked for first.
        self.keys = sorted(commands, key=lambda key: key.source)
        self.commands, planner = [commands[key] for key in self.keys], self.keys[0].planner
        self.is_guess, self.workspace = is_guess, planner.workspace
        self.items = items_of(self.commands, planner)
        self.build = Build(engine, planner, planner.plan(self.items), is_guess)
        self.unasked, self.waiting = set(range(len(self.keys))), Counter[int]()
        self.asked, self.delivered = set[int](), set[int]()
        # Looking for all that are out of date takes as long as the batch is large.
        self.review = Pace(REVIEW_SHARE)
        self._looks: dict[Recipe, InputStates] = {}

    def all_hold(self, position: int, *input_sets: Inputs) -> bool:
        """Whether these inputs of a file are now as they were recorded. Its neighbours have much the same."""
        recipe, most_paths = self.items[position].recipe, LOOK_RATIO * sum(map(len, input_sets))
        if recipe not in self._looks or not self._looks[recipe].is_unchanged(most_paths):
            self._looks[recipe] = self.workspace.input_states(recipe)
        return all(map(self._looks[recipe].all_hold, input_sets))

"""Commands that are planned together."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelkiln.base.files import digest
from kernelkiln.base.pacing import Pace
from kernelkiln.compilers.arguments import Flag, given, has
from kernelkiln.engine.build import Build
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.recipes import complete
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.sources import file_item
from kernelkiln.model.items import Item, Kind, Recipe
from kernelkiln.settings import UNLIMITED
from kernelkiln.toolkits.dry_runs import steps_of_clang
from kernelkiln.toolkits.spelling import targets_in_flags

REVIEW_SHARE = 0.05


class Compile(NamedTuple):
    """All that decides an object. Commands that agree in it get the same one, wherever they want it."""

    planner: Planner
    source: str
    meaning: tuple[Flag, ...]
    asked_as: tuple[str, ...] = ()

    @classmethod
    def of(cls, command: CompileCommand, planner: Planner) -> "Compile":
        return cls(planner, command.source, command.meaning, command.asked_as)


def portable_path(planner: Planner, path: str) -> str:
    for name, folder in sorted(planner.workspace.places.folders.items(), key=lambda place: -len(place[1])):
        path = path.replace(f"{folder}/", f"/{name}/")
    return path


def _recipe(command: CompileCommand, planner: Planner) -> Recipe:
    workspace, words, parts = planner.workspace, (command.program, *command.flags), {}
    targets = targets_in_flags(command.meaning) if command.is_cuda else ()
    language = "".join(given(command.meaning, "-x")[-1:])
    if command.kind is Kind.OFFLOADING_FILE:
        steps, programs = steps_of_clang([*words, "-x", language], workspace.root, workspace.environ, workspace.probes)
        parts["its device compilers"] = digest(workspace.places.portable_text(steps), programs)
    if command.phase != "-c":
        parts["its product"] = digest(command.phase)
    if has(command.meaning, "-MMD"):
        parts["the kind of its depfile"] = digest("-MMD")
    recipe = Recipe(
        group=os.path.basename(os.path.dirname(command.source_path)),
        cost_key=f"run/{portable_path(planner, os.path.dirname(command.source) + '/')}",
        kind=command.kind,
        targets=targets,
        command=words,
        limit=UNLIMITED,
        parts=parts,
        runs_whole=command.is_cuda and (command.phase != "-c" or language not in ("", "cu")),
        phase=command.phase,
        lists_system_headers=not has(command.meaning, "-MMD"),
    )
    return complete(recipe, workspace, 1, planner.capacity.cores)


def items_of(commands: Sequence[CompileCommand], planner: Planner) -> list[Item]:
    """Each one's order is its position."""
    recipes: dict[tuple[Flag, ...], Recipe] = {}
    items = []
    for order, command in enumerate(commands):
        if command.meaning not in recipes:
            recipes[command.meaning] = _recipe(command, planner)
        source, recipe = command.source_path, recipes[command.meaning]
        # Two folders of one tree may each compile a file of one name, and one file may be compiled in two ways.
        place = portable_path(planner, source)
        identity = f"{place if place != source else ''} {portable_path(planner, command.source)} {recipe.key}"
        asked_as = (command.program, *command.asked_as) if command.asked_as else ()
        identity += portable_path(planner, command.output) if asked_as else ""
        items.append(file_item(recipe, order, command.source, identity)._replace(asked_as=asked_as))
    return items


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
        # Looking for all that are out of date takes as long as the batch is large.
        self.review = Pace(REVIEW_SHARE)

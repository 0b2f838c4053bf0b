"""Compiles that run as they stand, and only wait for the pool: those of the host compiler, and nvcc's other kinds."""

import itertools
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.engine import Engine
from kernelkiln.executors.runner import Allowance
from kernelkiln.frontends.commands.command import is_nvcc
from kernelkiln.model.assignment import Assignment
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.plan.costs import Cost, Sample, Weight, fit, remember
from kernelkiln.run.intercept import Request
from kernelkiln.schedule.jobs import Ticket

# The build tool can do nothing else while it waits for these, and they are not compiled ahead.
PRIORITY = 1


@dataclass
class _Command:
    request: Request
    weight: Weight
    scratch: Path
    log: str = ""


def _weight(request: Request) -> Weight:
    text = " ".join(request.words)
    if is_nvcc(request.program) and "cutlass" in text:
        return Weight.CUTLASS
    if "/torch/include" in text:
        return Weight.TORCH
    return Weight.CCCL if is_nvcc(request.program) else Weight.HOST


class VerbatimCompiler:
    """Each command is priced like the earlier ones of this run that name the same libraries."""

    def __init__(self, engine: Engine, scratch: Path) -> None:
        self._engine, self._scratch = engine, scratch
        self._numbers = itertools.count()
        self._commands: dict[int, _Command] = {}
        self._samples: dict[Weight, list[Sample]] = {}

    def submit(self, request: Request, source: str) -> Ticket:
        number = next(self._numbers)
        cores = self._engine.budget.capacity.cores
        threads = flags.threads(request.words[1:], cores, cores) if is_nvcc(request.program) else 1
        recipe = Recipe(os.path.basename(request.words[0]), "", Kind.COMMAND, (), request.words, threads=threads)
        self._commands[number] = _Command(request, _weight(request), self._scratch / str(number))
        ticket = Ticket(Unit((Item(os.path.basename(source), recipe, "", number, source),)))
        self._engine.submit(self, [(ticket, [ticket.unit], PRIORITY)])
        return ticket

    def _of(self, unit: Unit) -> _Command:
        return self._commands[unit.members[0].order]

    def log(self, unit: Unit) -> str:
        return self._of(unit).log

    def cost(self, unit: Unit) -> Cost:
        weight = self._of(unit).weight
        cost = fit(self._samples.get(weight, ()), weight.value)
        return replace(cost.scaled(memory=unit.recipe.threads), cores=unit.recipe.threads, measured=False)

    def assignment(self, unit: Unit, allowance: Allowance) -> Assignment:
        command = self._of(unit)
        return Assignment(
            command.request.words, command.request.cwd, str(command.scratch), environ=command.request.environ
        )

    def prepare(self, unit: Unit) -> None:
        self._of(unit).scratch.mkdir(parents=True, exist_ok=True)

    def collect(self, unit: Unit, attempt: Attempt) -> None:
        self._of(unit).log = attempt.log
        shutil.rmtree(self._of(unit).scratch, ignore_errors=True)

    def learn(self, unit: Unit, attempt: Attempt) -> None:
        if attempt.ending is Ending.COMPILED:
            weight, sample = (
                self._of(unit).weight,
                Sample(1, attempt.seconds, attempt.peak_bytes // unit.recipe.threads),
            )
            self._samples[weight] = remember(self._samples.get(weight, ()), [sample])

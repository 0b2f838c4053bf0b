"""Compiles that run as they stand, and only wait for the pool: those of the host compiler, and nvcc's other kinds."""

import itertools
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.engine import Engine
from kernelkiln.executors.runner import Allowance
from kernelkiln.frontends.commands.command import Invocation
from kernelkiln.model.assignment import Assignment
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.plan.costs import Cost, Sample, Weight, fit, remember
from kernelkiln.run.intercept import Request
from kernelkiln.schedule.jobs import Ticket
from kernelkiln.schedule.priority import Priority


@dataclass
class _Command:
    request: Request
    weight: Weight
    scratch: Path
    log: str = ""


def _weight(invocation: Invocation) -> Weight:
    text = " ".join(invocation.words)
    if invocation.compiler.is_cuda and "cutlass" in text:
        return Weight.CUTLASS
    if "/torch/include" in text:
        return Weight.TORCH
    return Weight.CCCL if invocation.compiler.is_cuda else Weight.HOST


class VerbatimCompiler:
    """Each command is priced like the earlier ones of this run that name the same libraries."""

    def __init__(self, engine: Engine, scratch: Path) -> None:
        self._engine, self._scratch = engine, scratch
        self._numbers = itertools.count()
        self._commands: dict[int, _Command] = {}
        self._samples: dict[Weight, list[Sample]] = {}

    def run(self, request: Request, invocation: Invocation, source: str) -> Ticket:
        """Returns when it has ended, or its compiler has gone."""
        number = next(self._numbers)
        cores = self._engine.budget.capacity.cores
        threads = flags.threads(request.words[1:], cores, cores) if invocation.compiler.is_cuda else 1
        recipe = Recipe(os.path.basename(request.words[0]), "", Kind.COMMAND, (), request.words, threads=threads)
        self._commands[number] = _Command(request, _weight(invocation), self._scratch / str(number))
        ticket = Ticket(Unit((Item(os.path.basename(source), recipe, "", number, source),)))
        # The build tool can do nothing else while it waits for these, and they are not compiled ahead.
        self._engine.submit(self, [(ticket, [ticket.unit], Priority.EARLY)])
        self._engine.wait_until(lambda: not ticket.open_jobs or request.is_abandoned())
        if ticket.open_jobs:
            self._engine.cancel([ticket])
        return ticket

    def _of(self, unit: Unit) -> _Command:
        return self._commands[unit.members[0].order]

    def log(self, unit: Unit) -> str:
        return self._of(unit).log

    def cost(self, unit: Unit) -> Cost:
        weight = self._of(unit).weight
        cost = fit(self._samples.get(weight, ()), weight.value)
        return replace(cost.scaled(memory=unit.recipe.threads), cores=unit.recipe.threads, measured=False)

    def shown(self, unit: Unit) -> tuple[str, ...]:
        return unit.recipe.command

    def prepare(self, unit: Unit, allowance: Allowance) -> Assignment:
        command = self._of(unit)
        command.scratch.mkdir(parents=True, exist_ok=True)
        return Assignment(
            command.request.words, command.request.cwd, str(command.scratch), environ=command.request.environ
        )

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

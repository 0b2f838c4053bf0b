"""A forked unit: each member is a translation unit of its own, and only their start is parsed once."""

import functools
from dataclasses import replace

from kernelkiln.compilers.nvcc.listing import AskNvcc
from kernelkiln.model.assignment import MOST_PASSES_SIDE_BY_SIDE, Assignment
from kernelkiln.model.outcome import Refused
from kernelkiln.model.task import Graph, Load, Task, TaskContext
from kernelkiln.sharing.alone import OwnUnit
from kernelkiln.sharing.forking import ForkingFrontEnd
from kernelkiln.sharing.precompiled import PrecompiledStart
from kernelkiln.sharing.reuse.step_cache import StepCache
from kernelkiln.sharing.steps import ANY_SOURCE, Steps

_LOOKED, _ANY_HOST_CODE, _PRECOMPILED = "the cached steps", "some member's host code", "the precompiled start"


class _ForkedUnit:
    """The tasks of one."""

    def __init__(self, assignment: Assignment, units: list[OwnUnit], cache: StepCache) -> None:
        self._assignment, self._units, self._shared = assignment, units, Steps(units[0].steps.listing, assignment)
        passes = zip(*(unit.steps.listing.front_ends for unit in units), strict=True)
        self._front_ends = [ForkingFrontEnd(steps, assignment.steps.fork_library) for steps in passes]
        self._precompiled = PrecompiledStart(f"{assignment.scratch}/start")
        self._cache = cache

    def _look(self, _: TaskContext) -> str:
        self._cache.prefetch(each for unit in self._units for each in unit.cached.wanted)
        for unit in self._units:
            unit.cached.look()
        return ""

    def _start(self, number: int, context: TaskContext) -> str:
        """Only the members that lack this step share the start."""
        steps = ((unit.cached, unit.steps.listing.front_ends[number]) for unit in self._units)
        lacking = [position for position, (cached, step) in enumerate(steps) if cached.must_run(step)]
        return self._front_ends[number].start(lacking, context)

    def _go_on(self, number: int, position: int, context: TaskContext) -> str:
        unit, front_end = self._units[position], self._front_ends[number]
        fork = functools.partial(front_end.go_on, position)
        said = unit.front_end(number, fork)(context)
        front_end.note_done(position)
        return said

    def _pass(self, number: int, needs: list[str]) -> list[Task]:
        started = f"front end {number}"
        start, arch = functools.partial(self._start, number), self._shared.listing.front_ends[number].arch
        tasks = [self._shared.task(start, needs, [started], Load.SHARED_START, arch=arch)]
        for position, unit in enumerate(self._units):
            first, *rest = unit.one_pass(number, functools.partial(self._go_on, number, position))
            first = replace(first, outputs=[*first.outputs, _ANY_HOST_CODE]) if number == 0 else first
            tasks += [first.after(started), *rest]
        return tasks

    def _precompile(self, context: TaskContext) -> str:
        host = self._front_ends[0]
        if host.forked:
            self._precompiled.make(self._units[host.forked[0]].steps, host.shared_files, context)
        return ""

    def tasks(self) -> list[Task]:
        preprocessing = [task for unit in self._units for task in unit.preprocessing()]
        texts = [path for task in preprocessing for path in task.outputs]
        numbers = range(len(self._front_ends))
        passes: dict[int, list[Task]] = {}
        needs = [_LOOKED]
        # Each front end that waits to fork holds its memory. Many take turns, and the host's is the last.
        for number in (*numbers[1:], 0):
            passes[number] = self._pass(number, needs)
            if len(numbers) > MOST_PASSES_SIDE_BY_SIDE:
                parsed = (a.early_output.path for a in passes[number] if a.early_output)
                needs = [_LOOKED, *parsed]
        first_start = f"front end {numbers[1]}"
        # A twin may have ended while the start was parsed, so each member looks again.
        looks = [task.after(first_start) for unit in self._units for task in unit.looking()]
        looks.append(self._shared.task(self._look, texts, [_LOOKED]))
        tasks = [*preprocessing, *looks, *(task for number in numbers for task in passes[number])]
        if not self._assignment.steps.precompiles:
            return [*tasks, *(task for unit in self._units for task in unit.closing())]
        tasks.append(self._shared.task(self._precompile, [_ANY_HOST_CODE], [_PRECOMPILED], Load.PRECOMPILER))
        for unit in self._units:
            closing = unit.closing(functools.partial(self._precompiled.compile, unit.steps))
            tasks += [each.after(_PRECOMPILED) if each.load is Load.HOST_COMPILER else each for each in closing]
        return tasks


def forked_graph(assignment: Assignment, run: AskNvcc, cache: StepCache) -> Graph:
    positions = range(len(assignment.sources))
    units = [unit for position in positions if (unit := OwnUnit.listed(assignment, position, ANY_SOURCE, run, cache))]
    if len(units) < len(positions):
        raise Refused.all_alone(len(positions), "nvcc's steps cannot be run separately")
    return Graph(_ForkedUnit(assignment, units, cache).tasks(), [unit.product for unit in units])

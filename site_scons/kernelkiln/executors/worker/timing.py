"""What the tasks of a graph took."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelkiln.model.observation import Observation
from kernelkiln.model.task import Load, Task
from kernelkiln.model.timing import ALWAYS_INCLUDED, OTHER_HEADERS, OVERTAKEN, Included, IncludeLine, Timed

LEAST_STEP_SECONDS = 0.005
MOST_HEADERS = 10
# These are left out when they are shorter. Any other step stands for a program that ran.
_MAY_BE_EMPTY = (Load.LIGHT.value, Load.OPTIMISER.value, OVERTAKEN)


class RemoteRun(NamedTuple):
    """One program on a farm's `worker`. It `ended` when its result was here, and cicc `passed` with its stub."""

    worker: str
    began: float
    passed: float
    ended: float
    queued_seconds: float
    transfer_seconds: float
    cpu_seconds: float
    peak_bytes: int


@dataclass
class Done:
    """What one task took and said. `own_seconds` is the part that went into kernels.

    A task that has left its work to subtasks has the seconds that it would have taken by itself, and they have none.
    """

    task: Task
    seconds: float
    own_seconds: float
    messages: str
    steps: list[Timed]
    observed: Observation
    remote_runs: Sequence[RemoteRun] = ()
    coloured: Sequence[str] = ()


class ProgramRun(NamedTuple):
    """One program on this machine."""

    began: float
    ended: float
    succeeded: bool = True


class Times(NamedTuple):
    """When a task began, passed on and ended, its `programs`, and the seconds that each header took."""

    began: float
    passed: float
    ended: float
    programs: Sequence[ProgramRun]
    header_seconds: dict[Included, float]

    def own_seconds(self, load: Load) -> float:
        starts = {Load.ASSEMBLER: self.began, Load.COMPRESSOR: self.began, Load.DEVICE_FRONT_END: self.passed}
        return self.ended - starts.get(load, self.ended)


def _with_headers(step: Timed, header_seconds: dict[Included, float]) -> Timed:
    """A header that is read more than once is taken to be included where it took longest."""
    sums, includers = defaultdict[str, float](float), dict[str, str]()
    for (header, includer), seconds in sorted(header_seconds.items(), key=lambda entry: entry[1]):
        sums[header], includers[header] = sums[header] + seconds, includer
    longest = sorted(sums.items(), key=lambda entry: -entry[1])
    longest[MOST_HEADERS:] = [(OTHER_HEADERS, sum(seconds for _, seconds in longest[MOST_HEADERS:]))]
    headers = tuple((header, round(seconds, 3)) for header, seconds in longest if seconds >= LEAST_STEP_SECONDS)
    chosen = (header for header, _ in headers if header not in (ALWAYS_INCLUDED, OTHER_HEADERS))
    return step._replace(headers=headers, includes=tuple(IncludeLine(header, includers[header]) for header in chosen))


def _timed(task: Task, times: Times, spans: Sequence[tuple[str, float, float]]) -> list[Timed]:
    piece = task.portion.number if task.portion else 0
    steps = [Timed(load, task.member, start, end, task.arch, (), piece) for load, start, end in spans]
    steps = [step for step in steps if step.seconds >= LEAST_STEP_SECONDS or step.load not in _MAY_BE_EMPTY]
    if steps and times.header_seconds:
        steps[0] = _with_headers(steps[0], times.header_seconds)
    return steps


def steps_of(task: Task, times: Times) -> list[Timed]:
    """A step has a tool's name only if that tool ran, and cicc is two steps.

    The rest is our own work, such as taking an output from the cache or keeping it there.
    """
    load, (began, passed, ended, programs, _) = task.load, times
    finished = programs[-1].ended if programs else ended
    if load is Load.LOOK:
        spans = [(Load.LIGHT, began, passed)]
    elif load is Load.LIGHT or not programs:
        spans = [(Load.LIGHT, began, ended)]
    elif load is Load.DEVICE_FRONT_END:
        passed = min(passed, finished)
        spans = [(load, began, passed), (Load.OPTIMISER, passed, finished), (Load.LIGHT, finished, ended)]
    else:
        runs = programs if load is Load.PREPROCESSOR else [ProgramRun(began, finished)]
        spans = [*((load, run.began, run.ended) for run in runs), (Load.LIGHT, finished, ended)]
    return _timed(task, times, [(kind.value, start, end) for kind, start, end in spans])


def steps_with_farm(task: Task, times: Times, runs: Sequence[RemoteRun], had_core: bool) -> list[Timed]:
    """Of a task that had one of a farm's slots. Only the runs of its programs count, and not the waits between them."""
    steps, here = [], task if had_core else replace(task, load=Load.LIGHT)
    for program in times.programs:
        began, ended, succeeded = program
        own = steps_of(here, Times(began, max(times.passed, began), ended, [program], times.header_seconds))
        steps += own if succeeded else in_vain(own)
    for run in runs:
        own = steps_of(task, Times(run.began, run.passed, run.ended, [ProgramRun(run.began, run.ended)], {}))
        own[0] = own[0]._replace(
            queued_seconds=round(run.queued_seconds, 3), transfer_seconds=round(run.transfer_seconds, 3)
        )
        steps += (step._replace(worker=run.worker) for step in own)
    return sorted(steps, key=lambda step: step.began)


def steps_of_parent(task: Task, times: Times, waited_from: float, subtasks: Sequence[Done], worker: str) -> list[Timed]:
    """It ran in vain until it began to wait, perhaps on a farm's `worker`, and then joined its subtasks' results."""
    resumed = max([waited_from, *(step.ended for done in subtasks for step in done.steps)])
    overtaken = [step._replace(worker=worker) for step in _timed(task, times, [(OVERTAKEN, times.began, waited_from)])]
    return [*overtaken, *_timed(task, times._replace(header_seconds={}), [(Load.LIGHT.value, resumed, times.ended)])]


def as_one_task(subtasks: Sequence[Done]) -> float:
    """The seconds that their parent would have taken. Each has repeated what the shortest has done."""
    shortest = min((done.seconds for done in subtasks), default=0)
    return shortest + sum(done.seconds - shortest for done in subtasks)


def in_vain(steps: Sequence[Timed]) -> list[Timed]:
    return [step._replace(load=OVERTAKEN) for step in steps]

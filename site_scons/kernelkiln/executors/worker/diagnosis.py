"""A compile that has failed for an error in its source, described so that its compiler need not run again.

Only a short list of failures counts. Any other may be due to the worker, and is left to the compiler's own process.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.compilers.colours import with_colours, without_colours
from kernelkiln.compilers.endings import classify
from kernelkiln.executors.worker.timing import Done
from kernelkiln.model.assignment import Assignment, Way, member_object
from kernelkiln.model.outcome import Ending, StepOutput
from kernelkiln.model.task import Load, Product, StepFailed, Task
from kernelkiln.sharing.steps import ANY_SOURCE

_IN_SOURCE = re.compile(r"^\S.*?(?:\(\d+\)|:\d+(?::\d+)?): (?:fatal |catastrophic )?error\b", re.MULTILINE)
_FROM_PTXAS = re.compile(r"^ptxas (?:.*; )?error +:", re.MULTILINE)
_STATUSES = (1, 2, 255)
_OF_THE_COMPILER = (
    *(Load.PREPROCESSOR, Load.HOST_FRONT_END, Load.DEVICE_FRONT_END),
    *(Load.ASSEMBLER, Load.HOST_COMPILER, Load.WHOLE),
)


def may_be_diagnosed(assignment: Assignment) -> bool:
    """It must be one file as it is written, for another tool's compiler, on that compiler's own machine."""
    is_one_file = assignment.way in (Way.ALONE, Way.WHOLE, Way.HOST) and not assignment.steps.laziness
    return is_one_file and assignment.stand_in is not None and assignment.is_directed


def _is_in_source(task: Task, failure: StepFailed, assignment: Assignment, product: Product) -> bool:
    """A message about one of our own files may be about what we have changed in it."""
    text = without_colours(failure.output)
    if failure.status not in _STATUSES or classify(failure.status, text) is not Ending.ERROR:
        return False
    if _FROM_PTXAS.search(text):
        return product.pieces == 1
    return bool(_IN_SOURCE.search(text)) and (task.load is Load.WHOLE or assignment.scratch not in text)


def _with_the_sources_name(text: str, assignment: Assignment) -> str:
    """A front end's last line and ptxas use the name that our steps give to every source."""
    source, own_stem = assignment.sources[0].path, member_object(assignment.scratch, 0).removesuffix(".o")
    text = text.replace(f' in the compilation of "{ANY_SOURCE}".', f' in the compilation of "{source}".')
    return text.replace(f"{own_stem}.", f"{os.path.dirname(own_stem)}/{Path(source).stem}.")


def outputs_of(
    tasks: Sequence[Task],
    done: Sequence[Done],
    failures: Mapping[Task, StepFailed],
    assignment: Assignment,
    product: Product,
) -> list[StepOutput]:
    """What each of the compiler's steps has printed. One whose failure does not count is given as not run."""
    ended = {each.task: each for each in done}

    def output_of(task: Task) -> StepOutput:
        failure = failures.get(task)
        if task not in ended or (failure and not _is_in_source(task, failure, assignment, product)):
            return StepOutput(task.load, "", None)
        text = with_colours(failure.output if failure else ended[task].messages, ended[task].coloured)
        return StepOutput(task.load, _with_the_sources_name(text, assignment), failure.status if failure else 0)

    return [output_of(task) for task in tasks if task.load in _OF_THE_COMPILER]

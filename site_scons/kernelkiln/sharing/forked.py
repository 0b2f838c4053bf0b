"""A forked unit: each member is a translation unit of its own, and only their start is parsed once."""

import functools

from kernelkiln.model.action import Graph, Run
from kernelkiln.model.assignment import Assignment
from kernelkiln.model.outcome import Refused
from kernelkiln.sharing.alone import OwnUnit
from kernelkiln.sharing.forking import ForkingFrontEnd
from kernelkiln.sharing.steps import ANY_SOURCE, Steps


def forked_graph(assignment: Assignment, run: Run) -> Graph:
    positions = range(len(assignment.sources))
    units = [unit for position in positions if (unit := OwnUnit.listed(assignment, position, ANY_SOURCE, run))]
    if len(units) < len(positions):
        raise Refused.all_alone(len(positions), "nvcc must run these steps itself")
    preprocessing = [action for unit in units for action in unit.preprocessing()]
    texts = [path for action in preprocessing for path in action.outputs]
    shared = Steps(units[0].steps.listing, assignment)
    passes = []
    # A pass ends before the next begins, as far as cores allow, since each front end that waits holds its memory.
    for number, steps in enumerate(zip(*(unit.steps.listing.front_ends for unit in units), strict=True)):
        front_end, started = ForkingFrontEnd(steps, assignment.steps.fork_library), f"front end {number}"
        passes.append(shared.action(front_end.start, texts, [started]))
        for position, unit in enumerate(units):
            first, *rest = unit.one_pass(number, functools.partial(front_end.go_on, position))
            passes += [first.after(started), *rest]
    closing = [action for unit in units for action in unit.closing()]
    return Graph([*preprocessing, *passes, *closing], [unit.product for unit in units])

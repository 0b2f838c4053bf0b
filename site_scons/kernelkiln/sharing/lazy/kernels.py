"""The graph that compiles some kernels of a lazy file, or all of it, for one pass.

It runs in a folder that has the text and the module id. Its product lists why kernels need the whole file, and each
other kernel gets a fatbin.
"""

import functools
import json
import os
from pathlib import Path

from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.compilers.nvcc.ptx import Module, UnknownPtx
from kernelkiln.compilers.nvcc.stub import END_OF_STUB
from kernelkiln.model.assignment import Assignment, KernelOrder, member_object
from kernelkiln.model.lazy import WHOLE_FILE
from kernelkiln.model.task import EarlyOutput, Graph, Load, Product, Task, TaskContext
from kernelkiln.sharing.lazy.device_state import users_of_folded_variables, why_not_alone
from kernelkiln.sharing.preprocess import read_bytes_as_text, write_text_as_bytes
from kernelkiln.sharing.steps import fatbin_of


def fatbin_file(scratch: str, position: int) -> Path:
    """That of the kernel at this position of the order."""
    return Path(scratch, f"{position}.module")


def _parts(order: KernelOrder, cicc: Step) -> tuple[dict[str, str], dict[str, str]]:
    """The PTX of each kernel that may stand alone, and the reason for each other."""
    text = read_bytes_as_text(cicc.output)
    if WHOLE_FILE in order.kernels:
        return {WHOLE_FILE: text}, {}
    try:
        module, listing = Module(text), read_bytes_as_text(cicc.value_of("--gen_device_file_name"))
    except (UnknownPtx, FileNotFoundError):
        return {}, dict.fromkeys(order.kernels, "may share state with other kernels")
    folded = users_of_folded_variables(listing, module)
    reasons = {name: why_not_alone(name, module, listing) for name in order.kernels}
    reasons |= {name: f"uses a static variable of {folded[name]}" for name in order.kernels if name in folded}
    alone = {name: module.part(module.reach([name])) for name, reason in reasons.items() if not reason}
    return alone, {name: reason for name, reason in reasons.items() if reason}


def _assemble(assignment: Assignment, order: KernelOrder, context: TaskContext) -> str:
    cicc, *rest = (Step(list(command)) for command in order.commands)
    (parts, reasons), said = _parts(order, cicc), ""
    for name, ptx in parts.items():
        write_text_as_bytes(cicc.output, ptx)
        said += "".join(context.run(step.command) for step in rest)
        os.replace(fatbin_of(rest[-1]), fatbin_file(assignment.scratch, order.kernels.index(name)))
    Path(member_object(assignment.scratch, 0)).write_text(json.dumps(reasons))
    return said


def kernels_graph(assignment: Assignment) -> Graph:
    order = assignment.kernel_order
    assert order
    cicc, environ = Step(list(order.commands[0])), assignment.steps.environ or {}
    stub, assemble = EarlyOutput(cicc.stub, END_OF_STUB), functools.partial(_assemble, assignment, order)
    tasks = [
        Task(cicc.command, environ, [], [cicc.output], Load.DEVICE_FRONT_END, 0, None, stub, cicc.arch),
        Task((), environ, [cicc.output], [], Load.ASSEMBLER, 0, assemble, None, cicc.arch),
    ]
    return Graph(tasks, [Product(has_compiled=True)])

"""Which kernels and device variables each member has alone. nvcc keeps all that are instantiated, launched or not."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.compilers.nvcc.stub import registered_names
from kernelkiln.model.task import StepFailed, TaskContext
from kernelkiln.sharing.cut.account import CannotCut
from kernelkiln.sharing.forking import ForkingFrontEnd
from kernelkiln.sharing.preprocess import UnitText, read_bytes_as_text, write_text_as_bytes

# A forked front end ends a member within a few tenths of a second, if the shared text has at most this size.
SMALL_TEXT_BYTES = 4 * 2**20
# cicc ends when it has written a stub of this name. See native/prompt_stub.c.
_LAST_OUTPUT = ".last.stub.c"
_MARK = "kernelkiln_mark"
_MARKER = '\n# 1 "<marks of kernelkiln>" 3\n'
# cicc lists kernels in the order in which it meets them: first as it parses, and then as it instantiates each template
# that was asked for, to its full depth. These marks divide that list.
BEHIND_HEADERS = f"""{_MARKER}\
template <int> __attribute__((global)) __attribute__((launch_bounds(1))) void {_MARK}() {{}}
template <int N> void kernelkiln_later() {{ (void)&{_MARK}<N>; }}
template <int N> void kernelkiln_deeper() {{ kernelkiln_later<N>(); }}
inline void kernelkiln_behind_headers() {{ (void)&{_MARK}<0>; kernelkiln_deeper<2>(); kernelkiln_later<3>(); }}
"""
BEHIND_MEMBERS = f"{_MARKER}inline void kernelkiln_behind_members() {{ (void)&{_MARK}<1>; }}\n"
_MARKS = [f"_Z{len(_MARK)}{_MARK}ILi{number}EEvv" for number in range(4)]


def is_mark(name: str) -> bool:
    return name in _MARKS


def named_by_headers(module: Module) -> set[str]:
    """The kernels that the shared text names by itself, in a unit that has the marks."""
    kernels = module.kernels
    if [name for name in kernels if is_mark(name)] != _MARKS:
        raise CannotCut("this toolkit lists kernels in an order that is not known")
    parsed_headers, parsed_members, instantiated_headers, _ = map(kernels.index, _MARKS)
    return {*kernels[:parsed_headers], *kernels[parsed_members + 1 : instantiated_headers]}


def names_of_each_alone(
    steps: Sequence[Step], positions: Sequence[int], text: UnitText, fork_library: str, context: TaskContext
) -> list[set[str] | None]:
    """Run one front end on each member by itself. Gives what its stub registers, or None if it does not compile.

    `steps` are those of all the unit's members, and `text` has the bodies of those at these `positions`.
    """
    steps = [step.replacing(".stub.c", _LAST_OUTPUT) for step in steps]
    for position, body in zip(positions, text.bodies, strict=True):
        write_text_as_bytes(steps[position].text, text.shared + body)
    front_end, found = ForkingFrontEnd(steps, fork_library), list[set[str] | None]()
    front_end.start(positions, context, len(text.shared))
    for position in positions:
        step = steps[position]
        try:
            front_end.go_on(position, context)
            found.append(set(registered_names(read_bytes_as_text(step.stub)) if step.arch else ()))
        except StepFailed as failure:
            if failure.status not in (1, 2):
                raise
            found.append(None)
        front_end.note_done(position)
        os.unlink(step.text)
        Path(step.output).unlink(missing_ok=True)
    return found

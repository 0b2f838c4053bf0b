"""A forked unit: each member is a translation unit and an object of its own, and only their start is parsed once."""

import functools
import os
from collections.abc import Callable

from kernelkiln.compilers.nvcc.listing import Action
from kernelkiln.model.assignment import Assignment, MemberAnswer, member_object
from kernelkiln.sharing.forking import ForkingFrontEnd
from kernelkiln.sharing.fusing.check import all_alone
from kernelkiln.sharing.passes import (
    Countdown,
    Passes,
    ask_for_listing,
    module_id_for_code,
    names_a_folder,
    use_module_id,
)
from kernelkiln.sharing.preprocess import Apart, Preprocessor
from kernelkiln.sharing.programs import Cores, Programs

# The steps' files are named after the source, and a front end takes those names before it forks.
_ANY_SOURCE = "unit.cu"


class _Member:
    """One file, with its steps in a folder of its own."""

    def __init__(self, unit: Assignment, position: int, environ: dict[str, str], cores: Cores) -> None:
        source, output = unit.sources[position], member_object(unit.scratch, position)
        os.mkdir(os.path.dirname(output))
        self._assignment, self.programs = unit._replace(sources=[source]), Programs(environ)
        command = [*unit.command, "-c", _ANY_SOURCE, "-o", output]
        listing = ask_for_listing(command, os.path.dirname(output), self.programs)
        if listing is None or listing.steps is None:
            raise Apart(all_alone(len(unit.sources), "nvcc must run these steps itself"))
        self.listing, self.steps = listing, listing.steps
        for action in self.steps.closing:
            action.command[:] = [
                f"--ident={source.path}" if w == f"--ident={_ANY_SOURCE}" else w for w in action.command
            ]
        self.programs.environ = environ | listing.environ | (unit.step_environ or {})
        self.passes = Passes(self._assignment, self.programs, cores)
        self._inputs: set[str] = set()

    @property
    def front_ends(self) -> list[Action]:
        return [self.steps.host_front_end, *(chain[0] for chain in self.steps.devices)]

    def preprocess(self, action: Action) -> None:
        self._inputs.update(Preprocessor(self._assignment, self.programs).single(action))

    def take_module_id(self) -> None:
        use_module_id(self.steps, module_id_for_code(self._assignment.sources[0].module_id, self.listing))

    def close(self) -> None:
        self.passes.join_device_code(self.steps)
        self.passes.compile_host_code(self.steps)

    def answer(self, shared_seconds: float) -> MemberAnswer:
        return MemberAnswer(
            log="".join(self.programs.outputs),
            inputs=sorted(self._inputs),
            names_folder=names_a_folder(self.listing, self._assignment.movable_folders),
            work_seconds=self.programs.seconds + shared_seconds,
            own_seconds=self.passes.own_seconds,
        )


def compile_forked(
    assignment: Assignment, environ: dict[str, str], cores: Cores, past_peak: Callable[[], None]
) -> list[MemberAnswer]:
    """Raises `StepFailed` if a program fails for any member, and `Apart` if nvcc's steps are not understood."""
    members = [_Member(assignment, position, environ, cores) for position in range(len(assignment.sources))]
    cores.run_all([functools.partial(m.preprocess, action) for m in members for action in m.listing.preprocessors])
    for member in members:
        member.take_module_id()
    front_ends = [
        ForkingFrontEnd(actions, assignment.fork_library, members[0].programs.environ)
        for actions in zip(*(member.front_ends for member in members), strict=True)
    ]
    front_end_ended = Countdown(len(front_ends) * len(members), past_peak)

    def one_pass(number: int, position: int) -> None:
        member = members[position]
        run = functools.partial(front_ends[number].run, position, member.programs)
        if number:
            member.passes.device(member.steps.devices[number - 1], run, front_end_ended)
        else:
            run()
            front_end_ended()

    # Each front end that waits holds its memory, so no more are begun together than there are cores.
    width = max(cores.idle, 1)
    pairs = [(number, position) for number in range(len(front_ends)) for position in range(len(members))]
    pairs.sort(key=lambda pair: (pair[0] // width, pair[1]))
    cores.run_all([functools.partial(one_pass, *pair) for pair in pairs])
    cores.run_all([member.close for member in members])
    shared_seconds = sum(front_end.start_seconds for front_end in front_ends)
    return [member.answer(shared_seconds) for member in members]

"""nvcc's steps as actions. Every way of sharing puts its graph together from these."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelkiln.compilers.nvcc.listing import Listing, Step
from kernelkiln.compilers.nvcc.stub import END_OF_STUB
from kernelkiln.model.action import Action, EarlyOutput, Load, Turn, Work
from kernelkiln.model.assignment import Assignment, Source
from kernelkiln.sharing.reading import Reading

# Below this much PTX, ptxas ends before more threads would pay.
SPLIT_PTX_BYTES = 2**20
# The steps' files are named after the source, and a front end takes those names before it forks.
ANY_SOURCE = "unit.cu"
_CREATE, _EMBEDDED = "--create=", "--embedded-fatbin="


def module_id_of(source: Source, *code: str) -> str:
    """A file's id ends with digits from its code, since files of one name in two projects may meet in one program.

    Generated code is in its id already.
    """
    if source.text:
        return source.module_id
    code_digest = hashlib.sha256("".join([source.module_id, *code]).encode("latin-1")).hexdigest()
    return re.sub(r"[0-9a-f]{8}$", code_digest[:8], source.module_id)


def has_plain_fatbin(listing: Listing) -> bool:
    """Whether one run of fatbinary makes the fatbin, as a file and as C."""
    options = [word.partition("=")[0] + "=" for step in listing.joins for word in step.command]
    return len(listing.joins) == 1 and _CREATE in options and _EMBEDDED in options


def fatbin_of(join: Step) -> str:
    return next(word.removeprefix(_CREATE) for word in join.command if word.startswith(_CREATE))


def for_source(join: Step, source: Source) -> Step:
    return join.replacing(f"--ident={ANY_SOURCE}", f"--ident={source.path}")


@dataclass(frozen=True)
class Steps:
    """The steps of one translation unit, for the `member` that they serve alone, if there is one."""

    listing: Listing
    assignment: Assignment
    member: int | None = None

    def action(
        self,
        work: Sequence[str] | Work,
        inputs: Sequence[str],
        outputs: Sequence[str],
        load: Load = Load.LIGHT,
        early_output: EarlyOutput | None = None,
        arch: str = "",
    ) -> Action:
        arguments, perform = ((), work) if callable(work) else (work, None)
        environ = self.listing.environ | (self.assignment.steps.environ or {})
        return Action(arguments, environ, inputs, outputs, load, self.member, perform, early_output, arch)

    def _command(self, step: Step) -> list[str]:
        if not self.assignment.steps.traces:
            return step.command
        from kernelkiln.compilers.nvcc.time_trace import flags_for_trace

        return [*step.command, *flags_for_trace(step)]

    def running(self, front_end: Step) -> Work:
        def run(turn: Turn) -> str:
            reading = Reading(next(word for word in front_end.command if word.endswith(".ii")))
            said = turn.run(self._command(front_end), watch=reading.sample)
            turn.note_headers(reading.seconds_by_header())
            return said

        return run

    def preprocessor(self, step: Step, work: Work, outputs: Sequence[str]) -> Action:
        return self.action(work, [], outputs, Load.PREPROCESSOR, arch=self.listing.arch_of(step))

    @property
    def may_patch_object(self) -> bool:
        return self.assignment.steps.may_patch_object and has_plain_fatbin(self.listing)

    @property
    def module_id_file(self) -> str:
        return self.listing.host_front_end.value_of("--module_id_file_name")

    @property
    def host_inputs(self) -> list[str]:
        """What the host compiler reads besides the fatbin. The last device pass writes the stub."""
        return [self.listing.host_front_end.output, self.stub]

    @property
    def stub(self) -> str:
        name = os.path.basename(self.listing.host_front_end.value_of("--stub_file_name"))
        return os.path.join(os.path.dirname(self.listing.host_front_end.output), name)

    def front_end(self, step: Step, work: Work) -> Action:
        """cudafe++, or cicc, whose front end holds the memory peak and ends by writing a stub for the host."""
        inputs = [*(word for word in step.command if word.endswith(".ii")), self.module_id_file]
        if step is self.listing.host_front_end:
            return self.action(work, inputs, [step.output], Load.HOST_FRONT_END)
        stub = EarlyOutput(step.value_of("--stub_file_name"), END_OF_STUB)
        return self.action(work, inputs, [step.output, stub.path], Load.DEVICE_FRONT_END, stub, step.arch)

    def assembler(self, step: Step, ptx: str, unless_kept: Callable[[Step, str, Work], Work]) -> Action:
        def assemble(turn: Turn) -> str:
            is_large = self.assignment.steps.may_split_ptxas and os.path.getsize(ptx) > SPLIT_PTX_BYTES
            may_split = is_large and not step.is_check and not any("split-compile" in word for word in step.command)
            splits = may_split and turn.threads > 1
            return turn.run([*self._command(step), *[f"--split-compile={turn.threads}"] * splits])

        return self.action(unless_kept(step, ptx, assemble), [ptx], [step.output], Load.ASSEMBLER, arch=step.arch)

    def host_command(self, *more: str) -> list[str]:
        compiler, *flags = self.listing.host_compile.command
        return [compiler, *self.assignment.steps.host_flags, *flags, *more]

    def write_empty_fatbin(self, turn: Turn) -> None:
        """The host compiler only copies the fatbin into its object. Given an empty one, it need not wait for ptxas."""
        join = self.listing.joins[0]
        words = [word for word in join.command if not word.startswith(("--image", _CREATE))]
        turn.run([*words, f"{_CREATE}{fatbin_of(join)}.empty"])

    def fatbin(self, join: Step, images: Sequence[str]) -> Action:
        """The fatbin as a file alone."""
        return self.action([word for word in join.command if not word.startswith(_EMBEDDED)], images, [fatbin_of(join)])

"""nvcc's steps as tasks. Every way of sharing puts its graph together from these."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelkiln.compilers.gcc.objects import replace_section
from kernelkiln.compilers.nvcc.listing import Listing, Step
from kernelkiln.compilers.nvcc.stub import END_OF_STUB, FATBIN_SECTION, RELOCATABLE_FATBIN_SECTION
from kernelkiln.model.assignment import Assignment, Source
from kernelkiln.model.task import EarlyOutput, Files, Load, Task, TaskContext, Work
from kernelkiln.sharing.reading import Reading
from kernelkiln.sharing.reuse.texts import Text

# Below this much PTX, ptxas ends before more threads would pay.
SPLIT_PTX_BYTES = 2**20
# The steps' files are named after the source. A front end takes those names before it forks, and actions hold them.
ANY_SOURCE = "unit.cu"
HOST_CODE_SUFFIX = ".cudafe1.cpp"
_CREATE, _EMBEDDED, _SMALLEST = "--create=", "--embedded-fatbin=", "--compress-mode=size"


def has_plain_fatbin(listing: Listing) -> bool:
    """Whether one run of fatbinary makes the fatbin, as a file and as C."""
    options = [word.partition("=")[0] + "=" for step in listing.joins for word in step.command]
    return len(listing.joins) == 1 and _CREATE in options and _EMBEDDED in options


def fatbin_of(join: Step) -> str:
    return next(word.removeprefix(_CREATE) for word in join.command if word.startswith(_CREATE))


def for_source(join: Step, source: Source) -> Step:
    return join.replacing(f"--ident={ANY_SOURCE}", f"--ident={source.path}")


def _without_kernels(ptx: str) -> str:
    """The file that ptxas and fatbinary are given in place of this one, for a lazy object."""
    return f"{ptx.removesuffix('.ptx')}.rest.ptx"


@dataclass
class Steps:
    """The steps of one translation unit, for the `member` that they serve alone, if there is one.

    Unless its host code `needs_arch_macros`, the host compiler is not told the architectures.
    """

    listing: Listing
    assignment: Assignment
    member: int | None = None
    needs_arch_macros: bool = True

    def task(
        self,
        work: Sequence[str] | Work,
        inputs: Sequence[str],
        outputs: Sequence[str],
        load: Load = Load.LIGHT,
        early_output: EarlyOutput | None = None,
        arch: str = "",
    ) -> Task:
        arguments, perform = ((), work) if callable(work) else (work, None)
        environ = self.listing.environ | (self.assignment.steps.environ or {})
        return Task(arguments, environ, inputs, outputs, load, self.member, perform, early_output, arch)

    def _command(self, step: Step) -> list[str]:
        if not self.assignment.steps.traces:
            return step.command
        from kernelkiln.compilers.nvcc.time_trace import flags_for_trace

        return [*step.command, *flags_for_trace(step)]

    def running(self, front_end: Step) -> Work:
        def run(context: TaskContext) -> str:
            reading = Reading(front_end.text)
            said = context.run_anywhere(self._command(front_end), front_end.files, reading.sample)
            context.note_headers(reading.seconds_by_header(context.spelled))
            return said

        return run

    def preprocessor(self, step: Step, work: Work, outputs: Sequence[str]) -> Task:
        return self.task(work, [], outputs, Load.PREPROCESSOR, arch=self.listing.arch_of(step))

    @property
    def may_patch_object(self) -> bool:
        return self.assignment.steps.may_patch_object and has_plain_fatbin(self.listing)

    def put_fatbin_in(self, join: Step) -> None:
        """Into the object that was made with an empty one. Raises `UnknownObject`."""
        section = RELOCATABLE_FATBIN_SECTION if self.assignment.steps.is_relocatable else FATBIN_SECTION
        replace_section(self.listing.host_compile.output, section, Path(fatbin_of(join)).read_bytes())

    @property
    def module_id_file(self) -> str:
        return self.listing.host_front_end.value_of("--module_id_file_name")

    @property
    def host_inputs(self) -> list[str]:
        """What the host compiler reads besides the fatbin. The last device pass writes the stub."""
        return [self.listing.host_front_end.output, self.stub]

    @property
    def stub(self) -> str:
        name = os.path.basename(self.listing.host_front_end.stub)
        return os.path.join(os.path.dirname(self.listing.host_front_end.output), name)

    def front_end(self, step: Step, work: Work) -> Task:
        """cudafe++, or cicc, whose front end holds the memory peak and ends by writing a stub for the host."""
        inputs = [step.text, self.module_id_file]
        if step is self.listing.host_front_end:
            return self.task(work, inputs, [step.output], Load.HOST_FRONT_END)
        stub = EarlyOutput(step.stub, END_OF_STUB)
        task = self.task(work, inputs, [step.output, stub.path], Load.DEVICE_FRONT_END, stub, step.arch)
        return replace(task, is_divisible=self.assignment.steps.dividing.pieces != 1)

    def _for_assembly(self, step: Step) -> Step:
        """A lazy object's fatbin has no kernel."""
        for ptx in (chain[0].output for chain in self.listing.devices) if self.assignment.steps.laziness else ():
            step = step.replacing(ptx, _without_kernels(ptx))
        return step

    def assembling(self, chain: Sequence[Step], unless_cached: Callable[[Step, str, Work], Work]) -> list[Task]:
        """What follows one pass's cicc."""
        ptx = chain[0].output
        if not self.assignment.steps.laziness:
            return [self._assembler(step, ptx, unless_cached) for step in chain[1:]]
        from kernelkiln.sharing.lazy.deferral import write_without_kernels

        rest = _without_kernels(ptx)

        def leave_kernels_out(_: TaskContext) -> str:
            write_without_kernels(ptx, rest)
            return ""

        assemblers = (self._assembler(self._for_assembly(step), rest, unless_cached) for step in chain[1:])
        return [self.task(leave_kernels_out, [ptx], [rest]), *assemblers]

    def _assembler(self, step: Step, ptx: str, unless_cached: Callable[[Step, str, Work], Work]) -> Task:
        def assemble(context: TaskContext) -> str:
            is_large = self.assignment.steps.may_split_ptxas and os.path.getsize(ptx) > SPLIT_PTX_BYTES
            may_split = is_large and not step.is_check and not any("split-compile" in word for word in step.command)
            splits = may_split and context.threads > 1
            command = [*self._command(step), *[f"--split-compile={context.threads}"] * splits]
            return context.run_anywhere(command, Files(ptx, [] if step.is_check else [step.output]))

        return self.task(unless_cached(step, ptx, assemble), [ptx], [step.output], Load.ASSEMBLER, arch=step.arch)

    def host_command(self, *more: str) -> list[str]:
        compiler, *flags = self.listing.host_compile.command
        if not self.needs_arch_macros:
            # The headers that the stub includes ask only whether this one is defined.
            flags = ["-D__CUDA_ARCH__", *(flag for flag in flags if not flag.startswith("-D__CUDA_ARCH"))]
        return [compiler, *self.assignment.steps.host_flags, *flags, *more]

    def compile_host_code(self, context: TaskContext, *more: str) -> str:
        files = Files(self.listing.host_front_end.output, [self.listing.host_compile.output])
        return context.run_anywhere(self.host_command(*more), files)

    def host_command_for(self, source: str, output: str, *more: str) -> list[str]:
        """The same compile of another file."""
        names = {self.listing.host_front_end.output: source, self.listing.host_compile.output: output}
        return [names.get(word, word) for word in self.host_command(*more)]

    def write_empty_fatbin(self, context: TaskContext) -> None:
        """The host compiler only copies the fatbin into its object. Given an empty one, it need not wait for ptxas."""
        join = self.listing.joins[0]
        words = [word for word in join.command if not word.startswith(("--image", _CREATE))]
        context.run([*words, f"{_CREATE}{fatbin_of(join)}.empty"])

    @property
    def images(self) -> list[str]:
        """What a fatbin waits for."""
        return [self._for_assembly(step).output for chain in self.listing.devices for step in chain]

    def joining(self, join: Step) -> list[str]:
        return self._for_assembly(join).command

    def fatbin(self, join: Step) -> Task:
        """The fatbin as a file alone. Making it as small as can be takes about as long as ptxas."""
        command = [word for word in self.joining(join) if not word.startswith(_EMBEDDED)]
        if _SMALLEST not in command:
            return self.task(command, self.images, [fatbin_of(join)])
        first, *others = (word.partition(",file=")[2] for word in command if word.startswith("--image"))
        files = Files(first, [fatbin_of(join)], others)
        return self.task(
            lambda context: context.run_anywhere(command, files), self.images, files.outputs, Load.COMPRESSOR
        )

    def defer_kernels(self, texts: Mapping[str, Text], module_id: str) -> None:
        """If the member's finished object is to be lazy."""
        if (laziness := self.assignment.steps.laziness) and self.member is not None:
            from kernelkiln.sharing.lazy.deferral import defer_kernels

            name = os.path.basename(self.assignment.sources[self.member].label)
            defer_kernels(self.listing, texts, name, module_id, laziness)

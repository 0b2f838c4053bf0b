"""A member as a translation unit of its own."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from kernelkiln.compilers.gcc.depfile import read_inputs
from kernelkiln.compilers.gcc.objects import UnknownObject, replace_section
from kernelkiln.compilers.nvcc.depfile import headers_in, headers_in_rule
from kernelkiln.compilers.nvcc.listing import Step, ask_for_listing
from kernelkiln.compilers.nvcc.stub import FATBIN_SECTION
from kernelkiln.model.action import Action, Graph, Load, Product, Run, Turn
from kernelkiln.model.assignment import Assignment, member_object
from kernelkiln.sharing.preprocess import (
    names_a_folder,
    preprocess,
    read_bytes_as_text,
    without_line_markers,
    write_text_as_bytes,
)
from kernelkiln.sharing.steps import Steps, fatbin_of, for_source, has_plain_fatbin, module_id_of
from kernelkiln.sharing.twins import Twins


class OwnUnit:
    """One member's actions, with its files in a folder of its own."""

    def __init__(self, steps: Steps, position: int) -> None:
        self.steps, self.product = steps, Product()
        self._source, self._listing = steps.assignment.sources[position], steps.listing
        self._no_twin = f"no twin of {position}"
        self._preprocessor_messages: dict[str, str] = {}

    @classmethod
    def listed(cls, assignment: Assignment, position: int, name: str, run: Run) -> "OwnUnit | None":
        """Its steps' files are named after `name`. None if only nvcc can be trusted with them."""
        output = member_object(assignment.scratch, position)
        listing = ask_for_listing([*assignment.command, "-c", name, "-o", output], os.path.dirname(output), run)
        return cls(Steps(listing, assignment, position), position) if listing else None

    def _preprocess(self, step: Step, turn: Turn) -> str:
        assignment, is_host_pass = self.steps.assignment, step is self._listing.preprocessors[0]
        said, inputs = preprocess(step, self._source.path, assignment, turn.run)
        self.product.inputs.update(inputs)
        text = read_bytes_as_text(step.output)
        if assignment.stand_in:
            self.product.headers[self._listing.preprocessors.index(step)] = headers_in(text)
        code = without_line_markers(text)
        if names_a_folder(code, assignment.movable_folders):
            self.product.names_folder = True
        if is_host_pass:
            write_text_as_bytes(self.steps.module_id_file, module_id_of(self._source, code))
        self._preprocessor_messages[step.output] = said
        return self._listing.warnings * is_host_pass + said

    def preprocessing(self) -> list[Action]:
        host, *devices = self._listing.preprocessors
        outputs = [[host.output, self.steps.module_id_file], *([step.output] for step in devices)]
        pairs = zip(self._listing.preprocessors, outputs, strict=True)
        return [
            self.steps.action(functools.partial(self._preprocess, step), [], made, Load.PREPROCESSOR)
            for step, made in pairs
        ]

    def looking_for_twin(self) -> list[Action]:
        folder, texts = self.steps.assignment.steps.twin_folder, [step.output for step in self._listing.preprocessors]
        if not folder:
            return []
        twins = Twins(folder, self._listing.host_compile.output, may_wait=len(self.steps.assignment.sources) == 1)
        self.product.when_made = twins.leave

        def look(turn: Turn) -> str:
            host_macros = [word for word in self.steps.host_command() if word.startswith(("-D", "-U"))]
            return twins.look(texts, str([host_macros, *(self._preprocessor_messages[text] for text in texts)]), turn)

        return [self.steps.action(look, texts, [self._no_twin], Load.TWIN)]

    def one_pass(self, number: int, instead: Callable[[Turn], str] | None = None) -> list[Action]:
        """The host's front end for 0, and otherwise one architecture's cicc and ptxas."""
        front_end, *assemblers = self._listing.devices[number - 1] if number else [self._listing.host_front_end]
        return [
            self.steps.front_end(front_end, instead).after(self._no_twin),
            *(self.steps.assembler(step, front_end.output) for step in assemblers),
        ]

    def closing(self, compile_host_code: Callable[[Turn], str] | None = None) -> list[Action]:
        steps, listing = self.steps, self._listing
        images = [step.output for chain in listing.devices for step in chain]
        joins = [for_source(step, self._source) for step in listing.joins]

        def in_nvccs_order(turn: Turn) -> str:
            return "".join(map(turn.run, [*(step.command for step in joins), steps.host_command()]))

        def before_the_fatbin(turn: Turn) -> str:
            steps.write_empty_fatbin(turn)
            return compile_host_code(turn) if compile_host_code else turn.run(steps.host_command())

        if not (steps.assignment.steps.may_patch_object and has_plain_fatbin(listing)):
            return [steps.action(in_nvccs_order, [*images, *steps.host_inputs], [], Load.HOST_COMPILER)]
        fatbin, output = fatbin_of(joins[0]), listing.host_compile.output

        def put_fatbin_in(turn: Turn) -> str:
            try:
                replace_section(output, FATBIN_SECTION, Path(fatbin).read_bytes())
            except UnknownObject:
                # A wrapper around the host compiler may have added flags.
                return in_nvccs_order(turn)
            return ""

        return [
            steps.action(before_the_fatbin, steps.host_inputs, [output], Load.HOST_COMPILER),
            steps.fatbin(joins[0], images),
            steps.action(put_fatbin_in, [fatbin, output], []),
        ]


def whole_graph(assignment: Assignment, run: Run) -> Graph:
    """The compiler runs its steps itself."""
    product, output = Product(names_folder=bool(assignment.movable_folders)), member_object(assignment.scratch, 0)
    depfile = os.path.join(assignment.scratch, "unit.d")

    def compile_whole(turn: Turn) -> str:
        files = ["-c", assignment.sources[0].path, "-o", output, "-MD", "-MF", depfile]
        said = turn.run([*assignment.launcher, *assignment.command, *files])
        product.inputs.update(read_inputs([depfile]))
        if assignment.stand_in:
            product.headers[0] = headers_in_rule(os.fsdecode(Path(depfile).read_bytes()))
        return said

    return Graph([Action(perform=compile_whole, load=Load.WHOLE, member=0)], [product])


def alone_graph(assignment: Assignment, run: Run) -> Graph:
    unit = OwnUnit.listed(assignment, 0, assignment.sources[0].path, run)
    if unit is None:
        return whole_graph(assignment, run)
    passes = [action for number in range(len(unit.steps.listing.front_ends)) for action in unit.one_pass(number)]
    return Graph([*unit.preprocessing(), *unit.looking_for_twin(), *passes, *unit.closing()], [unit.product])

"""A member as a translation unit of its own."""

import functools
import os
from pathlib import Path

from kernelkiln.compilers.gcc.depfile import read_inputs
from kernelkiln.compilers.gcc.objects import UnknownObject, replace_section
from kernelkiln.compilers.nvcc.depfile import headers_in, headers_in_rule
from kernelkiln.compilers.nvcc.listing import Step, ask_for_listing
from kernelkiln.compilers.nvcc.stub import FATBIN_SECTION
from kernelkiln.model.action import Action, Graph, Load, Product, Run, Turn, Work
from kernelkiln.model.assignment import Assignment, member_object
from kernelkiln.sharing.folders import NamedFolders, as_latin_1
from kernelkiln.sharing.preprocess import (
    places_named_in,
    preprocess,
    read_bytes_as_text,
    without_line_markers,
    write_text_as_bytes,
)
from kernelkiln.sharing.reuse.cuda import KeptSteps
from kernelkiln.sharing.reuse.shelf import Shelf, TwinLock
from kernelkiln.sharing.reuse.texts import TextDigest
from kernelkiln.sharing.steps import Steps, fatbin_of, for_source, module_id_of


class OwnUnit:
    """One member's actions, with its files in a folder of its own."""

    def __init__(self, steps: Steps, position: int, shelf: Shelf) -> None:
        self.steps, self.product, self._shelf = steps, Product(), shelf
        self._source, self._listing = steps.assignment.sources[position], steps.listing
        self.kept = KeptSteps(steps, shelf, self.product, os.path.basename(self._source.path))
        self._twins, self._looked = TwinLock(shelf), f"the kept steps of {position}"

    @classmethod
    def listed(cls, assignment: Assignment, position: int, name: str, run: Run, shelf: Shelf) -> "OwnUnit | None":
        """Its steps' files are named after `name`. None if only nvcc can be trusted with them."""
        output = member_object(assignment.scratch, position)
        listing = ask_for_listing([*assignment.command, "-c", name, "-o", output], os.path.dirname(output), run)
        return cls(Steps(listing, assignment, position), position, shelf) if listing else None

    def _preprocess(self, step: Step, turn: Turn) -> str:
        assignment, is_host_pass = self.steps.assignment, step is self._listing.preprocessors[0]
        said, inputs = preprocess(step, self._source.path, assignment, turn.run)
        self.product.inputs.update(inputs)
        text = read_bytes_as_text(step.output)
        if assignment.stand_in:
            self.product.headers[self._listing.preprocessors.index(step)] = headers_in(text)
        code = without_line_markers(text)
        self.product.named_places.update(places_named_in(text, code, assignment))
        if self._shelf.is_open:
            self.kept.keys.note_text(step.output, TextDigest(NamedFolders(assignment)).plus(text))
        if is_host_pass:
            module_id = module_id_of(self._source, code)
            write_text_as_bytes(self.steps.module_id_file, module_id)
            self.kept.keys.module_id = module_id.encode()
        return self._listing.warnings * is_host_pass + said

    def preprocessing(self) -> list[Action]:
        host, *devices = self._listing.preprocessors
        outputs = [[host.output, self.steps.module_id_file], *([step.output] for step in devices)]
        pairs = zip(self._listing.preprocessors, outputs, strict=True)
        return [self.steps.preprocessor(step, functools.partial(self._preprocess, step), made) for step, made in pairs]

    def looking(self) -> list[Action]:
        def look(turn: Turn) -> str:
            if keys := self.kept.first_keys:
                self._twins.take(self._shelf.key(keys), turn, may_wait=len(self.steps.assignment.sources) == 1)
            self.kept.look()
            return ""

        texts = [step.output for step in self._listing.preprocessors]
        return [self.steps.action(look, texts, [self._looked], Load.LOOK)] if self._shelf.is_open else []

    def one_pass(self, number: int, instead: Work | None = None) -> list[Action]:
        """The host's front end for 0, and otherwise one architecture's cicc and ptxas."""
        front_end, *assemblers = self._listing.devices[number - 1] if number else [self._listing.host_front_end]
        work = instead or self.kept.unless_kept(front_end, self.steps.running(front_end))
        return [
            self.steps.front_end(front_end, work).after(self._looked),
            *(self.steps.assembler(step, front_end.output, self.kept.assembler) for step in assemblers),
        ]

    def closing(self, compile_host_code: Work | None = None) -> list[Action]:
        steps, listing = self.steps, self._listing
        images = [step.output for chain in listing.devices for step in chain]
        joins = [for_source(step, self._source) for step in listing.joins]

        def in_nvccs_order(turn: Turn) -> str:
            self._twins.release()
            return "".join(map(turn.run, [*(step.command for step in joins), steps.host_command()]))

        def before_the_fatbin(turn: Turn) -> str:
            steps.write_empty_fatbin(turn)
            return compile_host_code(turn) if compile_host_code else turn.run(steps.host_command())

        if not steps.may_patch_object:
            return [steps.action(in_nvccs_order, [*images, *steps.host_inputs], [], Load.HOST_COMPILER)]
        fatbin, output = fatbin_of(joins[0]), listing.host_compile.output

        def put_fatbin_in(turn: Turn) -> str:
            host_object = Path(output).read_bytes()
            try:
                replace_section(output, FATBIN_SECTION, Path(fatbin).read_bytes())
            except UnknownObject:
                # A wrapper around the host compiler may have added flags.
                return in_nvccs_order(turn)
            self.kept.keep_host_part(host_object)
            self._twins.release()
            return ""

        host_compile = self.kept.unless_kept(listing.host_compile, before_the_fatbin)
        return [
            steps.action(host_compile, steps.host_inputs, [output], Load.HOST_COMPILER),
            steps.fatbin(joins[0], images),
            steps.action(put_fatbin_in, [fatbin, output], []),
        ]


def note_whole_compile(product: Product, assignment: Assignment) -> None:
    """Nobody has seen its text, so it may name any folder by whose path it read a file."""
    product.has_compiled = True
    product.named_places = NamedFolders(assignment).named_in(as_latin_1(" ".join(product.inputs)))


def whole_graph(assignment: Assignment) -> Graph:
    """The compiler runs its steps itself."""
    product, output = Product(), member_object(assignment.scratch, 0)
    depfile = os.path.join(assignment.scratch, "unit.d")

    def compile_whole(turn: Turn) -> str:
        files = [assignment.phase, assignment.sources[0].path, "-o", output, "-MD", "-MF", depfile]
        said = turn.run([*assignment.launcher, *assignment.command, *files])
        product.inputs.update(read_inputs([depfile]))
        note_whole_compile(product, assignment)
        if assignment.stand_in:
            product.headers[0] = headers_in_rule(os.fsdecode(Path(depfile).read_bytes()))
        return said

    return Graph([Action(perform=compile_whole, load=Load.WHOLE, member=0)], [product])


def alone_graph(assignment: Assignment, run: Run, shelf: Shelf) -> Graph:
    unit = OwnUnit.listed(assignment, 0, assignment.sources[0].path, run, shelf)
    if unit is None:
        return whole_graph(assignment)
    passes = [action for number in range(len(unit.steps.listing.front_ends)) for action in unit.one_pass(number)]
    return Graph([*unit.preprocessing(), *unit.looking(), *passes, *unit.closing()], [unit.product])

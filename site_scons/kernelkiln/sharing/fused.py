"""A fused unit: its members share one translation unit, whose result is cut into an object for each."""

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelkiln.compilers.gcc.objects import ObjectFile, UnknownObject
from kernelkiln.compilers.nvcc.depfile import headers_in
from kernelkiln.compilers.nvcc.listing import Listing, Step, ask_for_listing
from kernelkiln.compilers.nvcc.ptx import Module, UnknownPtx
from kernelkiln.compilers.nvcc.stub import UnknownStub, with_separate_registrations
from kernelkiln.model.action import Action, Graph, Load, Product, Run, StepFailed, Turn
from kernelkiln.model.assignment import Assignment, member_object
from kernelkiln.model.outcome import Refused
from kernelkiln.sharing.cut.claims import ANCHORS_FILE, Claims
from kernelkiln.sharing.cut.division import CannotCut, Division, Share
from kernelkiln.sharing.cut.host import HostGraph
from kernelkiln.sharing.fusing.check import judge, read_members
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.sharing.fusing.tokens import Unreadable
from kernelkiln.sharing.preprocess import (
    Text,
    UnitPreprocessor,
    names_a_folder,
    read_bytes_as_text,
    without_line_markers,
    write_text_as_bytes,
)
from kernelkiln.sharing.steps import ANY_SOURCE, Steps, fatbin_of, for_source, has_plain_fatbin, module_id_of

# Host code up to this size compiles in a few seconds. That of PyTorch's or CUTLASS's headers is larger.
SMALL_UNIT_BYTES = 3 * 2**20


def _folder_of_unit(assignment: Assignment) -> str:
    return f"{assignment.scratch}/fused"


class _FusedUnit:
    """The actions of one. Each leaves here what later ones need."""

    def __init__(self, assignment: Assignment, listing: Listing) -> None:
        self._assignment, self._listing, self._steps = assignment, listing, Steps(listing, assignment)
        self._labels = [source.label for source in assignment.sources]
        self._preprocessor = UnitPreprocessor(assignment)
        # Of the same length as a member's, so that one can take the other's place in any name.
        digits = hashlib.sha256("".join(source.module_id for source in assignment.sources).encode()).hexdigest()
        self._module_id = f"_{digits[:8]}_7_unit_cu_{digits[8:16]}"
        self.products = [Product() for _ in assignment.sources]
        self._texts: dict[str, Text] = {}
        self._module_ids: list[str] = []
        self._registered: list[str] = []
        self._shares: list[Share] = []
        self._claims: Claims
        self._headers: SharedText
        self._host: HostGraph

    def _refusal(self, reason: str) -> Refused:
        return Refused.all_alone(len(self._labels), reason)

    def _preprocess(self, step: Step, turn: Turn) -> str:
        self._texts[step.output] = self._preprocessor.text(step, turn.run)
        return self._texts[step.output].messages

    def _note_what_members_read(self, text: Text, pass_number: int) -> None:
        headers = headers_in(text.shared) if self._assignment.stand_in else []
        shared, folders = without_line_markers(text.shared), self._assignment.movable_folders
        shared_digest, in_shared = hashlib.sha256(shared.encode("latin-1")).hexdigest(), names_a_folder(shared, folders)
        for source, product, body, inputs in zip(
            self._assignment.sources, self.products, map(without_line_markers, text.bodies), text.inputs, strict=True
        ):
            product.inputs.update(inputs)
            product.headers[pass_number] = headers
            product.names_folder |= in_shared or names_a_folder(body, folders)
            self._module_ids += [] if pass_number else [module_id_of(source, shared_digest, body)]

    def _check(self, _: Turn) -> str:
        """Judge the members, and write each pass's input."""
        texts = {step.output: self._texts.pop(step.output) for step in self._listing.preprocessors}
        try:
            passes = [read_members(self._labels, SharedText(text.shared), text.bodies) for text in texts.values()]
        except Unreadable:
            raise self._refusal("a member's brackets do not match") from None
        if refusal := judge(passes):
            raise Refused(refusal)
        self._claims, self._headers = Claims(passes), passes[0][0].shared
        for number, (path, text) in enumerate(texts.items()):
            self._note_what_members_read(text, number)
            write_text_as_bytes(path, "".join([text.shared, *text.bodies, "" if number else self._claims.anchors]))
        write_text_as_bytes(self._steps.module_id_file, self._module_id)
        return self._listing.warnings

    def _refusing_bad_anchors(self, perform: Callable[[Turn], str], turn: Turn) -> str:
        try:
            return perform(turn)
        except StepFailed as failure:
            first_error = next((line for line in failure.output.splitlines() if "error" in line), "")
            if ANCHORS_FILE in first_error:
                raise self._refusal(
                    "the address of an explicit instantiation or specialisation cannot be taken"
                ) from None
            raise

    def _compile_host_code(self, turn: Turn) -> str:
        try:
            stub, self._registered = with_separate_registrations(read_bytes_as_text(self._steps.stub))
        except UnknownStub as error:
            raise self._refusal(f"this toolkit's stub cannot be cut: {error}") from None
        # cicc may still have the old file open.
        os.unlink(self._steps.stub)
        write_text_as_bytes(self._steps.stub, stub)
        self._steps.write_empty_fatbin(turn)
        return turn.run(self._steps.host_command(*self._assignment.steps.cut_flags))

    def _of_member(self, step: Step, position: int) -> Step:
        return step.replacing(f"{_folder_of_unit(self._assignment)}/", f"{self._assignment.scratch}/{position}/")

    def _division(self, host: HostGraph, modules: Sequence[Module]) -> Division:
        return Division(self._labels, self._claims, host, modules, self._registered, self._headers.has)

    def _launched_before_optimising(self, modules: Sequence[Module], turn: Turn) -> list[set[str]] | None:
        command, output = self._steps.host_command(*self._assignment.steps.cut_flags), self._listing.host_compile.output
        levels = [word for word in command if word.startswith("-O")]
        if levels[-1:] in ([], ["-O0"]) or os.path.getsize(self._listing.host_front_end.output) > SMALL_UNIT_BYTES:
            return None
        try:
            turn.run([*command, "-O0", "-g0", "-w"])
            return self._division(HostGraph(ObjectFile(Path(output).read_bytes())), modules).launched()
        except (StepFailed, CannotCut):
            return None

    def _divide(self, turn: Turn) -> str:
        """Decide on the members' shares, and write their PTX."""
        front_ends = [chain[0] for chain in self._listing.devices]
        try:
            self._host = HostGraph(ObjectFile(Path(self._listing.host_compile.output).read_bytes()))
            modules = [Module(read_bytes_as_text(step.output)) for step in front_ends]
            second_look = functools.partial(self._launched_before_optimising, modules, turn)
            self._shares = self._division(self._host, modules).shares(second_look)
        except (UnknownObject, UnknownPtx) as error:
            raise self._refusal(f"what the compilers wrote cannot be cut: {error}") from None
        except CannotCut as error:
            raise self._refusal(str(error)) from None
        for position, share in enumerate(self._shares):
            for step, module, names in zip(front_ends, modules, share.devices, strict=True):
                text = module.part(names).replace(self._module_id, self._module_ids[position])
                write_text_as_bytes(self._of_member(step, position).output, text)
        return ""

    def _write_object(self, position: int, fatbin: str, _: Turn) -> str:
        old, new = self._module_id.encode(), self._module_ids[position].encode()
        nodes, device_code = self._shares[position].host, Path(fatbin).read_bytes()
        data = self._host.object_of(nodes, device_code, lambda text: text.replace(old, new))
        Path(member_object(self._assignment.scratch, position)).write_bytes(data)
        return ""

    def _member_actions(self, position: int) -> list[Action]:
        steps = Steps(self._listing, self._assignment, position)
        chains = [[self._of_member(step, position) for step in chain] for chain in self._listing.devices]
        join = for_source(self._of_member(self._listing.joins[0], position), self._assignment.sources[position])
        return [
            *(steps.assembler(step, cicc.output) for cicc, *assemblers in chains for step in assemblers),
            steps.fatbin(join, [step.output for chain in chains for step in chain]),
            steps.action(functools.partial(self._write_object, position, fatbin_of(join)), [fatbin_of(join)], []),
        ]

    def actions(self) -> list[Action]:
        steps, listing, positions = self._steps, self._listing, range(len(self._labels))
        texts = {f"the text of {step.output}": step for step in listing.preprocessors}
        checked = [*(step.output for step in listing.preprocessors), steps.module_id_file]
        host, unit_object = listing.host_front_end, listing.host_compile.output
        ptx = [chain[0] for chain in listing.devices]
        parts = [self._of_member(step, position).output for position in positions for step in ptx]
        guarded = functools.partial(functools.partial, self._refusing_bad_anchors)
        return [
            *(
                steps.action(functools.partial(self._preprocess, step), [], [text], Load.PREPROCESSOR)
                for text, step in texts.items()
            ),
            steps.action(self._check, list(texts), checked),
            steps.front_end(host, guarded(lambda turn: turn.run(host.command))),
            *map(steps.front_end, ptx),
            steps.action(guarded(self._compile_host_code), steps.host_inputs, [unit_object], Load.HOST_COMPILER),
            steps.action(self._divide, [unit_object, *(step.output for step in ptx)], parts),
            *(action for position in positions for action in self._member_actions(position)),
        ]


def fused_graph(assignment: Assignment, run: Run) -> Graph:
    folder = _folder_of_unit(assignment)
    os.makedirs(folder, exist_ok=True)
    listing = ask_for_listing([*assignment.command, "-c", ANY_SOURCE, "-o", f"{folder}/unit.o"], folder, run)
    if listing is None or not has_plain_fatbin(listing):
        raise Refused.all_alone(len(assignment.sources), "nvcc must run these steps itself, so they cannot be cut")
    unit = _FusedUnit(assignment, listing)
    return Graph(unit.actions(), unit.products)

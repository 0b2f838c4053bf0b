"""A fused unit: its members share one translation unit, whose result is cut into an object for each."""

import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from kernelkiln.compilers.gcc.objects import ObjectFile, UnknownObject, replace_section
from kernelkiln.compilers.messages import share_of
from kernelkiln.compilers.nvcc.depfile import headers_in
from kernelkiln.compilers.nvcc.listing import Listing, Step, ask_for_listing
from kernelkiln.compilers.nvcc.ptx import Module, UnknownPtx
from kernelkiln.compilers.nvcc.stub import FATBIN_SECTION, UnknownStub, with_separate_registrations
from kernelkiln.model.action import Action, Graph, Load, Product, Run, StepFailed, Turn, Work
from kernelkiln.model.assignment import Assignment, member_object
from kernelkiln.model.outcome import Refusal, Refused
from kernelkiln.sharing.cut.claims import ANCHORS_FILE, Claims
from kernelkiln.sharing.cut.division import CannotCut, Division, Share
from kernelkiln.sharing.cut.host import HostGraph
from kernelkiln.sharing.folders import NamedFolders
from kernelkiln.sharing.fusing.check import judge, read_members
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.sharing.fusing.tokens import Unreadable
from kernelkiln.sharing.preprocess import (
    Text,
    UnitPreprocessor,
    places_named_in,
    read_bytes_as_text,
    without_line_markers,
    write_text_as_bytes,
)
from kernelkiln.sharing.reuse.cuda import KeptSteps
from kernelkiln.sharing.reuse.shelf import Shelf
from kernelkiln.sharing.reuse.texts import TextDigest
from kernelkiln.sharing.steps import ANY_SOURCE, Steps, fatbin_of, for_source, has_plain_fatbin, module_id_of

# Host code up to this size compiles in a few seconds. That of PyTorch's or CUTLASS's headers is larger.
SMALL_UNIT_BYTES = 3 * 2**20
_DIVIDED = "the members' shares"


def _folder_of_unit(assignment: Assignment) -> str:
    return f"{assignment.scratch}/fused"


class _Member:
    """One member, with the unit's steps as they would be in its own folder."""

    def __init__(self, assignment: Assignment, listing: Listing, position: int, shelf: Shelf) -> None:
        own = listing.replacing(f"{_folder_of_unit(assignment)}/", f"{assignment.scratch}/{position}/")
        self.position, self.source, self.product = position, assignment.sources[position], Product()
        self.steps = Steps(own, assignment, position)
        self.kept = KeptSteps(self.steps, shelf, self.product, os.path.basename(self.source.path))
        self.preprocessor_messages = ""

    @property
    def ptx_files(self) -> list[str]:
        return [chain[0].output for chain in self.steps.listing.devices]

    @property
    def compiling_steps(self) -> list[Step]:
        return [*self.steps.listing.front_ends, self.steps.listing.host_compile]

    def actions(self, divided: str, write_host_part: Work) -> list[Action]:
        steps, listing = self.steps, self.steps.listing
        join, output = for_source(listing.joins[0], self.source), listing.host_compile.output

        def take_what_is_kept(_: Turn) -> str:
            is_kept = self.kept.has_all
            return self.preprocessor_messages + "".join(map(self.kept.take, self.compiling_steps)) if is_kept else ""

        def put_fatbin_in(_: Turn) -> str:
            replace_section(output, FATBIN_SECTION, Path(fatbin_of(join)).read_bytes())
            return ""

        return [
            steps.action(take_what_is_kept, [divided], self.ptx_files),
            *(
                steps.assembler(step, chain[0].output, self.kept.assembler)
                for chain in listing.devices
                for step in chain[1:]
            ),
            steps.fatbin(join, [step.output for chain in listing.devices for step in chain]),
            steps.action(write_host_part, self.ptx_files, [output]),
            steps.action(put_fatbin_in, [fatbin_of(join), output], []),
        ]


class _FusedUnit:
    """The actions of one. Each leaves here what later ones need. Members whose steps are all kept stay out of it."""

    def __init__(self, assignment: Assignment, listing: Listing, shelf: Shelf) -> None:
        self._assignment, self._listing, self._steps = assignment, listing, Steps(listing, assignment)
        self._preprocessor, self._shelf = UnitPreprocessor(assignment), shelf
        self.members = [_Member(assignment, listing, position, shelf) for position in range(len(assignment.sources))]
        self._fused = self.members
        # Of the same length as a member's, so that one can take the other's place in any name.
        digits = hashlib.sha256("".join(source.module_id for source in assignment.sources).encode()).hexdigest()
        self._module_id = f"_{digits[:8]}_7_unit_cu_{digits[8:16]}"
        self._own_product = Product()
        self._kept = KeptSteps(self._steps, shelf, self._own_product)
        self._kept.keys.module_id = self._module_id.encode()
        self._texts: dict[str, Text] = {}
        self._shared_digests: dict[str, TextDigest] = {}
        self._registered: list[str] = []
        self._shares: dict[_Member, Share] = {}
        self._claims: Claims
        self._headers: SharedText
        self._host: HostGraph

    @property
    def _labels(self) -> list[str]:
        return [member.source.label for member in self._fused]

    def _refusal(self, reason: str) -> Refused:
        return Refused.all_alone(len(self.members), reason)

    def _preprocess(self, step: Step, turn: Turn) -> str:
        self._texts[step.output] = self._preprocessor.text(step, turn.run)
        return self._texts[step.output].messages

    def _note_what_members_read(self, path: str, text: Text, pass_number: int) -> None:
        assignment, shared = self._assignment, without_line_markers(text.shared)
        headers = headers_in(text.shared) if assignment.stand_in else []
        shared_digest = hashlib.sha256(shared.encode("latin-1")).hexdigest()
        in_shared = places_named_in(text.shared, shared, assignment)
        if self._shelf.is_open:
            self._shared_digests[path] = TextDigest(NamedFolders(assignment)).plus(text.shared)
        messages = share_of(text.messages, [source.place for source in assignment.sources])
        for member, body, inputs, said in zip(self.members, text.bodies, text.inputs, messages, strict=True):
            code, keys = without_line_markers(body), member.kept.keys
            member.product.inputs.update(inputs)
            member.product.headers[pass_number] = headers
            member.product.named_places |= in_shared | places_named_in(body, code, assignment)
            member.preprocessor_messages += self._listing.warnings * (not pass_number) + said
            if not pass_number:
                keys.module_id = module_id_of(member.source, shared_digest, code).encode()
            if self._shelf.is_open:
                own_path = member.steps.listing.preprocessors[pass_number].output
                keys.note_text(own_path, self._shared_digests[path].plus(body))

    def _leave_out_the_kept(self) -> None:
        self._shelf.prefetch(key for member in self.members for key in member.kept.first_keys)
        for member in self.members:
            member.kept.look()
        self._fused = [member for member in self.members if not member.kept.has_all]

    def _judge(self, texts: Sequence[Text]) -> None:
        try:
            passes = [read_members(self._labels, SharedText(text.shared), text.bodies) for text in texts]
        except Unreadable:
            raise self._refusal("a member's brackets do not match") from None
        if refusal := judge(passes):
            parts = [[self._fused[number].position for number in part] for part in refusal.parts]
            parts += [[member.position] for member in self.members if member not in self._fused]
            raise Refused(Refusal(parts, refusal.reason))
        self._claims, self._headers = Claims(passes), passes[0][0].shared

    def _check(self, _: Turn) -> str:
        """Judge the members, and write each pass's input."""
        texts = {step.output: self._texts.pop(step.output) for step in self._listing.preprocessors}
        for number, (path, text) in enumerate(texts.items()):
            self._note_what_members_read(path, text, number)
        self._leave_out_the_kept()
        if not self._fused:
            return self._listing.warnings
        for path, text in texts.items():
            texts[path] = text._replace(bodies=[text.bodies[member.position] for member in self._fused])
        self._judge(list(texts.values()))
        for number, (path, text) in enumerate(texts.items()):
            write_text_as_bytes(path, "".join([text.shared, *text.bodies, "" if number else self._claims.anchors]))
            if self._shelf.is_open:
                self._kept.keys.note_text(path, self._shared_digests[path].plus("".join(text.bodies)))
        write_text_as_bytes(self._steps.module_id_file, self._module_id)
        self._kept.look()
        return self._listing.warnings

    def _if_any_is_fused(self, work: Work) -> Work:
        return lambda turn: self._refusing_bad_anchors(work, turn) if self._fused else ""

    def _refusing_bad_anchors(self, perform: Work, turn: Turn) -> str:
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
            written = self._kept.stub_of(self._listing.front_ends[-1]).decode("latin-1")
            stub, self._registered = with_separate_registrations(written)
        except UnknownStub as error:
            raise self._refusal(f"this toolkit's stub cannot be cut: {error}") from None
        # cicc may still have the old file open.
        os.unlink(self._steps.stub)
        write_text_as_bytes(self._steps.stub, stub)
        self._steps.write_empty_fatbin(turn)
        return turn.run(self._steps.host_command(*self._assignment.steps.cut_flags))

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
            self._shares = dict(zip(self._fused, self._division(self._host, modules).shares(second_look), strict=True))
        except (UnknownObject, UnknownPtx) as error:
            raise self._refusal(f"what the compilers wrote cannot be cut: {error}") from None
        except CannotCut as error:
            raise self._refusal(str(error)) from None
        for member, share in self._shares.items():
            for path, module, names in zip(member.ptx_files, modules, share.devices, strict=True):
                write_text_as_bytes(
                    path, module.part(names).replace(self._module_id, member.kept.keys.module_id.decode())
                )
            member.product.has_compiled, member.product.reused_steps = True, self._own_product.reused_steps
        places = [member.source.place for member in self._fused]
        for number, step in enumerate([*self._listing.front_ends, self._listing.host_compile]):
            for member, said in zip(self._fused, share_of(self._kept.said[step.output], places), strict=True):
                member.kept.said[member.compiling_steps[number].output] = said
        return ""

    @functools.cached_property
    def _stub_digests(self) -> list[str]:
        return [self._kept.keys.stub_digest(self._kept.stub_of(chain[0])) for chain in self._listing.devices]

    def _write_host_part(self, member: _Member, _: Turn) -> str:
        if member in self._shares:
            old, new = self._module_id.encode(), member.kept.keys.module_id
            data = self._host.object_of(self._shares[member].host, b"", lambda text: text.replace(old, new))
            Path(member_object(self._assignment.scratch, member.position)).write_bytes(data)
            # What was cut from a unit of one is still not for `fuse=off`.
            member.kept.keep_cut(data, self._stub_digests, max(len(self._fused), 2))
        return ""

    def actions(self) -> list[Action]:
        steps, listing = self._steps, self._listing
        texts = {f"the text of {step.output}": step for step in listing.preprocessors}
        checked = [*(step.output for step in listing.preprocessors), steps.module_id_file]
        unit_object, ptx = listing.host_compile.output, [chain[0].output for chain in listing.devices]

        def unless_kept(step: Step, work: Work) -> Work:
            return self._if_any_is_fused(self._kept.unless_kept(step, work))

        host_compile = unless_kept(listing.host_compile, self._compile_host_code)
        return [
            *(
                steps.preprocessor(step, functools.partial(self._preprocess, step), [text])
                for text, step in texts.items()
            ),
            steps.action(self._check, list(texts), checked),
            *(steps.front_end(step, unless_kept(step, steps.running(step))) for step in listing.front_ends),
            steps.action(host_compile, steps.host_inputs, [unit_object], Load.HOST_COMPILER),
            steps.action(self._if_any_is_fused(self._divide), [unit_object, *ptx], [_DIVIDED]),
            *(
                action
                for member in self.members
                for action in member.actions(_DIVIDED, functools.partial(self._write_host_part, member))
            ),
        ]


def fused_graph(assignment: Assignment, run: Run, shelf: Shelf) -> Graph:
    folder = _folder_of_unit(assignment)
    os.makedirs(folder, exist_ok=True)
    listing = ask_for_listing([*assignment.command, "-c", ANY_SOURCE, "-o", f"{folder}/unit.o"], folder, run)
    if listing is None or not has_plain_fatbin(listing):
        raise Refused.all_alone(len(assignment.sources), "nvcc must run these steps itself, so they cannot be cut")
    unit = _FusedUnit(assignment, listing, shelf)
    return Graph(unit.actions(), [member.product for member in unit.members])

"""A fused unit: its members share one translation unit, whose result is cut into an object for each."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from kernelkiln.compilers.gcc.objects import ObjectFile, UnknownObject
from kernelkiln.compilers.messages import share_of
from kernelkiln.compilers.nvcc.depfile import headers_in
from kernelkiln.compilers.nvcc.listing import Listing, Step, ask_for_listing
from kernelkiln.compilers.nvcc.ptx import Module, UnknownPtx
from kernelkiln.compilers.nvcc.stub import UnknownStub, with_separate_registrations
from kernelkiln.model.assignment import Assignment, member_object
from kernelkiln.model.outcome import Refusal, Refused
from kernelkiln.model.task import Graph, Load, Product, Run, StepFailed, Task, TaskContext, Work
from kernelkiln.sharing.cut.division import CannotCut, Division, Share
from kernelkiln.sharing.cut.host import HostGraph
from kernelkiln.sharing.cut.owners import ANCHORS_FILE, SymbolOwners
from kernelkiln.sharing.fusing.check import judge, read_members
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.sharing.fusing.tokens import Unreadable
from kernelkiln.sharing.module_ids import module_id, name_module
from kernelkiln.sharing.preprocess import UnitPreprocessor, UnitText, read_bytes_as_text, write_text_as_bytes
from kernelkiln.sharing.reuse.cuda import CachedSteps
from kernelkiln.sharing.reuse.step_cache import StepCache
from kernelkiln.sharing.reuse.texts import Text
from kernelkiln.sharing.steps import ANY_SOURCE, Steps, fatbin_of, for_source, has_plain_fatbin

# Host code up to this size compiles in a few seconds. That of PyTorch's or CUTLASS's headers is larger.
SMALL_UNIT_BYTES = 3 * 2**20
_DIVIDED = "the members' shares"


def _folder_of_unit(assignment: Assignment) -> str:
    return f"{assignment.scratch}/fused"


class _Member:
    """One member, with the unit's steps as they would be in its own folder."""

    def __init__(self, assignment: Assignment, listing: Listing, position: int, cache: StepCache) -> None:
        own = listing.replacing(f"{_folder_of_unit(assignment)}/", f"{assignment.scratch}/{position}/")
        self.position, self.source, self.product = position, assignment.sources[position], Product()
        self.steps = Steps(own, assignment, position)
        self.cached = CachedSteps(self.steps, cache, self.product)
        self.preprocessor_messages = ""

    @property
    def ptx_files(self) -> list[str]:
        return [chain[0].output for chain in self.steps.listing.devices]

    @property
    def compiling_steps(self) -> list[Step]:
        return [*self.steps.listing.front_ends, self.steps.listing.host_compile]

    def tasks(self, divided: str, write_host_part: Work) -> list[Task]:
        steps, listing = self.steps, self.steps.listing
        join, output = for_source(listing.joins[0], self.source), listing.host_compile.output

        def take_what_is_cached(_: TaskContext) -> str:
            is_cached = self.cached.has_all
            return (
                self.preprocessor_messages + "".join(map(self.cached.take, self.compiling_steps)) if is_cached else ""
            )

        def put_fatbin_in(_: TaskContext) -> str:
            steps.put_fatbin_in(join)
            return ""

        return [
            steps.task(take_what_is_cached, [divided], self.ptx_files),
            *(
                steps.assembler(step, chain[0].output, self.cached.assembler)
                for chain in listing.devices
                for step in chain[1:]
            ),
            steps.fatbin(join, [step.output for chain in listing.devices for step in chain]),
            steps.task(write_host_part, self.ptx_files, [output]),
            steps.task(put_fatbin_in, [fatbin_of(join), output], []),
        ]


class _FusedUnit:
    """The tasks of one. Each leaves here what later ones need. Members whose steps are all cached stay out of it."""

    def __init__(self, assignment: Assignment, listing: Listing, cache: StepCache) -> None:
        self._assignment, self._listing, self._steps = assignment, listing, Steps(listing, assignment)
        self._preprocessor, self._cache = UnitPreprocessor(assignment), cache
        self.members = [_Member(assignment, listing, position, cache) for position in range(len(assignment.sources))]
        self._fused = self.members
        self._own_product = Product()
        self._cached = CachedSteps(self._steps, cache, self._own_product, is_member=False)
        self._texts: dict[str, UnitText] = {}
        self._shared: dict[str, Text] = {}
        self._registered: list[str] = []
        self._shares: dict[_Member, Share] = {}
        self._owners: SymbolOwners
        self._headers: SharedText
        self._host: HostGraph

    @property
    def _labels(self) -> list[str]:
        return [member.source.label for member in self._fused]

    def _refusal(self, reason: str) -> Refused:
        return Refused.all_alone(len(self.members), reason)

    def _preprocess(self, step: Step, context: TaskContext) -> str:
        text = self._texts[step.output] = self._preprocessor.text(step, context)
        self._shared[step.output] = self._cache.text(text.shared, "", context.observed, *text.observed)
        return text.messages

    def _note_what_members_read(self, path: str, text: UnitText, pass_number: int) -> None:
        assignment = self._assignment
        headers = headers_in(text.shared) if assignment.stand_in else []
        messages = share_of(text.messages, [source.place for source in assignment.sources])
        for member, body, observed, said in zip(self.members, text.bodies, text.observed, messages, strict=True):
            whole, product = self._shared[path].plus(body, member.source.main_file), member.product
            product.observed.add(observed)
            product.headers[pass_number] = headers
            member.preprocessor_messages += self._listing.warnings * (not pass_number) + said
            member.cached.note_text(member.steps.listing.preprocessors[pass_number].output, whole)
            if not pass_number:
                member.cached.module_id = name_module(member.source, whole, assignment, self._cache.states, product)

    def _leave_out_the_cached(self) -> None:
        self._cache.prefetch(each for member in self.members for each in member.cached.wanted[-1:])
        for member in self.members:
            member.cached.look(also_for_devices=False)
        self._fused = [member for member in self.members if not member.cached.has_all]

    def _judge(self, texts: Sequence[UnitText]) -> None:
        try:
            passes = [read_members(self._labels, SharedText(text.shared), text.bodies) for text in texts]
        except Unreadable:
            raise self._refusal("a member's brackets do not match") from None
        if refusal := judge(passes):
            parts = [[self._fused[number].position for number in part] for part in refusal.parts]
            parts += [[member.position] for member in self.members if member not in self._fused]
            raise Refused(Refusal(parts, refusal.reason))
        self._owners, self._headers = SymbolOwners(passes), passes[0][0].shared

    def _check(self, _: TaskContext) -> str:
        """Judge the members, and write each pass's input."""
        texts = {step.output: self._texts.pop(step.output) for step in self._listing.preprocessors}
        for number, (path, text) in enumerate(texts.items()):
            self._note_what_members_read(path, text, number)
        self._leave_out_the_cached()
        if not self._fused:
            return self._listing.warnings
        for path, text in texts.items():
            texts[path] = text._replace(bodies=[text.bodies[member.position] for member in self._fused])
        self._judge(list(texts.values()))
        for number, (path, text) in enumerate(texts.items()):
            own = "".join([*text.bodies, "" if number else self._owners.anchors])
            self._cached.note_text(path, self._shared[path].plus(own, self._fused[0].source.main_file))
            if self._cache.is_open:
                self._cached.write_text(path)
            else:
                write_text_as_bytes(path, text.shared + own)
        self._cached.module_id = module_id([member.cached.module_id for member in self._fused])
        write_text_as_bytes(self._steps.module_id_file, self._cached.module_id)
        self._cached.look()
        return self._listing.warnings

    def _if_any_is_fused(self, work: Work) -> Work:
        return lambda context: self._refusing_bad_anchors(work, context) if self._fused else ""

    def _refusing_bad_anchors(self, perform: Work, context: TaskContext) -> str:
        try:
            return perform(context)
        except StepFailed as failure:
            first_error = next((line for line in failure.output.splitlines() if "error" in line), "")
            if ANCHORS_FILE in first_error:
                raise self._refusal(
                    "the address of an explicit instantiation or specialisation cannot be taken"
                ) from None
            raise

    def _with_separate_registrations(self, written: bytes) -> bytes:
        try:
            stub, self._registered = with_separate_registrations(written.decode("latin-1"))
        except UnknownStub as error:
            raise self._refusal(f"this toolkit's stub cannot be cut: {error}") from None
        return stub.encode("latin-1")

    def _compile_host_code(self, context: TaskContext) -> str:
        self._steps.write_empty_fatbin(context)
        return context.run(self._steps.host_command(*self._assignment.steps.cut_flags))

    def _division(self, host: HostGraph, modules: Sequence[Module]) -> Division:
        return Division(self._labels, self._owners, host, modules, self._registered, self._headers.has)

    def _launched_before_optimising(self, modules: Sequence[Module], context: TaskContext) -> list[set[str]] | None:
        command, output = self._steps.host_command(*self._assignment.steps.cut_flags), self._listing.host_compile.output
        levels = [word for word in command if word.startswith("-O")]
        if levels[-1:] in ([], ["-O0"]) or os.path.getsize(self._listing.host_front_end.output) > SMALL_UNIT_BYTES:
            return None
        try:
            context.run([*command, "-O0", "-g0", "-w"])
            return self._division(HostGraph(ObjectFile(Path(output).read_bytes())), modules).launched()
        except (StepFailed, CannotCut):
            return None

    def _divide(self, context: TaskContext) -> str:
        """Decide on the members' shares, and write their PTX."""
        front_ends = [chain[0] for chain in self._listing.devices]
        try:
            self._host = HostGraph(ObjectFile(Path(self._listing.host_compile.output).read_bytes()))
            modules = [Module(read_bytes_as_text(step.output)) for step in front_ends]
            second_look = functools.partial(self._launched_before_optimising, modules, context)
            self._shares = dict(zip(self._fused, self._division(self._host, modules).shares(second_look), strict=True))
        except (UnknownObject, UnknownPtx) as error:
            raise self._refusal(f"what the compilers wrote cannot be cut: {error}") from None
        except CannotCut as error:
            raise self._refusal(str(error)) from None
        for member, share in self._shares.items():
            for path, module, names in zip(member.ptx_files, modules, share.devices, strict=True):
                write_text_as_bytes(path, module.part(names).replace(self._cached.module_id, member.cached.module_id))
            member.product.has_compiled, member.product.reused_steps = True, self._own_product.reused_steps
            member.cached.made_from, member.cached.has_real_lines = self._cached.made_from, self._cached.has_real_lines
            member.product.inputs += (each.inputs for each in self._cached.made_from)
        places = [member.source.place for member in self._fused]
        for number, step in enumerate([*self._listing.front_ends, self._listing.host_compile]):
            for member, said in zip(self._fused, share_of(self._cached.said[step.output], places), strict=True):
                member.cached.said[member.compiling_steps[number].output] = said
        return ""

    def _write_host_part(self, member: _Member, _: TaskContext) -> str:
        if member in self._shares:
            old, new = self._cached.module_id.encode(), member.cached.module_id.encode()
            data = self._host.object_of(self._shares[member].host, b"", lambda text: text.replace(old, new))
            Path(member_object(self._assignment.scratch, member.position)).write_bytes(data)
            # What was cut from a unit of one is still not for `fuse=off`.
            member.cached.keep_host_part(data, self._cached.stub_digests, max(len(self._fused), 2))
        return ""

    def tasks(self) -> list[Task]:
        steps, listing = self._steps, self._listing
        texts = {f"the text of {step.output}": step for step in listing.preprocessors}
        checked = [*(step.output for step in listing.preprocessors), steps.module_id_file]
        unit_object, ptx = listing.host_compile.output, [chain[0].output for chain in listing.devices]

        def front_end(step: Step) -> Task:
            return steps.front_end(step, self._if_any_is_fused(self._cached.front_end(step, steps.running(step))))

        compile_host_code = self._cached.host_compile(self._compile_host_code, self._with_separate_registrations)
        host_compile = self._if_any_is_fused(compile_host_code)
        return [
            *(
                steps.preprocessor(step, functools.partial(self._preprocess, step), [text])
                for text, step in texts.items()
            ),
            steps.task(self._check, list(texts), checked),
            *map(front_end, listing.front_ends),
            steps.task(host_compile, steps.host_inputs, [unit_object], Load.HOST_COMPILER),
            steps.task(self._if_any_is_fused(self._divide), [unit_object, *ptx], [_DIVIDED]),
            *(
                task
                for member in self.members
                for task in member.tasks(_DIVIDED, functools.partial(self._write_host_part, member))
            ),
        ]


def fused_graph(assignment: Assignment, run: Run, cache: StepCache) -> Graph:
    folder = _folder_of_unit(assignment)
    os.makedirs(folder, exist_ok=True)
    listing = ask_for_listing([*assignment.command, "-c", ANY_SOURCE, "-o", f"{folder}/unit.o"], folder, run)
    if listing is None or not has_plain_fatbin(listing):
        raise Refused.all_alone(len(assignment.sources), "nvcc must run these steps itself, so they cannot be cut")
    unit = _FusedUnit(assignment, listing, cache)
    return Graph(unit.tasks(), [member.product for member in unit.members])

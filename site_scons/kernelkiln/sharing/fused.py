"""A fused unit: its members share one translation unit, whose result is cut into an object for each."""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from kernelkiln.compilers.gcc.objects import ObjectFile, UnknownObject
from kernelkiln.compilers.messages import share_of
from kernelkiln.compilers.nvcc.depfile import headers_in
from kernelkiln.compilers.nvcc.listing import AskNvcc, Listing, Step, ask_for_listing
from kernelkiln.compilers.nvcc.ptx import Module, UnknownPtx
from kernelkiln.compilers.nvcc.stub import UnknownStub, with_separate_registrations
from kernelkiln.model.assignment import Assignment, member_object
from kernelkiln.model.outcome import Refusal, Refused
from kernelkiln.model.task import Graph, Load, Product, StepFailed, Task, TaskContext, Work
from kernelkiln.sharing.cut.account import CannotCut
from kernelkiln.sharing.cut.arithmetic import is_loose
from kernelkiln.sharing.cut.division import Compiled, Division, Share
from kernelkiln.sharing.cut.host import HostGraph
from kernelkiln.sharing.cut.kernels import BEHIND_HEADERS, BEHIND_MEMBERS, SMALL_TEXT_BYTES, names_of_each_alone
from kernelkiln.sharing.cut.objections import Objections
from kernelkiln.sharing.cut.owners import ANCHORS_FILE, SymbolOwners
from kernelkiln.sharing.cut.trials import try_toolchain, try_without_optimising
from kernelkiln.sharing.fusing.check import judge, read_members
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.sharing.fusing.tokens import Unreadable
from kernelkiln.sharing.module_ids import module_id, name_module
from kernelkiln.sharing.pieces.division import divisible
from kernelkiln.sharing.preprocess import UnitPreprocessor, UnitText, read_bytes_as_text, write_text_as_bytes
from kernelkiln.sharing.reuse.cuda import CachedSteps
from kernelkiln.sharing.reuse.step_cache import StepCache
from kernelkiln.sharing.reuse.texts import Text
from kernelkiln.sharing.steps import ANY_SOURCE, Steps, fatbin_of, for_source, has_plain_fatbin

_TRIED, _DIVIDED = "the trial of the toolchain", "the members' shares"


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
            steps.defer_kernels(self.cached.texts, self.cached.module_id)
            return ""

        return [
            steps.task(take_what_is_cached, [divided], self.ptx_files),
            *(task for chain in listing.devices for task in steps.assembling(chain, self.cached.assembler)),
            steps.fatbin(join),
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
        self._trial_assembly, self._is_small, self._is_loose = "", False, False
        # For each pass: the shared text and the members' own, and what each member has when it is compiled alone.
        self._read: list[list[SharedText]] = []
        self._alone: list[list[set[str] | None]] = []
        self._host_parts: dict[_Member, Callable[[], bytes]] = {}
        self._owners: SymbolOwners

    @property
    def _labels(self) -> list[str]:
        return [member.source.label for member in self._fused]

    def _refusal(self, reason: str) -> Refused:
        return Refused.all_alone(len(self.members), reason)

    def _parted(self, apart: Collection[_Member], reason: str) -> Refused:
        """The other members stay together."""
        rest = [member.position for member in self.members if member not in apart]
        return Refused(Refusal(sorted(filter(None, [rest, *([member.position] for member in apart)])), reason))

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
        self._owners = SymbolOwners(passes)
        self._read = [[members[0].shared, SharedText("".join(each.text for each in members))] for members in passes]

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
        self._is_small = all(len(text.shared) <= SMALL_TEXT_BYTES for text in texts.values())
        self._is_loose = is_loose(self._steps.host_command(), self._trial_assembly, [t.text for t in self._read[0]])
        self._texts = texts if self._is_small else {}
        for number, (path, text) in enumerate(texts.items()):
            bodies = text.bodies if self._is_small else [BEHIND_HEADERS, *text.bodies, BEHIND_MEMBERS]
            own = "".join([*bodies, "" if number else self._owners.anchors])
            self._cached.note_text(path, self._shared[path].plus(own, self._fused[0].source.main_file))
            if self._cache.is_open:
                self._cached.write_text(path)
            else:
                write_text_as_bytes(path, text.shared + own)
        self._cached.module_id = module_id([member.cached.module_id for member in self._fused])
        for steps in (self._steps, *(member.steps for member in self._fused if self._is_small)):
            write_text_as_bytes(steps.module_id_file, self._cached.module_id)
        self._cached.look()
        return self._listing.warnings

    def _if_any_is_fused(self, work: Work) -> Work:
        return lambda context: self._refusing_what_cannot_be_cut(work, context) if self._fused else ""

    def _refusing_what_cannot_be_cut(self, perform: Work, context: TaskContext) -> str:
        try:
            return perform(context)
        except StepFailed as failure:
            first_error = next((line for line in failure.output.splitlines() if "error" in line), "")
            if ANCHORS_FILE not in first_error:
                raise
            reason = "the address of an explicit instantiation or specialisation cannot be taken"
        except (UnknownObject, UnknownPtx, UnknownStub) as error:
            reason = f"what the compilers wrote cannot be cut: {error}"
        except CannotCut as error:
            reason = str(error)
        raise self._refusal(reason)

    def _with_separate_registrations(self, written: bytes) -> bytes:
        stub, self._registered = with_separate_registrations(written.decode("latin-1"))
        return stub.encode("latin-1")

    def _compile_host_code(self, context: TaskContext) -> str:
        self._steps.write_empty_fatbin(context)
        return self._steps.compile_host_code(context, *self._assignment.steps.cut_flags)

    def _try_toolchain(self, context: TaskContext) -> str:
        self._trial_assembly = try_toolchain(self._steps, context)
        return ""

    def _run_front_end(self, number: int, context: TaskContext) -> str:
        step = self._listing.front_ends[number]
        if self._is_small:
            steps = [member.steps.listing.front_ends[number] for member in self.members]
            positions, library = [member.position for member in self._fused], self._assignment.steps.fork_library
            text, here = self._texts.pop(step.text), context._replace(send=None)
            self._alone.append(names_of_each_alone(steps, positions, text, library, here))
        work = divisible(self._steps, self._cached, step, self._steps.running(step))
        said = self._cached.front_end(step, work)(context)
        if step is self._listing.host_front_end and self._is_loose:
            try_without_optimising(self._steps, context)
        return said

    def _compiled(self) -> Compiled:
        levels = [word for word in self._steps.host_command() if word.startswith("-O")]
        return Compiled(
            host=HostGraph(ObjectFile(Path(self._listing.host_compile.output).read_bytes())),
            modules=[Module(read_bytes_as_text(chain[0].output)) for chain in self._listing.devices],
            registered=self._registered,
            keeps_unused_statics=self._assignment.steps.host_is_gcc and levels[-1:] in ([], ["-O0"]),
        )

    def _note_share(self, member: _Member, compiled: Compiled, share: Share, said: Sequence[str]) -> None:
        """Write its PTX, and give it what it needs to write its host part."""
        old, new = self._cached.module_id, member.cached.module_id
        for path, module, names in zip(member.ptx_files, compiled.modules, share.devices, strict=True):
            write_text_as_bytes(path, module.part(names).replace(old, new))
        member.product.has_compiled, member.product.reused_steps = True, self._own_product.reused_steps
        member.product.pieces, member.product.why_whole = self._own_product.pieces, self._own_product.why_whole
        member.cached.made_from, member.cached.has_real_lines = self._cached.made_from, self._cached.has_real_lines
        member.product.inputs += (each.inputs for each in self._cached.made_from)
        member.cached.said |= {step.output: own for step, own in zip(member.compiling_steps, said, strict=True)}
        self._host_parts[member] = functools.partial(
            compiled.host.object_of, share.host, lambda data: data.replace(old.encode(), new.encode()), self._registered
        )

    def _divide(self, context: TaskContext) -> str:
        """Members that nothing speaks against are cached even if the unit is refused, and need no new compile."""
        compiled = self._compiled()
        division = Division(self._labels, self._owners, compiled, self._read[0][0])
        shares, doubts = division.shares_as_alone(self._alone) if self._is_small else division.shares_by_reach()
        objections = Objections(division, shares, self._read)
        reasons = [doubt or objections.first(number) for number, doubt in enumerate(doubts)]
        places = [member.source.place for member in self._fused]
        steps = [*self._listing.front_ends, self._listing.host_compile]
        messages = zip(*(share_of(self._cached.said[step.output], places) for step in steps), strict=True)
        for member, share, reason, said in zip(self._fused, shares, reasons, messages, strict=True):
            if not reason:
                self._note_share(member, compiled, share, said)
        if refused := {member: reason for member, reason in zip(self._fused, reasons, strict=True) if reason}:
            for member in self._host_parts:
                self._write_host_part(member, context)
            first, reason = next(iter(refused.items()))
            raise self._parted(refused, f"{first.source.label} {reason}")
        return ""

    def _write_host_part(self, member: _Member, _: TaskContext) -> str:
        if member in self._host_parts:
            data = self._host_parts[member]()
            Path(member_object(self._assignment.scratch, member.position)).write_bytes(data)
            # What was cut from a unit of one is still not for `fuse=off`.
            member.cached.keep_host_part(data, self._cached.stub_digests, max(len(self._fused), 2))
        return ""

    def tasks(self) -> list[Task]:
        steps, listing = self._steps, self._listing
        texts = {f"the text of {step.output}": step for step in listing.preprocessors}
        checked = [*(step.output for step in listing.preprocessors), steps.module_id_file]
        unit_object, ptx = listing.host_compile.output, [chain[0].output for chain in listing.devices]

        def front_end(number: int, step: Step) -> Task:
            return steps.front_end(step, self._if_any_is_fused(functools.partial(self._run_front_end, number)))

        compile_host_code = self._cached.host_compile(self._compile_host_code, self._with_separate_registrations)
        host_compile = self._if_any_is_fused(compile_host_code)
        return [
            steps.task(self._if_any_is_fused(self._try_toolchain), [], [_TRIED]),
            *(
                steps.preprocessor(step, functools.partial(self._preprocess, step), [text])
                for text, step in texts.items()
            ),
            steps.task(self._check, [*texts, _TRIED], checked),
            *itertools.starmap(front_end, enumerate(listing.front_ends)),
            steps.task(host_compile, steps.host_inputs, [unit_object], Load.HOST_COMPILER),
            steps.task(self._if_any_is_fused(self._divide), [unit_object, *ptx], [_DIVIDED]),
            *(
                task
                for member in self.members
                for task in member.tasks(_DIVIDED, functools.partial(self._write_host_part, member))
            ),
        ]


def fused_graph(assignment: Assignment, run: AskNvcc, cache: StepCache) -> Graph:
    folder = _folder_of_unit(assignment)
    os.makedirs(folder, exist_ok=True)
    listing = ask_for_listing([*assignment.command, "-c", ANY_SOURCE, "-o", f"{folder}/unit.o"], folder, run)
    if listing is None or not has_plain_fatbin(listing):
        raise Refused.all_alone(len(assignment.sources), "nvcc's steps cannot be run separately")
    unit = _FusedUnit(assignment, listing, cache)
    return Graph(unit.tasks(), [member.product for member in unit.members])

"""A member as a translation unit of its own."""

import functools
import os
import time
from pathlib import Path

from kernelkiln.cache.snapshot import Snapshot
from kernelkiln.compilers.gcc.objects import UnknownObject
from kernelkiln.compilers.nvcc.depfile import headers_in
from kernelkiln.compilers.nvcc.listing import AskNvcc, Step, ask_for_listing
from kernelkiln.model.action import Action
from kernelkiln.model.assignment import Assignment, Way, member_object
from kernelkiln.model.task import Graph, Load, Product, StepFailed, Task, TaskContext, Work
from kernelkiln.sharing.module_ids import name_module
from kernelkiln.sharing.pieces.division import divisible
from kernelkiln.sharing.preprocess import preprocess, read_bytes_as_text, write_text_as_bytes
from kernelkiln.sharing.reuse.cuda import CachedSteps
from kernelkiln.sharing.reuse.edits import LEAST_SECONDS, lineage
from kernelkiln.sharing.reuse.host_code import compile_without_device_code
from kernelkiln.sharing.reuse.step_cache import StepCache
from kernelkiln.sharing.steps import ANY_SOURCE, HOST_CODE_SUFFIX, Steps, fatbin_of, for_source
from kernelkiln.sharing.whole import whole_graph


class OwnUnit:
    """One member's tasks, with its files in a folder of its own."""

    def __init__(self, steps: Steps, position: int, cache: StepCache) -> None:
        self.steps, self.product, self._cache = steps, Product(), cache
        self._source, self._listing = steps.assignment.sources[position], steps.listing
        self.cached = CachedSteps(steps, cache, self.product)
        self._looked, self._began = f"the cached steps of {position}", time.monotonic()
        self._lineage: Action | None = None
        self._is_edited = False

    @classmethod
    def listed(
        cls, assignment: Assignment, position: int, name: str, run: AskNvcc, cache: StepCache
    ) -> "OwnUnit | None":
        """Its steps' files are named after `name`. None if only nvcc can be trusted with them."""
        output = member_object(assignment.scratch, position)
        listing = ask_for_listing([*assignment.command, "-c", name, "-o", output], os.path.dirname(output), run)
        if listing and assignment.way is Way.ALONE:
            # A wrapper around the host compiler may go by this name, and the object has it.
            stem = Path(assignment.sources[position].path).stem
            listing = listing.replacing(f"/{Path(ANY_SOURCE).stem}{HOST_CODE_SUFFIX}", f"/{stem}{HOST_CODE_SUFFIX}")
        return cls(Steps(listing, assignment, position), position, cache) if listing else None

    def _id_before_edits(self, preprocessor: Step, host_text: str) -> str:
        """A new id would change every step."""
        assignment, source = self.steps.assignment, self._source
        if self._cache.is_open and not assignment.steps.laziness:
            self._lineage = lineage([assignment.cwd, source.module_name, source.root], preprocessor, host_text)
        cached = self._lineage and self._cache.find_here(self._lineage)
        self._is_edited = bool(cached)
        return str(cached.result.notes["module_id"]) if cached else ""

    @property
    def _prepares_for_edits(self) -> bool:
        is_slow = time.monotonic() - self._began >= LEAST_SECONDS
        return bool(self._lineage) and (self._is_edited or is_slow or self.steps.assignment.steps.dividing.pieces > 1)

    def _compile_host_code(self, context: TaskContext) -> str:
        if not self._prepares_for_edits:
            return self.steps.compile_host_code(context)
        return compile_without_device_code(self.steps, self.cached, context)

    def _keep_id(self) -> None:
        if self._lineage and self._prepares_for_edits and not self._is_edited:
            self._cache.put_here(self._lineage, Snapshot({}, ""), {}, module_id=self.cached.module_id)

    def _preprocess(self, step: Step, context: TaskContext) -> str:
        assignment, is_host_pass = self.steps.assignment, step is self._listing.preprocessors[0]
        warnings = self._listing.warnings * is_host_pass
        try:
            said = preprocess(step, self._source.path, assignment, context)
        except StepFailed as failure:
            raise StepFailed(failure.status, warnings + failure.output) from None
        written = read_bytes_as_text(step.output)
        if assignment.stand_in:
            self.product.headers[self._listing.preprocessors.index(step)] = headers_in(written)
        self.cached.note_text(step.output, text := self._cache.text(written, self._source.main_file, context.observed))
        if self._cache.is_open:
            self.cached.write_text(step.output)
        if is_host_pass:
            module_id = name_module(self._source, text, assignment, self._cache.states, self.product)
            self.cached.module_id = self._id_before_edits(step, written) or module_id
            write_text_as_bytes(self.steps.module_id_file, self.cached.module_id)
        return warnings + said

    def preprocessing(self) -> list[Task]:
        host, *devices = self._listing.preprocessors
        outputs = [[host.output, self.steps.module_id_file], *([step.output] for step in devices)]
        pairs = zip(self._listing.preprocessors, outputs, strict=True)
        return [self.steps.preprocessor(step, functools.partial(self._preprocess, step), made) for step, made in pairs]

    def looking(self) -> list[Task]:
        def look(context: TaskContext) -> str:
            self._cache.lock(self, self.cached.device_action(self._listing.front_ends[1]), context)
            self._cache.prefetch(self.cached.wanted)
            self.cached.look()
            return ""

        texts = [step.output for step in self._listing.preprocessors]
        return [self.steps.task(look, texts, [self._looked], Load.LOOK)] if self._cache.is_open else []

    def front_end(self, number: int, whole: Work) -> Work:
        """From the cache, in pieces, or by `whole`."""
        step = self._listing.front_ends[number]
        return self.cached.front_end(step, divisible(self.steps, self.cached, step, whole))

    def one_pass(self, number: int, instead: Work | None = None) -> list[Task]:
        """The host's front end for 0, and otherwise one architecture's cicc and ptxas."""
        front_end = self._listing.front_ends[number]
        work = instead or self.front_end(number, self.steps.running(front_end))
        return [
            self.steps.front_end(front_end, work).after(self._looked),
            *(self.steps.assembling(self._listing.devices[number - 1], self.cached.assembler) if number else ()),
        ]

    def closing(self, compile_host_code: Work | None = None) -> list[Task]:
        steps, listing = self.steps, self._listing
        images, joins = steps.images, [for_source(step, self._source) for step in listing.joins]

        def in_nvccs_order(context: TaskContext) -> str:
            return "".join(context.run(steps.joining(join)) for join in joins) + steps.compile_host_code(context)

        def before_the_fatbin(context: TaskContext) -> str:
            steps.write_empty_fatbin(context)
            return (compile_host_code or self._compile_host_code)(context)

        if not steps.may_patch_object:
            if steps.assignment.steps.laziness:
                from kernelkiln.sharing.lazy.deferral import not_deferred

                raise not_deferred("nvcc makes its fatbin in a way that is not known")
            inputs = [*images, *steps.host_inputs]
            unlock = steps.task(self._end, images, [])
            return [steps.task(self.cached.host_compile(in_nvccs_order), inputs, [], Load.HOST_COMPILER), unlock]
        output = listing.host_compile.output

        def put_fatbin_in(context: TaskContext) -> str:
            host_object = Path(output).read_bytes()
            try:
                steps.put_fatbin_in(joins[0])
                self.cached.keep_host_part(host_object, self.cached.stub_digests)
            except UnknownObject:
                # A wrapper around the host compiler may have added flags.
                in_nvccs_order(context)
            steps.defer_kernels(self.cached.texts, self.cached.module_id)
            return self._end(context)

        return [
            steps.task(self.cached.host_compile(before_the_fatbin), steps.host_inputs, [output], Load.HOST_COMPILER),
            steps.fatbin(joins[0]),
            steps.task(put_fatbin_in, [fatbin_of(joins[0]), output], []),
        ]

    def _end(self, _: TaskContext) -> str:
        self._keep_id()
        self._cache.unlock(self)
        return ""


def alone_graph(assignment: Assignment, run: AskNvcc, cache: StepCache) -> Graph:
    name = ANY_SOURCE if cache.is_open else assignment.sources[0].path
    unit = OwnUnit.listed(assignment, 0, name, run, cache)
    if unit is None:
        return whole_graph(assignment, cache)
    passes = [task for number in range(len(unit.steps.listing.front_ends)) for task in unit.one_pass(number)]
    return Graph([*unit.preprocessing(), *unit.looking(), *passes, *unit.closing()], [unit.product])

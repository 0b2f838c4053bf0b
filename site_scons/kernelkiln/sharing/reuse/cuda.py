"""nvcc's steps for one translation unit, taken from the cache where it has them and put there where it has not.

Each cicc and each ptxas is an action. So are cudafe++ and the host compile together, which give a host object with an
empty fatbin. That result also has the PTX that the object belongs to, and is used with it or not at all: host code that
was cut from a fused unit must never meet PTX that was made without the cut.
"""

import functools
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import write_atomic
from kernelkiln.cache.action_cache import key_of
from kernelkiln.cache.inputs import merged
from kernelkiln.cache.snapshot import Snapshot
from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.compilers.nvcc.stub import END_OF_STUB
from kernelkiln.model.action import Action, Result
from kernelkiln.model.observation import Observation
from kernelkiln.model.task import EarlyOutput, Product, StepFailed, TaskContext, Work
from kernelkiln.sharing.lazy.guards import with_marked_launches
from kernelkiln.sharing.preprocess import write_text_as_bytes
from kernelkiln.sharing.reuse.actions import action_of, file_name
from kernelkiln.sharing.reuse.step_cache import Cached, StepCache
from kernelkiln.sharing.reuse.texts import Text
from kernelkiln.sharing.steps import Steps

_LINE_OF_MARKER = re.compile(rb"^# \d+(?= )", re.MULTILINE)
_OWN_MARKER = re.compile(rb'^(# \d+ ")[^\n]*\.stub\.c"', re.MULTILINE)
# Debug information and the tables of sanitisers and of coverage, which a wrapper or a specs file may have asked for.
_HAS_POSITIONS = re.compile(rb"\.z?debug_line\0|__[a-z]+san_|__gcov_|\.gnu\.lto_")
_OBJECT = "unit.o"


def portable_stub(stub: bytes) -> bytes:
    """As cicc wrote it, but for its own path."""
    return _OWN_MARKER.sub(rb'\1unit.stub.c"', stub)


class _Found(NamedTuple):
    """The files that a step would write, by their paths, and what it would say."""

    files: Mapping[str, bytes]
    said: str


class CachedSteps:
    """It must have the `texts`, by their paths, and the `module_id` before it can `look`.

    Of each step that has ended, `said` has the messages and `made_from` the inputs. A fused unit is no `member`.
    The PTX files that are `divided` were merged from pieces.
    """

    def __init__(self, steps: Steps, cache: StepCache, product: Product, is_member: bool = True) -> None:
        self._steps, self._listing, self.cache, self.product = steps, steps.listing, cache, product
        self._devices = [chain[0] for chain in self._listing.devices]
        self._caches_host_part = is_member and cache.is_open and steps.may_patch_object
        self._found: dict[str, _Found] = {}
        self._stubs: dict[str, bytes] = {}
        self._lock, self.is_member, self.divided = threading.Lock(), is_member, set[str]()
        # Whether the host code was compiled again, with its real lines.
        self.has_real_lines = False
        self.module_id, self.texts = "", dict[str, Text]()
        self.said, self.made_from = dict[str, str](), list[Snapshot]()

    def text_of(self, front_end: Step) -> Text:
        return self.texts[front_end.text]

    def is_renumbered(self, front_end: Step) -> bool:
        """clang names a lambda by its file and line."""
        may_be = self.cache.is_open and self._steps.assignment.steps.host_is_gcc
        return may_be and not self.text_of(front_end).needs_lines

    def note_text(self, path: str, text: Text) -> None:
        self.texts[path] = text
        self.product.inputs.append(text.named_folders)
        if path == self._listing.host_front_end.text and self.cache.is_open:
            self._steps.needs_arch_macros = text.names_arch_macro

    def write_text(self, path: str) -> None:
        """Where steps are cached, their tools are given the very text that their actions name."""
        front_end = next(step for step in self._listing.front_ends if step.text == path)
        write_text_as_bytes(path, self.texts[path].whole(self.is_renumbered(front_end)))

    def _action(self, commands: Sequence[Sequence[str]], front_end: Step, outputs: Sequence[str]) -> Action:
        text_digest = self.text_of(front_end).digest(self.is_renumbered(front_end))
        return self.action_on(commands, front_end, text_digest, outputs)

    def action_on(
        self, commands: Sequence[Sequence[str]], front_end: Step, text_digest: str, outputs: Sequence[str]
    ) -> Action:
        inputs = {front_end.text: text_digest, self._steps.module_id_file: key_of(self.module_id.encode())}
        return action_of(commands, inputs, outputs, self._steps.assignment, self.cache.paths)

    def device_action(self, cicc: Step) -> Action:
        return self._action([cicc.command], cicc, [cicc.output, cicc.stub])

    def _host_action(self) -> Action:
        front_end = self._listing.host_front_end
        return self._action([front_end.command, self._steps.host_command()], front_end, [_OBJECT])

    def stub_of(self, cicc: Step) -> bytes:
        """It is asked for before the file is changed."""
        with self._lock:
            if cicc.output not in self._stubs:
                self._stubs[cicc.output] = portable_stub(Path(cicc.stub).read_bytes())
            return self._stubs[cicc.output]

    def has_stub(self, cicc: Step) -> bool:
        with self._lock:
            return cicc.output in self._stubs or EarlyOutput(cicc.stub, END_OF_STUB).is_there()

    def give_stub(self, cicc: Step, stub: bytes) -> None:
        """In place of a cicc that is no longer running, unless that has written one."""
        if not self.has_stub(cicc):
            write_atomic(Path(cicc.stub), stub)

    def _stub_for_host(self, cicc: Step, is_renumbered: bool) -> bytes:
        stub, paths = self.stub_of(cicc), self.cache.paths
        if is_renumbered:
            return _LINE_OF_MARKER.sub(b"# 1", stub)
        if self.is_renumbered(cicc):
            return paths.spelled_text(self.text_of(cicc).with_real_positions(stub.decode("latin-1")).encode("latin-1"))
        return stub

    def stub_digests(self) -> list[str]:
        """Of what the host compiler would be given of each architecture's stub."""
        is_renumbered = self.is_renumbered(self._listing.host_front_end)
        return [key_of(self._stub_for_host(cicc, is_renumbered)) for cicc in self._devices]

    def _spelled(self, front_end: Step, said: str) -> str:
        said = self.cache.paths.spelled_messages(said)
        return self.text_of(front_end).with_real_positions(said) if self.is_renumbered(front_end) else said

    def _portable(self, front_end: Step, said: str) -> str:
        return self.cache.paths.portable_messages(said, self.text_of(front_end).spelled)

    def _lines_of(self, front_end: Step, has_lines: object) -> str:
        """Messages and objects with real line numbers are those of one text."""
        return self.text_of(front_end).digest(is_renumbered=False) if has_lines else ""

    def _suits(self, result: Result) -> bool:
        """Its object was made with one stub, so it will do for any list of architectures whose last has that stub."""
        notes, keys = result.notes, [self.device_action(cicc).digest for cicc in self._devices]
        caching = self._steps.assignment.caching
        is_allowed = notes["members"] <= caching.most_members and (notes["pieces"] == 1 or caching.takes_pieces)
        if not is_allowed or not notes["passes"].keys() >= set(keys):
            return False
        said = zip(self._listing.front_ends, [notes["host"], *(notes["passes"][key] for key in keys)], strict=True)
        are_current = all(each["lines"] == self._lines_of(step, each["lines"]) for step, each in said)
        return are_current and notes["passes"][keys[-1]]["stub"] == notes["stub"]

    @property
    def wanted(self) -> list[tuple[Action, Callable[[Result], bool]]]:
        """What `look` asks the cache for."""
        devices = [(self.device_action(cicc), lambda _: True) for cicc in self._devices] if self.cache.is_open else []
        return [*devices, (self._host_action(), self._suits)] if self._caches_host_part else [*devices]

    def take_inputs(self, cached: Cached) -> None:
        self.made_from.append(Snapshot(dict(cached.inputs), ""))
        self.product.inputs.append(cached.inputs)

    def _look_for_all(self) -> None:
        if cached := self.cache.find(self._host_action(), self._suits):
            listing, notes, spelled = self._listing, cached.result.notes, self.cache.paths.spelled_messages
            self._found[listing.host_front_end.output] = _Found({}, spelled(notes["host"]["said"]))
            made = {listing.host_compile.output: cached.outputs[_OBJECT]}
            self._found[listing.host_compile.output] = _Found(made, spelled(cached.result.messages))
            for cicc in self._devices:
                key = self.device_action(cicc).digest
                self._found[cicc.output] = _Found(
                    {cicc.output: cached.outputs[key]}, spelled(notes["passes"][key]["said"])
                )
            self.product.cut_from, self.product.pieces = notes["members"], notes["pieces"]
            self.take_inputs(cached)

    def look(self, also_for_devices: bool = True) -> None:
        """It may be called again, for what has been put there since."""
        if self._caches_host_part and not self.has_all:
            self._look_for_all()
        for cicc in filter(self.must_run, self._devices) if self.cache.is_open and also_for_devices else ():
            if cached := self.cache.find(self.device_action(cicc)):
                files = {path: cached.outputs[file_name(path)] for path in (cicc.output, cicc.stub)}
                self._found[cicc.output] = _Found(files, self._spelled(cicc, cached.result.messages))
                self.take_inputs(cached)

    def must_run(self, step: Step) -> bool:
        return step.output not in self._found

    @property
    def has_all(self) -> bool:
        """Whether only ptxas and the fatbin are left."""
        return not self.must_run(self._listing.host_compile)

    def take(self, step: Step) -> str:
        """Write what was found of it, and return its messages."""
        found = self._found[step.output]
        for path, data in found.files.items():
            Path(path).write_bytes(data)
        self.product.reused_steps += 1
        self.said[step.output] = found.said
        return found.said

    def _note_run(self, step: Step, front_end: Step, said: str, context: TaskContext) -> Snapshot:
        self.said[step.output], self.product.has_compiled = said, True
        if not self.cache.is_open:
            return Snapshot({}, "no step is cached")
        self.made_from.append(made := self.snapshot(front_end, context.observed))
        return made

    def snapshot(self, front_end: Step, observed: Observation) -> Snapshot:
        text = self.text_of(front_end)
        inputs, flaw = self.cache.snapshot(observed, text.spelled)
        return Snapshot(inputs | text.named_folders, flaw)

    def _mark_launches(self, step: Step) -> None:
        if self._steps.assignment.steps.laziness and step is self._listing.host_front_end:
            Path(step.output).write_bytes(with_marked_launches(Path(step.output).read_bytes()))

    def _front_end(self, step: Step, work: Work, context: TaskContext) -> str:
        if not self.must_run(step):
            return self.take(step)
        try:
            raw = self._portable(step, work(context))
        except StepFailed as failure:
            raise StepFailed(failure.status, self._spelled(step, failure.output)) from None
        finally:
            context.coloured[:] = [self._spelled(step, said) for said in context.coloured]
        self._mark_launches(step)
        made = self._note_run(step, step, self._spelled(step, raw), context)
        if step in self._devices and step.output not in self.divided and not made.flaw:
            files = {file_name(step.output): Path(step.output).read_bytes(), file_name(step.stub): self.stub_of(step)}
            self.cache.put(self.device_action(step), made, files, raw)
        return self.said[step.output]

    def front_end(self, step: Step, work: Work) -> Work:
        return functools.partial(self._front_end, step, work)

    def _write_stub(self, is_renumbered: bool, change: Callable[[bytes], bytes]) -> None:
        cicc = next(step for step in self._devices if step.stub == self._steps.stub)
        stub = change(self._stub_for_host(cicc, is_renumbered))
        # cicc may still have the old file open.
        os.unlink(cicc.stub)
        Path(cicc.stub).write_bytes(stub)

    def _compile_host_code(self, work: Work, change_stub: Callable[[bytes], bytes], context: TaskContext) -> str:
        """Code is compiled again with its real lines if gcc remarks on it, or turns out to record them."""
        front_end = self._listing.host_front_end
        if self.is_renumbered(front_end):
            self._write_stub(True, change_stub)
            try:
                if not work(context) and not _HAS_POSITIONS.search(
                    Path(self._listing.host_compile.output).read_bytes()
                ):
                    return ""
            except StepFailed as failure:
                if failure.status != 1:
                    raise
            self.has_real_lines = True
            write_text_as_bytes(front_end.text, self.text_of(front_end).whole(is_renumbered=False))
            context.run_anywhere(front_end.command, front_end.files)
            self._mark_launches(front_end)
        self._write_stub(False, change_stub)
        return work(context)

    def host_compile(self, work: Work, change_stub: Callable[[bytes], bytes] = bytes) -> Work:
        def perform(context: TaskContext) -> str:
            step = self._listing.host_compile
            if not self.must_run(step):
                return self.take(step)
            said = self._compile_host_code(work, change_stub, context)
            self._note_run(step, self._listing.host_front_end, said, context)
            return said

        return perform

    def assembler(self, ptxas: Step, ptx: str, work: Work) -> Work:
        def perform(context: TaskContext) -> str:
            if not self.cache.is_open:
                return work(context)
            outputs, inputs = [] if ptxas.is_check else [ptxas.output], {ptx: key_of(Path(ptx).read_bytes())}
            action = action_of([ptxas.command], inputs, outputs, self._steps.assignment, self.cache.paths)
            if cached := self.cache.find(action):
                for path in outputs:
                    Path(path).write_bytes(cached.outputs[file_name(path)])
                self.product.reused_steps += 1
                self.product.inputs.append(cached.inputs)
                return cached.result.messages
            said = work(context)
            files = {file_name(path): Path(path).read_bytes() for path in outputs}
            self.cache.put(action, self.cache.snapshot(context.observed, ()), files, said)
            return said

        return perform

    def keep_host_part(self, host_object: bytes, stubs: Callable[[], list[str]], members: int = 1) -> None:
        """All its front ends have ended. `stubs` gives the `stub_digests` of the unit that it comes from."""
        if not self._caches_host_part or self.has_all:
            return
        listing, files, passes = self._listing, {_OBJECT: host_object}, {}
        for cicc, stub in zip(self._devices, stubs(), strict=True):
            key, said = self.device_action(cicc).digest, self.said[cicc.output]
            files[key] = Path(cicc.output).read_bytes()
            passes[key] = {"stub": stub, "said": self._portable(cicc, said), "lines": self._lines_of(cicc, said)}
        front_end = listing.host_front_end
        first, second = (
            self._portable(front_end, self.said[step.output]) for step in (front_end, listing.host_compile)
        )
        notes = {
            "host": {"said": first, "lines": self._lines_of(front_end, first or second or self.has_real_lines)},
            "passes": passes,
            "pieces": self.product.pieces,
        }
        inputs = merged(*(each.inputs for each in self.made_from))
        made = Snapshot(inputs, "".join(each.flaw for each in self.made_from))
        self.cache.put(self._host_action(), made, files, second, stub=stub, members=members, **notes)

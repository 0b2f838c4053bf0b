"""Compiling the kernels of lazy files: in the pool, through the cache and the remote store, and once for all ranks."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln import native
from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest
from kernelkiln.cache.action_cache import Query
from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.engine.preloads import step_variables
from kernelkiln.executors.interfaces import Allowance, Priced
from kernelkiln.model.action import Action
from kernelkiln.model.assignment import Assignment, KernelOrder, Source, StepOptions, Way, member_object
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.model.lazy import WHOLE_FILE, DevicePass
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.plan.costs import Cost, kernels_guess
from kernelkiln.settings import Settings
from kernelkiln.sharing.lazy.guards import switched_on, without_guards
from kernelkiln.sharing.lazy.kernels import fatbin_file
from kernelkiln.sharing.lazy.records import Module, Payload
from kernelkiln.sharing.preprocess import write_text_as_bytes
from kernelkiln.state.caches import cache_of
from kernelkiln.toolkits.device_tools import DeviceTools

# Modules that an earlier way of compiling or judging made are not reused, so any change of that raises this.
REVISION = 1


class Wanted(NamedTuple):
    """Some kernels of a file, or `WHOLE_FILE`, for the passes of these numbers."""

    payload: Payload
    passes: Sequence[int]
    kernels: Collection[str]


class _Outcome(NamedTuple):
    """A kernel's fatbin, or why it needs the whole file."""

    fatbin: bytes
    reason: str = ""


class Job(NamedTuple):
    """One run of cicc. If it is for the whole file, `reason` may say which kernel needs that."""

    payload: Payload
    device_pass: DevicePass
    kernels: Sequence[str]
    tools: DeviceTools
    cost: Cost
    reason: tuple[str, str] | None

    @property
    def text(self) -> str:
        """What cicc is given."""
        text, keys = self.payload.text_of(self.device_pass), map(self.device_pass.kernels.get, self.kernels)
        return without_guards(text) if WHOLE_FILE in self.kernels else switched_on(text, set(filter(None, keys)))


def _action(payload: Payload, device_pass: DevicePass, kernel: str) -> Action:
    """All its inputs are known beforehand."""
    file = payload.file
    inputs = {"text": digest(list(device_pass.chunks)), "module id": file.module_id, "kernel": kernel}
    versions = {"nvcc": file.laziness.nvcc_version, "ptxas": file.laziness.ptxas_version, "revision": str(REVISION)}
    return Action(device_pass.commands, inputs, ["fatbin"], platform=versions)


class KernelCompiler(Priced):
    """The caller runs the items that it gives for what is wanted, until it gives none. It is its own `rivals`.

    `find_tools` is called only if something must be compiled.
    """

    remote = None

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        scratch: Path,
        find_tools: Callable[[Payload], DeviceTools],
    ) -> None:
        self._settings, self._environ, self._scratch, self._find_tools = settings, environ, scratch, find_tools
        self._cache, self._numbers = cache_of(settings), itertools.count()
        self.rivals = self if self._cache.locks else None
        self.jobs: dict[Item, Job] = {}
        self._outcomes: dict[str, _Outcome] = {}
        self._folders: dict[Item, Path] = {}

    def _look_up(self, actions: Iterable[Action], only_local: bool = False) -> None:
        queries = [Query(action.digest, lambda *_: True) for action in actions if action.digest not in self._outcomes]
        hits = (
            [next(self._cache.local_hits(query), None) for query in queries]
            if only_local
            else self._cache.find(queries)
        )
        for hit in filter(None, hits):
            if outputs := self._cache.outputs(hit):
                self._outcomes[hit.action] = _Outcome(outputs["fatbin"], hit.result.messages)

    def _outcomes_of(self, wanted: Wanted, kernel: str) -> list[_Outcome | None]:
        passes = (wanted.payload.file.passes[number] for number in wanted.passes)
        return [self._outcomes.get(_action(wanted.payload, each, kernel).digest) for each in passes]

    def _reason(self, wanted: Wanted) -> tuple[str, str] | None:
        """A kernel that is known to need the whole file, and why."""
        outcomes = ((kernel, each) for kernel in sorted(wanted.kernels) for each in self._outcomes_of(wanted, kernel))
        return next(((kernel, each.reason) for kernel, each in outcomes if each and each.reason), None)

    def _sources_of(self, wanted: Wanted) -> Collection[str]:
        """The kernels whose modules serve it. The whole file's is taken wherever it is there or is needed."""
        is_asked_for = WHOLE_FILE in wanted.kernels or wanted.payload.file.laziness.is_whole
        is_whole = is_asked_for or self._reason(wanted) or all(self._outcomes_of(wanted, WHOLE_FILE))
        return [WHOLE_FILE] if is_whole else sorted(wanted.kernels)

    def _item(self, wanted: Wanted, device_pass: DevicePass, kernels: Sequence[str]) -> Item:
        payload, name = wanted.payload, wanted.payload.file.name
        tools, text = self._find_tools(payload), payload.text_of(device_pass)
        cost = kernels_guess(text, len(device_pass.kernels if WHOLE_FILE in kernels else kernels))
        recipe = Recipe("kernels", "", Kind.COMMAND, (), tuple(device_pass.commands[0]))
        item = Item(name, recipe, "", next(self._numbers), name)
        self.jobs[item] = Job(payload, device_pass, kernels, tools, cost, self._reason(wanted))
        return item

    def items_for(self, wanted: Wanted) -> list[Item]:
        """What must be compiled next. Raises `KilnError`."""
        payload, passes = wanted.payload, [wanted.payload.file.passes[number] for number in wanted.passes]
        self._look_up(_action(payload, each, kernel) for each in passes for kernel in {*wanted.kernels, WHOLE_FILE})
        items, sources = [], self._sources_of(wanted)
        for each in passes:
            if missing := [kernel for kernel in sources if _action(payload, each, kernel).digest not in self._outcomes]:
                items.append(self._item(wanted, each, missing))
        return items

    def modules_for(self, wanted: Wanted) -> list[Module]:
        """Once nothing is left to compile. Each kernel's are in the order of the passes."""
        return [
            Module(wanted.payload.key, number, kernel, outcome.fatbin)
            for kernel in self._sources_of(wanted)
            for number, outcome in zip(wanted.passes, self._outcomes_of(wanted, kernel), strict=True)
            if outcome
        ]

    def _actions(self, unit: Unit) -> list[Action]:
        job = self.jobs[unit.members[0]]
        return [_action(job.payload, job.device_pass, kernel) for kernel in job.kernels]

    def has_made(self, item: Item) -> bool:
        return all(action.digest in self._outcomes for action in self._actions(Unit((item,))))

    def lock(self, unit: Unit) -> bool:
        return not self._cache.locks or self._cache.locks.take(unit, [each.digest for each in self._actions(unit)])

    def is_locked(self, unit: Unit) -> bool:
        return bool(self._cache.locks and self._cache.locks.are_held(each.digest for each in self._actions(unit)))

    def unlock(self, unit: Unit) -> None:
        if self._cache.locks:
            self._cache.locks.release(unit)

    def restore(self, unit: Unit) -> list[int]:
        self._look_up(self._actions(unit), only_local=True)
        return [0] if self.has_made(unit.members[0]) else []

    def cost(self, unit: Unit) -> Cost:
        return self.jobs[unit.members[0]].cost

    def shown(self, unit: Unit) -> tuple[str, ...]:
        return unit.recipe.command

    def _library(self, name: str) -> str:
        """These only make a compile quicker, and a server may have no gcc to build them with."""
        with contextlib.suppress(KilnError):
            return str(native.built(name, self._settings.tools, self._environ))
        return ""

    def prepare(self, unit: Unit, allowance: Allowance) -> Assignment:
        item, job = unit.members[0], self.jobs[unit.members[0]]
        folder = self._folders[item] = self._scratch / str(next(self._numbers))
        folder.mkdir(parents=True)
        cicc = Step(list(job.device_pass.commands[0]))
        write_text_as_bytes(str(folder / Path(cicc.text).name), job.text)
        write_text_as_bytes(str(folder / Path(cicc.value_of("--module_id_file_name")).name), job.payload.file.module_id)
        commands = [[job.tools.path_of(program), *words] for program, *words in job.device_pass.commands]
        libraries = self._library("prompt_stub"), self._library("huge_pages") if self._settings.huge_pages else ""
        always, huge = step_variables(self._environ, True, *libraries)
        return Assignment(
            command=commands[0],
            cwd=str(folder),
            scratch=str(folder),
            way=Way.KERNELS,
            sources=[Source(item.name, item.name)],
            steps=StepOptions(environ=always | job.tools.variables, huge_page_environ=huge),
            is_directed=allowance.is_directed,
            environ=dict(self._environ),
            kernel_order=KernelOrder(job.kernels, commands),
        )

    def collect_member(self, unit: Unit, position: int, attempt: Attempt) -> None:
        """Its units have one member."""

    def collect(self, unit: Unit, attempt: Attempt) -> None:
        job, folder = self.jobs[unit.members[0]], self._folders.pop(unit.members[0])
        try:
            if attempt.ending is Ending.COMPILED:
                reasons = json.loads(Path(member_object(str(folder), 0)).read_text())
                for position, (kernel, action) in enumerate(zip(job.kernels, self._actions(unit), strict=True)):
                    fatbin = b"" if kernel in reasons else fatbin_file(str(folder), position).read_bytes()
                    self._keep(action, _Outcome(fatbin, reasons.get(kernel, "")))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _keep(self, action: Action, outcome: _Outcome) -> None:
        self._outcomes[action.digest] = outcome
        if self._cache.store.writable:
            with contextlib.suppress(OSError):
                self._cache.put(action, {}, {"fatbin": outcome.fatbin}, outcome.reason)

    def learn(self, unit: Unit, attempt: Attempt) -> None:
        """Each of its compiles runs once."""

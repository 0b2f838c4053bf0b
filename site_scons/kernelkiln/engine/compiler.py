"""One unit from source to stored object."""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import msgspec

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.files import digest, file_digest, replacing, write_atomic, write_if_changed
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.reuse import Ready
from kernelkiln.engine.workspace import Workspace, check_path_for_nvcc
from kernelkiln.executors.preloading import (
    HUGE_PAGES_LEAST_PEAK_BYTES,
    fork_library,
    huge_page_variables,
    prompt_stub_variables,
)
from kernelkiln.executors.runner import Allowance
from kernelkiln.model.assignment import PLAIN_TAIL_MARK, Assignment, Source, member_object
from kernelkiln.model.items import Item, Kind, Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.plan.costs import Cost
from kernelkiln.schedule.events import Event, Noted
from kernelkiln.schedule.setbacks import pick
from kernelkiln.store.inputs import ABSENT, CHANGED_MEANWHILE, LOCATION
from kernelkiln.store.receipts import FORMAT, Receipt, Stored

OBJECT = "unit.o"
# gcc collects no garbage below twice this many KiB. That leaves the object as it is, and cicc's peak is higher anyway.
_RARE_COLLECTIONS = "--param=ggc-min-heapsize=524288"
_attempts: Counter[str] = Counter()


def unit_text(unit: Unit) -> str:
    return unit.recipe.preamble + "".join(member.text for member in unit.members)


def _identity(unit: Unit) -> str:
    return digest(unit.recipe.cost_key, unit.recipe.arch, [(member.name, member.key) for member in unit.members])


def _module_id(unit: Unit) -> str:
    """It names the unit's unnamed namespaces, so two units of one program must differ in it."""
    name = digest(_identity(unit), unit.recipe.parts["its flags"])
    return f"_{name[:8]}_7_unit_cu_{name[8:16]}"


def prefix_maps(workspace: Workspace) -> list[str]:
    """The host compiler's flags that keep this machine's folders out of objects."""
    if not workspace.maps_paths:
        return []
    maps = [f"-ffile-prefix-map={folder}={place[1:]}" for place, folder in workspace.places.folders.items()]
    return [f"-ffile-prefix-map={workspace.root}=.", *sorted(maps, key=len)]


class UnitCompiler:
    """Says how a workspace's units are compiled, and keeps the results. `stored` has the objects that it placed."""

    def __init__(self, planner: Planner, emit: Callable[[Event], None]) -> None:
        self._planner, self._workspace, self._emit = planner, planner.workspace, emit
        self._scratch: dict[Unit, Path] = {}
        self._cache_works = True
        self.stored: dict[Unit, Stored] = {}

    def cost(self, unit: Unit) -> Cost:
        return self._planner.pricing.of_unit(unit)

    def _generated_path(self, unit: Unit) -> str:
        return self._workspace.argument(self._workspace.folders.unit_source(unit))

    def _source(self, item: Item) -> Source:
        if not item.source:
            return Source(item.name, self._generated_path(Unit((item,))), item.text)
        return Source(item.source, f"./{item.source}" if item.source.startswith(("-", "@")) else item.source)

    def assignment(self, unit: Unit, allowance: Allowance) -> Assignment:
        workspace, recipe, settings = self._workspace, unit.recipe, self._workspace.settings
        name = _identity(unit)
        # A job on a lost node may still be writing, so no two attempts share a folder.
        self._scratch[unit] = workspace.folders.scratch / f"{name[:12]}{_attempts[name] or ''}"
        _attempts[name] += 1
        scratch, maps = workspace.argument(self._scratch[unit]), prefix_maps(workspace)
        assignment = Assignment(
            command=recipe.command,
            fallback=recipe.fallback if len(unit.members) == 1 else (),
            fallback_warning=recipe.fallback_warning,
            cwd=str(workspace.root),
            scratch=scratch,
            output=f"{scratch}/{OBJECT}",
            sources=[self._source(member) for member in unit.members],
            launcher=() if settings.stable else settings.launcher,
            movable_folders=workspace.places.movable,
            environ=None if workspace.environ is os.environ else dict(workspace.environ),
        )
        if not recipe.kind.is_cuda:
            more = [] if assignment.launcher else maps
            fallback = [*assignment.fallback, *more] if assignment.fallback else []
            return assignment._replace(command=[*recipe.command, *more], fallback=fallback)
        if unit.is_forked:
            sources = [self._source(member)._replace(module_id=_module_id(Unit((member,)))) for member in unit.members]
            assignment = assignment._replace(sources=sources, is_forked=True, fork_library=self._fork_library)
        heavy = self._planner.demand(unit).peak_bytes >= HUGE_PAGES_LEAST_PEAK_BYTES
        huge_pages = self._huge_pages if allowance.huge_pages and heavy and settings.huge_pages else {}
        is_plain = PLAIN_TAIL_MARK in recipe.preamble
        return assignment._replace(
            preamble=recipe.preamble,
            runs_whole=recipe.runs_whole,
            unit_file=self._generated_path(unit) if recipe.kind is Kind.GENERATED else "",
            module_id=_module_id(unit),
            shared_folder=workspace.argument(workspace.folders.scratch / "front") if is_plain else "",
            share_beside=allowance.beside and not recipe.fallback,
            cores=allowance.cores,
            may_split_ptxas=not settings.stable,
            host_is_gcc=workspace.host.is_gcc,
            host_flags=[*maps, _RARE_COLLECTIONS] if workspace.host.is_gcc else maps,
            nm=workspace.host.programs["nm"],
            library_folders=self._library_folders,
            step_environ=self._allocator | self._prompt_stub | huge_pages,
        )

    @cached_property
    def _library_folders(self) -> list[str]:
        """The toolkit's headers, as nvcc's profile and as flags spell them."""
        toolkit, places = self._workspace.toolkit, self._workspace.places.folders
        folders = [*toolkit.include_dirs, *(path for name, path in places.items() if name.startswith("@nvidia"))]
        spellings = {spelling for folder in folders for spelling in (folder, os.path.realpath(folder))}
        return sorted(f"{folder}/" for folder in (*spellings, f"{toolkit.bin}/.."))

    @cached_property
    def _allocator(self) -> dict[str, str]:
        """cicc allocates with jemalloc, which otherwise pads each of its many large blocks by a page."""
        return {} if "MALLOC_CONF" in self._workspace.environ else {"MALLOC_CONF": "cache_oblivious:false"}

    @cached_property
    def _prompt_stub(self) -> dict[str, str]:
        workspace = self._workspace
        library = workspace.argument(workspace.folders.scratch / "prompt_stub.so")
        return prompt_stub_variables(workspace.host.path, library, workspace.root, workspace.environ)

    @cached_property
    def _huge_pages(self) -> dict[str, str]:
        workspace = self._workspace
        library = workspace.argument(workspace.folders.scratch / "huge_pages.so")
        environ = {**workspace.environ, **self._prompt_stub}
        return huge_page_variables(workspace.host.path, library, workspace.root, environ)

    @cached_property
    def _fork_library(self) -> str:
        workspace = self._workspace
        library = workspace.argument(workspace.folders.scratch / "forking.so")
        return fork_library(workspace.host.path, library, workspace.root, workspace.environ)

    def prepare(self, unit: Unit) -> None:
        if unit.recipe.kind.is_cuda:
            for member in unit.members:
                check_path_for_nvcc(self._source(member).path)
        self._scratch[unit].mkdir(parents=True, exist_ok=True)
        if unit.recipe.kind is Kind.GENERATED:
            write_if_changed(self._workspace.folders.unit_source(unit), unit_text(unit))

    def collect(self, unit: Unit, attempt: Attempt) -> None:
        scratch, failure_log = self._scratch.pop(unit), self._workspace.folders.failure_log(unit)
        try:
            if attempt.ending is Ending.COMPILED:
                for position, (member, own) in enumerate(zip(unit.members, attempt.members, strict=False)):
                    self._store(Unit((member,)), own, Path(member_object(str(scratch), position)))
                if not unit.is_forked:
                    self._store(unit, attempt, scratch / OBJECT)
                failure_log.unlink(missing_ok=True)
            elif attempt.log and not attempt.refusal:
                with contextlib.suppress(OSError):
                    write_atomic(failure_log, attempt.log)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def learn(self, unit: Unit, attempt: Attempt) -> None:
        pricing = self._planner.pricing
        if unit.is_forked:
            for member, own in zip(unit.members, attempt.members, strict=False):
                self.learn(Unit((member,)), own)
        elif attempt.ending is Ending.COMPILED and attempt.measured:
            pricing.learn(unit, max(attempt.work_seconds, attempt.seconds), attempt.own_seconds, attempt.peak_bytes)
        elif attempt.refusal:
            pricing.learn_cohorts((pick(unit, part) for part in attempt.refusal.parts), attempt.refusal.file)
        elif attempt.ending in (Ending.KILLED, Ending.STOPPED, Ending.EXHAUSTED):
            pricing.learn_from_kill(unit, attempt.peak_bytes)

    def _inputs(self, unit: Unit, attempt: Attempt) -> tuple[dict[str, str], bool]:
        """All the files that decided the result, and whether another build may take it from the cache."""
        workspace, places, recipe = self._workspace, self._workspace.places, unit.recipe
        generated = workspace.argument(workspace.folders.sources) + "/"
        is_file = (path for path in attempt.inputs if "<instance" not in path and not path.startswith("<"))
        read = [path for path in is_file if not path.startswith(generated) and not path.endswith(">")]
        searched, has_hidden_inputs = self._planner.includes.searched(unit.members, read)
        contents = map(places.portable, {*read, *searched.found, *recipe.named_files})
        inputs = workspace.digests.snapshot(
            [*contents, *searched.spelled_out], map(places.portable, searched.present), attempt.began_ns
        )
        inputs |= dict.fromkeys(sorted(map(places.portable, searched.absent)), ABSENT)
        if attempt.names_folder or recipe.records_folders:
            inputs[LOCATION] = places.location
        return inputs, not has_hidden_inputs and CHANGED_MEANWHILE not in inputs.values()

    def _store(self, unit: Unit, attempt: Attempt, made: Path) -> None:
        workspace, recipe = self._workspace, unit.recipe
        inputs, may_cache = self._inputs(unit, attempt)
        status = made.stat()
        receipt = Receipt(
            format=FORMAT,
            recipe=recipe.key,
            parts=dict(recipe.parts),
            arch=recipe.arch,
            members={member.name: member.key for member in unit.members},
            inputs=workspace.input_sets.put(inputs),
            sha256=file_digest(made),
            size_bytes=status.st_size,
            seconds=round(attempt.seconds, 2),
            peak_bytes=attempt.peak_bytes,
            mtime_ns=status.st_mtime_ns,
        )
        stored = self._place(unit, receipt, attempt.log, made)
        cache = workspace.cache
        if cache and not cache.readonly and self._cache_works and may_cache:
            try:
                cache.put(stored, inputs, attempt.log)
            except OSError as error:
                self._cache_works = False
                self._emit(Noted(f"going on without writing to the cache: {explain(error)}"))

    def _place(self, unit: Unit, receipt: Receipt, log: str, made: Path) -> Stored:
        """The receipt goes first. It names the new object's time stamp, so it never vouches for the old one."""
        stored = Stored(receipt, self._workspace.folders.receipt(unit))
        if stored.object.exists() and not stored.path.exists() and not stored.log.exists():
            raise KilnError(f"{stored.object} is in the way, and no build made it; move it, or choose another build=")
        stored.write(log)
        try:
            made.replace(stored.object)
        except OSError:
            with replacing(stored.object) as partial:
                shutil.copy2(made, partial)
        self.stored[unit] = stored
        return stored

    def restore(self, ready: Ready) -> bool:
        """Take a unit from the cache. False if its entry is gone or damaged."""
        workspace, receipt = self._workspace, ready.stored.receipt
        cache, made = workspace.cache, workspace.folders.scratch / f"{receipt.identity}.o"
        inputs = cache.input_sets.get(receipt.inputs) if cache else None
        if cache is None or inputs is None or not cache.take(ready.stored, made):
            return False
        workspace.input_sets.put(inputs)
        receipt = msgspec.structs.replace(receipt, mtime_ns=made.stat().st_mtime_ns)
        self._place(ready.unit, receipt, ready.stored.read_log(), made)
        return True

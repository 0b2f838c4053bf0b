"""What a worker is asked to do for a unit, and what is learned from how that went."""

import contextlib
import itertools
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.base.files import digest, write_atomic, write_if_changed
from kernelkiln.engine.keeping import Keeper
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.preloads import Preloads
from kernelkiln.engine.rivals import CacheRivals
from kernelkiln.engine.workspace import Workspace, check_path_for_nvcc
from kernelkiln.executors.preloading import HUGE_PAGES_LEAST_PEAK_BYTES
from kernelkiln.executors.runner import Allowance
from kernelkiln.model.assignment import Assignment, Source, StepOptions, Way, member_object
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.model.shelving import Shelving
from kernelkiln.plan.costs import PARSE_SHARE, Cost
from kernelkiln.schedule.setbacks import pick
from kernelkiln.sharing.cuttable import cut_flags

# gcc collects no garbage below twice this many KiB. That leaves the object as it is, and cicc's peak is higher anyway.
_RARE_COLLECTIONS = "--param=ggc-min-heapsize=524288"
# Making a precompiled header takes about what three host compiles save by it.
LEAST_PRECOMPILING_MEMBERS = 5
_attempts: dict[str, Iterator[int]] = {}


def _identity(unit: Unit) -> str:
    return digest(unit.recipe.cost_key, unit.recipe.arch, [(member.name, member.key) for member in unit.members])


def _module_id(item: Item) -> str:
    """It names the item's unnamed namespaces, so two items of one program must differ in it."""
    name = digest(_identity(Unit((item,))), item.recipe.parts["its flags"])
    return f"_{name[:8]}_7_unit_cu_{name[8:16]}"


def _way(unit: Unit, workspace: Workspace) -> Way:
    if workspace.stand_in and not unit.recipe.kind.is_cuda:
        return Way.OFFLOADING if unit.recipe.kind is Kind.OFFLOADING_FILE else Way.HOST
    if unit.recipe.runs_whole:
        return Way.WHOLE
    return Way.FUSED if unit.is_fused else Way.FORKED if unit.is_forked else Way.ALONE


def prefix_maps(workspace: Workspace) -> list[str]:
    """The host compiler's flags that keep this machine's folders out of objects."""
    if not workspace.maps_paths:
        return []
    maps = [f"-ffile-prefix-map={folder}={place[1:]}" for place, folder in workspace.places.folders.items()]
    return [f"-ffile-prefix-map={workspace.root}=.", *sorted(maps, key=len)]


class UnitCompiler:
    """The runner's way to a workspace's units."""

    def __init__(self, planner: Planner, keeper: Keeper, preloads: Preloads) -> None:
        self._planner, self._workspace, self._keeper, self._preloads = planner, planner.workspace, keeper, preloads
        self._scratch: dict[Unit, Path] = {}
        self._kept: dict[Unit, set[int]] = defaultdict(set)
        caches = self._workspace.caches
        # A stable unit is reused whole or not at all, and a trace needs a compile.
        shared = None if self._workspace.settings.stable or self._workspace.settings.time_trace else caches.writable
        self.rivals = CacheRivals(planner, keeper, shared) if shared else None
        self.remote = caches.remote

    def cost(self, unit: Unit) -> Cost:
        return self._planner.pricing.of_unit(unit)

    def shown(self, unit: Unit) -> tuple[str, ...]:
        return *self._launcher, *unit.recipe.command, *(member.source or member.name for member in unit.members)

    @property
    def _launcher(self) -> tuple[str, ...]:
        return () if self._workspace.settings.stable else self._workspace.settings.launcher

    def _source(self, item: Item) -> Source:
        if item.source:
            path = f"./{item.source}" if item.source.startswith(("-", "@")) else item.source
        else:
            write_if_changed(self._workspace.folders.generated_source(item), item.generated_file)
            path = self._workspace.argument(self._workspace.folders.generated_source(item))
        if item.recipe.kind.is_cuda:
            check_path_for_nvcc(path)
        return Source(item.source or item.name, path, item.text, _module_id(item), item.place, item.asked_as)

    def _shelving(self, recipe: Recipe) -> Shelving:
        """With no cache to write to, the twins of a run still share their steps."""
        workspace, caches = self._workspace, self._workspace.caches
        shelving = Shelving(heeds_positions=recipe.heeds_positions)
        if not recipe.step_key or self._planner.traces(recipe):
            return shelving
        twin_folder = str(workspace.folders.scratch / "twins") if workspace.stand_in else ""
        writable = str(caches.writable.steps) if caches.writable else twin_folder
        named = [workspace.digests.current(workspace.places.portable(name))[0] for name in recipe.named_files]
        return shelving._replace(
            folders=list(dict.fromkeys(filter(None, [writable, *(str(cache.steps) for cache in caches.readable)]))),
            writable_folder=writable,
            has_remote=bool(caches.remote),
            compilers=digest(recipe.step_key, named),
            most_members=min(workspace.settings.most_members, recipe.limit),
            twin_folder=twin_folder,
        )

    def _step_options(self, unit: Unit, allowance: Allowance) -> StepOptions:
        workspace, settings, maps = self._workspace, self._workspace.settings, prefix_maps(self._workspace)
        is_heavy = self._planner.demand(unit).peak_bytes >= HUGE_PAGES_LEAST_PEAK_BYTES
        wants_huge_pages = allowance.is_directed and is_heavy and settings.huge_pages
        environ, huge_page_environ = self._preloads.variables(unit.recipe.kind.is_cuda, wants_huge_pages)
        return StepOptions(
            environ=environ,
            huge_page_environ=huge_page_environ,
            host_is_gcc=workspace.host.is_gcc,
            host_flags=[*maps, _RARE_COLLECTIONS] if workspace.host.is_gcc else maps,
            cut_flags=cut_flags(workspace.host.gcc),
            may_split_ptxas=not settings.stable,
            may_patch_object=not unit.recipe.against_cutting,
            fork_library=self._preloads.fork_library() if unit.is_forked else "",
            precompiles=allowance.is_crowded and self._gains_from_precompiling(unit),
            lists_system_headers=unit.recipe.lists_system_headers,
            traces=self._planner.traces(unit.recipe),
        )

    def _gains_from_precompiling(self, unit: Unit) -> bool:
        """Debug information would name the files that the header is put together from."""
        recipe = unit.recipe
        is_plain = self._workspace.host.is_gcc and not recipe.against_cutting and not recipe.records_folders
        return unit.is_forked and is_plain and len(unit.members) >= LEAST_PRECOMPILING_MEMBERS

    def prepare(self, unit: Unit, allowance: Allowance) -> Assignment:
        workspace, recipe, name = self._workspace, unit.recipe, _identity(unit)
        # A job on a lost node may still be writing, so no two attempts share a folder.
        number = next(_attempts.setdefault(name, itertools.count()))
        self._scratch[unit] = workspace.folders.scratch / f"{name[:12]}{number or ''}"
        self._scratch[unit].mkdir(parents=True, exist_ok=True)
        more = [] if recipe.kind.is_cuda or self._launcher else prefix_maps(workspace)
        way = _way(unit, workspace)
        return Assignment(
            command=[*recipe.command, *more],
            cwd=str(workspace.root),
            scratch=workspace.argument(self._scratch[unit]),
            way=way,
            sources=list(map(self._source, unit.members)),
            preamble=recipe.preamble,
            launcher=self._launcher,
            fallback=[*recipe.fallback, *more] if recipe.fallback and len(unit.members) == 1 else (),
            fallback_warning=recipe.fallback_warning,
            steps=StepOptions() if way is Way.WHOLE else self._step_options(unit, allowance),
            is_directed=allowance.is_directed,
            phase=recipe.phase,
            places=workspace.places.folders | ({"@root": str(workspace.root)} if workspace.maps_paths else {}),
            movable=workspace.places.movable_names,
            fleeting=workspace.places.fleeting,
            shelving=self._shelving(recipe),
            environ=None if workspace.environ is os.environ else dict(workspace.environ),
            stand_in=workspace.stand_in,
        )

    def collect_member(self, unit: Unit, position: int, attempt: Attempt) -> None:
        """The attempt is about this member of a forked unit alone."""
        self._keeper.keep(unit, attempt, self._scratch[unit], {position: attempt.members[0]})
        self._kept[unit].add(position)
        shutil.rmtree(os.path.dirname(member_object(str(self._scratch[unit]), position)), ignore_errors=True)

    def collect(self, unit: Unit, attempt: Attempt) -> None:
        scratch, failure_log = self._scratch.pop(unit), self._workspace.folders.failure_log(unit)
        kept = self._kept.pop(unit, set())
        try:
            if attempt.ending is Ending.COMPILED:
                members = {position: member for position, member in enumerate(attempt.members) if position not in kept}
                self._keeper.keep(unit, attempt, scratch, members)
                failure_log.unlink(missing_ok=True)
            elif attempt.log and not attempt.refusal:
                with contextlib.suppress(OSError):
                    write_atomic(failure_log, attempt.log)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def learn(self, unit: Unit, attempt: Attempt) -> None:
        pricing = self._planner.pricing
        if attempt.trace:
            return
        if unit.is_forked:
            for item, member in zip(unit.members, attempt.members, strict=False):
                unshared_seconds = member.work_seconds + pricing.of(item).fixed_seconds * PARSE_SHARE
                if not member.reused_steps:
                    pricing.learn(Unit((item,)), unshared_seconds, member.own_seconds, attempt.peak_bytes)
        elif attempt.ending is Ending.COMPILED:
            if attempt.measured and not any(member.reused_steps for member in attempt.members):
                pricing.learn(unit, attempt.work_seconds, attempt.own_seconds, attempt.peak_bytes)
        elif attempt.refusal:
            pricing.learn_cohorts((pick(unit, part) for part in attempt.refusal.parts), attempt.refusal.reason)
        elif attempt.ending in (Ending.KILLED, Ending.STOPPED, Ending.EXHAUSTED):
            pricing.learn_from_kill(unit, attempt.peak_bytes)

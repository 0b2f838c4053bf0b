"""What a worker is asked to do for a unit, and what is learned from how that went."""

import contextlib
import itertools
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from kernelkiln.base.files import digest, write_atomic, write_if_changed
from kernelkiln.base.quantities import MIB
from kernelkiln.cache.store import Store
from kernelkiln.compilers.arguments import LAUNCHERS
from kernelkiln.engine.keeping import Keeper
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.preloads import Preloads
from kernelkiln.engine.rivals import CacheRivals
from kernelkiln.engine.workspace import Workspace, check_path_for_nvcc
from kernelkiln.executors.interfaces import Allowance
from kernelkiln.model.assignment import (
    Assignment,
    Caching,
    Dividing,
    Source,
    StepOptions,
    Way,
    fork_library_note,
    member_object,
)
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.model.task import MANY_CORES
from kernelkiln.plan.costs import PARSE_SHARE, Cost, Weight
from kernelkiln.schedule.setbacks import pick
from kernelkiln.sharing.cuttable import cut_flags

# gcc collects no garbage below twice this many KiB. That leaves the object as it is, and cicc's peak is higher anyway.
_RARE_COLLECTIONS = "--param=ggc-min-heapsize=524288"
# Making a precompiled header takes about what three host compiles save by it.
LEAST_PRECOMPILING_MEMBERS = 5
# Compilers chase pointers through gigabytes of heap. Below this peak, huge pages do not pay.
HUGE_PAGES_LEAST_PEAK_BYTES = 512 * MIB
_attempts: dict[str, Iterator[int]] = {}


def _identity(unit: Unit) -> str:
    return digest(unit.recipe.cost_key, unit.recipe.arch, [(member.name, member.key) for member in unit.members])


def _module_name(item: Item, workspace: Workspace) -> tuple[str, str]:
    """What tells it from the other files of one program, and the root whose folder tells it from equal ones elsewhere.

    A list of architectures is no part of it, unless each architecture is a library of its own.
    """
    recipe, paths = item.recipe, workspace.paths
    if not workspace.stand_in:
        return digest(recipe.cost_key, item.name, item.key, workspace.maps_paths and recipe.arch), ""
    root, name = paths.within_outermost_root(item.source)
    return digest(name, recipe.relocatable_macros), "" if root in paths.relocatable else root


def _way(unit: Unit, workspace: Workspace) -> Way:
    if workspace.stand_in and not unit.recipe.kind.is_cuda:
        return Way.HOST
    if unit.recipe.runs_whole:
        return Way.WHOLE
    return Way.FUSED if unit.is_fused else Way.FORKED if unit.is_forked else Way.ALONE


class UnitCompiler:
    """The runner's way to a workspace's units."""

    def __init__(self, planner: Planner, keeper: Keeper, preloads: Preloads, say: Callable[[str], None]) -> None:
        self._say = say
        self._planner, self._workspace, self._keeper, self._preloads = planner, planner.workspace, keeper, preloads
        self._scratch: dict[Unit, Path] = {}
        self._announcing: dict[Unit, threading.Thread] = {}
        self._kept: dict[Unit, set[int]] = defaultdict(set)
        cache, settings = self._workspace.cache, self._workspace.settings
        # A stable unit is reused whole or not at all, and a trace needs a compile.
        locks = None if settings.stable or settings.time_trace else cache.locks
        self.rivals, self.remote = CacheRivals(planner, keeper, locks) if locks else None, cache.remote

    def cost(self, unit: Unit) -> Cost:
        return self._planner.pricing.of_unit(unit)

    def may_travel(self, unit: Unit) -> bool:
        """Only programs that we start ourselves can be sent, and a trace is read here."""
        recipe = unit.recipe
        is_nvccs_own = recipe.runs_whole and recipe.kind is not Kind.CXX_FILE and recipe.kind is not Kind.C_FILE
        if is_nvccs_own or self._launcher or self._planner.traces(recipe):
            self._say("files that nvcc or a launcher compiles as a whole, or that are traced, do not go to the farm")
            return False
        return self._preloads.farm_tools() is not None

    def shown(self, unit: Unit) -> tuple[str, ...]:
        return *self._launcher, *unit.recipe.command, *(member.source or member.name for member in unit.members)

    @property
    def _launcher(self) -> tuple[str, ...]:
        return () if self._workspace.settings.stable else self._workspace.settings.launcher

    def _source(self, item: Item) -> Source:
        path = item.argument
        if not item.source:
            write_if_changed(self._workspace.folders.generated_source(item), item.generated_file)
            path = self._workspace.argument(self._workspace.folders.generated_source(item))
        if item.recipe.kind.is_cuda:
            check_path_for_nvcc(path)
        name, root = _module_name(item, self._workspace) if item.recipe.kind.is_cuda else ("", "")
        return Source(item.source or item.name, path, item.text, name, item.place, root)

    def _caching(self, recipe: Recipe) -> Caching:
        """With no cache to write to, the twins of a run still share their steps. A trace needs every step to run."""
        workspace, is_traced = self._workspace, self._planner.traces(recipe)
        store = Store() if is_traced else workspace.cache.store
        twin_folder = str(workspace.folders.scratch / "twins") if workspace.stand_in and not is_traced else ""
        writable = store.writable or twin_folder
        # Such a launcher may not run the compiler here, and its own files are no inputs.
        has_cache_of_its_own = any(os.path.basename(word) in LAUNCHERS for word in self._launcher)
        return Caching(
            observer="" if has_cache_of_its_own else self._preloads.observer(),
            roots=workspace.paths.roots,
            relocatable=workspace.paths.relocatable,
            path_use=recipe.path_use,
            digests_folder=str(workspace.state.digests.shared),
            platform=recipe.step_platform,
            folders=list(dict.fromkeys(filter(None, [writable, *store.folders]))),
            writable_folder=writable,
            has_remote=bool(self.remote) and not is_traced,
            most_members=min(workspace.settings.most_members, recipe.limit),
            twin_folder=twin_folder,
            takes_pieces=workspace.settings.may_divide,
        )

    def _dividing(self, unit: Unit) -> Dividing:
        """A lazy object has no kernel to divide, and a trace is that of one cicc."""
        settings, recipe = self._workspace.settings, unit.recipe
        if not settings.may_divide or recipe.is_lazy or self._planner.traces(recipe):
            return Dividing()
        pieces = settings.pieces or (self._planner.stable_pieces(unit) if settings.stable else 0)
        return Dividing(pieces, recipe.against_dividing)

    def _pieces_would_share_parse(self, unit: Unit) -> bool:
        """Forking is tried first with each toolkit. A small machine is spared that in a file's first build."""
        has_long_parse = self._planner.includes.survey(unit.members[0]).weight is not Weight.LIGHT
        return has_long_parse and (self._planner.capacity.cores >= MANY_CORES or self.cost(unit).measured)

    def _step_options(self, unit: Unit, allowance: Allowance) -> StepOptions:
        workspace, settings, maps = self._workspace, self._workspace.settings, self._workspace.prefix_maps
        is_heavy = self._planner.demand(unit).peak_bytes >= HUGE_PAGES_LEAST_PEAK_BYTES
        wants_huge_pages = allowance.is_directed and is_heavy and settings.huge_pages
        environ, huge_page_environ = self._preloads.variables(unit.recipe.kind.is_cuda, wants_huge_pages)
        dividing = self._dividing(unit)
        may_fork = bool(unit.members[1:]) or (dividing.pieces > 1 and not dividing.against)
        # A front end forks only on this machine. A fused unit's also does so to list each member's kernels.
        may_fork &= unit.is_fused or not allowance.travels
        if not may_fork and not allowance.travels and dividing == Dividing(0) and self._pieces_would_share_parse(unit):
            note = Path(fork_library_note(str(self._scratch[unit])))
            self._announcing[unit] = self._preloads.announce_fork_library(note)
        return StepOptions(
            environ=environ,
            huge_page_environ=huge_page_environ,
            host_is_gcc=workspace.host.is_gcc,
            host_flags=[*maps, _RARE_COLLECTIONS] if workspace.host.is_gcc else maps,
            cut_flags=cut_flags(workspace.host.gcc),
            may_split_ptxas=not settings.stable,
            may_patch_object=unit.recipe.may_patch_object,
            is_relocatable=unit.recipe.relocatable_macros is not None,
            fork_library=self._preloads.fork_library() if may_fork else "",
            precompiles=allowance.is_crowded and not allowance.travels and self._gains_from_precompiling(unit),
            traces=self._planner.traces(unit.recipe),
            laziness=workspace.laziness if unit.recipe.is_lazy else None,
            dividing=dividing,
        )

    def _gains_from_precompiling(self, unit: Unit) -> bool:
        """Debug information would name the files that the header is put together from."""
        recipe = unit.recipe
        is_plain = self._workspace.host.is_gcc and not recipe.against_cutting and not recipe.path_use.records_folders
        return unit.is_forked and is_plain and len(unit.members) >= LEAST_PRECOMPILING_MEMBERS

    def prepare(self, unit: Unit, allowance: Allowance) -> Assignment:
        workspace, recipe, name = self._workspace, unit.recipe, _identity(unit)
        # A job on a lost node may still be writing, so no two attempts share a folder.
        number = next(_attempts.setdefault(name, itertools.count()))
        self._scratch[unit] = workspace.folders.scratch / f"{name[:12]}{number or ''}"
        self._scratch[unit].mkdir(parents=True, exist_ok=True)
        more = [] if recipe.kind.is_cuda or self._launcher else workspace.prefix_maps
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
            depfile_flag=recipe.depfile_flag,
            caching=self._caching(recipe),
            environ=None if workspace.environ is os.environ else dict(workspace.environ),
            stand_in=workspace.stand_in,
            farm=self._preloads.farm_tools() if allowance.travels else None,
        )

    def collect_member(self, unit: Unit, position: int, attempt: Attempt) -> None:
        """The attempt is about this member of a forked unit alone."""
        self._keeper.keep(unit, attempt, self._scratch[unit], {position: attempt.members[0]})
        self._kept[unit].add(position)
        shutil.rmtree(os.path.dirname(member_object(str(self._scratch[unit]), position)), ignore_errors=True)

    def collect(self, unit: Unit, attempt: Attempt) -> None:
        scratch, failure_log = self._scratch.pop(unit), self._workspace.folders.failure_log(unit)
        kept = self._kept.pop(unit, set())
        if announcing := self._announcing.pop(unit, None):
            announcing.join()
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
                # A piece needs less than the whole would.
                least_bytes = self._planner.demand(unit).peak_bytes if attempt.pieces > 1 else 0
                pricing.learn(unit, attempt.work_seconds, attempt.own_seconds, max(attempt.peak_bytes, least_bytes))
        elif attempt.refusal:
            pricing.learn_cohorts((pick(unit, part) for part in attempt.refusal.parts), attempt.refusal.reason)
        elif attempt.ending in (Ending.KILLED, Ending.STOPPED, Ending.EXHAUSTED):
            pricing.learn_from_kill(unit, attempt.peak_bytes)

"""Filling a build's journal from its events and its objects."""

import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import stamp
from kernelkiln.base.secrets import Secrets, shown_command
from kernelkiln.cache.statistics import Counts, Statistics
from kernelkiln.compilers.contents import read_contents
from kernelkiln.engine.build import Build
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.reasons import DAMAGED
from kernelkiln.model.contents import Contents, Kernel
from kernelkiln.model.items import Item, Kind
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.model.plan import CHANGES_MEANING, Ready, Reason
from kernelkiln.model.task import Load
from kernelkiln.schedule.events import Ended, Event, Started, Tick
from kernelkiln.state.caches import cache_of
from kernelkiln.state.journal import (
    EntryPoint,
    FarmEntry,
    FileEntry,
    JobEntry,
    Journal,
    KernelChange,
    Moment,
    Outcome,
    read_journal,
)
from kernelkiln.state.receipts import read_log
from kernelkiln.toolkits.binary import without_file_ids

MAX_SAMPLES = 4000


def kernel_changes(name: str, before: Contents, after: Contents) -> Iterator[KernelChange]:
    """Only architectures that both have are compared."""
    old, new = ({(without_file_ids(k.name), k.arch): k for k in contents.kernels} for contents in (before, after))
    archs = {arch for _, arch in old} & {arch for _, arch in new}

    def figures(kernel: Kernel | None) -> object:
        return kernel and (kernel.registers, kernel.spill_bytes, kernel.code_bytes)

    for key in new | old:
        if key[1] in archs and figures(old.get(key)) != figures(new.get(key)):
            yield KernelChange(name, old.get(key), new.get(key))


def _why_split(event: Ended) -> Reason:
    if refusal := event.attempt.refusal:
        return Reason(CHANGES_MEANING, f"{CHANGES_MEANING}: {refusal.reason}")
    if event.attempt.ending in (Ending.ERROR, Ending.CRASHED):
        return Reason("it did not compile together with the others")
    return Reason(
        "the compile that it shared was stopped and split", f"the compile that it shared was stopped: {event.next_step}"
    )


def _plain_seconds(job: JobEntry, attempt: Attempt) -> float:
    """What the steps took, and again for each further member what was done once for all."""
    seconds = min(attempt.work_seconds, attempt.compiler_seconds)
    if job.is_forked:
        shared_seconds = sum(step.seconds for step in attempt.steps if step.load == Load.SHARED_START)
    else:
        shared_seconds = min(job.fixed_seconds, max(seconds - attempt.own_seconds, 0))
    return seconds + min(shared_seconds, seconds) * (len(job.members) - 1)


class Recorder:
    """It listens to an engine. Kernels are compared with those in the last build's journal, which is at `path`."""

    def __init__(self, engine: Engine, path: Path, name: str, entry_point: EntryPoint, command: Sequence[str]) -> None:
        budget, self._engine, self._path, self._began = engine.budget, engine, path, time.monotonic()
        self.journal = Journal(2, name, "", [], budget.capacity.cores, budget.memory_bytes, entry_point=entry_point)
        self.journal.command = shown_command(command)
        self.secrets = Secrets(os.environ)
        self.journal.started = time.strftime("%Y-%m-%d %H:%M:%S")
        self.journal.variables, self.journal.usable_cores = dict(engine.settings.given), engine.machine.cores()[0]
        self._running: dict[int, JobEntry] = {}
        self._measured_jobs: set[int] = set()
        self._why_split: dict[str, Reason] = {}
        self._gap_seconds = 0.0
        # The pool's clock starts with its first job.
        self._pool_began: float | None = None

    def _time(self, pool_seconds: float) -> float:
        if self._pool_began is None:
            self._pool_began = max(time.monotonic() - self._began - pool_seconds, 0)
        return round(self._pool_began + pool_seconds, 3)

    def _job_started(self, event: Started) -> None:
        unit, began = event.unit, self._time(event.time)
        predicted = event.demand.seconds, event.demand.peak_bytes, event.fixed_seconds
        self._running[event.job] = JobEntry(
            str(unit), unit.recipe.group, unit.recipe.arch, unit.names, began, *predicted
        )
        job = self._running[event.job]
        job.is_forked, job.reduced_optimisation = unit.is_forked, unit.recipe.reduced_optimisation
        job.forced_includes = list(unit.recipe.forced_includes)
        if event.is_measured:
            self._measured_jobs.add(event.job)

    def _job_ended(self, event: Ended) -> None:
        job, attempt = self._running.pop(event.job), event.attempt
        job.ended, job.ending, job.next_step = self._time(event.time), attempt.ending.value, event.next_step
        job.peak_bytes, job.cpu_seconds, job.host = attempt.peak_bytes, attempt.cpu_seconds, attempt.host
        start = max(job.ended - attempt.seconds, job.began)
        job.actions = [
            s._replace(began=round(start + s.began, 3), ended=round(start + s.ended, 3)) for s in attempt.steps
        ]
        job.trace, job.pieces, job.why_whole = attempt.trace, attempt.pieces, attempt.why_whole
        # Only an earlier compile of these very files tells what their cached steps would have taken.
        has_reused = any(member.reused_steps for member in attempt.members)
        earlier_seconds = job.predicted_seconds if has_reused and event.job in self._measured_jobs else 0
        job.plain_seconds = round(max(_plain_seconds(job, attempt), earlier_seconds), 2)
        if event.unit.recipe.kind is Kind.COMMAND:
            job.members = [member.source for member in event.unit.members]
        if event.unit.is_fused and event.next_step:
            self._why_split |= dict.fromkeys(job.nodes, _why_split(event))
        self.journal.jobs.append(job)

    def _ticked(self, tick: Tick) -> None:
        journal, now = self.journal, self._time(tick.time)
        if not journal.moments or now - journal.moments[-1].time >= self._gap_seconds:
            journal.moments.append(
                Moment(now, tick.used_bytes, tick.limit_bytes, tick.running, tick.waiting_for_memory)
            )
            if len(journal.moments) > MAX_SAMPLES:
                journal.moments, self._gap_seconds = journal.moments[::2], 2 * now / MAX_SAMPLES

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self._job_started(event)
        elif isinstance(event, Ended):
            self._job_ended(event)
        elif isinstance(event, Tick):
            self._ticked(event)

    @functools.cached_property
    def _last_files(self) -> list[FileEntry]:
        with contextlib.suppress(KilnError, OSError):
            last = read_journal(self._path)
            return [entry for entry in (*last.earlier, *last.files) if entry.output and entry.contents.sizes]
        return []

    @functools.cached_property
    def _known_contents(self) -> dict[str, Contents]:
        return {entry.sha256: entry.contents for entry in self._last_files}

    def contents_of(self, ready: Ready) -> Contents:
        stored, known = ready.stored, self._known_contents
        if stored.receipt.sha256 not in known:
            known[stored.receipt.sha256] = read_contents(stored.object, read_log(stored), stored.receipt.arch)
        return known[stored.receipt.sha256]

    def describe(self, entry: FileEntry, ready: Ready, output: str) -> None:
        receipt, entry.contents = ready.stored.receipt, self.contents_of(ready)
        entry.output = output or str(ready.stored.object)
        entry.sha256, entry.seconds = receipt.sha256, receipt.seconds

    def note(self, build: Build, item: Item, name: str, output: str = "") -> FileEntry:
        """An item whose compile has ended, if it needed one. `output` is where its object goes, if not where it is."""
        entry = FileEntry(name, item.recipe.arch, Outcome.FAILED, item.node, why=build.plan.reasons.get(item.order))
        self.journal.files.append(entry)
        for ready in build.objects([item.order]) or ():
            self.describe(entry, ready, output)
            if build.has_kept(item.order):
                entry.outcome = Outcome.CURRENT
            elif item.order in build.restored:
                entry.outcome, entry.why = Outcome.CACHED, None
            else:
                entry.outcome, entry.why = Outcome.COMPILED, entry.why or DAMAGED
                entry.not_cached = Reason(why) if (why := build.uncached.get(item.order)) else None
                if item.recipe.kind.is_cuda and not ready.stored.receipt.unit:
                    had_company = item.order in build.plan.fusable
                    entry.not_fused = self._why_split.get(item.node) or build.planner.why_alone(item, had_company)
        return entry

    def _compare(self) -> None:
        """An installer builds in a new folder each time, so a file's name may have to do."""
        by_name = defaultdict(list)
        for entry in self._last_files:
            by_name[entry.name].append(entry)
        for entry in self.journal.files:
            alike = by_name[entry.name]
            alike = [other for other in alike if other.output == entry.output] or alike
            if len(alike) == 1 and entry.output and entry.contents is not alike[0].contents:
                self.journal.changes += kernel_changes(entry.name, alike[0].contents, entry.contents)

    def _hide_secrets(self) -> None:
        """Reasons quote flags and compilers."""
        journal, hide = self.journal, functools.cache(self.secrets.hide)
        journal.variables = {name: (hide(text), origin) for name, (text, origin) in journal.variables.items()}
        for entry in journal.files:
            reasons = (entry.why, entry.not_fused, entry.not_cached)
            entry.why, entry.not_fused, entry.not_cached = (each and Reason(*map(hide, each)) for each in reasons)
        for job in journal.jobs:
            job.next_step, job.why_whole = hide(job.next_step), hide(job.why_whole)

    def _count_hits(self) -> None:
        settings, files = self._engine.settings, self.journal.files
        compiled = [entry for entry in files if entry.outcome in (Outcome.COMPILED, Outcome.OWN_PROCESS)]
        hits = sum(entry.outcome is Outcome.CACHED for entry in files)
        uncacheable = sum(bool(entry.not_cached) for entry in compiled)
        if settings.cache and not settings.cache_readonly and (hits or compiled):
            remote_hits = min(cache_of(settings).remote_counts()[0], hits)
            Statistics(settings.cache).add(Counts(hits, remote_hits, len(compiled) - uncacheable, uncacheable))

    def finish(self) -> Journal:
        self._hide_secrets()
        self._count_hits()
        journal = self.journal
        journal.seconds = round(time.monotonic() - self._began, 2)
        if farm := self._engine.farm:
            journal.farm = FarmEntry(str(farm.endpoint), self._engine.budget.capacity.slots, *farm.traffic_bytes)
        if journal.files:
            self._compare()
        outputs = {entry.output for entry in journal.files}
        journal.earlier = [entry for entry in self._last_files if entry.output not in outputs and stamp(entry.output)]
        return journal

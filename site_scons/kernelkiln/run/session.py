"""One run from its start to its closing line."""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kernelkiln.base.conditions import never
from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.files import digest
from kernelkiln.compilers.clangd import COMPILE_COMMANDS
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.recording import Recorder
from kernelkiln.frontends.commands.command import is_plain_path
from kernelkiln.frontends.commands.editor import NothingRecorded, write_database
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.frontends.commands.narrowing import Narrowing
from kernelkiln.frontends.commands.record import run_folder, write_record
from kernelkiln.model.items import HOST
from kernelkiln.native import temporary_folder
from kernelkiln.report.architectures import lacking_gpu_lines
from kernelkiln.report.console import Console
from kernelkiln.report.farm import farm_json, farm_line
from kernelkiln.report.kernels import change_lines, changes_json, kernels_of, past_the_limit
from kernelkiln.report.progress import Progress, budget_line
from kernelkiln.report.reasons import reason_lines, reasons_json
from kernelkiln.report.savings import Savings, savings_of
from kernelkiln.run import closing, intercept
from kernelkiln.run.backdated_files import BackdatedFiles
from kernelkiln.run.dev_profile import DevProfile
from kernelkiln.run.intercept import Programs
from kernelkiln.run.interrupt import interrupt, runs_other_steps
from kernelkiln.run.own_gpus import OwnGpus
from kernelkiln.run.processes import BuildProcesses
from kernelkiln.run.service.account import Account
from kernelkiln.run.service.endings import Endings
from kernelkiln.run.service.in_place import InPlace
from kernelkiln.run.service.service import Service
from kernelkiln.run.service.serving import Serving
from kernelkiln.run.service.turns import Turns
from kernelkiln.run.speculation.speculation import Speculation
from kernelkiln.run.verdict import Verdict
from kernelkiln.schedule.events import Cause, Event, Failed, Noted, Restored
from kernelkiln.settings import Settings
from kernelkiln.state.caches import cache_of, remove_temporary_caches
from kernelkiln.state.folders import Folders
from kernelkiln.state.journal import EntryPoint, Journal, Outcome, save_journal
from kernelkiln.toolkits.toolkit import Toolkit

if TYPE_CHECKING:
    from kernelkiln.frontends.usage import UsedKernels

POLL_SECONDS = 0.2
# A build that cannot end is interrupted when nothing has been compiled or asked for in this time.
QUIET_SECONDS = 1.0
# Its other steps get this long. One may be waiting for a compiler, too.
OTHER_STEPS_SECONDS = 10.0


@dataclass(frozen=True)
class Start:
    """How a run was started: by `command`, if it has a front, and with what `arch=`, `cuda=` and `usage=` chose.

    For `--json`, the result goes to the descriptor `data`.
    """

    command: Sequence[str] = ()
    narrowing: Narrowing | None = None
    toolkit_home: Path | None = None
    data: int | None = None
    used: "UsedKernels | None" = None


def _make_work_folder(parent: Path) -> Path:
    """A folder whose file `alive` is locked while its run lives. Those of runs that were killed outright go."""
    for alive in parent.glob("work-*/alive"):
        with contextlib.suppress(OSError), alive.open() as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            shutil.rmtree(alive.parent)
    return Path(tempfile.mkdtemp(prefix="work-", dir=parent))


class Session:
    """Compilers that have its `variables` wait for it to `serve`. Only the user can enter `private`.

    The build is `top_pid` and all below it. No thread starts before `serve`, so a process may fork in between.
    """

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        cwd: Path,
        console: Console,
        programs: Programs,
        top_pid: int,
        start: Start,
        private: Path | None = None,
    ) -> None:
        self._settings, self._console, self._programs, self._top_pid = settings, console, programs, top_pid
        self._folder, self._was_interrupted = run_folder(settings, cwd), False
        self._was_work_put_off = self._has_interrupted = False
        # What the run ends with, if it gets no further.
        self.verdict: Verdict | None = None
        own_environ, processes = intercept.without_interception(environ), BuildProcesses(top_pid)
        self._engine = self._local_engine = Engine(settings, own_environ, True, other_build=processes)
        if self._engine.budget.cluster:
            local = replace(settings, executor="local")
            self._local_engine = Engine(local, own_environ, True, other_build=processes)
        self.private = private or Path(tempfile.mkdtemp(prefix="kernelkiln-", dir=temporary_folder()))
        self.work = self._work_folder()
        cores = min(self._local_engine.budget.capacity.cores, self._engine.machine.cores()[0])
        self._listener = intercept.listen(self.private, cores, programs.kills)
        self.variables = intercept.intercepting(environ, programs.intercept, self.private)
        self.variables |= intercept.without_pytorchs_launcher(environ)
        lazy = digest(settings.lazy, settings.most_members == 1, sorted(start.used or ())) if settings.lazy else ""
        self.backdated = BackdatedFiles(
            self._folder, str(start.narrowing or ""), lazy, settings.profile == "dev", top_pid
        )
        self._start, self._own_gpus = start, OwnGpus(start.narrowing, self.backdated)
        self._dev_profile = DevProfile(settings.profile == "dev", self.backdated)
        self.variables |= self.backdated.variables(environ, is_before_installers=bool(start.command))
        self.backdated.open(may_restore=private is None)
        budget, self._speculation = (
            self._engine.budget,
            Speculation(self._engine, self.work, self._folder, self._foresee),
        )
        self._progress = Progress(
            console, budget, settings.verbose, "file", lambda: self._speculation.has_read_graph, budget_line(budget)
        )
        self._environ, self._journal_file = own_environ, Folders(self._folder).journal
        entry_point = EntryPoint.RUN if start.command else EntryPoint.INSIDE
        self._account = Account(Recorder(self._engine, self._journal_file, cwd.name, entry_point, start.command), cwd)
        self._engine.listeners += [self._show, self._account.recorder]
        if self._local_engine is not self._engine:
            self._local_engine.listeners.append(lambda event: self._show(event) if isinstance(event, Noted) else None)
        self._cwd, self._seconds_before_fork = cwd, time.process_time()

    def _foresee(self, invocation: Invocation, environ: Mapping[str, str]) -> Invocation:
        return self._own_gpus.foreseen(self._dev_profile.foreseen(invocation, environ), environ)

    def _work_folder(self) -> Path:
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            if is_plain_path(str(self._folder)):
                return _make_work_folder(self._folder)
        return _make_work_folder(self.private)

    def _show(self, event: Event) -> None:
        """The service passes on failures and cache hits, when a compiler asks for those files."""
        self._was_work_put_off |= isinstance(event, Failed) and event.cause is Cause.DEADLINE
        if not isinstance(event, Failed | Restored):
            self._progress(event)

    def serve(
        self, line: int | None = None, is_over: Callable[[], bool] = never, is_whole_build: bool = True
    ) -> Verdict:
        """Serve until the build `is_over`, or the descriptor `line` can be read.

        A zero byte on the line says that the build ended by itself. Unless that `is_whole_build`, the caller closes
        `backdated`.
        """
        try:
            with (self.work / "starting").open("w") as alive:
                with contextlib.suppress(OSError):
                    fcntl.flock(alive, fcntl.LOCK_EX)
                    os.rename(alive.name, self.work / "alive")
                try:
                    service = asyncio.run(self._serve(line, is_over))
                finally:
                    if is_whole_build:
                        self.backdated.close()
            self.verdict = self._verdict(service, has_failed=bool(self._settings.shard))
            started = {node for job in self._account.recorder.journal.jobs for node in job.nodes}
            unneeded = self._speculation.never_needed(started)
            self._account.note_in_vain(unneeded)
            journal = self._save(service)
        finally:
            self._listener.close()
            remove_temporary_caches()
            for folder in (self.work, self.private):
                shutil.rmtree(folder, ignore_errors=True)
        own_processes = (file for file in journal.files if file.outcome is Outcome.OWN_PROCESS)
        excess = past_the_limit(kernels_of(own_processes), self._settings.max_spills)
        errors = [excess, *self._errors_of_shard(service)]
        self.verdict = self._verdict(service, has_failed=any(errors))
        # From inside a build, this process has done other work too.
        savings = savings_of(journal, (self._seconds_before_fork + time.process_time()) * bool(self._start.command))
        finished = sum(bool(batch.build.objects([position])) for batch, position in unneeded)
        self._say_closing_lines(service, journal, savings, finished)
        for error in filter(None, errors):
            self._console.error(error)
        if self._start.data is not None:
            self._print_json(self._start.data, journal, service, savings)
        return self.verdict

    def _errors_of_shard(self, service: Service) -> Iterator[str]:
        if self._settings.shard and not self._was_interrupted:
            yield cache_of(self._settings).why_share_is_lost
        if self._settings.shard and self._has_interrupted:
            for source, failure in service.serving.failures_ahead():
                yield f"{source} did not compile:\n{failure.log.rstrip() or failure.cause.value}"

    def _verdict(self, service: Service, has_failed: bool) -> Verdict:
        """The status of a command that the run has interrupted says nothing."""
        tally, verification = service.tally, service.serving.verification
        has_failed = has_failed or bool(verification and verification.result.differences)
        is_out_of_time = tally.too_late or (self._has_interrupted and self._was_work_put_off)
        if has_failed:
            return Verdict.FAILED if self._has_interrupted else Verdict.CHECK_FAILED
        if is_out_of_time and not self._was_interrupted:
            return Verdict.OUT_OF_TIME
        return Verdict.SHARE_DONE if self._has_interrupted else Verdict.AS_THE_COMMAND

    def _is_stuck(self, service: Service, quiet_seconds: float) -> bool:
        if quiet_seconds < QUIET_SECONDS or not service.held.are_stuck:
            return False
        return quiet_seconds > OTHER_STEPS_SECONDS or not runs_other_steps(self._top_pid, service.held.pids)

    async def _interrupt(self, service: Service) -> None:
        why = "the deadline is too near" if service.tally.too_late else "this shard has compiled its share"
        self._console.say(f"{why}; interrupting the command, as Ctrl-C would")
        self._has_interrupted = service.is_interrupting = True
        self.verdict = Verdict.FAILED
        await asyncio.to_thread(interrupt, self._top_pid, lambda: service.held.pids)

    async def _wait_for_end(self, line: int | None, is_over: Callable[[], bool], service: Service) -> None:
        loop, is_readable, busy_at = asyncio.get_running_loop(), asyncio.Event(), time.monotonic()
        if line is not None:
            loop.add_reader(line, is_readable.set)
        while not is_readable.is_set() and not is_over():
            if fault := self._engine.fault or self._local_engine.fault:
                raise fault
            self._speculation.drop_ended_tools()
            if service.serving.other_shards:
                service.serving.other_shards.tell()
            if not (self._engine.is_idle and self._local_engine.is_idle):
                busy_at = time.monotonic()
            quiet_seconds = time.monotonic() - max(busy_at, service.answered_at, service.held.last_came_at)
            if not self._has_interrupted and self._is_stuck(service, quiet_seconds):
                await self._interrupt(service)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(is_readable.wait(), POLL_SECONDS)
        if line is not None and is_readable.is_set():
            loop.remove_reader(line)
            self._was_interrupted = os.read(line, 1) != b"\0" and not self._has_interrupted
        intercept.unsaid_file(self.private).unlink(missing_ok=True)

    async def _serve(self, line: int | None, is_over: Callable[[], bool]) -> Service:
        engines, endings = dict.fromkeys([self._engine, self._local_engine]), Endings(asyncio.get_running_loop())
        for engine in engines:
            engine.listeners.append(endings)
        turns = Turns(self._local_engine, endings, self._programs.kills)
        in_place = InPlace(self._local_engine, turns, str(self._programs.observe), self.private, self._account)
        serving = Serving(
            self._engine, self._speculation, in_place, endings, self.work, self._top_pid, self._account, self._progress
        )
        serving.uploads_first = line is None
        if self._settings.lazy:
            from kernelkiln.run.lazy.objects import LazyObjects

            used, folders = self._start.used, (self.work, self.private)
            serving.lazy = LazyObjects(self._local_engine, endings, self.backdated, used, self._environ, *folders)
        service = Service(self._engine, serving, turns, self._own_gpus, self._dev_profile, self._progress)
        accepting = asyncio.create_task(service.accept(self._listener))
        try:
            await self._wait_for_end(line, is_over, service)
        finally:
            accepting.cancel()
            turns.is_closing = True
            for engine in engines:
                engine.close()
            await service.hang_up()
        return service

    @property
    def _toolkits(self) -> set[Toolkit]:
        planners = self._speculation.workspaces.planners.values()
        return {planner.workspace.toolkit for planner in planners if planner.workspace.toolkit.nvcc}

    def _save(self, service: Service) -> Journal:
        for batch in self._speculation.batches:
            batch.build.save_costs()
        journal = self._account.recorder.finish()
        journal.cuda = ", ".join(sorted({toolkit.nvcc_version for toolkit in self._toolkits}))
        journal.targets = sorted({arch for file in journal.files for arch in file.arch.split("+")} - {HOST})
        if journal.jobs or journal.files:
            save_journal(journal, self._journal_file, self._settings.tools, self._account.folders)
        with contextlib.suppress(OSError):
            if service.record.compiles:
                write_record(service.record, self._folder)
            service.for_editors.save(self._folder, self._speculation.listed, self._account.recorder.secrets)
        self._speculation.workspaces.state.digests.save()
        self._engine.close_cache(self._settings)
        if service.serving.other_shards:
            service.serving.other_shards.leave()
        return journal

    def _say_closing_lines(self, service: Service, journal: Journal, savings: Savings, unneeded: int) -> None:
        settings, progress, tally = self._settings, self._progress, service.tally
        lines = [
            *(service.serving.verification.lines() if service.serving.verification else ()),
            *reason_lines(journal.files, settings.verbose),
            *change_lines(journal.changes, settings.verbose),
            *self._own_gpus.lines(),
            *self._dev_profile.lines(),
            *(service.serving.lazy.lines() if service.serving.lazy else closing.lazy_lines(self.backdated)),
            *(() if self._start.narrowing or self._was_interrupted else lacking_gpu_lines(journal, self._environ)),
            *closing.cache_lines(settings, bool(progress.restored) and self._speculation.workspaces.ignores_trees),
            *filter(None, [farm_line(journal)]),
            *closing.unfinished_lines(tally, bool(progress.compiled)),
            *closing.toolkit_lines(self._toolkits, self._start.toolkit_home),
            *savings.waste_lines(),
            *self._update_compile_commands(),
            *self._account.advice,
        ]
        has_compiled = bool(progress.total or progress.restored or tally.delivered or tally.for_gpus)
        if not tally.for_gpus and (has_compiled or not lines):
            lines += closing.no_compile_lines(tally, self._environ, settings.verbose)
        for line in lines:
            self._console.say(line)
        if has_compiled:
            progress.finish(
                self._was_interrupted, closing.more_about_the_compiled(progress, tally, unneeded), savings.clause
            )

    def _update_compile_commands(self) -> list[str]:
        """What went wrong, if anything did."""
        try:
            if self._settings.compile_commands:
                write_database(self._folder, self._cwd / COMPILE_COMMANDS, self._settings.tools)
        except NothingRecorded:
            pass
        except (KilnError, OSError) as error:
            return [f"{COMPILE_COMMANDS} was not written: {explain(error)}"]
        return []

    def _print_json(self, descriptor: int, journal: Journal, service: Service, savings: Savings) -> None:
        outcomes = Counter(file.outcome.value for file in journal.files)
        data = {"seconds": journal.seconds, "outcomes": outcomes, **reasons_json(journal.files)}
        data |= {"kernel_changes": changes_json(journal.changes), "advice": list(self._account.advice)}
        data |= {"narrowed": self._own_gpus.narrowed_files, "kept_their_targets": self._own_gpus.kept_their_own}
        data |= {"saved_cpu_seconds": savings.saved_seconds, "wasted_cpu_seconds": savings.wasted_seconds}
        data |= {"never_needed": savings.unneeded}
        data |= {"farm": farm_json(journal)} if journal.farm else {}
        data |= {"lazy": service.serving.lazy.as_json()} if service.serving.lazy else {}
        with contextlib.suppress(OSError), open(descriptor, "w") as stream:
            stream.write(json.dumps(data) + "\n")

"""What all the libraries and objects of one `scons` run share: the engine, the locks, and SCons' own jobs."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import SCons.Script
import SCons.Script.Main

from kernelkiln.base.collector import lasting_objects
from kernelkiln.base.errors import KilnError
from kernelkiln.engine.build import Build
from kernelkiln.engine.engine import POOL_VARIABLES, Engine
from kernelkiln.engine.recording import Recorder
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item
from kernelkiln.model.plan import Plan
from kernelkiln.report.console import Console
from kernelkiln.report.failures import describe_error, situation_of
from kernelkiln.report.farm import farm_line
from kernelkiln.report.kernels import change_lines
from kernelkiln.report.plan import work_lines
from kernelkiln.report.progress import Progress
from kernelkiln.report.reasons import reason_lines
from kernelkiln.schedule.limits import Machine
from kernelkiln.scons.interrupts import Interrupts
from kernelkiln.scons.nodes import is_ours
from kernelkiln.settings import COMMAND_LINE, Settings, read_settings
from kernelkiln.state.folders import Folders
from kernelkiln.state.journal import EntryPoint, save_journal
from kernelkiln.state.lock import lock_folder
from kernelkiln.state.outputs import Outputs
from kernelkiln.state.receipts import update_index
from kernelkiln.toolkits.choice import Compilers


def option(name: str) -> Any:
    """None where SCons runs as a library, without its command line."""
    try:
        return SCons.Script.GetOption(name)
    except AttributeError:
        return None


def _with_scons_jobs(settings: Settings) -> Settings:
    """`-j N`, or else `SetOption("num_jobs")`, beats every variable but a lower `jobs=` on the command line."""
    given = vars(SCons.Script.Main.OptionsParser.values)
    jobs, origin = given.get("num_jobs"), "-j"
    if jobs is None:
        jobs, origin = given.get("__SConscript_settings__", {}).get("num_jobs"), "SetOption"
    if not jobs or getattr(jobs, "auto", False):
        return settings
    if settings.origin("jobs") == COMMAND_LINE and (settings.jobs or jobs) < jobs:
        return settings
    return replace(settings, jobs=int(jobs), given={**settings.given, "jobs": (str(jobs), origin)})


class Process:
    """One `scons` run."""

    def __init__(self) -> None:
        self.console = Console(quiet=bool(option("silent")))
        self.dry_run = bool(option("no_exec") or option("question"))
        self.cleaning = bool(option("clean"))
        self.declared: dict[Path, set[Path]] = {}
        self._slots: dict[Path, list[str]] = {}
        self._outputs: dict[Path, Outputs] = {}
        self._locks: dict[Path, object] = {}
        self._pool_settings: Settings | None = None
        self._engine: Engine | None = None
        self._making_engine = threading.Lock()
        self._recorder: Recorder | None = None
        self._builds: list[Build] = []
        self._last_builds: dict[Callable[[Item], str], Build] = {}
        self._started: list[Workspace] = []
        self._interrupts = Interrupts()
        self._said: set[str] = set()
        self._idle_lines: list[str] = []
        self._share_jobs()
        atexit.register(self._close)

    def settings(
        self, table: object, root: Path, variant: Path, own_variables: Sequence[str], defaults: Mapping[str, object]
    ) -> Settings:
        arguments = {name: value for name, value in SCons.Script.ARGUMENTS.items() if name not in own_variables}
        settings = read_settings(arguments, os.environ, table, root, defaults, variant)
        first = self._pool_settings = self._pool_settings or settings
        for name in POOL_VARIABLES:
            if name in settings.given and getattr(settings, name) != getattr(first, name):
                text, origin = settings.given[name]
                self.say_once(f"{name}={text} (from {origin}) is not used: all libraries share the first one's setting")
        # As SCons' default, this gives way to `-j` and to the user's SetOption.
        if defaults_of_scons := vars(SCons.Script.Main.OptionsParser.values).get("__defaults__"):
            cores = Machine().cores()[0]
            defaults_of_scons.num_jobs = max(first.jobs or cores, 1) if first.origin("jobs") == COMMAND_LINE else cores
        return settings

    def say_once(self, *lines: str) -> None:
        for line in lines:
            if line not in self._said:
                self._said.add(line)
                self.console.say(line)

    def plan_aloud(
        self, make_plan: Callable[[], Plan], opening: Sequence[str], notes: Sequence[str], settings: Settings, noun: str
    ) -> Plan:
        """The `opening` lines lead a plan with work, or a failure to plan. One without work is left for the end.

        The `notes` are about settings that have no effect, so they are always said.
        """
        try:
            with lasting_objects():
                plan = make_plan()
        except (KilnError, OSError):
            self.say_once(*opening, *notes)
            raise
        lines = work_lines(plan, settings.verbose, noun)
        if plan.has_work or settings.verbose or settings.shard or self.dry_run:
            self.say_once(*opening, *notes)
            for line in lines:
                self.console.say(line)
        else:
            self.say_once(*notes)
            self._idle_lines.append(lines[0] + f" (profile={settings.profile})" * (settings.profile != "release"))
        return plan

    def slot(self, build: Path, library: str) -> str:
        """The first library in a build folder has no slot, and so the plain names."""
        names = self._slots.setdefault(build.resolve(), [])
        if library in names:
            raise KilnError(f"two libraries named {library} would be built in {build}; give one another build=")
        names.append(library)
        return library if len(names) > 1 else ""

    def open(self, folders: Folders, *product_folders: Path) -> Outputs:
        """Take the build folder for this process, and clear what a killed build left in it."""
        build = folders.build.resolve()
        if not self.dry_run and not (self.cleaning and not Folders(build).state.is_dir()):
            if build not in self._locks and not (self.cleaning and not folders.is_ours):
                folders.make()
                self._locks[build] = lock_folder(Folders(build).internal, self.console.say)
            if build in self._locks:
                folders.clear_leftovers(*product_folders)
        if build not in self._outputs:
            self._outputs[build] = Outputs(folders.build)
        return self._outputs[build]

    @property
    def engine(self) -> Engine:
        """Made when the SConscripts have been read, and SCons' options are final."""
        with self._making_engine:
            if self._engine is None:
                assert self._pool_settings
                settings = _with_scons_jobs(self._pool_settings)
                engine = self._engine = Engine(settings, os.environ, bool(option("keep_going")), self._interrupts)
                self.progress = Progress(self.console, engine.budget, settings.verbose)
                engine.listeners.append(self.progress)
        return self._engine

    def adopt(self, build: Build, name_of: Callable[[Item], str]) -> None:
        """`name_of` gives what the report calls an item. A gate that plans again passes the same one."""
        self._builds.append(build)
        self._last_builds[name_of] = build

    def note_start(self, name: str, workspace: Workspace, compilers: Compilers) -> None:
        self._started.append(workspace)
        if self._recorder is None:
            self._recorder = Recorder(
                self.engine, workspace.folders.journal, name, EntryPoint.SCONS, ["scons", *sys.argv[1:]]
            )
            journal = self._recorder.journal
            journal.cuda, journal.targets = compilers.toolkit.nvcc_version, list(map(str, compilers.targets))
            self.engine.listeners.append(self._recorder)

    def guarded(self, work: Callable[[], object], compilers: Compilers | None = None) -> int:
        """The exit status of some work, which fails by returning False or by raising."""
        try:
            return int(work() is False)
        except MemoryError:
            self.console.error("SCons itself ran out of memory; raise the limit that `ulimit -a` shows")
            return 1
        except (KilnError, OSError) as error:
            self.console.error(describe_error(error, situation_of(compilers.toolkit) if compilers else None))
            return 1

    def _share_jobs(self) -> None:
        """Make each of the user's jobs hold a core of the pool, so that `-j` bounds them and our compiles together.

        SCons has no hook for that, so its task's method is wrapped.
        """
        execute = SCons.Script.Main.BuildTask.execute

        def execute_on_a_core(task: Any) -> None:
            try:
                if (
                    is_ours(task.targets[0])
                    or self._pool_settings is None
                    or self.dry_run
                    or not task.targets[0].has_explicit_builder()
                ):
                    execute(task)
                else:
                    with self.engine.core(of_jobs=option("num_jobs") or 1):
                        execute(task)
            except BaseException:
                if self._engine and not (option("keep_going") or option("ignore_errors")):
                    self._engine.halt()
                raise

        SCons.Script.Main.BuildTask.execute = execute_on_a_core

    def _close(self) -> None:
        if self._engine is None or self.dry_run:
            return
        self._engine.close()
        for build in self._builds:
            self.guarded(build.close)
            folders = build.planner.workspace.folders
            for arch in {item.recipe.arch for item in build.plan.wanted}:
                update_index(folders.objects(arch), folders.receipt_index(arch), build.plan.has_work)
        if self._recorder:
            self._tell_and_save(self._recorder, self._engine.settings)
            self.progress.finish(self._interrupts())
        elif self._idle_lines and not SCons.Script.GetBuildFailures():
            self.console.say("; ".join(self._idle_lines))

    def _tell_and_save(self, recorder: Recorder, settings: Settings) -> None:
        failed_nodes = self.progress.failed_nodes
        for name_of, build in self._last_builds.items():
            for item in build.plan.wanted:
                if build.objects([item.order]) or item.node in failed_nodes:
                    recorder.note(build, item, name_of(item))
        journal = recorder.finish()
        for path, root in {workspace.folders.journal: workspace.root for workspace in self._started}.items():
            save_journal(journal, path, settings.tools, [root])
        lines = [*reason_lines(journal.files, settings.verbose), *change_lines(journal.changes, settings.verbose)]
        for line in filter(None, [*lines, farm_line(journal)]):
            self.console.say(line)


@functools.cache
def process() -> Process:
    return Process()

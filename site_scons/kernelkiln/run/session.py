"""One run from its start to its closing line."""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from kernelkiln.base.errors import Problems
from kernelkiln.base.files import write_atomic
from kernelkiln.base.quantities import count
from kernelkiln.engine.engine import Engine
from kernelkiln.frontends.commands.record import RECORD_FILE, run_folder
from kernelkiln.report.console import Console
from kernelkiln.report.plan import budget_line
from kernelkiln.report.progress import Progress
from kernelkiln.run.intercept import Server, intercepting, preload_library, temporary_folder, without_interception
from kernelkiln.run.processes import BuildMemory
from kernelkiln.run.service import Service
from kernelkiln.schedule.events import Event, Failed, Restored
from kernelkiln.settings import COMMAND_LINE, Settings, read_settings
from kernelkiln.store.cache import Cache
from kernelkiln.store.folders import Folders
from kernelkiln.store.journal import Journal, JournalKeeper

# These are the build's own business under `run`.
_NOT_FOR_A_RUN = ("arch", "cuda", "cxx", "only", "usage", "profile", "launcher", "shard")
_INSTALLERS = re.compile(r"pip[\d.]*|uv|build|pyproject-build")
POLL_SECONDS = 0.2
NO_COMPILE = (
    "no CUDA compile came through kernelkiln. The build may be up to date, or have found no CUDA and built without it; "
    "an installer may have taken a wheel or its own cache; ccache or sccache may have had every object; "
    "or the compilers ran in a container, under sudo or without LD_PRELOAD"
)


def makes_wheel(command: Sequence[str]) -> bool:
    """An editable install keeps its tree, so paths in it still mean something."""
    is_installer = any(_INSTALLERS.fullmatch(os.path.basename(word)) for word in command if word != "build")
    is_installer = is_installer or any(pair == ("-m", "build") for pair in itertools.pairwise(command))
    return is_installer and "run" not in command and not any(word.startswith(("-e", "--editable")) for word in command)


def run_settings(variables: Mapping[str, str], environ: Mapping[str, str], cwd: Path, console: Console) -> Settings:
    settings, problems = read_settings(variables, environ, None, cwd), Problems()
    for name in _NOT_FOR_A_RUN:
        origin, why = settings.origin(name), "under `run`, the build's own flags decide that"
        if origin == COMMAND_LINE:
            problems.add(f"{name}={settings.given[name][0]}", f"{why}; drop it")
        elif origin.startswith("KERNELKILN_"):
            console.say(f"{origin} is not used: {why}")
    problems.raise_any()
    return replace(settings, launcher=(), shard=None, profile="release")


class Session:
    """While it is open, compilers that have its `variables` are served. Only the user can enter `private`."""

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], cwd: Path, console: Console, private: Path
    ) -> None:
        self._settings, self._console, self.private = settings, console, private
        self._folder, self._name = run_folder(settings, cwd), cwd.name
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            usable = not re.search(r'["$`,\\\n]', str(self._folder))
        except OSError:
            usable = False
        self.work = Path(tempfile.mkdtemp(prefix="work-", dir=self._folder if usable else private))
        self.library = preload_library(settings.tools, private, environ)
        self.variables = intercepting(environ, self.library, private)
        self.interrupted = threading.Event()
        self._memory = BuildMemory()
        self._engine = Engine(settings, without_interception(environ), True, self.interrupted.is_set, self._memory)
        budget = self._engine.budget
        self._progress = Progress(
            console, budget, settings.verbose, "file", lambda: self._service.foresight.has_read_graph
        )
        self._journal = JournalKeeper(Journal(1, self._name, "", [], budget.capacity.cores, budget.memory_bytes))
        self._engine.listeners += [self._show, self._journal.record]
        self._service = Service(self._engine, self.work, self._folder, self._progress)
        self._server = Server(private, self._service)
        self._server.service_actions = self._service.drop_ended_tools  # type: ignore[method-assign]
        threading.Thread(target=self._server.serve_forever, args=(POLL_SECONDS,), daemon=True).start()
        console.say(budget_line(budget))

    def _show(self, event: Event) -> None:
        """The service passes on failures and cache hits, when a compiler asks for those files."""
        if not isinstance(event, Failed | Restored):
            self._progress(event)

    @property
    def found_differences(self) -> bool:
        return bool(self._service.verification.result.differences)

    def watch(self, top_pid: int) -> None:
        """The build is this process and all below it."""
        self._memory.top_pid = self._service.top_pid = top_pid

    def _save(self) -> None:
        service, journal = self._service, self._journal.journal
        service.keep_lessons()
        toolkits = {
            planner.workspace.toolkit.nvcc_version for planner in service.foresight.workspaces.planners.values()
        }
        journal.cuda, journal.targets = ", ".join(sorted(toolkits)), sorted({job.arch for job in journal.jobs})
        self._journal.save(Folders(self._folder).journal)
        with contextlib.suppress(OSError):
            if service.record.compiles:
                write_atomic(self._folder / RECORD_FILE, msgspec.json.encode(service.record))
        if self._settings.cache and self._progress.compiled:
            Cache(self._settings.cache, self._settings.cache_readonly).keep_within(self._settings.cache_size)

    def _say_closing_lines(self) -> None:
        service, progress = self._service, self._progress
        for line in service.verification.lines():
            self._console.say(line)
        if not (progress.total or progress.restored or service.delivered or service.pooled_cuda):
            self._console.say(NO_COMPILE)
            return
        if progress.restored and self._settings.paths == "any":
            self._console.say(
                "`__FILE__` in a reused object names the folder of its first build; paths=exact forbids that"
            )
        more = (
            f" ({progress.fused} fused, {progress.forked} forked)" if progress.forked else f" ({progress.fused} fused)"
        )
        if pooled := service.pooled_cuda + service.pooled_host:
            more += f", ran {count(pooled, 'other compile')} within the budget"
        if in_vain := service.foresight.compiled_in_vain:
            more += f", of which the build did not ask for {in_vain}"
        progress.finish(self.interrupted.is_set(), more)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._engine.close()
        self._save()
        shutil.rmtree(self.work, ignore_errors=True)
        self._say_closing_lines()


@contextlib.contextmanager
def open_session(
    settings: Settings, environ: Mapping[str, str], cwd: Path, console: Console, private: Path | None = None
) -> Iterator[Session]:
    private = private or Path(tempfile.mkdtemp(prefix="kernelkiln-", dir=temporary_folder()))
    try:
        with contextlib.closing(Session(settings, environ, cwd, console, private)) as session:
            yield session
    finally:
        shutil.rmtree(private, ignore_errors=True)

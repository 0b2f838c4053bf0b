"""Compiles that are cached, and need no worker: the compiler's own process runs its very command, and is observed."""

import asyncio
import contextlib
import functools
import itertools
import os
import re
import subprocess
import time
from pathlib import Path

from kernelkiln.cache.inputs import InputStates, Naming
from kernelkiln.cache.naming import ASKS_FOR_FILE, named_by_whole_compile, named_in_object
from kernelkiln.cache.observer import HAS_OTHER_OUTPUT, Log
from kernelkiln.cache.snapshot import Snapshot, take_snapshot
from kernelkiln.compilers.contents import read_contents
from kernelkiln.compilers.gcc.depfile import read_depfile
from kernelkiln.compilers.nvcc.depfile import listed_headers
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.keeping import Keeper, Notes
from kernelkiln.engine.planner import Planner
from kernelkiln.engine.reasons import DAMAGED, Reasons
from kernelkiln.engine.reuse import ExistingObjects
from kernelkiln.engine.workspace import Workspace
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.model.items import Item, Kind, Recipe
from kernelkiln.model.plan import Ready, Reason
from kernelkiln.run.service.account import Account
from kernelkiln.run.service.turns import Turns
from kernelkiln.run.speculation.batches import item_of, recipe_of
from kernelkiln.run.wire import Report, Request
from kernelkiln.schedule.events import Cause, Failed, Queued
from kernelkiln.state.journal import FileEntry, Outcome

LOCK_POLL_SECONDS = 0.05
# The clock that Linux dates files by.
CLOCK_REALTIME_COARSE = 5
CLOCK_POLL_SECONDS = 0.001
MOST_CLOCK_POLLS = 20


class CompilerFailed(Exception):
    """The compiler has run in its own process, or was too late to. It has printed its messages itself."""

    def __init__(self, failure: Failed) -> None:
        self.failure = failure


class _Try:
    """The files of one compile that is observed, which lie beside `stem`."""

    def __init__(self, stem: Path, observer: str, request: Request, command: CompileCommand, item: Item) -> None:
        self._stem, self._observer, self.request, self.command, self.item = stem, observer, request, command, item
        self._asked_ns, self.messages_file = time.time_ns(), stem.with_suffix(".messages")
        self._printed_file = stem.with_suffix(".printed")
        self.log: Log
        self.began_ns = 0
        # A compiler that is stopped loses its turn, and goes on later with no report.
        self.report: Report | None = None

    def begin(self) -> list[str]:
        """The file system's clock moves in ticks. A file from before the request must not seem newer than this."""
        command, depfile = self.command, self.command.depfile
        own = [command.output, *([depfile.path] if depfile else [])]
        self.log = Log(str(self._stem), self._observer, self.request.environ, command.cwd, own)
        for path in (self.messages_file, self._printed_file):
            open(path, "wb", buffering=0).close()
        for _ in range(MOST_CLOCK_POLLS):
            self.began_ns = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
            if self.began_ns > self._asked_ns:
                break
            time.sleep(CLOCK_POLL_SECONDS)
        return [self._observer, self.log.path, str(self.messages_file), str(self._printed_file)]

    def note_success(self, report: Report) -> None:
        self.report = report

    def _snapshot(self, states: InputStates, listed: list[str], data: bytes) -> Snapshot:
        observed, item, use = self.log.read(), self.item, self.item.recipe.path_use
        observed.check_against(listed, self.command.cwd)
        observed.has_messages = bool(self.messages_file.stat().st_size)
        observed.flaw = HAS_OTHER_OUTPUT if self._printed_file.stat().st_size else observed.flaw
        inputs, flaw = take_snapshot(states, observed, self.began_ns, use.spelled_roots)
        if item.recipe.kind is Kind.OFFLOADING_FILE and (root := states.paths.within_outermost_root(item.source)[0]):
            # clang names the file's private symbols by a hash of its path.
            inputs |= states.naming([root], Naming.MACRO)
        return Snapshot(inputs | named_by_whole_compile(states, use, observed) | named_in_object(states, data), flaw)

    def keep(self, keeper: Keeper) -> None:
        if self.report is None:
            return
        command, data = self.command, Path(self.command.cwd, self.command.output).read_bytes()
        listed = read_depfile(os.path.join(command.cwd, command.depfile.path)) if command.depfile else []
        snapshot = self._snapshot(keeper.workspace.input_states(self.item.recipe), listed, data)
        seconds = round((time.time_ns() - self.began_ns) / 10**9, 2)
        notes = Notes(seconds, self.report.peak_bytes, len(data), "\n".join(listed_headers(listed)))
        keeper.put_into_cache(self.item, snapshot, data, os.fsdecode(self.messages_file.read_bytes()), notes)

    def remove(self) -> None:
        for path in (self._stem, self.messages_file, self._printed_file):
            path.unlink(missing_ok=True)


def _roots_that_text_may_name(command: CompileCommand, item: Item, workspace: Workspace) -> set[str]:
    """By a run of the preprocessor. Under some pragmas, that takes other branches than the compile."""
    words = [*item.recipe.command, "-E", "-P", "-w", command.source]
    done = subprocess.run(words, cwd=command.cwd, env=workspace.environ, stdin=subprocess.DEVNULL, capture_output=True)
    text = done.stdout.decode("latin-1")
    # clang names a lambda by its file.
    may_ask = ASKS_FOR_FILE.search(text) or (workspace.host.clang and "__PRETTY_FUNCTION__" in text)
    if done.returncode or may_ask or re.search(r"#pragma GCC (?:optimize|target)", text):
        return set(workspace.paths.roots)
    return workspace.paths.roots_in(done.stdout)


class InPlace:
    """One run's. Its files lie in `folder`."""

    def __init__(self, engine: Engine, turns: Turns, observer: str, folder: Path, account: Account) -> None:
        self._engine, self._turns, self._account = engine, turns, account
        self._observer, self._folder = observer, folder
        self._recipes: dict[object, Recipe] = {}
        self._numbers = itertools.count()

    def _item(self, command: CompileCommand, planner: Planner) -> Item:
        if (planner, command.meaning) not in self._recipes:
            self._recipes[planner, command.meaning] = recipe_of(command, planner)
        return item_of(command, self._recipes[planner, command.meaning], planner.workspace.paths, next(self._numbers))

    async def _look_up(self, command: CompileCommand, item: Item, workspace: Workspace) -> Ready | Reason:
        """Where only `__FILE__` could rule out another checkout's object, the preprocessor says whether it does."""
        existing = ExistingObjects(workspace)
        look = functools.partial(existing.in_cache, [item])
        found = await asyncio.to_thread(look) if workspace.cache.remote else look()
        moved = (change := existing.rejected.get(item.order)) and change.naming
        if not found and moved and moved[1] is Naming.MACRO and item.recipe.kind is not Kind.OFFLOADING_FILE:
            named = await asyncio.to_thread(_roots_that_text_may_name, command, item, workspace)
            states = workspace.input_states(item.recipe)
            unnamed = {
                root for root in workspace.paths.roots.keys() - named if not states.is_mapped(root, Naming.MACRO)
            }
            found = ExistingObjects(workspace, unnamed_roots=unnamed).in_cache([item], only_local=True)
        return found[0] if found else Reasons(workspace, existing).of(item)

    async def _compile(self, attempt: _Try, keeper: Keeper, entry: FileEntry) -> None:
        self._engine.emit(Queued(1))
        try:
            if failure := await self._turns.take(attempt.request, attempt.item, attempt):
                self._account.recorder.journal.files += [] if failure.cause is Cause.DEADLINE else [entry]
                raise CompilerFailed(failure)
            with contextlib.suppress(OSError):
                attempt.keep(keeper)
                entry.contents = read_contents(Path(attempt.command.object_path))
        finally:
            attempt.remove()

    async def serve(self, command: CompileCommand, planner: Planner, request: Request) -> Ready | None:
        """Its object from the cache, or None once the compiler has made it. Raises `CompilerFailed`."""
        item, workspace, locks = self._item(command, planner), planner.workspace, planner.workspace.cache.locks
        entry = FileEntry(self._account.name_of(command, workspace), item.recipe.arch, Outcome.FAILED, item.node)
        action, keeper = ExistingObjects(workspace).query(item).action, Keeper(workspace, self._engine.say_once)
        while locks and not locks.take(item, [action]):
            await asyncio.sleep(LOCK_POLL_SECONDS)
        try:
            found = await self._look_up(command, item, workspace)
            self._engine.say_trouble(workspace.cache)
            if isinstance(found, Ready) and keeper.restore(found):
                self._account.recorder.describe(entry, keeper.ready[item.order], command.object_path)
                entry.outcome = Outcome.CACHED
            else:
                entry.why = found if isinstance(found, Reason) else DAMAGED
                attempt = _Try(self._folder / str(item.order), self._observer, request, command, item)
                await self._compile(attempt, keeper, entry)
                entry.outcome, entry.output = Outcome.COMPILED, command.object_path
                entry.not_cached = Reason(why) if (why := keeper.uncached.get(item.order)) else None
        finally:
            if locks:
                locks.release(item)
        self._account.recorder.journal.files.append(entry)
        return keeper.ready.get(item.order)

"""What became of each compile of a run, for its closing lines and its journal."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import has
from kernelkiln.compilers.contents import read_contents
from kernelkiln.engine.recording import Recorder
from kernelkiln.engine.workspace import Workspace
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.model.items import HOST, arch_name
from kernelkiln.model.plan import Reason
from kernelkiln.report.diagnoses import Situation, advise
from kernelkiln.run.speculation.batches import Batch
from kernelkiln.state.journal import FileEntry, Outcome
from kernelkiln.toolkits.spelling import targets_in_flags

GUESSED = Reason("it was compiled ahead, and the build did not ask for it")
IN_OWN_PROCESS = Reason("its command cannot be cached")


class Account:
    """`advice` is for the errors that were met, and `folders` are those that the run's sources lie in."""

    def __init__(self, recorder: Recorder, cwd: Path) -> None:
        self.recorder, self._cwd = recorder, str(cwd)
        self.advice: dict[str, None] = {}
        self._trees, self._source_folders = set[str](), set[str]()

    @property
    def folders(self) -> set[str]:
        sources = [*self._source_folders] or [self._cwd]
        return {self._cwd, *self._trees, os.path.commonpath(sources), os.path.commonpath([self._cwd, *sources])} - {"/"}

    def _name(self, path: str, tree: str = "") -> str:
        """From its tree, or else from where the run was started."""
        # A compiler whose folder has been removed has no absolute path.
        if os.path.isabs(path):
            self._source_folders.add(os.path.dirname(path))
        return next((path[len(top) + 1 :] for top in (tree, self._cwd) if top and path.startswith(f"{top}/")), path)

    def name_of(self, command: CompileCommand, workspace: Workspace) -> str:
        tree = workspace.paths.roots.get("@tree", "")
        self._trees.update(filter(None, [tree]))
        return self._name(command.source_path, tree)

    def _name_in(self, batch: Batch, position: int) -> str:
        return self.name_of(batch.commands[position], batch.workspace)

    def note_served(self, batch: Batch, position: int, output: str) -> FileEntry:
        return self.recorder.note(batch.build, batch.items[position], self._name_in(batch, position), output)

    def note_failure(self, workspace: Workspace, log: str) -> None:
        toolkit = workspace.toolkit
        if lines := advise(log, Situation(toolkit.version, toolkit.supported, manifest="")):
            self.advice["\n".join(lines)] = None

    def note_in_vain(self, compiles: Iterable[tuple[Batch, int]]) -> None:
        for batch, position in compiles:
            name, item = self._name_in(batch, position), batch.items[position]
            self.recorder.journal.files.append(
                FileEntry(name, item.recipe.arch, Outcome.IN_VAIN, item.node, why=GUESSED)
            )

    def note_own_process(self, invocation: Invocation, not_cached: str, has_failed: bool) -> None:
        """Its compiler has ended, unless it is C or assembly, which is not waited for."""
        source, output, arch = invocation.first_source, "", HOST
        with contextlib.suppress(KilnError, OSError, ValueError):
            output = (invocation.source_and_output() or ("", ""))[1] or f"{Path(source).stem}.o"
            arch = arch_name(targets_in_flags(invocation.opened)) if invocation.is_nvcc else arch
        name = self._name(os.path.normpath(os.path.join(invocation.cwd, source)))
        entry = FileEntry(name, arch, Outcome.FAILED, f"{source}@{HOST}", why=IN_OWN_PROCESS)
        entry.not_cached = Reason(not_cached)
        if not has_failed:
            entry.outcome, path = Outcome.OWN_PROCESS, Path(invocation.cwd, output)
            is_object = has(invocation.parsed, "-c", "-dc", "-dw")
            if invocation.is_heavy and is_object and path.is_file():
                entry.output, entry.contents = os.path.normpath(path), read_contents(path)
        self.recorder.journal.files.append(entry)

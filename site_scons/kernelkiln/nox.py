"""`register()` turns `[tool.kernelkiln.matrix]` into nox sessions. They run in the Python that runs nox."""

import atexit
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import nox
import nox.command

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.quantities import count
from kernelkiln.frontends.manifest.project import load_project, load_table
from kernelkiln.model.arch import named
from kernelkiln.release import matrix
from kernelkiln.release.contents import of_build
from kernelkiln.release.display import audit_text, results_text
from kernelkiln.release.inspector import Inspector
from kernelkiln.release.invoke import run_scons
from kernelkiln.release.results import Result, Verdict, save_results, tests_passed
from kernelkiln.report.console import Console
from kernelkiln.settings import parse_assignments, read_settings
from kernelkiln.toolkits.choice import host_compiler, make_locator, requirements
from kernelkiln.toolkits.gpus import gpu_numbers

__all__ = ["register"]
COMPILE_ONLY = "--compile-only"
NOT_RUN = "compiled, not run"
Outcome = tuple[Verdict, str]


class _Run:
    """One session. After `--`, a `name=value` is a build variable, and anything else goes to pytest."""

    def __init__(self, root: Path, session: nox.Session) -> None:
        self.session, self.console, self.project = session, Console(), load_project(root, promised={})
        is_variable = [word.partition("=")[0].isidentifier() and "=" in word for word in session.posargs]
        words = list(zip(session.posargs, is_variable, strict=True))
        self.variables = parse_assignments([word for word, variable in words if variable])
        self.pytest_arguments = [word for word, variable in words if not variable and word != COMPILE_ONLY]
        self.settings = read_settings(self.variables, os.environ, self.project.table, root)
        self.inspector = Inspector(self.settings, os.environ, self.console.say)

    def cell(self, cuda: str, group: str) -> matrix.Cell:
        locator = make_locator(self.settings, os.environ, self.console.say)
        installed = [found.toolkit.version for found in locator.installed()]
        needs = None
        # A toolkit that is installed may have been patched, so the build tries it.
        if not any(version == cuda for version in installed):
            flags = [flag for family in self.project.families for flag in family.options.flags]
            needs = requirements(host_compiler(self.settings, os.environ, locator.probes)[0], (), flags, None)
        return matrix.make_cell(self.project, cuda, group, installed if self.settings.offline else None, needs)

    def folder(self, cell: matrix.Cell) -> Path:
        return self.settings.build / "matrix" / cell.name

    def build(self, cell: matrix.Cell) -> Outcome:
        run_scons(self.project.root, {**self.variables, **cell.variables, "build": str(self.folder(cell))})
        return Verdict.COMPILED_ONLY, " ".join(cell.arch)

    def test(self, cell: matrix.Cell) -> Outcome:
        self.build(cell)
        folder, root = self.folder(cell), self.project.root
        audit = self.inspector.audit(folder, self.project.table.release)
        self.console.text(audit_text(audit))
        if audit.problems:
            return Verdict.FAILED, f"the audit found {count(len(audit.problems), 'problem')}"
        record = of_build(folder).record
        built = record.built_targets
        if not any(named(name).fit(gpu, record.cuda) for name in built for gpu in gpu_numbers()):
            return Verdict.COMPILED_ONLY, f"{NOT_RUN}: no GPU here runs {' or '.join(cell.arch)}"
        if COMPILE_ONLY in self.session.posargs:
            return Verdict.COMPILED_ONLY, f"{NOT_RUN}, as asked"
        if importlib.util.find_spec("pytest") is None:
            raise KilnError(f"pytest is not installed; add pytest and apache-tvm-ffi to the environment {sys.prefix}")
        junit, no_tests = folder / "pytest.xml", 5
        junit.unlink(missing_ok=True)
        arguments = [
            f"--kiln-build={folder}",
            f"--junitxml={junit}",
            *self.project.table.matrix.tests,
            *self.pytest_arguments,
        ]
        with self.session.chdir(root):
            self.session.run(sys.executable, "-m", "pytest", *arguments, success_codes=[0, no_tests])
        if passed := tests_passed(junit):
            return Verdict.PASSED, f"{count(passed, 'test')} on {' '.join(cell.arch)}"
        return Verdict.COMPILED_ONLY, f"{NOT_RUN}: no test ran"

    def release(self) -> None:
        from kernelkiln.release.hub.compiler import compiler_variables
        from kernelkiln.release.release import release

        if self.project.table.release.hub:
            # The cells depend on it too: a toolkit that clashes with the machine's glibc works with this compiler.
            self.variables |= compiler_variables(self.settings, os.environ, self.console.say)
            self.settings = read_settings(self.variables, os.environ, self.project.table, self.project.root)
        table = self.project.table.matrix
        cells = [self.cell(cuda, group) for cuda in matrix.toolkits(table) for group in table.targets]
        if not cells:
            raise KilnError("a release needs targets; add them to [tool.kernelkiln.matrix] in pyproject.toml")
        for cell in cells:
            for why in cell.why_not:
                self.console.say(f"left out of CUDA {cell.cuda}: {why}")
        for path in release(
            self.project, cells, self.variables, self.inspector, lambda a: self.console.text(audit_text(a))
        ):
            self.console.say(f"wrote {path}")


class _Sessions:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._results: list[Result] = []

    def _record(self, result: Result, folder: Path) -> None:
        if not self._results:
            atexit.register(lambda: Console().text("\n" + results_text(self._results)))
        self._results.append(result)
        save_results(self._results, folder)

    def _cell(
        self, session: nox.Session, cuda: str, group: str, work: Callable[[_Run, matrix.Cell], Outcome]
    ) -> Outcome:
        began, folder = time.monotonic(), self._root / "build"
        try:
            run = _Run(self._root, session)
            folder, cell = run.settings.build, run.cell(cuda, group)
            verdict, detail = work(run, cell) if cell.possible else (Verdict.IMPOSSIBLE, "")
            detail = "; ".join(filter(None, [detail, *cell.why_not]))
        except (KilnError, OSError) as error:
            verdict, detail = Verdict.FAILED, explain(error)
        except nox.command.CommandFailed:
            verdict, detail = Verdict.FAILED, "tests failed"
        seconds = round(time.monotonic() - began, 1)
        self._record(Result(session.name, cuda, group, verdict, detail.partition("\n")[0], seconds), folder / "matrix")
        if verdict is Verdict.FAILED:
            session.error(detail)
        if verdict is Verdict.IMPOSSIBLE:
            session.skip(f"impossible: {detail}")
        return verdict, detail

    def build(self, session: nox.Session, cuda: str, group: str) -> None:
        self._cell(session, cuda, group, _Run.build)

    def test(self, session: nox.Session, cuda: str, group: str) -> None:
        verdict, detail = self._cell(session, cuda, group, _Run.test)
        if verdict is Verdict.COMPILED_ONLY:
            if os.environ.get("CI", "").lower() not in ("", "0", "false") and COMPILE_ONLY not in session.posargs:
                session.error(f"{detail}. In CI that is a failure, unless you add `-- {COMPILE_ONLY}`")
            session.skip(detail)

    def tune(self, session: nox.Session) -> None:
        with session.chdir(self._root):
            session.run(sys.executable, "-m", "kernelkiln", "tune", *session.posargs, log=False)

    def release(self, session: nox.Session) -> None:
        try:
            _Run(self._root, session).release()
        except (KilnError, OSError) as error:
            session.error(explain(error))


def _add(
    name: str, doc: str, work: Callable[..., None], cells: dict[str, dict[str, str]], default: bool = True
) -> None:
    def run(session: nox.Session, **cell: str) -> None:
        work(session, **cell)

    run.__doc__ = doc
    if cells:
        nox.parametrize(["cuda", "group"], [nox.param(c["cuda"], c["group"], id=key) for key, c in cells.items()])(run)
    # Each build takes all the cores and memory that it may, so nox must not run two at once.
    nox.session(name=name, venv_backend="none", default=default, allow_parallel=False)(run)


def register(root: str | os.PathLike[str] = ".") -> None:
    """Add `build`, a `test-<group>` for each group of targets, `tune` and `release`. `root` holds pyproject.toml."""
    folder = Path(root).resolve()
    try:
        table = load_table(folder).table.matrix
    except KilnError as error:
        sys.exit(f"kernelkiln: error: {error}")
    sessions, toolkits = _Sessions(folder), matrix.toolkits(table)
    if table.targets:
        cells = {f"{cuda}-{group}": {"cuda": cuda, "group": group} for cuda in toolkits for group in table.targets}
        _add("build", "Compile one cell of the matrix.", sessions.build, cells, default=False)
    for group, targets in table.targets.items():
        cells = {cuda: {"cuda": cuda, "group": group} for cuda in toolkits}
        _add(f"test-{group}", f"Build, audit and test for {', '.join(targets)}.", sessions.test, cells)
    _add("tune", "Time the operators on this GPU, and write their tables.", sessions.tune, {}, default=False)
    _add("release", "Make audited wheels, an sdist and checksums in dist/.", sessions.release, {}, default=False)

"""The matrix sessions that every project gets, and this repository's own checks."""

import sys

import nox

import kernelkiln.nox

kernelkiln.nox.register()

_IN_PARALLEL = ("-n", "2", "--dist", "worksteal")


def _module(session: nox.Session, *words: str) -> None:
    session.run(sys.executable, "-m", *words)


@nox.session(venv_backend="none")
def lint(session: nox.Session) -> None:
    """Style, formatting and the import rules."""
    _module(session, "ruff", "check", ".")
    _module(session, "ruff", "format", "--check", ".")
    session.run(sys.executable, "-c", "from importlinter.cli import lint_imports_command; lint_imports_command()")


@nox.session(name="type", venv_backend="none")
def type_check(session: nox.Session) -> None:
    """Strict mypy on the source."""
    _module(session, "mypy")


@nox.session(venv_backend="none")
def test(session: nox.Session) -> None:
    """kernelkiln's own tests, without the slow ones."""
    _module(session, "pytest", *session.posargs)


@nox.session(venv_backend="none", default=False)
def quick(session: nox.Session) -> None:
    """The unit tests, and real builds of the cut and of guessing."""
    files = ["tests/unit", "tests/integration/test_cut.py", "tests/integration/test_guessing.py"]
    _module(session, "pytest", *_IN_PARALLEL, *files, *session.posargs)


@nox.session(venv_backend="none", default=False)
def slow(session: nox.Session) -> None:
    """The tests that `test` leaves out: downloads, CUTLASS, PyTorch, releases and other long runs."""
    _module(session, "pytest", *_IN_PARALLEL, "-m", "slow", *session.posargs)


@nox.session(venv_backend="none", default=False, allow_parallel=False)
def benchmark(session: nox.Session) -> None:
    """kernelkiln against its peers. Arguments after `--` choose the parts."""
    _module(session, "benchmarks", *session.posargs)

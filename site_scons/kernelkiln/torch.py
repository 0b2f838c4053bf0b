"""`cmdclass={"build_ext": kernelkiln.torch.BuildExtension}`: PyTorch's own, as if under `kernelkiln run`."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from torch.utils import cpp_extension

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.report.console import Console
from kernelkiln.run import intercept
from kernelkiln.run.own_gpus import narrowing_for
from kernelkiln.run.session import Session, Start
from kernelkiln.run.variables import run_settings

__all__ = ["BuildExtension"]


def _open_session(console: Console) -> Session | None:
    environ, cwd = dict(os.environ), Path.cwd()
    settings = run_settings({}, environ, cwd, console.say)
    start, programs = Start(narrowing=narrowing_for(settings, environ)), None
    try:
        programs = intercept.find_programs(settings.tools, environ)
        return Session(settings, environ, cwd, console, programs, os.getpid(), start)
    except (KilnError, OSError) as error:
        # What the session refuses is a setting.
        if programs and isinstance(error, KilnError):
            raise
        console.say(f"the build runs without kernelkiln: {explain(error)}")
        return None


@contextlib.contextmanager
def _serving(session: Session) -> Iterator[None]:
    """The compilers that this process starts meanwhile are served by a thread."""
    before, (reading, writing) = dict(os.environ), os.pipe()
    thread = threading.Thread(target=session.serve, args=(reading,), kwargs={"is_whole_build": False}, daemon=True)
    # setuptools still copies the libraries, and goes by their dates.
    atexit.register(session.backdated.close)
    thread.start()
    os.environ.update(session.variables)
    try:
        yield
    finally:
        for name in session.variables:
            del os.environ[name]
        os.environ.update(before)
        os.write(writing, bytes([isinstance(sys.exc_info()[1], KeyboardInterrupt)]))
        thread.join()
        os.close(reading)
        os.close(writing)


class BuildExtension(cpp_extension.BuildExtension):  # type: ignore[misc]
    """It takes its variables from `KERNELKILN_<NAME>`. Where there is no nvcc, it is PyTorch's and nothing more."""

    def _uses_nvcc(self) -> bool:
        has_cuda = any(str(source).endswith(".cu") for extension in self.extensions for source in extension.sources)
        home = cpp_extension.CUDA_HOME
        return sys.platform == "linux" and has_cuda and bool(home) and os.path.exists(os.path.join(home, "bin", "nvcc"))

    def build_extensions(self) -> None:
        session = None
        if self._uses_nvcc() and not intercept.is_served(os.environ):
            try:
                session = _open_session(Console(aside=True, plain=True))
            except KilnError as error:
                sys.exit(f"kernelkiln: error: {explain(error)}")
        with _serving(session) if session else contextlib.nullcontext():
            super().build_extensions()

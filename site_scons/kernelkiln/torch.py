"""`cmdclass={"build_ext": kernelkiln.torch.BuildExtension}`: PyTorch's own, as if under `kernelkiln run`."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from torch.utils import cpp_extension

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.report.console import Console
from kernelkiln.run.intercept import SOCKET_VARIABLE
from kernelkiln.run.session import open_session, run_settings

__all__ = ["BuildExtension"]


class BuildExtension(cpp_extension.BuildExtension):  # type: ignore[misc]
    """It takes its variables from `KERNELKILN_<NAME>`. Where there is no nvcc, it is PyTorch's and nothing more."""

    def _uses_nvcc(self) -> bool:
        has_cuda = any(str(source).endswith(".cu") for extension in self.extensions for source in extension.sources)
        home = cpp_extension.CUDA_HOME
        return sys.platform == "linux" and has_cuda and bool(home) and os.path.exists(os.path.join(home, "bin", "nvcc"))

    def build_extensions(self) -> None:
        if not self._uses_nvcc() or os.path.exists(os.environ.get(SOCKET_VARIABLE, "")):
            super().build_extensions()
            return
        console, cwd, before = Console(aside=True, plain=True), Path.cwd(), dict(os.environ)
        try:
            settings = run_settings({}, before, cwd, console)
            makes_wheel = "bdist_wheel" in self.distribution.commands
            settings = replace(settings, paths=settings.paths or ("any" if makes_wheel else "exact"))
            with open_session(settings, before, cwd, console) as session:
                session.watch(os.getpid())
                os.environ.update(session.variables)
                try:
                    super().build_extensions()
                finally:
                    for name in session.variables:
                        del os.environ[name]
                    os.environ.update(before)
        except KilnError as error:
            sys.exit(f"kernelkiln: error: {explain(error)}")

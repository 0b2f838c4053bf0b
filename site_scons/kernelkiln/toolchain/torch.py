"""The installed PyTorch, as an extension must see it."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Probes, tool_output
from kernelkiln.toolchain.version import Version

_QUESTION = "import torch; print('\\n', torch.__version__, torch.version.cuda, int(torch.compiled_with_cxx11_abi()))"


@dataclass(frozen=True)
class Torch:
    root: str
    version: str
    cuda: str | None
    cxx11_abi: bool

    @property
    def defines(self) -> dict[str, str]:
        defines = {"_GLIBCXX_USE_CXX11_ABI": str(int(self.cxx11_abi)), "TORCH_API_INCLUDE_EXTENSION_H": "1"}
        if self.cuda is None:
            # CPU builds ship the CUDA headers, except the one that CMake generates.
            defines["C10_CUDA_NO_CMAKE_CONFIGURE_FILE"] = "1"
        return defines

    def link_flags(self, python_module: bool) -> list[str]:
        libraries = ["c10", "torch", "torch_cpu"] + ["c10_cuda", "torch_cuda"] * (self.cuda is not None)
        return [f"-L{self.root}/lib", *(f"-l{name}" for name in libraries + ["torch_python"] * python_module)]

    def conflict(self, toolkit: Version) -> str | None:
        if self.cuda is None or Version(self.cuda).major == toolkit.major:
            return None
        return (
            f"PyTorch {self.version} was built for CUDA {self.cuda}, and the toolkit is CUDA {toolkit.release}. "
            f"Add cuda={self.cuda}, or install a PyTorch for CUDA {toolkit.major}"
        )


def find_torch(environ: Mapping[str, str], probes: Probes) -> Torch | None:
    """Importing torch takes seconds, so it happens once, in another process."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    root = os.path.dirname(spec.origin)

    def ask() -> tuple[Torch, list[str]]:
        try:
            version, cuda, abi = tool_output([sys.executable, "-W", "ignore", "-c", _QUESTION], environ).split()[-3:]
        except KilnError as error:
            raise KilnError(f"the PyTorch in {root} cannot be imported; reinstall it.\n{error}") from None
        return Torch(root, version, None if cuda == "None" else cuda, abi == "1"), [f"{root}/version.py"]

    return probes.recall(("torch", root), Torch, ask)

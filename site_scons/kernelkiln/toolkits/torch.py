"""The installed PyTorch, as an extension must see it."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Probes, tool_output
from kernelkiln.model.version import Version

_QUESTION = "import torch; print('\\n', torch.__version__, torch.version.cuda, int(torch.compiled_with_cxx11_abi()))"


@dataclass(frozen=True)
class Torch:
    """An installed PyTorch. `standard` and `cuda_macros` are what its `cpp_extension` compiles with."""

    root: str
    version: str
    cuda: str | None
    cxx11_abi: bool
    standard: str = "c++17"
    cuda_macros: tuple[str, ...] = ()

    @property
    def defines(self) -> dict[str, str]:
        defines = {"_GLIBCXX_USE_CXX11_ABI": str(int(self.cxx11_abi)), "TORCH_API_INCLUDE_EXTENSION_H": "1"}
        if self.cuda is None:
            # CPU builds ship the CUDA headers, except the one that CMake generates.
            defines["C10_CUDA_NO_CMAKE_CONFIGURE_FILE"] = "1"
        return defines

    def link_flags(self, python_module: bool) -> list[str]:
        libraries = ["c10", "torch", "torch_cpu"]
        if self.cuda is not None:
            libraries += ["c10_cuda", "torch_cuda"]
        if python_module:
            libraries.append("torch_python")
        return [f"-L{self.root}/lib", *(f"-l{name}" for name in libraries)]

    def conflict(self, toolkit: Version) -> str | None:
        if self.cuda is None or Version(self.cuda).major == toolkit.major:
            return None
        return (
            f"PyTorch {self.version} was built for CUDA {self.cuda}, and the toolkit is CUDA {toolkit.release}. "
            f"Add cuda={self.cuda}, or install a PyTorch for CUDA {toolkit.major}"
        )


def cuda_of_torch_in(sites: Iterable[str]) -> str | None:
    """The CUDA that the first PyTorch in these folders of packages was built for."""
    file = next((path for site in sites if (path := Path(site, "torch/version.py")).is_file()), None)
    found = re.search(r"""^cuda\b.*= ['"]([\d.]+)""", file.read_text("utf-8"), re.MULTILINE) if file else None
    return found[1] if found else None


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
        # The standard is no constant of that module, and importing it needs setuptools.
        text = Path(root, "utils/cpp_extension.py").read_text("utf-8")
        standard = max(re.findall(r"-std=(c\+\+[12]\d)", text), default="c++17")
        common = re.search(r"^COMMON_NVCC_FLAGS = \[(.*?)\]", text, re.MULTILINE | re.DOTALL)
        macros = tuple(re.findall(r"-D(\w+)", common[1])) if common else ()
        torch = Torch(root, version, None if cuda == "None" else cuda, abi == "1", standard, macros)
        return torch, [f"{root}/version.py"]

    return probes.recall(("pytorch", root), Torch, ask)

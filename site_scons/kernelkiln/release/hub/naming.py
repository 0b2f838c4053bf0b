"""What the `kernels` package calls a kernel and its builds."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.base.errors import KilnError, Problems
from kernelkiln.frontends.manifest.models import Hub
from kernelkiln.frontends.manifest.project import PYPROJECT, Project
from kernelkiln.library.record import Record
from kernelkiln.model.arch import merge, named
from kernelkiln.model.version import Version
from kernelkiln.release.hub.licenses import card_fields
from kernelkiln.release.wheels import python_tag

OLDEST_PYTHON = (3, 9)
# The generated package calls the C interface of tvm-ffi 0.1.
_TVM_FFI = ("0", "1")
_GIT_URL = re.compile(r"(?:(?:https?|ssh|git)://(?:\w+@)?[\w.-]+(?::\d{1,4})?/|\w+@[\w.-]+:(?!/))[\w./~+-]+", re.ASCII)
_KEY = f"{PYPROJECT}: tool.kernelkiln.release.hub"


@dataclass(frozen=True)
class Identity:
    """What all builds of a kernel say of it."""

    name: str
    version: int
    license: str
    upstream: str

    @property
    def python_name(self) -> str:
        return self.name.replace("-", "_")


def read_identity(project: Project, hub: Hub) -> Identity:
    """The table, with the defaults that the project gives it."""
    own_license = project.pyproject.get("project", {}).get("license", "")
    own_license = own_license.get("text", "") if isinstance(own_license, dict) else own_license
    name = hub.name or project.library.lower().replace("_", "-")
    identity, problems = Identity(name, hub.version, hub.license or str(own_license), hub.upstream), Problems()
    if not re.fullmatch("[a-z][-a-z0-9]*[a-z0-9]", name) or name == "kernels":
        problems.add(
            f"{_KEY}.name", f"'{name}' is not a valid name; write lower-case letters, digits and dashes, as in my-gemm"
        )
    if not 0 <= hub.version < 2**63:
        problems.add(f"{_KEY}.version", "write a whole number, such as 1")
    try:
        card_fields(identity.license)
    except KilnError as error:
        problems.add(f"{_KEY}.license", str(error))
    if hub.upstream and not _GIT_URL.fullmatch(hub.upstream):
        problems.add(f"{_KEY}.upstream", "write a URL that git can clone, such as https://example.org/mylib.git")
    for family in project.families:
        if family.module and not family.module.startswith(f"{project.library}."):
            problems.add(f"{family.manifest}: module", f"a hub kernel is one package; put it under {project.library}")
    problems.raise_any()
    return identity


def oldest_python(record: Record) -> tuple[int, int]:
    """The hub's own oldest, unless an extension module was built for a later limited API."""
    found = re.fullmatch(r"cp3(\d+)-abi3", python_tag(record))
    return max(OLDEST_PYTHON, (3, int(found[1]))) if found else OLDEST_PYTHON


def variant_name(record: Record) -> str:
    """The folder's name, by which the loader picks a build. It spells out Python's version only where it must.

    Only newer loaders read that longer form.
    """
    framework, version = ("torch", record.torch.split(".")[:2]) if record.torch else ("tvm-ffi", [*_TVM_FFI])
    flags = [flag for library in record.libraries for group in library.groups for flag in group.flags]
    abi = ("-cxx98" if "-D_GLIBCXX_USE_CXX11_ABI=0" in flags else "-cxx11") if record.torch else ""
    cuda, python, system = Version(record.cuda).release, oldest_python(record), f"{os.uname().machine}-linux"
    if python == OLDEST_PYTHON:
        return f"{framework}{''.join(version)}{abi}-cu{cuda.replace('.', '')}-{system}"
    return f"{framework}-{'.'.join(version)}{abi}-cuda-{cuda}-cpython-{python[0]}.{python[1]}-abi3-{system}"


def architectures(record: Record) -> Sequence[str]:
    """Those that the libraries have code for, spelled as in TORCH_CUDA_ARCH_LIST."""
    targets = merge(map(named, record.built_targets))
    return [f"{t.number // 10}.{t.number % 10}{t.suffix}{'+PTX' if t.ptx else ''}" for t in targets]

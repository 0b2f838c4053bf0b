"""The files of a new project."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from kernelkiln.base.files import read_text
from kernelkiln.frontends.adopt.requirement import build_requirements
from kernelkiln.frontends.manifest.checking import MAX_MANIFEST_BYTES
from kernelkiln.frontends.manifest.project import PYPROJECT

COMMON_FILES = {
    "SConstruct": "import kernelkiln\n\nenv = Environment(tools=[kernelkiln.generate])\nDefault(env.KernelLibrary())\n",
    "noxfile.py": "import kernelkiln.nox\n\nkernelkiln.nox.register()\n",
    ".gitignore": "/build/\n/dist/\n/.venv/\n.sconsign*\n.nox/\n__pycache__/\n",
}

FIRST_FAMILY = {
    "kernels/scale/kernel.toml": """\
arch = ["sm_75"]
headers = ["scale.cuh"]
params = ["const float* x", "float* y", "float factor", "int count", "cudaStream_t stream"]
call = "scale<{{ mode }}, {{ block }}>"

[axes]
mode = { plain = "false", relu = "true" }
block = [128, 256]
""",
    "kernels/scale/scale.cuh": """\
#pragma once

#include <cuda_runtime.h>

template <bool Relu>
__global__ void scale_kernel(const float* x, float* y, float factor, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = Relu ? fmaxf(factor * x[i], 0.f) : factor * x[i];
}

template <bool Relu, int Block>
int scale(const float* x, float* y, float factor, int count, cudaStream_t stream) {
  if (count > 0) scale_kernel<Relu><<<(count + Block - 1) / Block, Block, 0, stream>>>(x, y, factor, count);
  return cudaGetLastError();
}
""",
    "tests/test_scale.py": """\
import pytest


@pytest.mark.kiln_family("scale")
def test_scale(kiln_kernel, kiln_instance):
    torch = pytest.importorskip("torch")
    x = torch.randn(1000, device="cuda")
    y = torch.empty_like(x)
    kiln_kernel(x, y, 2.0, x.numel())
    torch.testing.assert_close(y, (2 * x).relu() if kiln_instance.values["mode"] == "relu" else 2 * x)
""",
}


def library_name(text: str) -> str:
    return re.sub(r"^(?=\d)", "k", re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:60].rstrip("_")) or "kernels"


def toml_text(table: Mapping[str, Any]) -> str:
    def value(item: Any) -> Any:
        return (
            tomlkit.array(json.dumps(item, ensure_ascii=False)).multiline(True)
            if isinstance(item, list) and len(str(item)) > 100
            else item
        )

    return tomlkit.dumps({key: value(item) for key, item in table.items()})


class Identity(NamedTuple):
    """A project's name and version, where they are known."""

    name: str | None
    version: str | None


def _document(root: Path) -> Any:
    path = root / PYPROJECT
    return tomlkit.parse(read_text(path, MAX_MANIFEST_BYTES) if path.exists() else "")


def known_identity(root: Path) -> Identity:
    """From pyproject.toml, from an sdist's or setuptools' metadata, or from CMake's `project()`."""
    table = _document(root).get("project", {})
    found = [Identity(table.get("name"), table.get("version") or ("dynamic" if "name" in table else None))]
    for path in (root / "PKG-INFO", *root.glob("*.egg-info/PKG-INFO"), root / "CMakeLists.txt"):
        if path.exists():
            text = read_text(path, MAX_MANIFEST_BYTES)
            patterns = (r"^Name: (\S+)", r"^Version: (\S+)")
            if path.suffix:
                patterns = (r'^\s*(?i:project)\s*\(\s*"?([\w.-]+)', r"^\s*(?i:project)\s*\([^)]*\bVERSION\s+([\d.]+)")
            found.append(
                Identity(*(match and match[1] for match in (re.search(p, text, re.MULTILINE) for p in patterns)))
            )
    return Identity(*(next(filter(None, values), None) for values in zip(*found, strict=True)))


def _has_own_kernels(root: Path, package: str) -> bool:
    folders = (root / base / package for base in ("", "src", "python"))
    return any((folder / "kernels").is_dir() or (folder / "kernels.py").exists() for folder in folders)


def _build_system() -> Any:
    table = tomlkit.table()
    table.add(
        tomlkit.comment("kernelkiln is not on PyPI, so never require it by name alone. Write `kernelkiln @ URL`,")
    )
    table.add(
        tomlkit.comment("with a URL that all who build this can reach. Or install it, and use --no-build-isolation.")
    )
    table.update({"requires": build_requirements(), "build-backend": "kernelkiln.build"})
    return table


def has_own_build(root: Path) -> bool:
    return bool(_document(root)) or (root / "setup.py").exists()


def pyproject_text(root: Path, targets: Sequence[str], kernels: str, identity: Identity) -> str:
    """An existing file keeps all that it has, comments included."""
    document, name = _document(root), str(identity.name or root.name)
    library = library_name(name)
    # The generated package would hide the project's own subpackage of that name.
    if _has_own_kernels(root, library):
        library += "_native"
    if not has_own_build(root):
        document["build-system"] = _build_system()
        document["project"] = {"name": identity.name or library, "version": identity.version or "0.1.0"}
    groups = (
        {"supported": list(targets)}
        if targets
        else {"ampere": ["sm_80"], "hopper": ["sm_90a"], "blackwell": ["sm_100a", "sm_120a"]}
    )
    own = {
        "library": library,
        # A [project] table would override what setup.py says.
        **({"version": identity.version} if "project" not in document and identity.version else {}),
        **({"kernels": kernels} if kernels != "kernels" else {}),
        **({"arch": list(targets)} if targets else {}),
    }
    document.setdefault("tool", tomlkit.table(is_super_table=True))["kernelkiln"] = {
        **own,
        "matrix": {"targets": groups},
    }
    return tomlkit.dumps(document)

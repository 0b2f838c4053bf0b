"""The projects that are built. Each is written into an empty folder."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kernelkiln.base.tools import tool_output
from kernelkiln.engine.budget import find_budget
from kernelkiln.frontends.adopt.starter import COMMON_FILES, toml_text
from kernelkiln.frontends.manifest import models
from kernelkiln.frontends.manifest.context import resolve
from kernelkiln.frontends.manifest.project import load_project
from kernelkiln.library.selection import LibraryPlanner, selected_instances
from kernelkiln.model.plan import Plan
from kernelkiln.schedule.limits import Machine
from kernelkiln.settings import read_settings
from kernelkiln.toolkits.choice import make_locator

REPOSITORY = Path(__file__).parents[1]
GENERATED_FILES = 16
_FLASH_FILES = [f"flash_fwd_hdim{head}_{dtype}_causal_sm80.cu" for head in (32, 64) for dtype in ("fp16", "bf16")]


@dataclass(frozen=True)
class Workload:
    """`header` is shared by all instances. `one_more` is a manifest, and the text that adds an instance to it."""

    root: Path
    variables: dict[str, str] = field(default_factory=dict)
    header: str = ""
    one_more: tuple[str, str] | None = None

    def plan(self) -> tuple[LibraryPlanner, Plan]:
        project = load_project(self.root)
        settings = read_settings({**self.variables, "cache": "off"}, os.environ, project.table, self.root)
        context = resolve(project, settings, os.environ, print)
        planning = LibraryPlanner(context, find_budget(settings, os.environ, Machine()))
        return planning, planning.plan(selected_instances(context))


def write_project(root: Path, family: str, manifest: dict[str, object]) -> Path:
    """A project with one family, whose folder is returned."""
    folder = root / "kernels" / family
    folder.mkdir(parents=True)
    (root / "SConstruct").write_text(COMMON_FILES["SConstruct"])
    (root / "pyproject.toml").write_text('[tool.kernelkiln]\nlibrary = "bench"\ncutlass = "4.2"\nflags = ["-O3"]\n')
    (folder / "kernel.toml").write_text(toml_text(manifest))
    return folder


def _gemms(only: str) -> Callable[[Path, Path | None], Workload]:
    def make(root: Path, tree: Path | None) -> Workload:
        shutil.copytree(REPOSITORY / "examples/demo", root, ignore=shutil.ignore_patterns("build", ".*"))
        point = '\n[[instance]]\ndtype = "fp16"\ntile_m = 64\ntile_n = 16\ntile_k = 64\ncluster = "1x1"\n'
        return Workload(
            root, {"arch": "sm_90a", "only": only}, "kernels/gemm/gemm.cuh", ("kernels/gemm/kernel.toml", point)
        )

    return make


def _light(root: Path, tree: Path | None) -> Workload:
    shutil.copytree(REPOSITORY / "kernels/blas", write_project(root, "blas", {}), dirs_exist_ok=True)
    point = '\n[[instance]]\ndtype = "fp32"\nop_a = "n"\nop_b = "n"\n'
    point += "tile_m = 48\ntile_n = 48\ntile_k = 8\nbeta_zero = true\n"
    variables = {"arch": "sm_90a", "only": "blas_fp32_n_n_*_true"}
    return Workload(root, variables, "kernels/blas/blas.cuh", ("kernels/blas/kernel.toml", point))


def _generated(root: Path, tree: Path | None) -> Workload:
    """Instance files as CUTLASS's own generator writes them."""
    fetcher = make_locator(read_settings({}, os.environ, models.ProjectTable(), root), os.environ, print).fetcher
    fetcher.cutlass("4.2")
    package = fetcher.cutlass_root("4.2").parent
    root.mkdir()
    arguments = ["--operations=gemm", "--architectures=90a", "--cuda-version=13.0", "--generator-target=library"]
    arguments += [
        "--kernels=cutlass3x_sm90_tensorop_gemm_f16_f16_f32_void_f16_*tnn*",
        "--build-dir=.",
        "--curr-build-dir=.",
    ]
    tool_output(
        [sys.executable, package / "generator.py", *arguments], {**os.environ, "PYTHONPATH": str(package.parent)}, root
    )
    files = sorted(str(path.relative_to(root)) for path in root.glob("generated/**/cutlass3x_*.cu"))[:GENERATED_FILES]
    # CUTLASS's library includes cuRAND's headers, which a compiler-only toolkit lacks.
    tool_output(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target=curand", "nvidia-curand==10.4.*"], cwd=root
    )
    manifest: dict[str, object] = {
        "arch": ["sm_90a"],
        "sources": files,
        "fuse": True,
        "include": ["@cutlass/tools/library/include", "@cutlass/tools/library/src", "curand/nvidia/cu13/include"],
        "flags": ["-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG"],
        # The rest of CUTLASS's library is not built.
        "link": ["-Wl,-z,undefs"],
    }
    write_project(root, "generated", manifest)
    return Workload(root, {"arch": "sm_90a"})


def _flash(root: Path, tree: Path | None) -> Workload:
    if tree is None or not (tree / "csrc/flash_attn/src").is_dir():
        sys.exit("unpack the flash-attn 2.8.3 sdist, and name its folder with --tree")
    shutil.copytree(tree / "csrc/flash_attn/src", root / "src")
    halves = [
        f"-U__CUDA_NO_{name}__"
        for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")
    ]
    manifest: dict[str, object] = {
        "sources": [f"src/{name}" for name in _FLASH_FILES],
        "fuse": True,
        "torch": True,
        "include": [str(tree.resolve() / "csrc/cutlass/include")],
        "flags": [*halves, "--expt-extended-lambda", "--use_fast_math"],
        # A CPU build of PyTorch has the headers that these files need, and lacks the library.
        "link": ["-Wl,-z,undefs"],
    }
    write_project(root, "flash", manifest)
    return Workload(root, {"arch": "sm_80"})


WORKLOADS: dict[str, Callable[[Path, Path | None], Workload]] = {
    "gemm96": _gemms("gemm"),
    "gemm24": _gemms("gemm_fp16_64_*"),
    "light": _light,
    "generated": _generated,
    "flash": _flash,
}

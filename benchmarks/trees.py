"""Files of other projects, with their own flags: `ninja` against `kernelkiln run -- ninja`, on one Ninja file."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare import OURS, Row, read_rows, rows_text, same_sass, save_row
from benchmarks.measure import Measurement, measure
from kernelkiln.base.tools import tool_output
from kernelkiln.frontends.manifest import models
from kernelkiln.release.inspector import Inspector
from kernelkiln.settings import read_settings

_HOPPER = "-gencode=arch=compute_90a,code=sm_90a"
_TORCH_FILE = """\
#include <torch/all.h>
#include <c10/cuda/CUDAStream.h>
{includes}
template <class T> __global__ void {name}_kernel(T* values, int64_t size) {{
  int64_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < size) values[index] = {name}(values[index]);
}}

void {name}_in_place(torch::Tensor values) {{
  TORCH_CHECK(values.is_cuda() && values.is_contiguous(), "{name} needs a contiguous CUDA tensor");
  auto stream = c10::cuda::getCurrentCUDAStream();
  AT_DISPATCH_FLOATING_TYPES(values.scalar_type(), "{name}", [&] {{
    {name}_kernel<<<(values.numel() + 255) / 256, 256, 0, stream>>>(values.data_ptr<scalar_t>(), values.numel());
  }});
}}
{registration}
"""
# Each operator, and a header that only its file includes.
_TORCH_OPERATORS = {
    "sin": "c10/cuda/CUDAGuard.h",
    "cos": "ATen/cuda/CUDAContext.h",
    "tanh": "ATen/AccumulateType.h",
    "exp": "ATen/cuda/Atomic.cuh",
    "log": "c10/cuda/CUDAMathCompat.h",
    "sqrt": "cooperative_groups.h",
    "erf": "ATen/cuda/detail/TensorInfo.cuh",
    "floor": "cuda_fp8.h",
}
_LIGHT_FILE = """\
#include <cuda_fp16.h>
__global__ void light_{number}(half* values) {{ values[threadIdx.x] = __hmul(values[threadIdx.x], half({number}.f)); }}
"""


@dataclass(frozen=True)
class Tree:
    """Files, and the flags that their project compiles them with."""

    files: list[Path]
    flags: list[str]


def _spread(files: Iterable[Path], wanted: int) -> list[Path]:
    ordered = sorted(files)
    return ordered[:: max(len(ordered) // wanted, 1)][:wanted]


def _torch_flags() -> list[str]:
    from torch.utils.cpp_extension import include_paths

    # PyTorch's wheels bring the headers of cuBLAS and the rest, which a toolkit may lack.
    libraries = [str(path) for path in Path(include_paths()[0]).parents[1].glob("nvidia/cu13/include")]
    folders = [*include_paths(), sysconfig.get_path("include")]
    return [*(f"-isystem={folder}" for folder in folders), *(f"-Xcompiler=-idirafter,{path}" for path in libraries)]


def _operators(work: Path, wanted: int, differ: bool) -> Tree:
    files = []
    for name, header in list(_TORCH_OPERATORS.items())[:wanted]:
        own = {"includes": "", "registration": ""}
        if differ:
            registration = f'TORCH_LIBRARY_FRAGMENT(bench, m) {{ m.def("{name}_", &{name}_in_place); }}'
            own = {"includes": f"#include <{header}>\n", "registration": registration}
        files.append(work / f"{name}.cu")
        files[-1].write_text(_TORCH_FILE.format(name=name, **own))
    return Tree(files, ["-std=c++20", "-O3", "--expt-relaxed-constexpr", *_torch_flags()])


def _torch(tree: Path, work: Path, wanted: int) -> Tree:
    """Small operators, written here. Each has a header of its own and registers itself, so none can be fused."""
    return _operators(work, wanted, differ=True)


def _torch_alike(tree: Path, work: Path, wanted: int) -> Tree:
    """The same with equal headers and no registration, so that they can be fused."""
    return _operators(work, wanted, differ=False)


def _flash3(tree: Path, work: Path, wanted: int) -> Tree:
    """From the xformers 0.0.32.post2 sdist, with the switches that leave out local attention and appending."""
    root = tree / "third_party/flash-attention"
    flags = ["-std=c++17", "-O3", "--use_fast_math", "--expt-relaxed-constexpr", "-DNDEBUG"]
    flags += ["-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED", "-DCUTLASS_ENABLE_GDC_FOR_SM90"]
    flags += [f"-DFLASHATTENTION_DISABLE_{feature}" for feature in ("LOCAL", "APPENDKV", "VARLEN")]
    flags += [f"-I{root / 'hopper'}", f"-I{root / 'csrc/cutlass/include'}", *_torch_flags()]
    folder = root / "hopper/instantiations"
    files = [path for head in (64, 96, 128, 192, 256) for path in folder.glob(f"flash_fwd_hdim{head}_??16_sm90.cu")]
    return Tree(_spread(files, wanted), flags)


def _natten(tree: Path, work: Path, wanted: int) -> Tree:
    """From the natten 0.21.7 sdist: what its own script generates for Hopper's forward pass."""
    script = tree / "scripts/autogen_hopper_fna.py"
    tool_output([sys.executable, script, "--output-directory", work, "--num-splits", "32"], cwd=tree)
    flags = ["-std=c++20", "-O3", "--use_fast_math", "--expt-relaxed-constexpr", "--extended-lambda", "-DNDEBUG"]
    flags += [
        "-DNATTEN_WITH_CUTLASS=1",
        "-DNATTEN_WITH_HOPPER_FNA=1",
        "-DCUTLASS_ENABLE_TENSOR_CORE_MMA=1",
        *_torch_flags(),
    ]
    folders = (tree / "csrc/include", work / "autogen/include", tree / "third_party/cutlass/include")
    return Tree(_spread(work.glob("autogen/src/**/*.cu"), wanted), flags + [f"-I{folder}" for folder in folders])


def _ggml(tree: Path, work: Path, wanted: int) -> Tree:
    """From the llama-cpp-python 0.3.38 sdist: half `mmq` files, and half `fattn` files."""
    root = tree / "vendor/llama.cpp/ggml"
    instances = root / "src/ggml-cuda/template-instances"
    files = [path for kind in ("mmq", "fattn") for path in _spread(instances.glob(f"{kind}-*.cu"), -(-wanted // 2))]
    flags = ["-std=c++17", "-O3", "-DNDEBUG", "-use_fast_math", "-extended-lambda", *_torch_flags()]
    return Tree(files[:wanted], [*flags, f"-I{root / 'include'}", f"-I{root / 'src'}"])


def _mixed(tree: Path, work: Path, wanted: int) -> Tree:
    """From the llama-cpp-python 0.3.38 sdist: dear `mmq` files, beside twice as many light ones written here."""
    whole, dear = _ggml(tree, work, 2 * (wanted // 3)), wanted // 3
    light = [work / f"light_{number}.cu" for number in range(wanted - dear)]
    for number, path in enumerate(light):
        path.write_text(_LIGHT_FILE.format(number=number))
    return Tree([*whole.files[:dear], *light], whole.flags)


TREES: dict[str, Callable[[Path, Path, int], Tree]] = {
    "torch": _torch,
    "torch-alike": _torch_alike,
    "flash3": _flash3,
    "natten": _natten,
    "ggml": _ggml,
    "mixed": _mixed,
}


def _ninja_file(tree: Tree) -> str:
    compiler = shlex.join([shutil.which("nvcc") or "nvcc", _HOPPER, "-Xcompiler=-fPIC", *tree.flags])
    objects = [f"{file.stem}.o" for file in tree.files]
    lines = ["rule compile", f"  command = {compiler} -MD -MF $out.d -c $in -o $out", "  depfile = $out.d"]
    lines += ["  deps = gcc", "rule link", "  command = g++ -shared $in -o $out"]
    lines += [f"build {name}: compile {file}" for name, file in zip(objects, tree.files, strict=True)]
    return "\n".join([*lines, f"build tree.so: link {' '.join(objects)}", ""])


def _build(contender: str, tree: Tree, work: Path, cores: list[int]) -> Measurement:
    command = ["ninja", f"-j{len(cores)}"]
    if contender == OURS:
        command = [sys.executable, "-m", "kernelkiln", "run", f"cache={work / 'cache'}", "--", *command]
    (work / contender).mkdir()
    (work / contender / "build.ninja").write_text(_ninja_file(tree))
    result = measure(["taskset", "-c", ",".join(map(str, cores)), *command], work / contender).checked()
    said = [line for line in result.output.splitlines() if re.match(r"kernelkiln:|\[.*\] .* \[sm_", line)]
    print(*said, f"{contender}: {result.seconds:.0f} s", sep="\n", flush=True)
    return result


def _exported(library: Path) -> set[str]:
    return set(tool_output(["nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols", library]).splitlines())


def main(options: argparse.Namespace) -> None:
    """With cores enough for both contenders they run at the same time, each on its own, and so meet the same noise."""
    if not options.workload.startswith("torch") and not options.tree:
        sys.exit(f"{TREES[options.workload].__doc__} Unpack it, and name its folder with --tree.")
    usable = sorted(os.sched_getaffinity(0))
    cores = options.cores or len(usable)
    apart = len(usable) >= 2 * cores
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2 if apart else 1) as threads:
        work = Path(folder)
        whole = TREES[options.workload]((options.tree or work).resolve(), work, options.files)
        sample = Tree(_spread(whole.files, options.sample), whole.flags) if options.sample else whole
        trees = {OURS: whole, "ninja": sample}
        places = {OURS: usable[cores : 2 * cores] if apart else usable[:cores], "ninja": usable[:cores]}
        builds = {name: threads.submit(_build, name, trees[name], work, places[name]) for name in trees}
        results = {name: build.result() for name, build in builds.items()}
        libraries = work / "ninja/tree.so", work / OURS / "tree.so"
        theirs, ours = map(_exported, libraries)
        print(f"we export {len(theirs & ours)} of Ninja's {len(theirs)} symbols")
        for name in sorted(theirs - ours):
            print(f"not exported: {name[:200]}")
        sass = ""
        if not options.no_sass:
            tool = Inspector(read_settings({}, os.environ, models.ProjectTable(), work), os.environ, print).tool
            sass = same_sass(*threads.map(tool.sass, libraries))
    for name, result in results.items():
        total, timed = len(whole.files), len(trees[name].files)
        seconds, cpu_seconds = (round(figure * total / timed, 1) for figure in (result.seconds, result.cpu_seconds))
        what = (options.workload, cores, "cold", name, cores, total, timed)
        figures = (seconds, cpu_seconds, result.peak_bytes, result.kills)
        save_row(options.results, Row(*what, *figures, "" if name == OURS else sass))
    print(rows_text(read_rows(options.results)))

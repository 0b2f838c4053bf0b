"""kernelkiln, ccache and sccache on one Ninja file, through the changes that a CI job meets."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare import OURS
from benchmarks.measure import measure
from benchmarks.trees import TREES

CONTENDERS = (OURS, "ccache", "sccache")
WORKLOADS = {"caches-ggml": "ggml", "caches-torch": "torch"}
_OWN_HEADER = "#pragma once\nconstexpr int block_size = 256;\n"
_BINDINGS = """\
#include "operators.h"
#include <torch/all.h>
void sin_in_place(torch::Tensor values);
TORCH_LIBRARY(bindings, m) { m.def("sin_", &sin_in_place); }
"""


class Files(NamedTuple):
    """A tree's files, of which the first is the one that is edited. All CUDA files include the `header`."""

    cuda: list[Path]
    host: list[Path]
    header: Path
    flags: list[str]


def _files(workload: str, tree: Path, wanted: int) -> Files:
    found = TREES[workload](tree, tree, wanted)
    if workload == "ggml":
        sources = found.files[0].parents[2]
        host = [sources / name for name in ("ggml-alloc.c", "ggml-backend.cpp", "ggml-quants.c", "gguf.cpp")]
        return Files(found.files, host, sources / "ggml-cuda/common.cuh", found.flags)
    for path in found.files:
        path.write_text(f'#include "operators.h"\n{path.read_text()}')
    (tree / "operators.h").write_text(_OWN_HEADER)
    (tree / "bindings.cpp").write_text(_BINDINGS)
    return Files(found.files, [tree / "bindings.cpp"], tree / "operators.h", found.flags)


def _ninja_file(files: Files, launcher: str, numbers: list[int]) -> str:
    nvcc = os.path.realpath(shutil.which("nvcc") or "nvcc")
    flags = [word for flag in files.flags for word in (flag.split("=", 1) if flag.startswith("-isystem=") else [flag])]
    folders = [word for word in flags if word.startswith(("-I", "-isystem", "/"))]
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    commands = {
        ".cu": [nvcc, *targets, "-Xcompiler=-fPIC", *flags],
        ".cpp": ["g++", "-O2", "-fPIC", *(flag for flag in flags if flag.startswith("-std")), *folders],
        ".c": ["gcc", "-O2", "-fPIC", *folders],
    }
    lines = []
    for suffix, command in commands.items():
        lines += [f"rule {suffix[1:]}", f"  command = {launcher} {shlex.join(command)} -MD -MF $out.d -c $in -o $out"]
        lines += ["  depfile = $out.d", "  deps = gcc"]
    lines += [f"build {file.stem}.o: {file.suffix[1:]} {file}" for file in (*files.cuda, *files.host)]
    return "\n".join([*lines, ""])


class Contender:
    """One tool with its own copies of the tree, its own cache and its own cores.

    Each is told that the tree may move: `paths=any`, ccache's `base_dir` and sccache's `basedirs`.
    """

    def __init__(self, name: str, options: argparse.Namespace, work: Path, cores: list[int]) -> None:
        self._name, self._options, self._work, self._cores = name, options, work, cores
        self._trees = [work / "first", work / "second"]
        self._environ = {
            "CCACHE_DIR": work / "cache",
            "CCACHE_BASEDIR": work,
            "CCACHE_NOHASHDIR": 1,
            "CCACHE_SLOPPINESS": "include_file_ctime,include_file_mtime",
            "SCCACHE_DIR": work / "cache",
            "SCCACHE_BASEDIRS": ":".join(map(str, self._trees)),
            "SCCACHE_SERVER_UDS": work / "socket",
        }

    def _command(self, *words: str) -> list[str]:
        variables = [f"{name}={value}" for name, value in self._environ.items()]
        return ["taskset", "-c", ",".join(map(str, self._cores)), "env", *variables, *words]

    def _copy(self, tree: Path) -> Files:
        tree.mkdir(parents=True)
        if self._options.tree:
            shutil.copytree(self._options.tree / "vendor/llama.cpp/ggml", tree / "vendor/llama.cpp/ggml")
        return _files(WORKLOADS[self._options.workload], tree, self._options.files)

    def _build(self, row: str, tree: Path, files: Files, numbers: list[int]) -> tuple[str, float]:
        """In an empty build folder, as a CI job has."""
        shutil.rmtree(tree / "build", ignore_errors=True)
        (tree / "build").mkdir()
        (tree / "build/build.ninja").write_text(_ninja_file(files, self._name * (self._name != OURS), numbers))
        ours = [sys.executable, "-m", "kernelkiln", "run", f"cache={self._work / 'cache'}", "paths=any", "--"]
        command = [*(ours if self._name == OURS else ()), "ninja", "-C", "build", f"-j{len(self._cores)}"]
        result = measure(self._command(*command), tree).checked()
        closing_line = result.output.splitlines()[-1] if self._name == OURS else ""
        print(f"{row}, {self._name}: {result.seconds:.2f} s {closing_line}", flush=True)
        return row, result.seconds

    def _rows(self) -> Iterator[tuple[str, float]]:
        (first, second), both = self._trees, [80, 90]
        files, moved = self._copy(first), self._copy(second)
        yield self._build("cold", first, files, both)
        yield self._build("warm", first, files, both)
        yield self._build("another path", second, moved, both)
        yield self._build("fewer architectures", first, files, [90])
        files.header.write_text(f"{files.header.read_text()}// A remark.\n")
        yield self._build("a comment in a header", first, files, both)
        files.cuda[0].write_text(f"{files.cuda[0].read_text()}\n__global__ void added(int* out) {{ *out = 1; }}\n")
        yield self._build("one edited file", first, files, both)

    def seconds(self) -> dict[str, float]:
        self._work.mkdir()
        if self._name != "sccache":
            return dict(self._rows())
        subprocess.run(self._command("sccache", "--start-server"), check=True)
        try:
            return dict(self._rows())
        finally:
            subprocess.run(self._command("sccache", "--stop-server"), check=False)


def main(options: argparse.Namespace) -> None:
    """With cores enough for all three they run at the same time, each on its own, and so meet the same noise."""
    if options.workload == "caches-ggml" and not options.tree:
        sys.exit(f"{TREES['ggml'].__doc__} Unpack it, and name its folder with --tree.")
    usable = sorted(os.sched_getaffinity(0))
    cores = options.cores or len(usable)
    are_apart = len(usable) >= len(CONTENDERS) * cores
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(CONTENDERS) if are_apart else 1) as threads:
        places = (usable[number * cores * are_apart :][:cores] for number in range(len(CONTENDERS)))
        contenders = [Contender(name, options, Path(folder, name), next(places)) for name in CONTENDERS]
        columns = list(threads.map(Contender.seconds, contenders))
    print(f"| seconds | {' | '.join(CONTENDERS)} |", "|---" * 4 + "|", sep="\n")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(f'{column[row]:.2f}' for column in columns)} |")

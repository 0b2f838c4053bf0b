"""Proving that a toolkit works, by compiling, linking and running one tiny kernel."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.base.errors import ToolFailed
from kernelkiln.base.tools import run_tool
from kernelkiln.model.arch import Target
from kernelkiln.toolkits.gpus import Gpu
from kernelkiln.toolkits.toolkit import Toolkit

_PROGRAM = """\
#include <cstdio>
#include <cstdlib>

__global__ void answer(int* out) { *out = 42; }

int main(int, char** arguments) {
  int *memory = nullptr, result = 0;
  cudaError_t error = cudaSetDevice(atoi(arguments[1]));
  if (!error) error = cudaMalloc(&memory, sizeof result);
  if (!error) answer<<<1, 1>>>(memory), error = cudaGetLastError();
  if (!error) error = cudaMemcpy(&result, memory, sizeof result, cudaMemcpyDeviceToHost);
  puts(error ? cudaGetErrorString(error) : "the kernel gave a wrong result");
  return result != 42;
}
"""


def smoke_test(
    nvcc: Sequence[str], toolkit: Toolkit, target: Target, gpus: Sequence[Gpu], environ: Mapping[str, str]
) -> str:
    """What was shown to work. It raises ToolFailed for what does not."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "smoke.cu").write_text(_PROGRAM)
        command = [*nvcc, *target.gencode(), "smoke.cu", "-o", "smoke", *(f"-L{path}" for path in toolkit.library_dirs)]
        built = run_tool(command, {**environ, "TMPDIR": "."}, Path(folder))
        if built.returncode:
            raise ToolFailed("a tiny kernel does not build", built.stdout)
        for index, gpu in enumerate(gpus):
            if target.fit(gpu.number, toolkit.nvcc_version):
                ran = run_tool([Path(folder, "smoke"), str(index)], environ)
                if ran.returncode:
                    raise ToolFailed(f"a tiny kernel builds, and does not run on the {gpu}", ran.stdout)
                return f"compiled, linked and ran on the {gpu}"
    return "compiled, not run: no GPU here fits"

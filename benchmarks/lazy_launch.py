"""What a launch of a loaded lazy kernel costs, against the same program from plain nvcc. It needs a GPU."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 7
PROGRAM = r"""
#include <algorithm>
#include <chrono>
#include <cstdio>
__global__ void nothing(int) {}
int main() {
  double rounds[101];
  for (double& microseconds : rounds) {
    auto began = std::chrono::steady_clock::now();
    for (int n = 0; n < 500; ++n) nothing<<<1, 1>>>(n);
    microseconds = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - began).count() / 500;
    if (cudaGetLastError() || cudaDeviceSynchronize()) return 1;
  }
  std::sort(rounds, rounds + 101);
  printf("%f", rounds[50]);
}
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        environ = os.environ | {"KERNELKILN_CACHE": f"{folder}/cache"}
        Path(folder, "launch.cu").write_text(PROGRAM)
        starts = {"plain": [], "lazy": [sys.executable, "-m", "kernelkiln", "run", "lazy=all", "--"]}
        for name, start in starts.items():
            command = [*start, "nvcc", "-O2", "-arch=native", "launch.cu", "-o", name]
            subprocess.run(command, cwd=folder, env=environ, check=True)
        rounds = [
            [float(subprocess.check_output(f"{folder}/{name}", env=environ)) for name in starts] for _ in range(ROUNDS)
        ]
    plain, lazy = map(statistics.median, zip(*rounds, strict=True))
    print(f"a launch: plain {plain:.3f} us, lazy {lazy:.3f} us, difference {lazy - plain:.3f} us")

"""Tuning the demo's fp16 GEMMs on the GPU, and what the kept set is worth when everything is timed again."""

from __future__ import annotations

import functools
import importlib
import shutil
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import measure
from benchmarks.workloads import REPOSITORY
from kernelkiln.release.invoke import scons_command
from kernelkiln.tuning.gpu import GpuContext
from kernelkiln.tuning.results import Results, read_results

CALLS = 2000


def _tune(root: Path, build: str) -> Results:
    command = [sys.executable, "-m", "kernelkiln", "tune", "arch=sm_90a", "cache=cache", f"build={build}"]
    result = measure(command, root).checked()
    print(f"{result.output}tuning took {result.seconds:.0f} s", flush=True)
    return read_results(root / build)[0]


def _launch_microseconds(call: Callable[[], object], wait: Callable[[], object]) -> float:
    return min(timeit.repeat(call, wait, time.perf_counter, 10, CALLS // 10)) / (CALLS // 10) * 1e6


def _on_gpu(root: Path, again: Results) -> None:
    import torch

    sys.path.insert(0, str(root / "kept/python"))
    library = importlib.import_module(next((root / "kept/python").iterdir()).name)
    gpu, chosen, to_torch = GpuContext(), [], []
    for measured in again.shapes:
        m, n, k = (int(measured.shape[name]) for name in "mnk")
        a, b = (torch.rand(rows, k, device="cuda", dtype=torch.float16) * 2 - 1 for rows in (m, n))
        ours = gpu.microseconds(functools.partial(library.gemm, a, b, torch.empty(m, n, device="cuda")), 25)
        chosen.append(measured.microseconds[library.gemm.last_instance])
        to_torch.append(gpu.microseconds(functools.partial(torch.matmul, a, b.T), 25) / ours)

    def over_chosen(times: list[float]) -> float:
        return statistics.geometric_mean(time / ours for time, ours in zip(times, chosen, strict=True))

    all_times = [again.times(measured) for measured in again.shapes]
    everywhere = set(all_times[0]).intersection(*all_times)
    single = min(over_chosen([times[name] for times in all_times]) for name in everywhere)
    print(f"the table's time over the best candidate's: {1 / over_chosen([min(t.values()) for t in all_times]):.3f}")
    print(f"the best single instance's time over the table's: {single:.3f}")
    print(f"torch.matmul's time over the table's: {statistics.geometric_mean(to_torch):.3f}")
    a, d = torch.zeros(64, 64, device="cuda", dtype=torch.float16), torch.zeros(64, 64, device="cuda")
    calls = {
        "the call that writes": lambda: library.gemm(a, a, d),
        "the call that returns its result": lambda: library.gemm(a, a),
        "torch.add": lambda: torch.add(d, d, out=d),
        "torch.matmul": lambda: torch.matmul(a, a),
    }
    for name, call in calls.items():
        print(f"{name} launches in {_launch_microseconds(call, torch.cuda.synchronize):.1f} us")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "demo")
        shutil.copytree(REPOSITORY / "examples/demo", root, ignore=shutil.ignore_patterns("build", ".*", "tuned"))

        def build(name: str, cache: str, only: list[str]) -> None:
            variables = {"arch": "sm_90a", "build": name, "cache": cache, "only": ",".join(only)}
            result = measure(scons_command(root, variables), root).checked()
            print(f"building {name}: {result.seconds:.0f} s, {result.cpu_seconds:.0f} CPU s", flush=True)

        build("whole", "cache", ["gemm_fp16_*"])
        first = _tune(root, "first")
        (table,) = root.glob("kernels/gemm/tuned/*")
        text = table.read_text()
        print(text)
        again = _tune(root, "again")
        table.write_text(text)
        build("kept", "off", first.kept)
        _on_gpu(root, again)

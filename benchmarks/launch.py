"""The cost of calling a selected kernel from Python, against a PyTorch operator. It needs a GPU and a build."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable
from pathlib import Path

CALLS = 500
ROUNDS = 40


def main(build: Path) -> None:
    import torch

    sys.path.insert(0, str(build / "python"))
    kernel = importlib.import_module("kiln_kernels").fp4.select(dtype="fp32", block=16)
    x = torch.randn(256, device="cuda")
    out, packed, scales = (
        torch.empty_like(x),
        torch.empty(128, dtype=torch.uint8, device="cuda"),
        torch.empty(16, device="cuda"),
    )

    def microseconds(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - began) / CALLS * 1e6

    rounds = [
        (microseconds(lambda: kernel(x, packed, scales, 256)), microseconds(lambda: torch.add(x, x, out=out)))
        for _ in range(ROUNDS)
    ]
    ours, theirs = (sorted(column)[ROUNDS // 2] for column in zip(*rounds, strict=True))
    print(f"{torch.cuda.get_device_name()}: kernel {ours:.2f} us, torch.add {theirs:.2f} us, ratio {ours / theirs:.2f}")

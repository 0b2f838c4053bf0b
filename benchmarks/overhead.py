"""What `run` costs where the compiler has almost nothing to do: many tiny files, and one file beside a full cache."""

from __future__ import annotations

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure
from kernelkiln.cache.action_cache import ActionCache
from kernelkiln.cache.store import Store
from kernelkiln.model.action import Action
from kernelkiln.plan.costs import Sample
from kernelkiln.state.learned import COSTS_FILE, Learned

FILES, ENTRIES, LEARNED_COSTS = 300, 30_000, 5_000
RUN = (sys.executable, "-m", "kernelkiln", "run")


def _tiny_files(root: Path) -> float:
    """Our CPU time over the plain build's."""
    for number in range(FILES):
        (root / f"f{number}.c").write_text(f'#include <stdio.h>\nint f{number}(void) {{ return puts("{number}"); }}\n')
    (root / "Makefile").write_text("all: $(patsubst %.c,%.o,$(wildcard *.c))\n")
    shutil.rmtree(root / "cache", ignore_errors=True)
    make = ["make", "-B", "-j2", "CC=gcc"]
    plain, ours = (measure([*start, *make], root).checked() for start in ((), (*RUN, "cache=cache", "--")))
    return ours.cpu_seconds / plain.cpu_seconds


def _fill(folder: Path) -> None:
    cache = ActionCache(Store.at(folder))
    for number in range(ENTRIES):
        cache.put(Action([["cc"]], {"a.c": str(number)}, ["object"]), {}, {"object": b"%d" % number})
    costs = {f"run/{number}@sm_80@13.0": [Sample(1, 1.0, 2**28)] for number in range(LEARNED_COSTS)}
    Learned(costs).write(folder / COSTS_FILE)


def _one_file(root: Path, compiler: str, source: str, rounds: int) -> tuple[float, float]:
    """The median seconds of a compile that misses, with an empty cache and with the full one."""
    seconds: dict[str, list[float]] = {"empty": [], "full": []}
    for number in range(rounds):
        shutil.rmtree(root / "empty", ignore_errors=True)
        (root / source).write_text(f"int a{number};\n")
        for cache, times in seconds.items():
            times.append(measure([*RUN, f"cache={cache}", "--", compiler, "-c", source], root).checked().seconds)
    return statistics.median(seconds["empty"]), statistics.median(seconds["full"])


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        measure([*RUN, "--", "true"], root).checked()
        ratios = sorted(_tiny_files(root) for _ in range(rounds))
        print(f"{FILES} tiny C files, CPU time over the plain build's:", *(f"{ratio:.2f}" for ratio in ratios))
        _fill(root / "full")
        for compiler, source in (("gcc", "one.c"), ("nvcc", "one.cu")):
            empty, full = _one_file(root, compiler, source, 3 * rounds)
            print(f"{source}: {empty:.2f} s, and {full:.2f} s beside {ENTRIES} results: {full / empty:.2f}")

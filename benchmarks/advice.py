"""Whether the report is right: on small trees that are slow for one reason each, and after its first advice."""

from __future__ import annotations

import csv
import json
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import measure

KERNELKILN = (sys.executable, "-m", "kernelkiln")
# Our steps, by the start of their names in `nvcc --time`.
PHASES = {
    "gcc (preprocessing": ("preprocess",),
    "cudafe++": ("cudafe++",),
    "cicc": ("cicc's front end", "cicc's optimiser"),
    "ptxas": ("ptxas",),
    "gcc (compiling": ("host compile",),
}
Files = Mapping[str, str]


def _small(number: int) -> str:
    return f"__global__ void small{number}(float* x) {{ x[0] += {number}; }}\n"


def _with_headers(follows: bool) -> Files:
    """Each file has a macro of its own, so that none share the parse."""
    unused = "" if follows else "#include <cub/cub.cuh>\n"
    return {f"f{n}.cu": f"#define FILE_NUMBER {n}\n{unused}{_small(n)}" for n in range(4)}


def _with_one_template(follows: bool) -> Files:
    """It counts the leaves of a tree, each of which is a class."""
    slow = """
        template <int Depth, long Path> struct Leaves {
          static constexpr long count = Leaves<Depth - 1, 2 * Path>::count + Leaves<Depth - 1, 2 * Path + 1>::count;
        };
        template <long Path> struct Leaves<0, Path> { static constexpr long count = 1; };
    """
    quick = "template <int Depth, long Path> struct Leaves { static constexpr long count = 1L << Depth; };\n"
    kernel = "__global__ void count{0}(long* x) {{ x[0] = Leaves<15, {0}>::count; }}\n"
    return {f"f{n}.cu": (quick if follows else slow) + kernel.format(n) for n in range(4)}


def _heavy(name: str) -> str:
    """It is one statement to the optimiser, and thousands to ptxas."""
    steps = "".join(
        f"fma.rn.f32 v{n % 150}, v{(7 * n + 1) % 150}, v{(13 * n + 5) % 150}, v{n % 150};" for n in range(9000)
    )
    loads = "".join(f"ld.f32 v{n}, [%0+{128 * n}];" for n in range(150))
    stores = "".join(f"st.f32 [%0+{128 * n}], v{n};" for n in range(150))
    code = f"{{ .reg .f32 v<150>; {loads}{steps * 3}{stores} }}"
    return f'__global__ void {name}(float* x) {{ asm volatile("{code}" :: "l"(x + threadIdx.x) : "memory"); }}\n'


def _with_long_ptxas(_: bool) -> Files:
    return {f"f{n}.cu": _heavy(f"heavy{n}") for n in range(4)}


def _with_one_long_file(_: bool) -> Files:
    body = "float v = x[0];\n#pragma unroll\nfor (int i = 0; i < 64; ++i) v = sinf(v * (i + {})) + x[i];\nx[0] = v;"
    long = "".join(f"__global__ void wave{n}(float* x) {{ {body.format(n)} }}\n" for n in range(24))
    return {"long.cu": long} | {f"f{n}.cu": _small(n) for n in range(3)}


class Tree(NamedTuple):
    """`files` gives it as it is, or once its user has followed the advice. That may be to change the `variables`."""

    files: Callable[[bool], Files]
    variables: tuple[str, ...] = ()
    first_variables: tuple[str, ...] = ()


TREES = {
    "headers": Tree(_with_headers),
    "templates": Tree(_with_one_template),
    "ptxas": Tree(_with_long_ptxas, ("KERNELKILN_PROFILE=dev",)),
    "long file": Tree(_with_one_long_file, first_variables=("KERNELKILN_PIECES=off",)),
}


def write(folder: Path, files: Files, flags: str = "") -> None:
    for name, text in files.items():
        (folder / name).write_text(text)
    rule = f"rule nvcc\n  command = nvcc -gencode arch=compute_90,code=sm_90 {flags} -c $in -o $out\n"
    (folder / "build.ninja").write_text(rule + "".join(f"build {name}.o: nvcc {name}\n" for name in files))


def _reported(files: Files, *variables: str, environ: tuple[str, ...] = ()) -> tuple[float, dict[str, Any]]:
    """A cold build's seconds, and its report."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), files)
        command = ["env", *environ, *KERNELKILN, "run", "cache=off", "build=state", *variables, "--", "ninja"]
        seconds = measure(command, Path(folder)).checked().seconds
        return seconds, json.loads(
            subprocess.check_output([*KERNELKILN, "report", "--json", "build=state"], cwd=folder)
        )


def _nvccs_own_times(files: Files) -> Counter[str]:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), files, "--time times.csv")
        measure(["ninja", "-j1"], Path(folder)).checked()
        times: Counter[str] = Counter()
        for row in csv.reader(Path(folder, "times.csv").read_text().splitlines()):
            for phase in (phase for phase in PHASES if row[1].strip().startswith(phase)):
                times[phase] += round(float(row[6]))
        return times


def _compare_steps(files: Files, rounds: int, variables: Sequence[str]) -> None:
    """The two run at once, each on one core, since the machine's speed drifts."""
    ours, theirs = Counter[str](), Counter[str]()
    for _ in range(rounds):
        with ThreadPoolExecutor(1) as thread:
            plain = thread.submit(_nvccs_own_times, files)
            steps = _reported(files, "jobs=1", *variables)[1]["steps"]
        theirs += plain.result()
        ours.update({phase: round(1000 * sum(steps.get(name, 0) for name in names)) for phase, names in PHASES.items()})
    for phase in PHASES:
        times = f"{ours[phase] / rounds / 1000:.2f} s, by nvcc --time {theirs[phase] / rounds / 1000:.2f} s"
        print(f"  {' and '.join(PHASES[phase])}: {times}, {ours[phase] / theirs[phase] - 1:+.0%}", flush=True)


def main(rounds: int, variables: Sequence[str]) -> None:
    """The `variables` are for the builds whose steps are compared with nvcc's."""
    for name, tree in TREES.items():
        saved, estimates = [], []
        for _ in range(rounds):
            seconds, report = _reported(tree.files(False), environ=tree.first_variables)
            saved.append(seconds - _reported(tree.files(True), environ=tree.variables)[0])
            estimates.append(report["changes"][0]["estimated_seconds"])
        estimate, real = statistics.median(estimates), statistics.median(saved)
        print(
            f"{name}, {seconds:.1f} s: the first cause is '{report['changes'][0]['cause']}'",
            *report["advice"],
            sep="\n  ",
        )
        print(f"  estimated {estimate:.1f} s, saved {real:.1f} s: {real / estimate:.2f}x", flush=True)
        _compare_steps(tree.files(False), rounds, variables)

"""The CPU time that the service of `kernelkiln run` takes for one compile, in small builds and in large ones.

The compiler is a stand-in that only writes its files, so that thousands take minutes. Workers are not counted.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from kernelkiln.report.plan import table

SMALL_RUNS = 5
STAND_IN = r"""
#include <stdio.h>
#include <string.h>
int main(int count, char** words) {
  char *output = 0, *depfile = 0, *source = 0;
  for (int i = 1; i < count; i++) {
    if (!strcmp(words[i], "--version")) return puts("Cuda compilation tools, release 13.0, V13.0.1"), 0;
    if (!strcmp(words[i], "--help")) return puts("'sm_80'"), 0;
    if (!strcmp(words[i], "--dryrun")) return 0;
    if (!strcmp(words[i], "-o")) output = words[i + 1];
    if (!strcmp(words[i], "-MF")) depfile = words[i + 1];
    if (!strcmp(words[i], "-c")) source = words[i + 1];
  }
  if (output) fputs(source, fopen(output, "w"));
  if (depfile) fprintf(fopen(depfile, "w"), "%s : %s\n", output, source);
}
"""
# Each build's compile command, and what runs it.
BUILDS = {
    "Ninja": ("bin/nvcc", ["ninja", "-j8"]),
    "Make, no graph": ("bin/nvcc", ["make", "-r", "-j8"]),
    "Make, no graph, flags of their own": ("bin/nvcc -DOWN=$*0", ["make", "-r", "-j8"]),
    "Make, no graph, no limit on -j": ("bin/nvcc", ["make", "-r", "-j"]),
    "Make, C++ files, no limit on -j": ("bin/stand-in-g++", ["make", "-r", "-j"]),
}


def _write_tree(root: Path, compiler: str, files: int) -> None:
    (root / "bin").mkdir()
    for name in ("nvcc", "ptxas", "stand-in-g++"):
        subprocess.run(["gcc", "-x", "c", "-", "-o", root / "bin" / name], input=STAND_IN, text=True, check=True)
    suffix, stems = "cpp" if "g++" in compiler else "cu", [f"k{number}" for number in range(files)]
    for stem in stems:
        (root / f"{stem}.{suffix}").write_text(f"int {stem};\n")
    objects = " ".join(f"{stem}.o" for stem in stems)
    (root / "Makefile").write_text(f"all: {objects}\n%.o: %.{suffix}\n\t@{compiler} -c $< -o $@\n")
    edges = "".join(f"build {stem}.o: cu {stem}.{suffix}\n" for stem in stems)
    (root / "build.ninja").write_text(f"rule cu\n  command = {compiler} -c $in -o $out\n{edges}")
    (root / "first").mkdir()
    (root / f"first/first.{suffix}").touch()


def _milliseconds_a_compile(compiler: str, command: Sequence[str], files: int) -> float:
    """One compile goes first and is not counted, since it pays for imports and probes."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        _write_tree(root, compiler, files)
        script = f'{compiler.split()[0]} -c first/first.* -o first.o; echo; read _; "$@" > log; echo $?; read _'
        variables = ["fuse=off", f"cache={root / 'cache'}", f"build={root / 'run'}"]
        words = [sys.executable, "-m", "kernelkiln", "run", *variables, "--", "sh", "-c", script, "sh", *command]
        pipe = subprocess.PIPE
        with subprocess.Popen(words, cwd=root, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0) as run:
            assert run.stdin and run.stdout
            run.stdout.readline()
            service = next(each for each in psutil.Process(run.pid).children() if each.name().startswith("python"))
            before = sum(service.cpu_times()[:2])
            run.stdin.write(b"\n")
            if run.stdout.readline() != b"0\n" or len(list(root.glob("k*.o"))) != files:
                sys.exit(f"{command} failed")
            seconds = sum(service.cpu_times()[:2]) - before
            run.stdin.write(b"\n")
        return 1000 * seconds / files


def main(many: int = 5000, few: int = 50) -> None:
    rows: list[Sequence[object]] = [("build", f"ms at {few} files", f"ms at {many}", "ratio")]
    for name, (compiler, command) in BUILDS.items():
        runs = sorted(_milliseconds_a_compile(compiler, command, few) for _ in range(SMALL_RUNS))
        small, large = runs[SMALL_RUNS // 2], _milliseconds_a_compile(compiler, command, many)
        rows.append((name, f"{small:.1f} ({runs[0]:.1f} to {runs[-1]:.1f})", f"{large:.1f}", f"{large / small:.2f}"))
        print(*rows[-1], sep="; ", file=sys.stderr)
    print(table(rows))

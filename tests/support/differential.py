"""Random small projects, edited and built step by step, against plain nvcc.

`python -m support.differential FIRST_SEED SEEDS STEPS`, with `tests` on PYTHONPATH, runs more of it than the tests do.
"""

import hashlib
import os
import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from support import hazards
from support.projects import Project, clean_environment

FILES = 3
CALL = "import ctypes, sys; l = ctypes.CDLL(sys.argv[1]); print([l[name]() for name in sys.argv[2:] * 2])"
LAUNCHERS = """\
#pragma once
#include "config.h"
static int configured;
template <int N> int run() { %s }
"""
LAUNCHER_BODIES = ["return N + CONFIG;", "return N * 2;", "if (!configured) configured = N; return configured;"]


class Walk:
    """One project's history. `counts` has its steps, and those that fused or refused to."""

    def __init__(self, top, seed, nvcc="nvcc"):
        self.top, self.chance, self.nvcc, self.counts = top, random.Random(seed), nvcc, Counter()
        (top / "objects").mkdir()
        (top / "p0").mkdir()
        self.project = Project(top / "p0", clean_environment(top / "cache0")).create(families=False)
        self.history = []
        # Files that begin with PyTorch's header are forked where they are not fused.
        self.header = hazards.HEADER + ("#include <torch/all.h>\n" if seed % 2 else "")
        self.project.write(
            {
                "kernels/files/kernel.toml": 'sources = ["src/*.cu"]\nfuse = true\ninclude = ["near", "far"]\n',
                "kernels/k/kernel.toml": 'headers = ["k.cuh"]\ncall = "run<{{ n }}>"\n'
                'include = ["far"]\naxes.n = [1, 2]\n',
                "src/common.h": self.header,
                "far/torch/all.h": "#pragma once\n",
                "kernels/k/k.cuh": LAUNCHERS % LAUNCHER_BODIES[0],
                "far/config.h": "#define CONFIG 1\n",
                "near/.keep": "",
                **hazards.LIBRARY,
            }
        )
        for number in range(1, FILES + 1):
            self.write_file(number)

    def write_file(self, number):
        chance = self.chance
        declarations = list(hazards.DECLARATIONS.values()) if chance.random() < 0.4 else hazards.HARMLESS_DECLARATIONS
        expressions = list(hazards.EXPRESSIONS.values()) if chance.random() < 0.65 else hazards.HARMLESS_EXPRESSIONS
        # A hazard needs a victim, so a file often uses what a neighbour does, and several things at once.
        expression = " + ".join(f"({text}) * {3**n}" for n, text in enumerate(chance.sample(expressions, 3)))
        self.project.write({f"src/s{number}.cu": hazards.source(number, chance.choice(declarations), expression)})

    def toggle(self, name, text):
        path = self.project.root / name
        if path.exists():
            path.unlink()
        else:
            path.write_text(text)

    def change(self):
        chance, project, value = self.chance, self.project, self.chance.randint(2, 9)
        kind = chance.choice(
            ["file"] * 6 + ["header", "library", "launcher", "shadow", "probe", "config", "move", "import", "clean"]
        )
        if kind == "file":
            self.write_file(chance.randint(1, FILES))
        elif kind == "header":
            project.write({"src/common.h": self.header + chance.choice(["", "", "", *hazards.HEADER_EXTRAS])})
        elif kind == "library":
            project.write(chance.choice([hazards.LIBRARY, hazards.LIBRARY_WITH_STATE]))
        elif kind == "launcher":
            project.write({"kernels/k/k.cuh": LAUNCHERS % chance.choice(LAUNCHER_BODIES)})
        elif kind == "shadow":
            self.toggle(chance.choice(["near/config.h", "src/config.h"]), f"#define CONFIG {value}\n")
        elif kind == "probe":
            self.toggle("near/tuning.h", f"#define TUNING {value}\n")
        elif kind == "config":
            project.write({"far/config.h": f"#define CONFIG {value % 3}\n"})
        elif kind == "move":
            self.project = project.copy_to(self.top / f"p{len(self.history) + 1}")
        else:
            if kind == "import" and self.history:
                project.kiln("cache", "export", self.top / "all.tgz")
                project.environ["KERNELKILN_CACHE"] = str(self.top / f"cache{len(self.history)}")
                project.kiln("cache", "import", self.top / "all.tgz")
            shutil.rmtree(project.root / "build", ignore_errors=True)
        return kind

    def plain_object(self, file, folders):
        """An object is made again whenever any text that could matter differs."""
        root = self.project.root
        headers = sorted(path for folder in (*folders, os.path.dirname(file)) for path in (root / folder).rglob("*.*h"))
        texts = [(str(path.relative_to(root)), path.read_text()) for path in (root / file, *headers)]
        made = self.top / "objects" / f"{hashlib.sha256(repr(texts).encode()).hexdigest()}.o"
        if not made.exists():
            flags = ["-gencode", "arch=compute_80,code=sm_80", "-Xcompiler", "-fPIC", *(f"-I{f}" for f in folders)]
            self.project.run(self.nvcc, *flags, "-c", file, "-o", made)
        return made

    def plain_results(self, names, files, folders):
        objects = [self.plain_object(file, folders) for file in files]
        self.project.run(self.nvcc, "-shared", *objects, "-o", self.top / "plain.so", "--no-device-link")
        return self.project.python("-IS", "-c", CALL, self.top / "plain.so", *names)

    def step(self):
        kind, chance, project = self.change(), self.chance, self.project
        words = [f"-j{chance.randint(1, 3)}", f"fuse={chance.choice(['auto', 2, 3, 3, 3])}"]
        output = project.scons(*words)
        self.history.append(f"{kind} {' '.join(words)}")
        functions, entries = [f"f{n}" for n in range(1, FILES + 1)], ["tiny_k_1", "tiny_k_2"]
        project.write(
            {
                f"alone/k{n}.cu": f'#include "k.cuh"\nextern "C" int tiny_k_{n}() {{ return run<{n}>(); }}'
                for n in (1, 2)
            }
        )
        expected = (
            self.plain_results(functions, [f"src/s{n}.cu" for n in range(1, FILES + 1)], ["near", "far"]),
            self.plain_results(entries, ["alone/k1.cu", "alone/k2.cu"], ["kernels/k", "far"]),
        )
        found = (
            project.python("-IS", "-c", CALL, project.library(""), *functions),
            project.python("-IS", "-c", CALL, project.library(), *entries),
        )
        sources = "".join(path.read_text() for path in sorted(project.root.glob("src/*.cu")))
        assert found == expected, f"{found} != {expected} after {self.history}\n{output}\n{sources}"
        self.counts["steps"] += 1
        self.counts["compiled a fused unit"] += bool(re.search(r"compiled \w+ \+\d(?!.*, forked)", output))
        self.counts["compiled a forked unit"] += ", forked" in output
        self.counts["linked fused files"] += any(project.root.glob("build/obj/sm_80/files_*-*.o"))
        self.counts["refused a unit"] += "not safe to fuse" in output


def walk(seed, steps, nvcc="nvcc"):
    with tempfile.TemporaryDirectory() as folder:
        history = Walk(Path(folder), seed, nvcc)
        for _ in range(steps):
            history.step()
        return history.counts


if __name__ == "__main__":
    first, seeds, steps = map(int, sys.argv[1:])
    total = Counter()
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as processes:
        for seed, result in [(seed, processes.submit(walk, seed, steps)) for seed in range(first, first + seeds)]:
            if error := result.exception():
                total["walks with a difference or a failure"] += 1
                print(f"seed {seed}: {error}")
            else:
                total += result.result()
            print(dict(total), flush=True)
    sys.exit(bool(total["walks with a difference or a failure"]))

"""Random small projects, edited and built step by step, against plain nvcc.

`python -m support.differential FIRST_SEED SEEDS STEPS [KIND...]`, with `tests` on PYTHONPATH, runs more of it than the
tests do. The seeds take turns among the kinds: manifests, `kernelkiln run` with Ninja and with Make, and files that are
aimed at fusing or at pieces. The machines of one walk share a remote store, whose entries are damaged now and then.
"""

import contextlib
import hashlib
import os
import random
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from kernelkiln.base.tools import Probes
from kernelkiln.frontends.commands.command import MOST_LIGHT_BYTES
from kernelkiln.toolkits.binary import without_file_ids
from kernelkiln.toolkits.toolkit import probe
from support import hazards, neighbours
from support.objects import device_code, strong_symbols
from support.piece_walk import PieceWalk
from support.projects import Project, clean_environment, wait_until, write_tree
from support.stores import HttpStore
from support.toolkits import installer_layout

FILES = 3
# The share of files that may hold what no unit can have. The others test the cut.
REFUSABLE_FILES = 0.2
CALL = "import ctypes, sys; l = ctypes.CDLL(sys.argv[1]); print([l[name]() for name in sys.argv[2:] * 2])"
LAUNCHERS = """\
#pragma once
#include "config.h"
static int configured;
template <int N> int run() { %s }
"""
# No GPU need run this kernel: its constant shows in the PTX and in the cubin.
STAMP = """\
__global__ void stamp@(unsigned* out) {
#ifdef __CUDA_ARCH__
  *out = 0x5AC30000 + __CUDA_ARCH__ * 16 + VALUE;
#endif
}
"""
# What a host file returns of the things that no depfile lists. Each has its own change in `RunWalk.change_own`.
UNLISTED = """\
#include "config.h"
#include <installed.h>
#if __has_include(<optional.h>)
#define OPTIONAL 1
#else
#define OPTIONAL 0
#endif
#ifndef SPECS
#define SPECS 0
#endif
#pragma pack(push, PACK)
struct packed { char c; double d; };
#pragma pack(pop)
__asm__(".data\\n@_bytes: .byte ASSEMBLER\\n.inc" "bin \\"far/embedded\\"\\n.text");
extern __attribute__((visibility("hidden"))) char @_bytes[];
#define UNLISTED (OPTIONAL + SPECS + sizeof(struct packed) + @_bytes[0] + 3 * @_bytes[1] + sizeof DATADIR)
"""
UNLISTED_CHANGES = ("assembler", "specs", "embedded", "sysroot", "environment", "pack")
# Two folders hold this. Each has its own count, so the sum is 2.
EQUAL_FILE = """\
template <class T> struct Count { static int n; };
template <class T> int Count<T>::n;
extern "C" { extern int sum; }
namespace { struct Tag {}; int start = sum += ++Count<Tag>::n; }
"""
HOST_FILES = {"src/h.cpp": 'extern "C" int h()', "src/c.c": "int c(void)"}
LAUNCHER_BODIES = ["return N + CONFIG;", "return N * 2;", "if (!configured) configured = N; return configured;"]


def random_pieces(chance):
    return f"pieces={chance.choice(['auto', 'auto', 2, 3])}"


def count_ways(counts, output):
    counts["steps"] += 1
    counts["compiled a fused unit"] += bool(re.search(r"compiled \S+ \+\d(?!.*, forked)|\([1-9] fused", output))
    counts["compiled a forked unit"] += ", forked" in output
    counts["compiled in pieces"] += bool(re.search(r"in \d+ pieces", output))
    counts["compiled a fused unit in pieces"] += bool(re.search(r"compiled \S+ \+\d(?!.*, forked).* pieces", output))
    counts["refused a unit"] += "is not fused" in output
    counts["reused steps"] += "cached step" in output
    counts["rebuilt a file from steps"] += "rebuilt" in output
    counts["took objects from the cache"] += bool(re.search(r"took [1-9]\d* from the cache", output))
    counts["fetched objects"] += bool(re.search(r"remote cache gave [1-9]", output))


class Walk:
    """One project's history. `cuda` is a toolkit's folder, and `counts` says what its steps did."""

    changes = (
        *["file"] * 2,
        *["files", "header", "config"] * 3,
        "library",
        "shadow",
        "probe",
        "move",
        "import",
        "clean",
        *["comment", "machine"] * 2,
        "damage",
    )

    commented = ("src/common.h", "far/config.h", "src/s1.cu")

    def __init__(self, top, seed, cuda):
        self.top, self.chance, self.cuda, self.counts = top, random.Random(seed), cuda, Counter()
        (top / "objects").mkdir()
        (top / "p0").mkdir()
        environ = clean_environment(top / "cache0") | {"KERNELKILN_CUDA": str(cuda)}
        self.store = HttpStore()
        environ["KERNELKILN_REMOTE_CACHE"] = self.store.url
        self.project = Project(top / "p0", environ).create(families=False)
        self.history = []
        # Files that begin with PyTorch's header are forked where they are not fused.
        self.header = hazards.HEADER + ("#include <torch/all.h>\n" if seed % 2 else "")
        files = {"src/common.h": self.header, "far/torch/all.h": "#pragma once\n", "far/config.h": "#define CONFIG 1\n"}
        self.project.write(files | {"near/.keep": "", **hazards.LIBRARY})
        self.numbers = list(range(1, FILES + 1))
        for number in self.numbers:
            self.write_file(number)

    def write_file(self, number):
        chance = self.chance
        may_be_refused = chance.random() < REFUSABLE_FILES
        declarations = list(hazards.DECLARATIONS.values()) if may_be_refused else hazards.HARMLESS_DECLARATIONS
        uses = [*hazards.EXPRESSIONS.values(), *(hazards.REFUSED_EXPRESSIONS if may_be_refused else [])]
        # A hazard needs a victim, so a file often uses what a neighbour does, and several things at once.
        texts = [*chance.sample(uses, 3), chance.choice(hazards.HARMLESS_EXPRESSIONS)]
        expression = " + ".join(f"({text}) * {3**n}" for n, text in enumerate(texts))
        text = hazards.source(number, chance.choice(declarations), expression) + self.stamp(number)
        self.project.write({f"src/s{number}.cu": text})

    def stamp(self, number):
        return ""

    def toggle(self, name, text):
        path = self.project.root / name
        if path.exists():
            path.unlink()
        else:
            path.write_text(text)

    def clean(self):
        shutil.rmtree(self.project.root / "build", ignore_errors=True)

    def change(self):
        chance, project, value = self.chance, self.project, self.chance.randint(2, 99)
        kind = chance.choice(self.changes)
        if kind in ("file", "files"):
            for number in chance.sample(self.numbers, 1 if kind == "file" else FILES):
                self.write_file(number)
        elif kind == "header":
            project.write({"src/common.h": f"{self.header}{chance.choice(['', *hazards.HEADER_EXTRAS])}// {value}\n"})
        elif kind == "library":
            project.write(chance.choice([hazards.LIBRARY, hazards.LIBRARY_WITH_STATE]))
        elif kind == "launcher":
            project.write({"kernels/k/k.cuh": LAUNCHERS % chance.choice(LAUNCHER_BODIES)})
        elif kind == "shadow":
            self.toggle(chance.choice(["near/config.h", "src/config.h"]), f"#define CONFIG {value}\n")
        elif kind == "probe":
            self.toggle("near/tuning.h", f"#define TUNING {value}\n")
        elif kind == "config":
            project.write({"far/config.h": f"#define CONFIG {value}\n"})
        elif kind == "comment":
            path = project.root / chance.choice(self.commented)
            before, after = chance.choice([("", f"// {value}\n"), (f"/* {value} */\n" * chance.choice([1, 9]), "")])
            path.write_text(before + path.read_text() + after)
        elif kind in ("move", "machine", "damage"):
            if kind == "move" or chance.random() < 0.5:
                self.project = project.copy_to(self.top / f"p{len(self.history) + 1}")
            if kind != "move":
                self.clean()
                self.project.environ["KERNELKILN_CACHE"] = str(self.top / f"cache{len(self.history) + 1}-own")
            self.store.damage(lambda _: kind == "damage" and chance.random() < 0.3)
        elif kind in ("targets", "host file", *UNLISTED_CHANGES):
            self.change_own(kind, value)
        else:
            if kind == "import" and self.history:
                project.kiln("cache", "export", self.top / "all.tgz")
                project.environ["KERNELKILN_CACHE"] = str(self.top / f"cache{len(self.history)}")
                project.kiln("cache", "import", self.top / "all.tgz")
            self.clean()
        return kind

    def plain_object(self, file, folders, flags):
        """An object is made again whenever any text that could matter differs."""
        root = self.project.root
        headers = sorted(path for folder in (*folders, os.path.dirname(file)) for path in (root / folder).rglob("*.*h"))
        texts = [(str(path.relative_to(root)), path.read_text()) for path in (root / file, *headers)]
        made = self.top / "objects" / f"{hashlib.sha256(repr([texts, flags]).encode()).hexdigest()}.o"
        if not made.exists():
            self.project.run(self.cuda / "bin/nvcc", *flags, *(f"-I{f}" for f in folders), "-c", file, "-o", made)
        return made

    @property
    def runtime(self):
        return [f"-L{self.cuda}/lib64", "-lcudart_static", "-ldl", "-lrt", "-lpthread"]

    def results(self, library, names):
        return self.project.python("-IS", "-c", CALL, library, *names)

    def plain_results(self, names, inputs):
        self.project.run("g++", "-shared", *inputs, *self.runtime, "-o", self.top / "plain.so")
        return self.results(self.top / "plain.so", names)

    def step(self):
        self.history.append(self.change())
        output, found, expected = self.build_and_compare()
        sources = "".join(path.read_text() for path in sorted(self.project.root.glob("src/*.cu")))
        assert found == expected, f"{found} != {expected} after {self.history}\n{output}\n{sources}"
        count_ways(self.counts, output)


class ManifestWalk(Walk):
    """`scons`, on a family of files and one of launchers."""

    changes = (*Walk.changes, "launcher")
    flags = ("-gencode", "arch=compute_80,code=sm_80", "-Xcompiler", "-fPIC")

    def __init__(self, top, seed, cuda):
        super().__init__(top, seed, cuda)
        launchers = 'headers = ["k.cuh"]\ncall = "run<{{ n }}>"\ninclude = ["far"]\naxes.n = [1, 2]\n'
        files = 'sources = ["src/*.cu"]\nfuse = true\ninclude = ["near", "far"]\n'
        alone = {
            f"alone/k{n}.cu": f'#include "k.cuh"\nextern "C" int tiny_k_{n}() {{ return run<{n}>(); }}' for n in (1, 2)
        }
        own = {"kernels/k/kernel.toml": launchers, "kernels/k/k.cuh": LAUNCHERS % LAUNCHER_BODIES[0]}
        self.project.write({"kernels/files/kernel.toml": files, **own, **alone})

    def build_and_compare(self):
        chance, project = self.chance, self.project
        words = [f"-j{chance.randint(1, 3)}", f"fuse={chance.choice(['auto', 2, 3, 3, 3])}", random_pieces(chance)]
        self.history[-1] += f" {' '.join(words)}"
        output = project.scons(*words)
        functions, entries = [f"f{n}" for n in self.numbers], ["tiny_k_1", "tiny_k_2"]
        files = [self.plain_object(f"src/s{n}.cu", ["near", "far"], self.flags) for n in self.numbers]
        launchers = [self.plain_object(f"alone/k{n}.cu", ["kernels/k", "far"], self.flags) for n in (1, 2)]
        found = self.results(project.library(""), functions), self.results(project.library(), entries)
        return output, found, (self.plain_results(functions, files), self.plain_results(entries, launchers))


def _contents(path):
    """An object's strong symbols, the kernels in its PTX, and the stamps in its PTX and its cubins."""
    data = path.read_bytes()
    kernels = re.findall(r"\.entry (\w+)", data.decode("latin-1"))
    in_ptx = [int(number) for number in re.findall(rb"\b15227\d{5}\b", data)]
    in_cubins = re.findall(rb"(?s)..\xc3\x5a", device_code(path))
    assert in_ptx and in_cubins
    return sorted(strong_symbols(path)), sorted(map(without_file_ids, kernels)), sorted(in_ptx), sorted(in_cubins)


class RunWalk(Walk):
    """`kernelkiln run` before Ninja or Make, with kills, plain builds, archives and any order of the link."""

    changes = (*Walk.changes, *["targets"] * 4, *["host file"] * 2, *UNLISTED_CHANGES * 2)
    commented = (*Walk.commented, "src/h.cpp", "src/c.c")

    def __init__(self, top, seed, cuda, tool):
        super().__init__(top, seed, cuda)
        self.tool = tool
        del self.project.environ["KERNELKILN_CUDA"]
        self.other_flags = ["-Xcompiler=-fPIC", "-Xfatbin=-compress=false", f"-I{cuda}/include"]
        self.other_flags += self.chance.choice([[], ["-O2"], ["-O3", "-lineinfo"], ["-O1", "-g"]])
        self.compilers = [("g++", "gcc"), ("clang++", "clang")][seed // 5 % 2 if shutil.which("clang") else 0]
        self.host_flags = self.chance.choice(["-O2", "-O1 -g", "-Wall"]).split()
        self.targets, self.environment, self.pack = [], "", 1
        self.project.write({"root/usr/include/.keep": "", "outer.specs": "%include <./inner.specs>\n"})
        self.project.write({"one/e.cu": EQUAL_FILE, "two/e.cu": EQUAL_FILE})
        for kind in ("targets", "host file", *UNLISTED_CHANGES):
            self.change_own(kind, 1)

    def stamp(self, number):
        value = self.chance.choice(["1", "2", "__LINE__", "CONFIG", "sizeof DATADIR"])
        return STAMP.replace("@", str(number)).replace("VALUE", value)

    @property
    def environment_flags(self):
        return ["-isystem", f"{self.environment}/include", f'-DDATADIR="{self.environment}/share"']

    @property
    def flags(self):
        return [*self.targets, *self.other_flags, *self.environment_flags]

    @property
    def host_commands(self):
        own = ["-fno-integrated-as"] if "clang" in self.compilers else ["-specs=outer.specs"]
        flags = [*self.host_flags, *own, *self.environment_flags, f"-DPACK={self.pack}"]
        flags += ["-fPIC", "-Inear", "-Ifar", "-Btools/", "--sysroot=root"]
        return {source: shlex.join([name, *flags]) for source, name in zip(HOST_FILES, self.compilers, strict=True)}

    def write_host_file(self, source, value):
        chance, name = self.chance, Path(source).stem
        uses = [str(value), "CONFIG", "__LINE__", "__builtin_LINE()", "sizeof __FILE__", "__TIMESTAMP__[18]"]
        body = f"  {chance.choice(['', '', 'int unused;'])}\n  return {chance.choice(uses)} + 100 * UNLISTED + sum;"
        start = UNLISTED.replace("@", name) + ("int sum;" if name == "c" else 'extern "C" int sum;')
        # A long file goes to a worker.
        padding = "\n" * chance.choice([0, 0, MOST_LIGHT_BYTES])
        self.project.write({source: f"{start}\n{HOST_FILES[source]} {{\n{body}\n}}\n{padding}"})

    def change_own(self, kind, value):
        chance, project = self.chance, self.project
        if kind == "targets":
            numbers = chance.choice([[80], [80], [90], [80, 90], [80, 86]])
            self.targets = [f"-gencode=arch=compute_{n},code=[sm_{n},compute_{n}]" for n in numbers]
        elif kind == "host file":
            for source in HOST_FILES:
                self.write_host_file(source, value)
        elif kind == "assembler":
            project.write({"tools/as": f'#!/bin/sh\nexec {shutil.which("as")} --defsym ASSEMBLER={value} "$@"\n'})
            (project.root / "tools/as").chmod(0o755)
        elif kind == "specs":
            project.write({"inner.specs": f"*cc1:\n+ -DSPECS={value}\n\n"})
        elif kind == "embedded":
            project.write({"far/embedded": bytes([value])})
        elif kind == "sysroot":
            self.toggle("root/usr/include/optional.h", "")
        elif kind == "pack":
            self.pack = chance.choice([1, 2, 4, 8])
        else:
            self.environment = self.top / ("e" * chance.randint(1, 3))
            write_tree(self.environment, {"conda-meta/history": "", "include/installed.h": ""})

    def plain_host_objects(self):
        """They are small, so they are made anew each time."""
        for source, command in self.host_commands.items():
            self.project.run(*shlex.split(command), "-c", source, "-o", self.top / f"{Path(source).stem}.o")
        return [self.top / f"{Path(source).stem}.o" for source in self.host_commands]

    def write_graph(self, order, link):
        compile_one = f"{self.cuda}/bin/nvcc {shlex.join(self.flags)} -Inear -Ifar -MD -MP -MF OUT.d -c IN -o OUT"
        objects = " ".join(f"build/s{number}.o" for number in order)
        hosts = {f"build/{Path(source).stem}.o": source for source in self.host_commands}
        equals = {f"build/{folder}.o": folder for folder in ("one", "two")}
        link = f"ar rcs build/all.a {objects} && g++ -shared {' '.join([*link, *hosts, *equals, *self.runtime])}"
        link, objects = f"{link} -o build/all.so", " ".join([objects, *hosts, *equals])
        compile_equal = f"cd IN && {self.cuda}/bin/nvcc -Xcompiler=-fPIC -c e.cu -o ../OUT"
        if self.tool == "ninja":
            command = compile_one.replace("OUT", "$out").replace("IN", "$in")
            lines = ["builddir = build", "rule cu", f"  command = {command}", "  depfile = $out.d", "  deps = gcc"]
            lines += ["rule link", f"  command = {link}", f"build build/all.so: link {objects}"]
            lines += [f"build build/s{number}.o: cu src/s{number}.cu" for number in order]
            lines += ["rule equal", f"  command = {compile_equal.replace('OUT', '$out').replace('IN', '$folder')}"]
            lines += [f"build {name}: equal {folder}/e.cu\n  folder = {folder}" for name, folder in equals.items()]
            for name, source in hosts.items():
                lines += [
                    f"rule {source[4]}",
                    f"  command = {self.host_commands[source]} -MMD -MF $out.d -c $in -o $out",
                ]
                lines += ["  depfile = $out.d", "  deps = gcc", f"build {name}: {source[4]} {source}"]
        else:
            lines = [f"build/all.so: {objects}", f"\t{link}", "build/%.o: src/%.cu"]
            lines += ["\t" + compile_one.replace("OUT", "$@").replace("IN", "$<"), "-include build/*.d"]
            for name, folder in equals.items():
                lines += [f"{name}: {folder}/e.cu", "\t" + compile_equal.replace("OUT", name).replace("IN", folder)]
            for name, source in hosts.items():
                lines += [f"{name}: {source}", f"\t{self.host_commands[source]} -MMD -MP -c $< -o $@"]
        self.project.write(
            {"build.ninja" if self.tool == "ninja" else "Makefile": "\n".join([*lines, ""]), "build/.keep": ""}
        )

    def forget_link(self):
        for name in ("all.a", "all.so"):
            (self.project.root / "build" / name).unlink(missing_ok=True)

    def kill_a_run(self, command):
        """It is killed once it has delivered an object, or after a while."""
        root = self.project.root
        before, deadline = self.object_times(), time.monotonic() + self.chance.choice([0.5, 1.5, 20])
        process = self.project.start(sys.executable, "-m", "kernelkiln", *command)
        while process.poll() is None and self.object_times() == before and time.monotonic() < deadline:
            time.sleep(0.002)
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            self.counts["killed a run"] += 1
        output = process.communicate()[0]
        wait_until(lambda: not any(each.info["cwd"] == str(root) for each in psutil.process_iter(["cwd"])))
        self.forget_link()
        return output

    def object_times(self):
        return [path.stat().st_mtime_ns for path in self.project.root.glob("build/s?.o")]

    def build_and_compare(self):
        chance, project = self.chance, self.project
        if self.history[-1] in ("shadow", "probe", "targets", *UNLISTED_CHANGES):
            # No build tool notices these, or a header that has appeared, and Make notices no flag.
            self.clean()
        self.counts["changed what no depfile lists"] += self.history[-1] in UNLISTED_CHANGES
        order, is_archive = chance.sample(self.numbers, FILES), chance.random() < 0.3
        functions = [f"f{number}" for number in (order[1:] if is_archive else order)]
        wanted = [f"-Wl,-u,{name}" for name in functions]
        self.write_graph(order, [*wanted, "build/all.a"] if is_archive else [f"build/s{n}.o" for n in order])
        self.forget_link()
        tool = [self.tool, f"-j{chance.randint(1, 3)}"]
        run = ["run", f"jobs={chance.randint(1, 3)}", f"fuse={chance.choice(['auto', 2, 3, 3, 3])}"]
        run += [random_pieces(chance), "--", *tool]
        is_killed, is_plain = chance.random() < 0.15, chance.random() < 0.1
        is_plain = is_plain or (is_killed and chance.random() < 0.5)
        self.history[-1] += f" {' '.join(run)} {order} {is_archive=} {is_killed=} {is_plain=}"
        output = self.kill_a_run(run) if is_killed else ""
        output += project.run(*tool) if is_plain else project.kiln(*run)
        self.counts.update({"built plainly": is_plain, "linked an archive": is_archive, f"with {self.compilers[1]}": 1})

        objects = [self.plain_object(f"src/s{number}.cu", ["near", "far"], self.flags) for number in order]
        (self.top / "plain.a").unlink(missing_ok=True)
        project.run("ar", "rcs", self.top / "plain.a", *objects)
        functions, hosts = [*functions, "h", "c"], self.plain_host_objects()
        hosts += [self.plain_object(f"{folder}/e.cu", [], ["-Xcompiler=-fPIC"]) for folder in ("one", "two")]
        results = self.plain_results(functions, [*([*wanted, self.top / "plain.a"] if is_archive else objects), *hosts])
        ours = [_contents(project.root / f"build/s{number}.o") for number in order]
        return (
            output,
            (self.results(project.root / "build/all.so", functions), ours),
            (results, list(map(_contents, objects))),
        )


class NeighbourWalk:
    """Each step deals a few of the pairs of `neighbours` out among three files, and links each object alone too."""

    names = ("fa", "fb", "fc")
    flags = (
        "",
        "-O2",
        "-O2",
        "-O3 -lineinfo",
        "-O1 -g",
        f"-O3 {neighbours.WITH_FMA}",
        "-O2 -Xcompiler=-fvisibility=hidden",
    )

    def __init__(self, top, seed, cuda):
        (top / "root").mkdir()
        self.project = Project(top / "root", clean_environment(top / "cache"))
        self.chance, self.cuda, self.counts = random.Random(seed), cuda, Counter()

    def pairs(self, is_large):
        """Most steps have only pairs that may fuse, since one that may not hides all others."""
        chance = self.chance
        usable = [pair for pair in neighbours.PAIRS.values() if not is_large or pair.says_if_large is not None]
        harmless = [pair for pair in usable if pair.says == neighbours.FUSES and not (is_large and pair.says_if_large)]
        others = [pair for pair in usable if pair not in harmless]
        return chance.sample(harmless, chance.randint(1, 3)) + chance.sample(others, chance.choice([0, 0, 1]))

    def step(self):
        chance, is_large = self.chance, self.chance.random() < 0.3
        pairs, parts = self.pairs(is_large), {name: [] for name in self.names}
        for pair in chance.sample(pairs, len(pairs)):
            for name, code in zip(chance.sample(self.names, 2), (pair.first, pair.second), strict=True):
                parts[name].append(code)
        header = "\n".join(["#pragma once", neighbours.PADDING * is_large, *(pair.header for pair in pairs), ""])
        files = {f"{name}.cu": neighbours.source(name, own) for name, own in parts.items()}
        flags = " ".join([chance.choice(self.flags), *(pair.flags.replace("-O2", "") for pair in pairs)])
        try:
            said = neighbours.build_and_compare(
                self.project.write(files | {"common.h": header}), self.cuda, self.names, flags, random_pieces(chance)
            )
        except AssertionError as error:
            raise AssertionError(f"{error}\n{flags} {is_large=}\n{[pair.header for pair in pairs]}\n{files}") from None
        count_ways(self.counts, said)
        self.counts.update({"had large headers": is_large, "linked each object alone": 1})


def walk(entry_point, seed, steps, cuda):
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder).resolve()
        if entry_point in ("neighbours", "pieces"):
            dealt = (PieceWalk if entry_point == "pieces" else NeighbourWalk)(top, seed, cuda)
            for _ in range(steps):
                dealt.step()
            return dealt.counts
        history = ManifestWalk(top, seed, cuda) if entry_point == "scons" else RunWalk(top, seed, cuda, entry_point)
        with contextlib.closing(history.store):
            for _ in range(steps):
                history.step()
        return history.counts + Counter({f"steps by {entry_point}": steps})


def main(first, seeds, steps, kinds):
    total, entry_points = Counter(), kinds or ("ninja", "neighbours", "make", "neighbours", "scons", "pieces", "pieces")
    # A step also waits, so one more walk keeps the cores busy.
    workers = len(os.sched_getaffinity(0)) + 1
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(workers) as processes:
        cuda = installer_layout(Path(folder, "cuda"), probe(shutil.which("nvcc"), os.environ, Probes(None)))
        numbers = range(first, first + seeds)
        for seed, result in [
            (n, processes.submit(walk, entry_points[n % len(entry_points)], n, steps, cuda)) for n in numbers
        ]:
            if error := result.exception():
                total["walks with a difference or a failure"] += 1
                print(f"seed {seed}: {error}")
            else:
                total += result.result()
            print(dict(total), flush=True)
    return bool(total["walks with a difference or a failure"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:4]), sys.argv[4:]))

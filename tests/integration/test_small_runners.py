"""Shards and deadlines under `run`, and the ranks of a server."""

import os
import re
import subprocess
import sys

import pytest

from support.foreign import HEADER, returned, source

NAMES = [f"f{number}" for number in range(6)]
C_FILES = {f"src/{name}.c": f"int {name}() {{ return {name[1]}; }}\n" for name in NAMES}
OBJECTS = " ".join(f"{name}.o" for name in NAMES)
MAKEFILE = f"""\
all.so: all.a
\tgcc -shared -Wl,--whole-archive all.a -Wl,--no-whole-archive -o $@
all.a: {OBJECTS}
\tar rcs $@ $^
%.o: src/%.c
\tgcc -fPIC $(FLAGS) -c $< -o $@
"""
NINJA_FILE = """\
rule cc
  command = gcc -c $in -o $out
rule cu
  command = NVCC -arch=sm_80 -Xcompiler=-fPIC -I. -c $in -o $out
rule program
  command = gcc $in -o $out
rule generate
  command = ./generator > $out
rule link
  command = nvcc -shared $in -o $out
build generator.o: cc generator.c
build generator: program generator.o
build made.h: generate generator
build all.so: link a1.o a2.o b1.o b2.o
""" + "".join(f"build {name}.o: cu {name[0]}/{name}.cu || made.h\n" for name in ("a1", "a2", "b1", "b2"))


def status_of(project, *words):
    process = project.start(sys.executable, "-m", "kernelkiln", *words)
    output = process.communicate(timeout=200)[0]
    return process.returncode, output


def compiled(output):
    return int(re.search(r"compiled (\d+) files? in", output)[1])


def runners(project, tmp_path, number):
    for each in range(number):
        runner = project.copy_to(tmp_path / f"runner{each}" / "tree")
        runner.environ["KERNELKILN_CACHE"] = str(runner.root.with_name("cache"))
        runner.environ["KERNELKILN_REMOTE_CACHE"] = str(tmp_path / "store")
        yield runner


def test_shards_of_a_graph_keep_families_together_and_each_builds_the_generator(empty, toolkit, tmp_path):
    empty.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    files = {f"{name[0]}/{name}.cu": source(name, "MADE") for name in ("a1", "a2", "b1", "b2")}
    files |= {f"{family}/fill.cuh": f'#include "made.h"\n{HEADER}' for family in "ab"}
    files["generator.c"] = '#include <stdio.h>\nint main() { puts("#define MADE 5"); }\n'
    empty.write(files | {"build.ninja": NINJA_FILE.replace("NVCC", f"{toolkit.bin}/nvcc")})
    *shards, last = runners(empty, tmp_path, 3)
    for number, runner in enumerate(shards, 1):
        assert "(2 fused)" in runner.kiln("run", f"shard={number}/2", "fuse=2", "--", "ninja")
        assert len(list(runner.root.glob("[ab]?.o"))) == 2 and not (runner.root / "all.so").exists()
    assert compiled(last.kiln("run", "--", "ninja")) == 0
    assert returned(last.root / "all.so", "a1", "b2") == [5, 5]


def test_shards_of_a_build_with_no_graph_compile_each_file_once(empty, tmp_path):
    *shards, last = runners(empty.write(C_FILES | {"Makefile": MAKEFILE}), tmp_path, 4)
    assert [compiled(runner.kiln("run", f"shard={n}/3", "--", "make")) for n, runner in enumerate(shards, 1)] == [2] * 3
    assert compiled(last.kiln("run", "--", "make", "-j2")) == 0
    shards[0].run("make")
    for runner in (last, shards[0]):
        assert returned(runner.root / "all.so", *NAMES) == list(range(6))


def test_a_shard_makes_no_wheel_and_fails_only_for_its_own_files(empty):
    setup = (
        "import glob, setuptools as s\ns.setup(name='m', ext_modules=[s.Extension('m', sorted(glob.glob('src/*.c')))])"
    )
    empty.write(C_FILES | {"setup.py": setup})
    command = ["--", sys.executable, "setup.py", "-q", "bdist_wheel"]
    assert status_of(empty, "run", "shard=1/2", *command)[0] == 0
    assert not list(empty.root.rglob("*.whl")) and not list(empty.root.rglob("*.so"))
    empty.write(dict.fromkeys(C_FILES, "wrong"))
    assert status_of(empty, "run", "shard=1/2", *command)[0] == 1


@pytest.fixture
def slow_tree(empty):
    """Its assembler notes each call, and then takes `$NAP` seconds."""
    assembler = f'#!/bin/sh\necho >> {empty.root}/calls; sleep $NAP; exec as "$@"\n'
    empty.write(C_FILES | {"Makefile": MAKEFILE.replace("$(FLAGS)", "-Bslow/"), "slow/as": assembler, "calls": ""})
    (empty.root / "slow/as").chmod(0o755)
    return empty


def test_a_build_that_its_deadline_stops_goes_on_with_nothing_compiled_twice(slow_tree):
    slow_tree.environ["NAP"], statuses = "0.6", []
    for deadline in ("1.9s", "1.9s", "1h"):
        slow_tree.run("sh", "-c", "rm -f *.o")
        statuses.append(status_of(slow_tree, "run", "jobs=1", f"deadline={deadline}", "--", "make")[0])
    assert statuses == [75, 75, 0]
    assert len((slow_tree.root / "calls").read_text()) == len(NAMES)
    assert returned(slow_tree.root / "all.so", *NAMES) == list(range(6))


@pytest.mark.slow
def test_a_compile_that_runs_far_past_the_deadline_is_stopped(slow_tree):
    slow_tree.environ["NAP"] = "1000"
    status, output = status_of(slow_tree, "run", "jobs=1", "deadline=1s", "--", "make", "f0.o")
    assert status == 75 and "give a later one" in output


def test_ranks_with_runs_of_their_own_compile_each_file_once(slow_tree, tmp_path):
    slow_tree.environ["NAP"] = "0.3"
    ranks = [slow_tree.copy_to(tmp_path / f"rank{number}") for number in range(3)]
    started = [rank.start(sys.executable, "-m", "kernelkiln", "run", "--", "make", "-j3") for rank in ranks]
    assert sum(compiled(process.communicate()[0]) for process in started) == len(NAMES)
    assert len((slow_tree.root / "calls").read_text()) == len(NAMES)
    assert all(returned(rank.root / "all.so", *NAMES) == list(range(6)) for rank in ranks)


SERVER = """\
import ctypes, os, pathlib, subprocess, sys
library, home, packages = sys.argv[1:]
ctypes.CDLL(library)
sources, build = (pathlib.Path(home, name) for name in ("generated", "ops"))
sources.mkdir(parents=True), build.mkdir()
(sources / "op.cu").write_text('#include <lib.h>\\nextern "C" const char* op() { return where() ? __FILE__ : ""; }\\n')
command = f"nvcc -arch=sm_80 -Xcompiler=-fPIC -isystem {packages}/lib -c {sources}/op.cu -o op.o"
(build / "build.ninja").write_text(f"rule cu\\n  command = {command}\\nbuild op.o: cu {sources}/op.cu\\n")
subprocess.run(["ninja", "-C", build], check=True)
"""


def test_an_export_starts_a_server_at_another_path_with_no_compile(empty, fake_gpus, tmp_path):
    driver = os.path.join(fake_gpus("80")["LD_LIBRARY_PATH"], "libcuda.so.1")
    outputs = []
    for name in ("one", "two"):
        packages = f"{name}/venv/lib/python3.12/site-packages"
        empty.write({f"{packages}/lib/lib.h": "inline const char* where() { return __FILE__; }\n"})
        cache, words = f"cache={tmp_path / name}", [driver, empty.root / name / "home", empty.root / packages]
        if outputs:
            empty.kiln("cache", "import", tmp_path / "kernels.tgz", cache)
        outputs.append(empty.kiln("run", cache, "--", sys.executable, "-c", SERVER, *words))
        empty.kiln("cache", "export", tmp_path / "kernels.tgz", cache)
    assert list(map(compiled, outputs)) == [1, 0]
    assert " T op" in subprocess.check_output(["nm", empty.root / "two/home/ops/op.o"], text=True)

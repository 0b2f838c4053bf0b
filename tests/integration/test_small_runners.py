"""Shards and deadlines under `run`, and the ranks of a server."""

import os
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.foreign import HEADER, returned, source
from support.objects import strong_symbols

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


def at_once(shards, *words):
    """Each one's output."""

    def run(number):
        return shards[number - 1].kiln("run", f"shard={number}/{len(shards)}", *words)

    with ThreadPoolExecutor(len(shards)) as threads:
        return list(threads.map(run, range(1, len(shards) + 1)))


@pytest.fixture
def cuda(empty, toolkit):
    empty.environ |= {"LIBRARY_PATH": ":".join(toolkit.library_dirs), "NVCC_APPEND_FLAGS": "-Xcompiler=-fPIC"}
    return empty


def test_shards_of_a_graph_keep_families_together_and_each_builds_the_generator(cuda, toolkit, tmp_path):
    files = {f"{name[0]}/{name}.cu": source(name, "MADE") for name in ("a1", "a2", "b1", "b2")}
    files |= {f"{family}/fill.cuh": f'#include "made.h"\n{HEADER}' for family in "ab"}
    files["generator.c"] = '#include <stdio.h>\nint main() { puts("#define MADE 5"); }\n'
    cuda.write(files | {"build.ninja": NINJA_FILE.replace("NVCC", f"{toolkit.bin}/nvcc")})
    first, second, last = runners(cuda, tmp_path, 3)
    output = first.kiln("run", "shard=1/2", "fuse=2", "--", "sh", "-c", "ninja || touch failed; touch went-on")
    assert "(2 fused)" in output and "this shard stopped before" in output and "FAILED" not in output
    assert not any((first.root / name).exists() for name in ("all.so", "failed", "went-on"))
    assert all(strong_symbols(path) >= {path.stem} for path in first.root.glob("[ab]?.o"))
    assert "(2 fused)" in second.kiln("run", "shard=2/2", "fuse=2", "--", "ninja")
    assert compiled(last.kiln("run", "--", "ninja")) == 0
    first.run("ninja")
    assert [returned(runner.root / "all.so", "a1", "b2") for runner in (first, second, last)] == [[5, 5]] * 3


SETUP = """\
import subprocess
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class Build(build_ext):
    def build_extension(self, extension):
        for source in extension.sources:
            subprocess.run(["nvcc", "-c", source, "-o", source + ".o"], check=True)
        objects = [source + ".o" for source in extension.sources]
        self.mkpath(self.build_lib)
        subprocess.run(["nvcc", "-shared", *objects, "-o", self.get_ext_fullpath(extension.name)], check=True)

modules = [Extension(name, [f"{name}/{name}1.cu", f"{name}/{name}2.cu"]) for name in "ab"]
setup(name="p", version="1", ext_modules=modules, cmdclass={"build_ext": Build})
"""


def test_shards_divide_an_sdist_with_several_extensions_and_no_graph(cuda, tmp_path):
    names = ["a1", "a2", "b1", "b2"]
    files = {f"p-1/{name[0]}/{name}.cu": f'extern "C" int {name}() {{ return {name[1]}; }}\n' for name in names}
    cuda.write(files | {"p-1/setup.py": SETUP, "p-1/pyproject.toml": ""}).run("tar", "czf", "p-1.tar.gz", "p-1")
    cuda.environ["PIP_CACHE_DIR"] = str(tmp_path / "pip-cache")
    *shards, last = runners(cuda, tmp_path, 3)
    command = ["--", sys.executable, "-m", "pip", "wheel", "--no-index", "--no-build-isolation", "p-1.tar.gz"]
    assert list(map(compiled, at_once(shards, *command))) == [2, 2]
    assert compiled(last.kiln("run", *command)) == 0
    zipfile.ZipFile(*last.root.glob("*.whl")).extractall(tmp_path / "wheel")
    libraries = sorted((tmp_path / "wheel").glob("*.so"))
    assert [returned(library, *names) for library in libraries] == [[1, 2, None, None], [None, None, 1, 2]]


@pytest.mark.slow
def test_a_shard_alone_installs_nothing_and_fails_only_for_its_own_files(cuda):
    makefile = "install: a.o b.o ; touch installed\n%.o: %.cu ; nvcc -c $<\n"
    cuda.write({"Makefile": makefile, "a.cu": "int a;\n", "b.cu": "int b;\n"})
    assert compiled(cuda.kiln("run", "shard=1/2", "--", "make")) == 1 and not (cuda.root / "installed").exists()
    cuda.write({"a.cu": "wrong", "b.cu": "wrong"})
    assert status_of(cuda, "run", "shard=1/2", "--", "make", "-k", "-j2")[0] not in (0, 75)


@pytest.mark.slow
@pytest.mark.parametrize(
    "first, status",
    [("gcc -c wrong.c", 2), ("-gcc -c wrong.c", 0), ("gcc -c wrong.c 2>/dev/null || true", 0)],
    ids=["failure", "ignored", "feature test"],
)
def test_after_a_failure_the_command_has_the_last_word(cuda, first, status):
    makefile = f"all: first a.o b.o\nfirst: ; {first}\n%.o: %.cu ; nvcc -c $<\n"
    cuda.write({"Makefile": makefile, "a.cu": "int a;\n", "b.cu": "int b;\n", "wrong.c": "wrong"})
    ended_with, output = status_of(cuda, "run", "shard=1/2", "--", "make", "-k", "-j3")
    assert ended_with == status and ("this shard stopped before" in output) == ("/dev/null" in first)


@pytest.mark.slow
def test_shards_divide_a_file_that_is_compiled_in_many_ways(cuda, tmp_path):
    """The ways are dealt out by a hash, and one in 32,768 gives all to one shard."""
    objects = " ".join(f"k{number}.o" for number in range(16))
    cuda.write({"Makefile": f"all: {objects}\nk%.o: k.cu ; nvcc -DN=$* -c $< -o $@\n", "k.cu": "int n = N;\n"})
    shares = list(map(compiled, at_once(list(runners(cuda, tmp_path, 2)), "--", "make", "-j16")))
    assert min(shares) > 0 and sum(shares) == 16


def test_a_shard_that_may_not_upload_fails(cuda, tmp_path):
    words = ["shard=1/1", f"remote_cache={tmp_path}/store", "remote_cache_readonly=1", "--", "nvcc", "-c", "a.cu"]
    assert "may only read the remote cache" in cuda.write({"a.cu": "int a;\n"}).kiln("run", *words, fails=True)


@pytest.fixture
def slow_tree(empty):
    """Its assembler notes each call, and then takes `$NAP` seconds."""
    assembler = f'#!/bin/sh\necho >> {empty.root}/calls; sleep $NAP; exec as "$@"\n'
    empty.write(C_FILES | {"Makefile": MAKEFILE.replace("$(FLAGS)", "-Bslow/"), "slow/as": assembler, "calls": ""})
    (empty.root / "slow/as").chmod(0o755)
    return empty


def test_a_build_that_its_deadline_stops_twice_ends_with_nothing_compiled_twice(slow_tree, toolkit):
    makefile = f"all.so: {OBJECTS} ; nvcc -shared $^ -o $@\n%.o: src/%.cu ; nvcc -Xcompiler=-fPIC,-Bslow/ -c $<\n"
    slow_tree.write({"Makefile": makefile} | {f"{name}u": f'extern "C" {text}' for name, text in C_FILES.items()})
    slow_tree.environ |= {"NAP": "1", "LIBRARY_PATH": ":".join(toolkit.library_dirs)}
    statuses, compiles = [], []
    for deadline in ("2.5s", "3.5s", "1h"):
        slow_tree.run("sh", "-c", "rm -f *.o")
        status, output = status_of(slow_tree, "run", "jobs=1", "fuse=off", f"deadline={deadline}", "--", "make")
        assert "Error" not in output
        statuses.append(status), compiles.append(compiled(output))
    assert statuses == [75, 75, 0] and sum(compiles) == len(NAMES)
    assert len((slow_tree.root / "calls").read_text()) == len(NAMES)
    assert returned(slow_tree.root / "all.so", *NAMES) == list(range(6))


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_feature_test_that_comes_too_late_has_no_result(empty, shell):
    """Another has failed before, as it was meant to."""
    script = "gcc -c no.c; sleep 2; if gcc -c yes.c; then echo 1; else echo 0; fi > have; echo went on"
    empty.write({"no.c": "#include <absent.h>\n", "yes.c": "int yes;\n", "Makefile": f"have:\n\t{script}\n"})
    status, output = status_of(empty, "run", "deadline=2s", "--", shell, "-c", f"make -s SHELL={shell} || echo failed")
    assert status == 75 and "went on" not in output and "\nfailed" not in output
    assert not (empty.root / "have").exists()
    empty.run("make")
    assert (empty.root / "have").read_text() == "1\n"


TRAPPING = "trap 'touch cleaned' EXIT INT TERM; sleep 1.5; gcc -c yes.c; echo $? > have"
THREADED = """\
import concurrent.futures, pathlib, subprocess, time
time.sleep(1.5)
def probe():
    pathlib.Path("have").write_text(str(subprocess.call("gcc -c yes.c && true", shell=True)))
with concurrent.futures.ThreadPoolExecutor() as threads:
    threads.submit(probe).result()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [("sh", TRAPPING), ("bash", TRAPPING), (sys.executable, THREADED)], ids=["sh", "bash", "threads"]
)
def test_what_would_outlive_ctrl_c_never_sees_its_compiler_end(empty, command):
    program, script = command
    status, _ = status_of(empty.write({"yes.c": "int yes;\n"}), "run", "deadline=1s", "--", program, "-c", script)
    assert status == 75 and not (empty.root / "have").exists()
    assert (empty.root / "cleaned").exists() == (program == "bash")


def test_other_steps_end_before_the_interruption(empty):
    makefile = "all: table late\ntable: ; (echo 1; sleep 5; echo 2) > $@\nlate: ; sleep 1.5; gcc -c yes.c\n"
    empty.write({"yes.c": "int yes;\n", "Makefile": makefile})
    assert status_of(empty, "run", "deadline=1s", "--", "make", "-j2")[0] == 75
    assert (empty.root / "table").read_text() == "1\n2\n"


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

"""Files that begin alike share the parse of their headers, and stay translation units of their own."""

import functools
import os
import re
import shutil
from pathlib import Path

import pytest

from kernelkiln import native
from kernelkiln.cache.observer import Observer
from kernelkiln.compilers.nvcc.listing import Step, ask_for_listing
from kernelkiln.executors.worker.programs import run_program
from kernelkiln.model.observation import Observation
from kernelkiln.model.task import TaskContext
from kernelkiln.sharing.forking import ForkingFrontEnd
from kernelkiln.sharing.preprocess import read_bytes_as_text
from support.foreign import returned
from support.projects import REPOSITORY, wait_until, write_tree

# What counts for planning is the header's name, so a small one stands in for PyTorch's.
FILES = {
    "include/torch/all.h": """
        #pragma once
        static int calls;
        namespace { template <int N> __global__ void fill(int* out) { *out = N; } }
        inline int warns() { int unused_in_header; return 0; }
    """,
    "src/own.h": "#include <torch/all.h>\nstatic int helper(double) { return 20; }\n",
    "src/a.cu": """
        #include <torch/all.h>
        static int helper(int) { return 10; }
        extern "C" int a() { if (calls) fill<1><<<1, 1>>>(0); return helper(0) + ++calls; }
    """,
    "src/b.cu": """
        // Another header leads to the same start.
        #include "own.h"
        static int at_start = ++calls;
        extern "C" int b() { int unused_in_b; if (!calls) fill<2><<<1, 1>>>(0); return helper(0) + ++calls; }
    """,
    "src/c.cu": """
        #include <torch/all.h>
        #include <cstring>
        __device__ int counter;
        extern "C" int c() { if (calls) fill<3><<<1, 1>>>(0); return __LINE__ * 100 + ++calls; }
    """,
}
MANIFEST = {"kernels/k/kernel.toml": 'sources = ["src/*.cu"]\ninclude = ["include"]\n'}
RESULTS = [11, 22, 501]


def context_in(environ):
    return TaskContext(functools.partial(run_program, environ), environ, Observation(), Observer("", ".", ".").new_log)


@pytest.fixture
def tree(empty):
    return empty.create(families=False).write(FILES | MANIFEST)


@pytest.mark.parametrize("flags", [["-lineinfo"], ["-rdc=true", "--extended-lambda"]], ids=" ".join)
def test_a_forked_front_end_writes_and_says_what_the_whole_one_does(toolkit, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(write_tree(tmp_path, FILES))
    passes = []
    for position, name in enumerate("ab"):
        os.makedirs(f"work/{position}")
        command = [toolkit.nvcc, "-arch=sm_80", "-Iinclude", *flags, "-c", "unit.cu"]
        listing = ask_for_listing(command, f"work/{position}", context_in(os.environ).run)
        Path(listing.host_front_end.value_of("--module_id_file_name")).write_text(f"_0000000{position}_7_unit_cu_0")
        for step in listing.preprocessors:
            run_program(os.environ, [*step.command[:-3], f"src/{name}.cu", *step.command[-2:]])
        passes.append(listing.front_ends)
    context = context_in(os.environ | listing.environ)

    def outcome(said, step):
        made = [Path(step.output), *Path(step.output).parent.glob("*.stub.c")]
        texts = list(map(read_bytes_as_text, made))
        for path in made:
            path.unlink()
        return said, texts

    library = str(native.built("forking", tmp_path, os.environ))
    for steps in zip(*passes, strict=True):
        whole = [outcome(context.run(step.command), step) for step in steps]
        front_end = ForkingFrontEnd(steps, library)
        front_end.start([0, 1], context)
        assert front_end.forks_for == {0, 1}
        assert [outcome(front_end.go_on(position, context), step) for position, step in enumerate(steps)] == whole
        for position in (0, 1):
            front_end.note_done(position)
    assert "unused_in_b" in whole[1][0]


@pytest.mark.slow
def test_forking_is_not_used_with_a_toolkit_for_which_it_gives_other_results(tree, tmp_path):
    package = shutil.copytree(REPOSITORY / "site_scons/kernelkiln", tmp_path / "faulty/kernelkiln")
    source = package / "native/forking.c"
    fault = 'for (char* at = buffer; got > 0 && (at = memmem(at, got - (at - buffer), "<2>", 3));) at[1] = 55;'
    source.write_text(source.read_text().replace("  if (got > 0) *position", f"  {fault}\n  if (got > 0) *position"))
    tree.environ |= {"PYTHONPATH": str(package.parent), "KERNELKILN_TOOLS": str(tmp_path / "tools")}
    assert "its front ends give other results when they fork" in tree.scons("-j1")
    assert b"fillILi7" not in tree.library("").read_bytes()
    assert returned(tree.library(""), *"abc") == RESULTS


@pytest.mark.slow
def test_each_file_keeps_its_own_object_state_and_inputs(tree):
    output = tree.scons("-j1", "arch=8.0 9.0")
    assert "compiled 3 instances in 1 unit" in output and ", forked" in output
    assert returned(tree.library(""), *"abc") == RESULTS
    verified = tree.kiln("verify", "arch=8.0 9.0")
    assert ", forked" in verified and "the same: 6 kernels" in verified
    tree.edit("src/own.h", "20", "30")
    assert tree.scons("-j1", "arch=8.0 9.0").compiled == 1
    assert returned(tree.library(""), *"abc") == [11, 32, 501]


def test_files_that_may_not_be_fused_are_forked(tree):
    code = '#include <torch/all.h>\nstatic int own = ++calls;\nextern "C" int @() { return own; }\n'
    for name in "abc":
        tree.write({f"src/{name}.cu": code.replace("@", name)})
    tree.edit("kernels/k/kernel.toml", "include =", "fuse = true\ninclude =")
    output = tree.scons("-j1")
    assert "sharing only its headers" in output and ", forked" in output
    assert returned(tree.library(""), *"abc") == [1, 1, 1]


def test_an_error_names_its_file_and_fuse_off_is_the_way_out(tree):
    tree.edit("src/c.cu", "__LINE__", "nothing")
    output = tree.scons("-j1", "-k", fails=True)
    assert 'src/c.cu(5): error: identifier "nothing" is undefined' in output
    assert output.compiled == 2
    tree.edit("src/c.cu", "nothing", "__LINE__")
    assert ", forked" not in tree.scons("-j1", "fuse=off", "build=plain", "cache=off")
    assert returned(tree.library("", "plain"), *"abc") == RESULTS


def test_a_front_end_that_does_not_get_ready_is_run_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, {f"{n}/unit.ii": '# 1 "h"\nsame\n# 1 "s"\n' + f"own{n}\n" for n in (0, 1)}))
    steps = [Step(["cp", "-T", "--", f"./{n}/unit.ii", f"./{n}/copy"]) for n in (0, 1)]
    front_end = ForkingFrontEnd(steps, str(native.built("forking", tmp_path, os.environ)))
    front_end.start([0, 1], context_in(os.environ))
    for position in (0, 1):
        front_end.go_on(position, context_in(os.environ))
    assert [Path(f"{n}/copy").read_text()[-5:] for n in (0, 1)] == ["own0\n", "own1\n"]


SHARED_STATE = """
    #pragma once
    #include <typeinfo>
    namespace lib { namespace { __device__ int on_device; inline int& count() { static int n; return n; } } }
    static int calls;
"""
OWN_STATE = """
    #include <torch/all.h>
    namespace { struct Own {}; __global__ void own_kernel() { lib::on_device = NUMBER; } }
    static int at_start = ++lib::count();
    MORE
    extern "C" int fNUMBER() { if (calls) own_kernel<<<1, 1>>>(); return NUMBER * 10 + ++lib::count(); }
"""


def test_a_precompiled_start_leaves_each_member_its_own_names_state_and_messages(empty, toolkit, needs):
    """The last two cannot use it: one adds to the header's unnamed namespace, and gcc warns of the other.

    That one is compiled once more, with its real lines.
    """
    needs("nvcc", "ninja")
    more = {5: "namespace lib { namespace { int added; } }", 6: "int compares(int a, unsigned b) { return a < b; }"}
    sources = {f"src/f{n}.cu": OWN_STATE.replace("NUMBER", str(n)).replace("MORE", more.get(n, "")) for n in range(7)}
    rule = (
        "rule cu\n  command = nvcc -ccbin ./cxx -arch=sm_80 -Iinclude -Xcompiler=-fPIC,-Wsign-compare -c $in -o $out\n"
    )
    edges = "".join(f"build f{n}.o: cu src/f{n}.cu\n" for n in range(7))
    wrapper = '#!/bin/sh\ncase "$*" in *" -c "*.cudafe1.cpp*) echo "$*" >> compiles;; esac\nexec g++ "$@"\n'
    empty.write({**sources, "include/torch/all.h": SHARED_STATE, "build.ninja": rule + edges, "cxx": wrapper})
    (empty.root / "cxx").chmod(0o755)
    empty.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    output = empty.kiln("run", "jobs=1", "--", "sh", "-c", "ninja && nvcc -shared f?.o -o all.so")
    assert "7 forked" in output and output.count("-Wsign-compare]") == 1
    compiles = [line for line in (empty.root / "compiles").read_text().splitlines() if "trial" not in line]
    assert (sum("/rest/" in line for line in compiles), len(compiles)) == (7, 10)
    assert returned(empty.root / "all.so", *(f"f{n}" for n in range(7))) == [n * 10 + 2 for n in range(7)]
    ids = [set(re.findall(rb"_\w{8}_7_unit_cu_\w{8}", (empty.root / f"f{n}.o").read_bytes())) for n in range(7)]
    assert [len(own) for own in ids] == [1] * 7 and len(set.union(*ids)) == 7


def test_a_kill_loses_only_the_members_in_flight(tree):
    """The host compile of the last member never ends."""
    hangs = 'case "$*" in *" -c "*/2/unit.cudafe1.cpp*) [ -e go ] || { touch hangs; sleep 100; };; esac'
    (tree.write({"cxx": f'#!/bin/sh\n{hangs}\nexec g++ "$@"\n'}).root / "cxx").chmod(0o755)
    build = tree.start_scons("-j2", "cxx=./cxx")
    wait_until(lambda: (tree.root / "hangs").exists() and len(list(tree.root.glob("build/obj/**/*.o"))) >= 2)
    build.kill()
    build.communicate()
    assert tree.write({"go": ""}).scons("-j2", "cxx=./cxx").compiled == 1
    assert returned(tree.library(""), *"abc") == RESULTS

"""Files that begin alike share the parse of their headers, and stay translation units of their own."""

import os
import subprocess
from pathlib import Path

import pytest

from kernelkiln.compilers.nvcc.listing import Action
from kernelkiln.executors.preloading import fork_library
from kernelkiln.sharing.forking import ForkingFrontEnd
from kernelkiln.sharing.passes import ask_for_listing, use_module_id
from kernelkiln.sharing.preprocess import read_bytes_as_text
from kernelkiln.sharing.programs import Programs
from support.foreign import returned
from support.projects import write_tree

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


@pytest.fixture
def tree(empty):
    return empty.create(families=False).write(FILES | MANIFEST)


@pytest.mark.parametrize("flags", [["-lineinfo"], ["-rdc=true", "--extended-lambda"]], ids=" ".join)
def test_a_forked_front_end_writes_and_says_what_the_whole_one_does(toolkit, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(write_tree(tmp_path, FILES))
    programs, passes = Programs(dict(os.environ)), []
    for position, name in enumerate("ab"):
        os.makedirs(f"work/{position}")
        command = [toolkit.nvcc, "-arch=sm_80", "-Iinclude", *flags, "-c", "unit.cu"]
        listing = ask_for_listing(command, f"work/{position}", programs)
        use_module_id(listing.steps, f"_0000000{position}_7_unit_cu_00000000")
        for action in listing.preprocessors:
            subprocess.run([*action.command[:-3], f"src/{name}.cu", *action.command[-2:]], check=True)
        passes.append([listing.steps.host_front_end, listing.steps.devices[0][0]])
    environ = programs.environ | listing.environ

    def outcome(run, action):
        own = Programs(environ)
        run(own)
        made = [Path(action.output), *Path(action.output).parent.glob("*.stub.c")]
        texts = list(map(read_bytes_as_text, made))
        for path in made:
            path.unlink()
        return own.outputs, texts

    library = fork_library("gcc", "work/forking.so", tmp_path, os.environ)
    for actions in zip(*passes, strict=True):
        whole = [outcome(lambda own, action=action: own.run(action.command), action) for action in actions]
        front_end = ForkingFrontEnd(actions, library, environ)
        forked = [outcome(lambda own, f=front_end, n=n: f.run(n, own), action) for n, action in enumerate(actions)]
        assert front_end.start_seconds
        assert forked == whole
    assert "unused_in_b" in whole[1][0][0]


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
    for name in "abc":
        tree.write({f"src/{name}.cu": f'#include <torch/all.h>\nextern "C" int {name}() {{ return ++calls; }}\n'})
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
    actions = [Action(["cp", "-T", "--", f"./{n}/unit.ii", f"./{n}/copy"]) for n in (0, 1)]
    front_end = ForkingFrontEnd(actions, fork_library("gcc", "./forking.so", tmp_path, os.environ), os.environ)
    for position in (0, 1):
        front_end.run(position, Programs(dict(os.environ)))
    assert [Path(f"{n}/copy").read_text()[-5:] for n in (0, 1)] == ["own0\n", "own1\n"]

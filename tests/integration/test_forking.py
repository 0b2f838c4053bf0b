"""Files that begin alike share the parse of their headers, and stay translation units of their own."""

import functools
import os
import shutil
from pathlib import Path

import pytest

from kernelkiln.compilers.nvcc.listing import Step, ask_for_listing
from kernelkiln.executors.preloading import fork_library
from kernelkiln.executors.worker.programs import run_program
from kernelkiln.model.action import Turn
from kernelkiln.sharing.forking import ForkingFrontEnd
from kernelkiln.sharing.preprocess import read_bytes_as_text
from support.foreign import returned
from support.projects import REPOSITORY, write_tree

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


def turn_in(environ):
    return Turn(functools.partial(run_program, environ), environ)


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
        listing = ask_for_listing(command, f"work/{position}", turn_in(os.environ).run)
        Path(listing.host_front_end.value_of("--module_id_file_name")).write_text(f"_0000000{position}_7_unit_cu_0")
        for step in listing.preprocessors:
            run_program(os.environ, [*step.command[:-3], f"src/{name}.cu", *step.command[-2:]])
        passes.append(listing.front_ends)
    turn = turn_in(os.environ | listing.environ)

    def outcome(said, step):
        made = [Path(step.output), *Path(step.output).parent.glob("*.stub.c")]
        texts = list(map(read_bytes_as_text, made))
        for path in made:
            path.unlink()
        return said, texts

    library = fork_library("gcc", "work/forking.so", tmp_path, os.environ)
    for steps in zip(*passes, strict=True):
        whole = [outcome(turn.run(step.command), step) for step in steps]
        front_end = ForkingFrontEnd(steps, library)
        front_end.start(turn)
        assert front_end.forks_for == {0, 1}
        assert [outcome(front_end.go_on(position, turn), step) for position, step in enumerate(steps)] == whole
    assert "unused_in_b" in whole[1][0]


def test_forking_is_not_used_with_a_toolkit_for_which_it_gives_other_results(tree, tmp_path):
    package = shutil.copytree(REPOSITORY / "site_scons/kernelkiln", tmp_path / "faulty/kernelkiln")
    source = package / "sharing/forking.c"
    fault = 'for (char* at = buffer; got > 0 && (at = memmem(at, got - (at - buffer), "<2>", 3));) at[1] = 55;'
    source.write_text(source.read_text().replace("  if (got > 0) *position", f"  {fault}\n  if (got > 0) *position"))
    tree.environ |= {"PYTHONPATH": str(package.parent), "KERNELKILN_TOOLS": str(tmp_path / "tools")}
    assert "its front ends give other results when they fork" in tree.scons("-j1")
    assert b"fillILi7" not in tree.library("").read_bytes()
    assert returned(tree.library(""), *"abc") == RESULTS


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
    front_end = ForkingFrontEnd(steps, fork_library("gcc", "./forking.so", tmp_path, os.environ))
    front_end.start(turn_in(os.environ))
    for position in (0, 1):
        front_end.go_on(position, turn_in(os.environ))
    assert [Path(f"{n}/copy").read_text()[-5:] for n in (0, 1)] == ["own0\n", "own1\n"]

"""The host compile beside the kernels' optimiser and assembler, with the real programs."""

import functools
import os
import subprocess

import pytest

from kernelkiln import native
from kernelkiln.cache.observer import Observer
from kernelkiln.compilers.gcc.objects import ObjectFile
from kernelkiln.compilers.nvcc.listing import ask_for_listing
from kernelkiln.executors.worker.graph import GraphRunner
from kernelkiln.executors.worker.programs import run_program
from kernelkiln.model.assignment import Assignment, Source, StepOptions, Way
from kernelkiln.model.task import Load
from kernelkiln.sharing.graphs import graph_of
from kernelkiln.sharing.reuse.step_cache import StepCache
from support.projects import wait_until

CODE = """
#include <string>
__constant__ int table[4] = {1, 2, 3, 4};
template <int N> __global__ void fill(int* out) { *out = table[N]; }
static std::string name = "at start";
int launch(int* out, int unused) { fill<1><<<1, 1>>>(out); fill<2><<<1, 1>>>(out); return name.size(); }
"""


@pytest.fixture
def build(tmp_path, toolkit):
    """The object's sections and the messages. If it `is_early`, ptxas waits until the host compiler has ended."""

    (tmp_path / "k.cu").write_text(CODE)

    def build(flags, is_early):
        command, source = (
            [f"{toolkit.bin}/nvcc", "-arch=sm_80", *flags],
            Source("k.cu", str(tmp_path / "k.cu"), "", "_one"),
        )
        options = StepOptions(may_patch_object=is_early)
        assignment = Assignment(command, str(tmp_path), str(tmp_path), Way.ALONE, [source], steps=options)
        output = tmp_path / "0/unit.o"
        tasks = graph_of(assignment, functools.partial(run_program, os.environ), StepCache(assignment)).tasks
        tasks = [each.after(str(output)) if each.load is Load.ASSEMBLER and is_early else each for each in tasks]
        runner = GraphRunner(os.environ, Observer("", str(tmp_path), str(tmp_path)), 2)
        runner.run(tasks)
        assert len(runner.done) == len(tasks)
        sections = ObjectFile(output.read_bytes()).sections
        return [section for section in sections if section.is_content], "".join(done.messages for done in runner.done)

    return build


@pytest.mark.parametrize(
    "flags",
    [
        ["-O3", "-Xcompiler=-fPIC,-Wall,-Wextra,-fno-rtti,-fvisibility=hidden"],
        ["-gencode=arch=compute_90,code=sm_90", "-lineinfo"],
    ],
    ids=["optimised", "architectures"],
)
def test_the_object_and_the_messages_are_those_of_nvccs_order(build, flags):
    in_order = build(flags, is_early=False)
    assert build(flags, is_early=True) == in_order
    assert ("unused parameter" in in_order[1]) == ("-O3" in flags)


def test_the_stub_is_whole_before_cicc_ends(tmp_path, toolkit):
    (tmp_path / "k.cu").write_text(CODE)
    command = [f"{toolkit.bin}/nvcc", "-arch=sm_80", "-c", str(tmp_path / "k.cu")]
    listing = ask_for_listing(command, str(tmp_path), functools.partial(run_program, os.environ))
    (tmp_path / "k.module_id").write_text("_one")
    environ, cicc = os.environ | listing.environ, listing.devices[0][0]
    subprocess.run(listing.preprocessors[-1].command, env=environ, check=True)
    # cicc cannot end while nobody reads its PTX.
    os.mkfifo(cicc.output)
    environ |= {"LD_PRELOAD": str(native.built("prompt_stub", tmp_path, environ))}
    process, stub = subprocess.Popen(cicc.command, env=environ), tmp_path / "k.cudafe1.stub.c"
    try:
        wait_until(lambda: stub.exists() and stub.read_text().rstrip().endswith("diagnostic pop"))
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()


def test_an_object_with_code_for_the_link_is_never_patched(empty, tmp_path):
    wrapper = tmp_path / "g++"
    wrapper.write_text('#!/bin/sh\nexec g++ -flto -ffat-lto-objects "$@"\n')
    wrapper.chmod(0o755)
    empty.write({"k.cu": CODE + "int main() {}"})
    empty.kiln("run", "--", "nvcc", f"-ccbin={wrapper}", "-arch=sm_80", "-Xfatbin=-compress=false", "-c", "k.cu")
    empty.run("g++", "-flto", "-r", "-flinker-output=nolto-rel", "k.o", "-o", "linked.o")
    assert b".entry _Z4fillILi1E" in (empty.root / "linked.o").read_bytes()

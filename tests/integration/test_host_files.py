"""C++ files are served too, and twins share one compile."""

import random
import re

import pytest

from support.foreign import cuda_files, returned
from support.runs import both_ways

# What counts is the folder's name, so a small header stands in for PyTorch's.
FILES = {
    "site/torch/include/torch/all.h": "#pragma once\n#include <cstddef>\nstruct Options { int include_all; };\n"
    "inline int base() { return Options{10}.include_all; }\n",
    "src/a.cpp": '#include <torch/all.h>\n#include "own.h"\nextern "C" int a() { int unused; return base() + OWN; }\n',
    "src/b.cpp": '#include <torch/all.h>\nextern "C" int b() { return base() + MODULE; }\n',
    "src/own.h": "#define OWN 1\n",
}
COMPILE = "g++ -Isite/torch/include -fPIC -Wall"


@pytest.fixture
def tree(empty, needs):
    needs("g++")
    return empty.write(FILES)


def assert_same(tree, script, *variables):
    plain, ours = both_ways(tree, script, *variables)
    assert (ours.status, ours.stdout, ours.stderr) == (plain.status, plain.stdout, plain.stderr)
    return plain, ours


def test_objects_messages_and_depfiles_are_those_of_gcc(tree):
    chance = random.Random(1)
    names = [f"{'d' * chance.randint(1, 60)}{' ' * (n % 5 == 0)}{n}.h" for n in range(30)]
    headers = {f"src/{name}": f"// {name}\n" for name in names}
    tree.write(headers | {"src/own.h": "".join(f'#include "{name}"\n' for name in names) + "#define OWN 1\n"})
    script = f"""
        {COMPILE} -c src/a.cpp -MD; cat a.d; cksum a.o
        {COMPILE} -O2 -g -c ./src/a.cpp -o ./x.o -MMD -MP; cat x.d; cksum x.o
        g++ -isystem site/torch/include -MMD -MT target -MF y.dep -o y.o -c $PWD/src/a.cpp; cat y.dep; cksum y.o
        {COMPILE} -c src/b.cpp; echo $?
    """
    plain, ours = assert_same(tree, script)
    assert b"unused variable" in plain.stderr and b"MODULE" in plain.stderr
    assert "compiled 3 files" in ours.said and "by itself" not in ours.said


def test_what_writes_more_than_an_object_has_a_turn_and_a_precompiled_header_is_an_input(tree):
    script = f"""
        {COMPILE} -c src/a.cpp -gsplit-dwarf -g; ls a.dwo
        {COMPILE} -x c++-header site/torch/include/torch/all.h -w; {COMPILE} -c src/a.cpp -MD -o pch.o; cat pch.d
    """
    _, ours = assert_same(tree, script)
    assert "compiled 1 file in 1 unit (0 fused), ran 2 other compiles" in ours.said


def test_a_second_run_takes_it_from_the_cache_until_a_header_changes(tree):
    command = ["run", "--", "sh", "-c", f"{COMPILE} -c src/a.cpp && g++ -shared a.o -o a.so"]
    tree.kiln(*command)
    assert "took 1 from the cache" in tree.kiln(*command)
    tree.edit("src/own.h", "1", "2")
    assert "compiled 1 file" in tree.kiln(*command)
    assert returned(tree.root / "a.so", "a") == [12]


@pytest.mark.parametrize(("suffix", "shared"), [("cpp", []), ("cu", ["a"])])
def test_modules_share_a_cuda_file_only_if_their_macros_leave_its_text_the_same(tree, needs, toolkit, suffix, shared):
    needs("nvcc")
    tree.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    for name in "ab":
        (tree.root / f"src/{name}.cpp").rename(tree.root / f"src/{name}.{suffix}")
    compiler = COMPILE if suffix == "cpp" else "nvcc -arch=sm_80 -Isite/torch/include -Xcompiler=-fPIC"
    script = f"""for m in 1 2; do
        for f in a b; do {compiler} -DMODULE=$m -c src/$f.{suffix} -o $f$m.o -MMD; cat $f$m.d; done
        {compiler} -shared a$m.o b$m.o -o $m.so
    done"""
    plain, ours = assert_same(tree, script)
    assert plain.stderr.count(b"unused") >= 2
    assert re.findall(r"rebuilt (\w)\S+ \[", ours.said) == shared
    assert [returned(ours.folder / f"{module}.so", "a", "b") for module in (1, 2)] == [[11, 11], [11, 12]]


NINJA_FILE = """\
rule first
  command = g++ -save-temps -c $in -o $out && while ! find cache -name '*' 2>&1 | grep -q history; do sleep 0.1; done
rule cu
  command = NVCC -arch=sm_80 -Xcompiler=-fPIC -DBASE=0 -c $in -o $out
rule link
  command = nvcc -shared $in -o $out
build x.o: first x.cpp
build k1.o: cu src/k1.cu
build k2.o: cu src/k2.cu
build all.so: link x.o k1.o k2.o
"""


def test_ninjas_cuda_files_start_with_its_first_compile_and_share_a_unit_when_only_flags_change(tree, needs, toolkit):
    """Ninja's one job does not end before the cache has a CUDA file's object."""
    needs("nvcc", "ninja")
    tree.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    tree.write({**cuda_files(2), "x.cpp": "int x;\n", "build.ninja": NINJA_FILE.replace("NVCC", f"{toolkit.bin}/nvcc")})
    command = ["run", "fuse=2", "cache=cache", "--", "timeout", "100", "ninja", "-j1"]
    assert "compiled 2 files in 1 unit (2 fused)" in tree.kiln(*command)
    tree.edit("build.ninja", "BASE=0", "BASE=5")
    assert "(2 fused)" in tree.kiln(*command)
    assert returned(tree.root / "all.so", "k1", "k2") == [6, 7]


def test_files_behind_a_wrapper_are_not_compiled_ahead_under_its_name(tree, needs, toolkit):
    needs("nvcc", "ninja")
    tree.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    ninja_file = re.sub(" && while.*", "", NINJA_FILE).replace("NVCC", "bin/nvcc")
    wrapper = f'#!/bin/sh\nexec {toolkit.bin}/nvcc "$@"\n'
    tree.write({**cuda_files(2), "x.cpp": "int x;\n", "build.ninja": ninja_file, "bin/nvcc": wrapper})
    (tree.root / "bin/nvcc").chmod(0o755)
    output = tree.kiln("run", "fuse=2", "--", "ninja", "-j1")
    assert "compiled 2 files in 1 unit (2 fused), ran 1 other compile within the budget;" in output

"""Steps come from the cache by what they read. What is put together from them is what a cold build makes."""

import re

import pytest

from support.objects import device_code

HEADER = """\
#pragma once
struct Own { int value; };
namespace { __device__ int counter; }
template <class T> __global__ void fill(T* out, int value) { out->value = value + __CUDA_ARCH_OR_ZERO + counter++; }
"""
ARCH_MACRO = (
    "#ifdef __CUDA_ARCH__\n#define __CUDA_ARCH_OR_ZERO __CUDA_ARCH__\n#else\n#define __CUDA_ARCH_OR_ZERO 0\n#endif\n"
)
FILES = {
    "common.h": ARCH_MACRO + HEADER,
    "torch/all.h": "#pragma once\n",
    **{
        f"k{n}.cu": f'#include "common.h"\nextern "C" int k{n}(void* out) {{\n'
        f"  if (out) fill<<<1, 1>>>((Own*)out, 1);\n  return {n};\n}}\n"
        for n in (1, 2)
    },
}


@pytest.fixture
def tree(empty, toolkit):
    empty.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    empty.nvcc = f"{toolkit.bin}/nvcc"
    return empty.write(FILES)


def build(tree, numbers, *variables, files=("k1", "k2")):
    """Returns the output, and each object's device code."""
    targets = " ".join(f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers)
    rule = f"rule cu\n  command = {tree.nvcc} {targets} -I. -Xcompiler=-fPIC -Xfatbin=-compress=false -c $in -o $out\n"
    tree.write({"build.ninja": rule + "".join(f"build {name}.o: cu {name}.cu\n" for name in files)})
    for name in files:
        (tree.root / f"{name}.o").unlink(missing_ok=True)
    output = tree.kiln("run", *variables, "--", "ninja", "-j1")
    return output, [device_code(tree.root / f"{name}.o") for name in files]


def results(tree):
    tree.run("nvcc", "-shared", "k1.o", "k2.o", "-o", "k.so")
    code = "import ctypes; l = ctypes.CDLL('./k.so'); print(l.k1(None), l.k2(None))"
    return tree.python("-IS", "-c", code).split()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["alone", "fused", "forked"])
def test_fewer_architectures_and_a_comment_compile_nothing(tree, way):
    if way == "forked":
        tree.edit("common.h", "#pragma once", "#pragma once\n#include <torch/all.h>")
        tree.edit("k1.cu", '"common.h"', '"common.h"\n#include <cstddef>')
    fuse = "fuse=off" if way == "alone" else "fuse=2"
    assert ("(0 fused)" if way == "alone" else f"2 {way}") in build(tree, (80, 90), fuse)[0]
    output, code = build(tree, [80], fuse)
    assert "rebuilt 2 files from cached steps" in output
    assert code == build(tree, [80], fuse, "cache=off")[1]
    tree.edit("common.h", "#pragma once", "#pragma once\n// This moves every line.")
    assert "rebuilt 2 files from cached steps" in build(tree, [80], fuse)[0]
    assert results(tree) == ["1", "2"]


def test_an_edit_reruns_only_what_follows_from_it(tree):
    build(tree, [80], "fuse=2")
    tree.edit("common.h", "#pragma once", "#pragma once\n// More.")
    tree.edit("k2.cu", "return 2", "return 7")
    output, _ = build(tree, [80], "fuse=2")
    # k1 needs no front end, and neither needs ptxas.
    assert "rebuilt 1 file from cached steps" in output
    assert results(tree) == ["1", "7"]
    assert "reused" not in build(tree.write({"common.h": ARCH_MACRO + HEADER.replace("++", "--")}), [80], "fuse=2")[0]


def test_what_was_cut_from_a_unit_is_not_for_fuse_off(tree):
    build(tree, (80, 90), "fuse=2")
    assert "rebuilt" not in build(tree, [80], "fuse=off")[0]


def test_an_edit_of_host_code_keeps_the_cubin(tree):
    number = "100a"
    tree.edit("common.h", "namespace {", "inline namespace named {")
    build(tree, [number], files=["k1"])
    tree.edit("k1.cu", "return 1", "return 5")
    output, code = build(tree, [number], files=["k1"])
    assert "with 1 cached step" in output and code == build(tree, [number], "cache=off", files=["k1"])[1]


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize(
    "flags, code",
    [
        ("-g", "int a() { return 1; }"),
        ("", "int a() { return __builtin_LINE(); }"),
        ("-Wall", "int a() { int unused; return 1; }"),
        ("", 'const char* a() { return R"(x\n\ny)"; }'),
        ("-fsanitize=undefined", "int a(int x) { return x + 1; }"),
        ("", "template <class T> const char* f(T) { return __PRETTY_FUNCTION__; } auto a = f([] {});"),
    ],
    ids=["debug", "line", "warning", "raw string", "sanitiser", "lambda"],
)
def test_where_positions_count_moved_code_gives_the_compilers_own_result(empty, needs, compiler, flags, code):
    needs(compiler)
    versions = [code, f"\n{code}".replace("\n\ny", "\ny"), f"\n{code}".replace("{ ", "{ /* moves columns */ ")]
    empty.write({f"version{number}": f"{text}\n" for number, text in enumerate(versions)})
    build = f"{compiler} {flags} -c a.cpp 2>&1 | grep -o 'a.cpp:[0-9]*:'"
    script = f"for v in 0 1 2; do cp version$v a.cpp; {build}; cksum a.o; done"
    ours = empty.kiln("run", "--", "sh", "-c", script)
    assert re.findall(r"(?m)^(?:a\.cpp:|\d+ \d+ a\.o).*", ours) == empty.run("sh", "-c", script).splitlines()


def test_steps_are_exported_with_their_objects(tree, tmp_path):
    build(tree, [80], files=["k1"])
    tree.kiln("cache", "export", tmp_path / "all.tgz")
    tree.kiln("cache", "clear")
    assert tree.json("cache")["size_bytes"] == 0
    tree.kiln("cache", "import", tmp_path / "all.tgz")
    tree.edit("common.h", "#pragma once", "#pragma once\n// More.")
    assert "rebuilt 1 file from cached steps" in build(tree, [80], files=["k1"])[0]

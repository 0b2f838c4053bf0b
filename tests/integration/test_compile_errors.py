"""A file with an error, under `kernelkiln run` and under the plain compiler."""

import re

import pytest

from support.foreign import cuda_files
from support.runs import both_ways

UNDEFINED = "__global__ void k(float* x) { int unused; *x = oops; }\n"
ERRORS = {
    "in host and device code": "#warning twice\n" + UNDEFINED,
    "in device code": "__global__ void k(float* x) { int unused;\n#ifdef __CUDA_ARCH__\n*x = oops;\n#endif\n}\n",
    "for the second architecture": "__global__ void k() { int unused;\n#if __CUDA_ARCH__ > 800\noops();\n#endif\n}\n",
    "in a header": '#include "bad.cuh"\n__global__ void k() { use<int>(); }\n',
    "of a missing header": '#warning first\n#include "absent.h"\n',
    "of ptxas": '__global__ void k() { int unused; asm volatile("wgmma.fence.sync.aligned;"); }\n',
    "of the host compiler": 'void f() { int unused; asm volatile("" : : "i"(*(volatile int*)8)); }\n',
}
BAD_HEADER = "\n\ntemplate <class T> __device__ void use() { T::nothing(); }\n"
TWO_TARGETS = "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90"
# It notes each run of the host's preprocessor.
COUNTING = '#!/bin/sh\ncase " $* " in *__CUDA_ARCH__*) ;; *" -E "*a.cu*) echo >> passes;; esac\nexec g++ "$@"\n'


@pytest.fixture
def tree(empty, needs):
    needs("nvcc", "script")
    empty.write({"counting-g++": COUNTING, "bad.cuh": BAD_HEADER, "a.o": "old", "passes": ""})
    (empty.root / "counting-g++").chmod(0o755)
    empty.environ |= {"TERM": "xterm"}
    return empty


def left_behind(outcome):
    """ptxas names a temporary file."""
    printed = re.sub(rb"ptxas \S+\.ptx", b"ptxas FILE", outcome.stdout)
    files = {path.name: path.read_bytes() for path in outcome.folder.iterdir() if path.suffix in (".d", ".o")}
    return outcome.status, printed, files


def on_a_terminal(command):
    return f'script -qec "{command}" /dev/null'


@pytest.mark.parametrize(
    ("error", "flags"),
    [
        *((error, "-MD") for error in ERRORS),
        ("in host and device code", ""),
        ("for the second architecture", ""),
        ("of a missing header", ""),
    ],
)
def test_an_error_has_nvccs_status_text_and_colours_and_is_found_by_one_compile(tree, error, flags):
    tree.write({"a.cu": ERRORS[error]})
    plain, ours = both_ways(tree, on_a_terminal(f"nvcc -ccbin ./counting-g++ {TWO_TARGETS} {flags} -c a.cu"))
    assert plain.status and b"\x1b[" in plain.stdout
    assert left_behind(ours) == left_behind(plain)
    assert (ours.folder / "passes").read_text() == "\n"


@pytest.mark.parametrize(
    "command",
    [
        "nvcc -arch=sm_80 a.cu -o program",
        "nvcc -arch=sm_80 -ptx -MD a.cu",
        "nvcc -arch=sm_80 -ptx a.cu",
        "g++ -MMD -Wall -c large.cpp -o a.o",
        "g++ -pipe -c large.cpp -o a.o",
        "clang++ -MMD -c large.cpp -o a.o",
    ],
)
def test_other_kinds_of_compile_fail_once_too(tree, needs, command):
    needs(command.split()[0])
    large = "// padding\n" * 4000 + "int f() { int unused; return oops; }\n"
    tree.write({"a.cu": f"#warning first\n{UNDEFINED}", "large.cpp": large})
    plain, ours = both_ways(tree, on_a_terminal(command), "build=../state")
    assert left_behind(ours) == left_behind(plain)
    assert len(tree.json("report", "build=../state")["jobs"]) == 1


@pytest.mark.parametrize("flags", ["-ptx", "-cubin", "-fatbin"])
def test_a_product_for_the_device_alone_has_a_host_pass_only_for_a_depfile(tree, flags):
    tree.write({"a.cu": "#warning said\n#ifndef __CUDA_ARCH__\n#error host\n#endif\n__global__ void k() {}\n"})
    plain, ours = both_ways(tree, f"(nvcc {flags} a.cu; echo $?; nvcc {flags} -MD a.cu; echo $?) 2>&1")
    assert re.findall(rb"^\d+$", plain.stdout, re.MULTILINE) == [b"0", b"1"]
    assert left_behind(ours) == left_behind(plain)


def test_a_depfile_without_system_headers_is_cached_for_ptx_too(tree):
    tree.write({"a.cu": '#include "bad.cuh"\n#include <cstdio>\n__global__ void k() {}\n'})
    tree.run("nvcc", "-ptx", "-MMD", "a.cu")
    plain = (tree.root / "a.d").read_text()
    (tree.root / "a.d").unlink()
    assert "1 from the cache" in [tree.kiln("run", "--", "nvcc", "-ptx", "-MMD", "a.cu") for _ in range(2)][1]
    assert (tree.root / "a.d").read_text() == plain


def test_a_warning_that_was_printed_to_a_terminal_is_cached_without_colours(tree):
    tree.write({"a.cu": "__global__ void k() { int unused; }\n"})
    tree.kiln("run", "--", "sh", "-c", on_a_terminal("nvcc -arch=sm_80 -c a.cu"))
    output = tree.kiln("run", "--", "nvcc", "-arch=sm_80", "-c", "a.cu")
    assert "took 1 from the cache" in output and "never referenced" in output and "\x1b" not in output


def test_an_error_that_was_found_ahead_is_not_reported_once_its_header_is_mended(tree):
    """The script waits until the second file has failed."""
    script = """
        nvcc -arch=sm_80 -c src/k1.cu
        until grep -rq --include='*.log' oops ../state; do sleep 0.1; done
        echo 'const int oops = 1;' > src/own.h
        nvcc -arch=sm_80 -c src/k2.cu
    """
    files = {"src/k2.cu": '#include "own.h"\nint k2() { return oops; }\n', "src/own.h": "\n", "build.sh": script}
    tree.write(cuda_files(1) | files)
    output = tree.kiln("run", "fuse=2", "jobs=2", "build=../state", "--", "timeout", "60", "bash", "-e", "build.sh")
    assert (tree.root / "k2.o").exists() and "is undefined" not in output


def test_a_failure_that_only_the_worker_has_is_not_the_builds(tree):
    tree.write({"a.cu": '#include "/dev/stdin"\nint f() { return from_stdin; }\n'})
    plain, ours = both_ways(tree, "echo 'int from_stdin;' > given; nvcc -arch=sm_80 -c a.cu < given")
    assert (plain.status, ours.status) == (0, 0)

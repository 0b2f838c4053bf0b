"""A file that is compiled in pieces gives what plain nvcc gives."""

import json
import re

import pytest

from support import differential, kernel_code
from support.embedded_ptx import embedded_ptx
from support.kernel_code import DOUBTFUL, STATEMENTS, Kernel
from support.piece_walk import BALLAST, USES_BALLAST, build_and_compare

HOPPER = "-gencode=arch=compute_90,code=[sm_90,compute_90]"
AMPERE = "-gencode=arch=compute_80,code=[sm_80,compute_80]"
HEADER = {"state.cuh": kernel_code.HEADER.replace("SCALE", "3") + BALLAST}


def filled(*statements, number=7):
    return tuple(statement.replace("@", str(number)) for statement in statements)


def with_kernels(project, *kernels, start=""):
    return project.write(HEADER | {"a.cu": kernel_code.program(kernels, start)})


def steps_of_last_run(project):
    """By their names, as often as each ran."""
    (journal,) = (project.root / "build").rglob("journal.json")
    return [step[0] for job in json.loads(journal.read_text())["jobs"] for step in job["actions"]]


@pytest.mark.parametrize(
    "flags",
    [
        f"{HOPPER} {AMPERE} -lineinfo",
        f"{HOPPER} -rdc=true",
        pytest.param(f"{HOPPER} -std=c++14 -g", marks=pytest.mark.slow),
    ],
)
def test_pieces_share_every_kind_of_state_and_say_each_thing_once(empty, installed, flags):
    everything = filled(*STATEMENTS.values())
    kernels = Kernel(everything[::2], 3), Kernel(everything[1::2]), Kernel(everything[::-1], 2, is_unnamed=True)
    with_kernels(empty, *kernels, start="static __device__ int nobody_calls_this() { return 1; }\n")
    said = build_and_compare(empty, installed, flags, "pieces=3")
    assert "in 3 pieces" in said and "nobody_calls_this" in said


def _two_kernels(first, second, instances=0):
    return kernel_code.program([Kernel(filled(first), instances), Kernel(filled(second, number=8))])


COUNTING_FRIEND = """
template <int N> struct Flag { friend constexpr int is_set(Flag); };
constexpr int is_set(Flag<0>);
template <int N> struct Setter { friend constexpr int is_set(Flag<0>) { return 1; } };
template <int N, int = is_set(Flag<N>{})> constexpr __device__ int seen(int) { return 1; }
template <int N> constexpr __device__ int seen(long) { return 0; }
__global__ void sets(int* out) { *out = sizeof(Setter<0>); }
__global__ void reads(int* out) { *out = seen<0>(0); }
"""
WHOLE = {
    "static variable": (
        _two_kernels(DOUBTFUL["written static array"], DOUBTFUL["read static array"]),
        "kernels of several pieces use a static variable of 'remember'",
    ),
    "constant arguments": (
        _two_kernels(*[DOUBTFUL["constant argument"]] * 2),
        "'apart' is not inlined, and is optimised for the callers in each piece",
    ),
    "call that one piece folds": (
        "static __device__ __noinline__ float f(float x, float s) { return s == 0 ? 0 : x * x * s + 1.5f; }\n"
        "__global__ void a(float* p) { *p = f(*p, 1); }\n__global__ void b(float* p) { *p = f(2, 4); }\n",
        "'f' is not inlined",
    ),
    "name with a dollar": (
        "static __device__ int keep$(int* p) { static int held$; if (p) held$ = *p; return held$; }\n"
        "__global__ void put$(int* p) { keep$(p + 1); }\n__global__ void get$(int* p) { *p = keep$(nullptr); }\n",
        "use a static variable",
    ),
    "temporaries": (_two_kernels(*["static int&& count = 0; x += ++count;"] * 2), "a temporary object"),
    "alignment": (
        _two_kernels(
            "extern __shared__ __align__(N * 256) char raw[];", "extern __shared__ char raw[]; x += raw[x & 3];", 1
        ),
        "the alignment of the shared memory 'raw' depends on which kernel is first",
    ),
    "kernel that a kernel instantiates": (
        "template <int N> __global__ void inner(int* out) { *out = N; }\n"
        "__global__ void outer(void** out) { *out = (void*)inner<1>; }\n"
        "__global__ void other(int* out) { *out = 2; }\n",
        "cannot be merged",
    ),
    "counting friend": (COUNTING_FRIEND, "the friend 'is_set' may count"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_what_could_mean_something_else_in_pieces_is_compiled_whole(empty, installed, name):
    source, reason = WHOLE[name]
    said = build_and_compare(empty.write(HEADER | {"a.cu": source}), installed, f"{HOPPER} -w", "pieces=2")
    assert reason in said.partition("was compiled whole")[2] and "2 pieces" not in said


AS_PLAIN_NVCC = {
    "trait that an earlier kernel has asked": """
        struct Op {};
        template <class T, class = void> struct Tuned { static const int value = 0; };
        template <class T> struct Tuned<T, decltype(tune(T()))> { static const int value = 1; };
        __global__ void a(int* p) { *p = Tuned<Op>::value; }
        __device__ void tune(Op) {}
        __global__ void b(int* p) { *p = Tuned<Op>::value + 10; }
    """,
    "warnings": """
        static __device__ int only_set;
        #define KERNELS __global__ void a(int* p) { int x; *p = x; } __global__ void b(int* p) { int y; only_set = y; }
        KERNELS
        template <int N> __global__ void c(int* p) {
        #ifdef __CUDA_ARCH__
          if constexpr (N) *p = 1;
        #endif
        }
        template __global__ void c<0>(int*);
        template __global__ void c<1>(int*);
    """,
    "shared memory that inline PTX names": """
        extern "C" { __shared__ int stage[4]; }
        __global__ void a(int* p) { stage[*p] = 1; __syncthreads(); *p = stage[1]; }
        __global__ void b(int* p) { stage[*p] = 2; __syncthreads(); *p = stage[2]; }
        __global__ void c(int* p) { asm("ld.shared.u32 %0, [stage];" : "=r"(*p)); }
    """,
}


@pytest.mark.parametrize("name", AS_PLAIN_NVCC)
def test_what_one_kernel_does_to_another_holds_in_pieces(empty, installed, name):
    empty.write({"a.cu": AS_PLAIN_NVCC[name]})
    assert re.search(r"in \d pieces", build_and_compare(empty, installed, f"{HOPPER} -std=c++14 -lineinfo", "pieces=4"))
    assert b"pieces of kernelkiln" not in (empty.root / "ours.o").read_bytes()


def test_flags_that_rule_pieces_out_are_named(empty, installed):
    empty.write({"a.cu": "__global__ void a(int* p) { *p = 1; }\n__global__ void b(int* p) { *p = 2; }\n"})
    assert "no pieces under -std=c++11" in build_and_compare(empty, installed, f"{HOPPER} -std=c++11", "pieces=2")
    assert "fuse=off allows no pieces" in empty.kiln("run", "fuse=off", "pieces=2", "--", "true", fails=True)


def test_a_name_that_only_another_piece_uses_is_no_error_and_a_real_error_is_plain_nvccs(project, installed):
    source = """\
        static __device__ int helper() { return 1; }
        template <int> __global__ void a(int* p) { *p = helper(); }
        template __global__ void a<1>(int*);
        __global__ void b(int* p) { *p = 2; }
    """
    said = build_and_compare(project.write({"a.cu": source}), installed, f"{HOPPER} -Werror all-warnings", "pieces=2")
    assert "a piece does not compile" in said
    wrong = "__global__ void wrong() {\n#ifdef __CUDA_ARCH__\n  int nothing = ;\n#endif\n}\n"
    project.write({"kernels/fill/kernel.toml": 'sources = ["a.cu"]\n'}).edit("a.cu", "static", f"{wrong}static")
    assert re.search(r"a\.cu\(3\): error: expected an expression", project.scons("pieces=2", fails=True))


def test_an_edit_compiles_one_piece_and_moved_lines_compile_nothing(empty, installed):
    def build(first, start=""):
        with_kernels(
            empty, Kernel(first), *(Kernel(filled(STATEMENTS["string"], number=n)) for n in (2, 3)), start=start
        )
        said, steps = build_and_compare(empty, installed, HOPPER, "pieces=3", "build=build"), steps_of_last_run(empty)
        return steps.count("list the kernels"), steps.count("cicc's front end"), re.findall(r"(\d) cached steps", said)

    assert build(("x += 1;",)) == (1, 3, [])
    # The survey, two pieces and the host compile are cached.
    assert build(("x += 2;", "x *= 3;", "int unused;")) == (0, 1, ["4"])
    assert build(("x += 2;", "x *= 3;"), start="\n// moved\n")[:2] == (0, 1)
    assert build(("x += 2;", "x *= 3;"), start="\n\n// moved again\n")[:2] == (0, 0)


def test_fuse_off_takes_nothing_that_was_made_in_pieces_and_verify_compares_that(empty, installed, cuobjdump):
    with_kernels(empty, Kernel(filled(STATEMENTS["libdevice"]), 4))
    said = build_and_compare(empty, installed, HOPPER, "pieces=2", "verify=all")
    assert "verify: no difference from plain nvcc in 1 file, with 4 kernels" in said
    assert "took 1 from the cache" in build_and_compare(empty, installed, HOPPER)
    said = build_and_compare(empty, installed, HOPPER, "fuse=off", "build=build")
    assert "pieces" not in said and "cicc's front end" in steps_of_last_run(empty)


@pytest.mark.parametrize("way", ["fused", "forked"])
def test_a_unit_of_several_files_is_divided_too(empty, installed, needs, way):
    needs("ninja")
    header = "#pragma once\n" + "#include <torch/all.h>\n" * (way == "forked")
    header += "__device__ int calls;\ntemplate <int N> __global__ void k(int* p) { *p = N + calls++; }\n".replace(
        "__device__", "static __device__"
    )
    code = '#include "common.h"\nvoid f@(int* p) { k<1@><<<1, 1>>>(p); k<2@><<<1, 1>>>(p); }\n'
    code += "static int forbids_fusing = 1;\n" * (way == "forked")
    nvcc = f"{installed}/bin/nvcc {HOPPER} -w -I. -Xfatbin=-compress=false"
    graph = f"rule cu\n  command = {nvcc} -c $in -o $out\nbuild a.o: cu a.cu\nbuild b.o: cu b.cu\n"
    empty.write({"common.h": header, "torch/all.h": "", "a.cu": code.replace("@", "1"), "b.cu": code.replace("@", "2")})
    said = empty.write({"build.ninja": graph}).kiln("run", "fuse=2", "pieces=2", "--", "ninja")
    assert f"2 {way}" in said and "in 2 pieces" in said
    for name in "ab":
        empty.run(*nvcc.split(), "-c", f"{name}.cu", "-o", "plain.o")
        assert embedded_ptx(empty.root / f"{name}.o") == embedded_ptx(empty.root / "plain.o")


@pytest.mark.slow
def test_a_long_file_is_divided_by_itself_and_then_keeps_an_edited_kernel_apart(empty, installed):
    def build(number, *variables):
        with_kernels(empty, Kernel((USES_BALLAST,), 12), Kernel(filled(STATEMENTS["arithmetic"], number=number)))
        return build_and_compare(empty, installed, HOPPER, "build=build", *variables)

    assert re.search(r"in \d+ pieces", build(1, "jobs=2"))
    assert "pieces" not in build(1, "jobs=1", "cache=one-core")
    assert all("pieces" in build(number, "jobs=1", "cache=one-core") for number in (2, 3))
    assert steps_of_last_run(empty).count("cicc's front end") == 1


@pytest.mark.slow
def test_a_stable_build_has_the_same_pieces_and_bytes_on_any_machine(empty):
    instances = "".join(f"template __global__ void k<{n}>(int*);\n" for n in range(64))
    source = f"template <int N> __global__ void k(int* p) {{ *p = N; }}\n{instances}"
    project = empty.create(families=False).write(
        {"kernels/k/kernel.toml": 'sources = ["k.cu"]\n', "kernels/k/k.cu": source}
    )
    said = [project.scons(f"-j{jobs}", "fuse=stable", "cache=off", f"build=b{jobs}") for jobs in (1, 4)]
    assert len({re.search(r"in \d+ pieces", each)[0] for each in said}) == 1
    assert project.library("", "b1").read_bytes() == project.library("", "b4").read_bytes()


@pytest.mark.slow
def test_a_random_history_of_edits_agrees_with_plain_nvcc(installed):
    assert differential.walk("pieces", 0, 4, installed)["compiled in pieces"]


def test_a_kernel_launches_one_of_another_piece(empty, installed):
    source = """\
        #include <cstdio>
        __managed__ int sum;
        __global__ void child(int n) { atomicAdd(&sum, n); }
        __global__ void parent(int n) { child<<<1, n>>>(n); }
        int main() {
          parent<<<1, 1>>>(3); auto end = cudaDeviceSynchronize(); printf("%d %s", sum, cudaGetErrorName(end)); }
    """
    assert "in 2 pieces" in build_and_compare(
        empty.write({"a.cu": source}), installed, f"{HOPPER} -rdc=true", "pieces=2"
    )

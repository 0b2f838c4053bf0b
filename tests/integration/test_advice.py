"""The report's advice on real compiles can be followed."""

import pytest

HEAVY = "".join(f"struct Type{n} {{ int a, b; int sum() const {{ return a + b + {n}; }} }};\n" for n in range(6000))
WAVES = """
    template <int N> __device__ void wave(float* x) {
      float v = x[0];
      #pragma unroll
      for (int i = 0; i < 12; ++i) v = sinf(v * (N + i)) + x[i];
      x[0] = v;
    }
"""
WRAPPED = """
    namespace library {
    template <class Operator> __global__ void device_kernel(typename Operator::Params params) { Operator()(params); }
    }
    template <int N> struct Wave {
      struct Params { float* x; };
      __device__ void operator()(Params params) { wave<N>(params.x); }
    };
    template <int N> void go(float* x) {
      library::device_kernel<Wave<N>><<<1, 1>>>({x});
      if constexpr (N > 1) go<N - 1>(x);
    }
    void all(float* x) { go<8>(x); }
"""
NVCC = ("nvcc", "-arch=sm_80", "-c", "a.cu")


@pytest.fixture
def tree(empty, toolkit):
    empty.environ["PATH"] = f"{toolkit.bin}:{empty.environ['PATH']}"
    return empty.write({"third/include/lib/heavy.h": f"#pragma once\n{HEAVY}"})


def advice(tree):
    return {change["cause"]: f"{change['finding']} {change['remedy']}" for change in tree.json("report")["changes"]}


def test_a_costly_header_is_traced_through_the_projects_own(tree):
    tree.write(
        {
            "include/common.h": '#pragma once\n#include "inner.h"\n',
            "include/inner.h": "// One\n// Two\n#include <lib/heavy.h>\nint later();\n",
            "a.cu": '#include "common.h"\n__global__ void a() {}\n',
        }
    )
    tree.kiln("run", "cache=off", "--", *NVCC, "-Iinclude", "-Ithird/include")
    assert "lib/heavy.h" in (said := advice(tree)["headers"]) and " include/inner.h:3" in said


@pytest.mark.parametrize(
    "kernel",
    ["opening_kernel", pytest.param("a", marks=pytest.mark.slow)],
    ids=["fused", "forked"],
)
def test_each_file_of_a_unit_has_its_own_line(tree, kernel):
    """The header has a name `a` too, so that such a kernel is not fused."""
    tree.write(
        {
            "a.cu": f"// #include <lib/heavy.h>\n\n#include <lib/heavy.h>\n__global__ void {kernel}() {{}}\n",
            "b.cu": "/* One\n two */\n\n\n#include <lib/heavy.h>\n__global__ void closing_kernel() {}\n",
            "SConstruct": "import kernelkiln\n"
            'Environment(tools=[kernelkiln.generate], CPPPATH=["third/include"]).KernelObjects(Glob("*.cu"))',
        }
    )
    tree.scons("arch=sm_80", "fuse=2", "-j1")
    report = tree.json("report")
    assert (len(report["jobs"][-1]["members"]), report["jobs"][-1]["is_forked"]) == (2, kernel == "a")
    assert [place["place"] for place in report["includes"]["lib/heavy.h"]] == ["a.cu:3", "b.cu:5"]


@pytest.mark.slow
def test_a_forced_include_is_traced_to_its_flag(tree):
    tree.write({"a.cu": "__global__ void a() {}\n"})
    tree.kiln("run", "cache=off", "--", *NVCC, "-include", "third/include/lib/heavy.h")
    assert "-include" in advice(tree)["headers"]


def test_the_advice_names_the_family_and_is_not_repeated_once_followed(tree):
    tree.write({"a.cu": WAVES + WRAPPED, "flags.rsp": "--Ofast-compile min"})
    tree.kiln("run", "cache=off", "pieces=off", "jobs=1", "--", *NVCC)
    said = advice(tree)
    assert "8 instances of Wave" in said["instances"]
    assert "profile=dev" in str(said) and "NVCC_APPEND_FLAGS" not in str(said)
    tree.kiln("run", "cache=off", "pieces=off", "jobs=1", "--", *NVCC, "--options-file", "flags.rsp")
    assert "profile=dev" not in (said := str(advice(tree))) and "Ofc" not in said

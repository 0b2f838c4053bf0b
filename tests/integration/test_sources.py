"""Trees that were written for another build tool."""

import ctypes
import json
import shutil

import pytest

from kernelkiln.compilers.gcc.elf import dynamic_symbols
from support.projects import REPOSITORY, manifest

SHARED = """
    #ifndef SCALE
    #define SCALE 1
    #endif
    struct NoGuard {};
    template <int N> __global__ void fill_kernel(int* out) { *out = N * SCALE; }
    template <int N> int fill(int* out) { if (out) fill_kernel<N><<<1, 1>>>(out); return N * SCALE; }
"""


def instance(n, before="", own=""):
    launcher = f'extern "C" int fill_{n}(int* out) {{ return fill<{n}>(out); }}'
    return f'// generated\n{before}\n#include "shared.cuh"\n{own}\n{launcher}\n'


@pytest.fixture
def tree(empty):
    files = {"kernels/old/kernel.toml": 'sources = ["src/*"]\nfuse = true\n', "src/shared.cuh": SHARED}
    return empty.create(families=False).write(files | {f"src/k{n}.cu": instance(n) for n in (1, 2, 3)})


def call(project, name):
    return ctypes.CDLL(str(project.library("")))[name](None)


def test_fused_files_keep_their_macros_symbols_and_sass(tree):
    files = {
        "src/k1.cu": instance(1, own="#define LEAK 1"),
        "src/k2.cu": instance(2, own="#ifdef LEAK\n#error leaked\n#endif"),
        "src/k4.cu": instance(4, before="#define SCALE 10"),
        "src/api.cpp": """
            #include <cuda_runtime.h>
            extern "C" int fill_3(int*);
            extern "C" int api() { return fill_3(0); }
        """,
    }
    units = tree.write(files).json("plan", "fuse=8")["units"]
    assert sorted(unit["members"] for unit in units) == [["old_api"], ["old_k1", "old_k2", "old_k3"], ["old_k4"]]
    result = tree.json("verify")
    assert (result["differences"], result["kernels"], result["fused_units"], result["unfused_units"]) == ([], 4, 3, 5)
    tree.scons()
    assert [call(tree, name) for name in ("fill_2", "fill_4", "api")] == [2, 40, 3]


def test_verify_sees_code_that_fusing_changes(tree, unchecked):
    tree.write({"src/shared.cuh": "template <class T> __device__ int pick(T) { return 1; }\n"})
    for n, own in ((1, "static __device__ int pick(int) { return 2; }"), (2, ""), (3, "")):
        tree.write(
            {f"src/k{n}.cu": f'#include "shared.cuh"\n{own}\n__global__ void k{n}(int* out) {{ *out = pick(0); }}\n'}
        )
    assert "on sm_80 differs in other instructions" in unchecked(tree).kiln("verify", fails=True)


def test_files_that_clash_fall_apart_and_that_is_remembered(tree):
    tree.write(
        {
            f"src/k{n}.cu": instance(n, own=f"static int helper() {{ return {n}; }}\nint use{n} = helper();")
            for n in (1, 3)
        }
    )
    assert "is not fused" in tree.scons("fuse=3")
    assert call(tree, "fill_3") == 3
    output = tree.scons("fuse=3", NVCC_APPEND_FLAGS="-DNEW")
    assert ("is not fused" in output, output.compiled) == (False, 3)


def test_a_broken_file_is_named_with_its_own_line(tree):
    output = tree.write({"src/k2.cu": instance(2, own="int x = ;")}).scons("fuse=3", fails=True)
    assert "old_k2 (src/k2.cu)" in output
    assert "src/k2.cu(4): error" in output


def test_rules_pick_files_and_their_targets(tree, cuobjdump):
    rules = 'sources = ["src/*.cu"]\n[[rule]]\nfiles = ["k2.cu"]\narch = ["sm_90a"]\ndefines.SCALE = 5\n'
    tree.write({"kernels/old/kernel.toml": rules}).scons("arch=8.0 9.0a")
    built = {(arch, name[len("_Z11fill_kernelILi")]) for arch, name in cuobjdump.sass(tree.library(""))}
    assert built == {("sm_80", "1"), ("sm_80", "3"), ("sm_90a", "1"), ("sm_90a", "2"), ("sm_90a", "3")}
    assert call(tree, "fill_2") == 10


@pytest.mark.parametrize(("keys", "is_inlined"), [("rdc = true", False), ('flags = ["--dlink-time-opt"]', True)])
def test_relocatable_device_code_links(empty, cuobjdump, keys, is_inlined):
    files = {
        "kernels/parts/kernel.toml": f'sources = ["*.cu"]\n{keys}\n',
        "kernels/parts/a.cu": "__device__ int far(int x) { return x + 1; }\n",
        "kernels/parts/b.cu": """
            __device__ int far(int);
            __global__ void k(int* p) { *p = far(*p); }
            extern "C" int go() { return 5; }
        """,
    }
    empty.create(families=False).write(files).scons()
    assert call(empty, "go") == 5
    assert empty.json("audit")["passed"]
    ((kernel,),) = [bodies for (_, name), bodies in cuobjdump.sass(empty.library("")).items() if "1k" in name]
    assert any("CALL" in instruction for instruction in kernel) != is_inlined


@pytest.mark.slow
def test_lto_serves_launchers_several_targets_and_debugging(project):
    project.write({"kernels/fill/kernel.toml": manifest([1, 2], 'flags = ["-dlto"]')})
    project.scons("arch=8.0+PTX 9.0a", ".", "static")
    assert project.results() == project.results("sm_90a") == {"fill_1": 1, "fill_2": 2}
    assert project.json("audit")["passed"]
    project.scons("profile=debug")
    assert project.results(build="build/debug") == {"fill_1": 1, "fill_2": 2}
    assert "-dlto in NVCC_APPEND_FLAGS" in project.scons(NVCC_APPEND_FLAGS="-lto", fails=True)


def test_init_adopts_what_cmake_builds(empty, needs, toolkit, cuobjdump):
    needs("cmake", "ninja")
    lists = """
        cmake_minimum_required(VERSION 3.24)
        project(old LANGUAGES CXX CUDA)
        add_library(old SHARED src/k1.cu src/k2.cu api.cpp)
        target_include_directories(old PRIVATE inc)
        target_compile_definitions(old PRIVATE SCALE=3)
    """
    files = {"CMakeLists.txt": lists, "inc/shared.cuh": SHARED, "api.cpp": "int api() { return SCALE; }\n"}
    empty.write(files | {f"src/k{n}.cu": instance(n) for n in (1, 2)})
    options = [
        f"-DCMAKE_CUDA_COMPILER={toolkit.bin}/nvcc",
        "-DCMAKE_CUDA_ARCHITECTURES=80-real",
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
    ]
    empty.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    empty.run("cmake", "-G", "Ninja", "-B", "out", *options)
    empty.run("cmake", "--build", "out")
    assert "not carried over: link flags" in empty.kiln("init", "out/compile_commands.json")
    assert "fuse = true" in (empty.root / "kernels/src/kernel.toml").read_text()
    empty.scons()
    ours, theirs = empty.root / "build/lib/libold.so", empty.root / "out/libold.so"
    assert cuobjdump.sass(ours) == cuobjdump.sass(theirs)
    assert {"fill_1", "fill_2", "_Z3apiv"} <= dynamic_symbols(ours).exported


def test_clangd_accepts_the_compile_commands(tree, needs):
    tree.scons("compile_commands.json")
    entries = json.loads((tree.root / "compile_commands.json").read_text())
    assert [entry["file"] for entry in entries] == [str(tree.root / f"src/k{n}.cu") for n in (1, 2, 3)]
    assert not tree.library("").exists()
    needs("clangd")
    assert "All checks completed, 0 errors" in tree.run("clangd", "--check=src/k1.cu", "--tweaks=none")


@pytest.fixture
def example(empty):
    def example(name):
        shutil.copytree(REPOSITORY / "examples" / name, empty.root, dirs_exist_ok=True)
        return empty

    return example


def test_the_cmake_example(example, needs, fake_gpus):
    needs("cmake", "ninja")
    project = example("cmake")
    project.scons("arch=sm_90a", "static")
    project.run("cmake", "-G", "Ninja", "-B", "out", "-DCMAKE_PREFIX_PATH=build")
    project.run("cmake", "--build", "out")
    assert project.run("out/shared", **fake_gpus("90")) == "square_256 runs as sm_90a\n"
    assert project.run("out/static") == "square_256 returned 0\n"


def test_the_setuptools_example(example, tmp_path):
    project = example("setuptools")
    project.python("-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--target", tmp_path, ".")
    shutil.rmtree(project.root / "build")
    assert project.python("-c", "import squares; print(squares.square(0, 0))", PYTHONPATH=str(tmp_path)) == "0\n"


@pytest.mark.slow
def test_pytorch_operators_and_pybind11_modules(empty, tmp_path):
    pytest.importorskip("torch", reason="PyTorch is not installed")
    files = {
        "kernels/ops/kernel.toml": 'sources = ["ops.cpp"]\ntorch = true\n',
        "kernels/ops/ops.cpp": """
            #include <torch/library.h>
            TORCH_LIBRARY(tiny, m) { m.def("twice", [](int64_t n) { return 2 * n; }); }
        """,
        "kernels/bound/kernel.toml": 'sources = ["*.cpp", "*.cu"]\ntorch = true\nmodule = "tiny._C"\n',
        "kernels/bound/seven.cu": "__global__ void k(int* p) { *p = 7; }\nint seven() { return 7; }\n",
        "kernels/bound/bound.cpp": """
            #include <pybind11/pybind11.h>
            int seven();
            PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("seven", seven); }
        """,
    }
    empty.create(families=False).write(files).scons("wheel")
    (wheel,) = (empty.root / "dist").iterdir()
    assert "+cu" in wheel.name and ".torch" in wheel.name and "-cp3" in wheel.name
    assert empty.json("audit", wheel)["passed"]
    shutil.unpack_archive(wheel, tmp_path, "zip")
    code = "import tiny._C, torch; print(torch.ops.tiny.twice(tiny._C.seven()))"
    assert empty.python("-W", "ignore", "-c", code, PYTHONPATH=str(tmp_path)) == "14\n"

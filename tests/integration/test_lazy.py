"""`lazy=` with the real nvcc. Programs run against a stand-in for the CUDA runtime, which shows what they register."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from kernelkiln import native
from kernelkiln.compilers.contents import read_contents
from support.projects import REPOSITORY

MARK = bytes.fromhex("3412ed5e")
HEADER = """
#include <cstdio>
#include <cstring>
template <int N> __global__ void add(int* out) { *out += 0x5eed1234 * (out[N] != 0); }
"""
A = """#include "common.cuh"
__device__ int counter;
__global__ void count(int*) { ++counter; }
template <int> __global__ void peek(int* out) { *out = [] { alignas(16) static int never_set; return never_set; }(); }
namespace { __global__ void unnamed(int* out) { printf("%d", *out); } }
const void* pointer() { return (const void*)add<3>; }
void use_a(char what) {
  if (what == '1') add<1><<<1, 1>>>(0);
  if (what == 'c') count<<<1, 1>>>(0);
  if (what == 'p') peek<0><<<1, 1>>>(0);
  if (what == 'u') unnamed<<<1, 1>>>(0);
  if (what == 'v') cudaMemcpyToSymbol(counter, &what, 1);
}
"""
B = """#include "common.cuh"
void use_b(char what) { if (what == '2') add<2><<<1, 1>>>(0); }
"""
MAIN = """#include <cuda_runtime.h>
#include <cstdio>
#include <thread>
void use_a(char), use_b(char);
const void* pointer();
int main(int, char** words) {
  for (const char* what = words[1]; *what; ++what) {
    use_a(*what), use_b(*what);
    if (*what == '3') cudaLaunchKernel(pointer(), 1, 1, 0, 0, 0);
    if (*what == 't') { std::thread one(use_b, '2'), other(use_b, '2'); one.join(), other.join(); }
    if (int error = cudaGetLastError()) printf("error %d\\n", error);
  }
}
"""
NINJA = """
rule cu
  command = {nvcc} {flags} -O2 -Xcompiler -fPIC -MD -MF $out.d -c $in -o $out
  depfile = $out.d
rule cxx
  command = g++ -I{include} -c $in -o $out
rule link
  command = g++ $in -o $out {cudart} -Wl,--gc-sections
build a.o: cu a.cu
build b.o: cu b.cu
build main.o: cxx main.cpp
build app: link main.o a.o b.o
"""
TWO_TARGETS = "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=[sm_90,compute_90]"
ONE_TARGET = "-gencode arch=compute_90,code=sm_90"


@pytest.fixture(scope="module")
def cudart(tmp_path_factory):
    """What links the stand-in."""
    folder = tmp_path_factory.mktemp("cudart")
    source = REPOSITORY / "tests/support/fake_cudart.c"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", folder / "libcudart.so"], check=True)
    return f"-L{folder} -lcudart -Wl,-rpath={folder} -pthread"


@pytest.fixture(scope="module")
def new_tree(new_project, toolkit, cudart):
    def new_tree(flags=ONE_TARGET, toolkit=toolkit):
        graph = NINJA.format(nvcc=toolkit.nvcc, flags=flags, include=" -I".join(toolkit.include_dirs), cudart=cudart)
        return new_project().write({"common.cuh": HEADER, "a.cu": A, "b.cu": B, "main.cpp": MAIN, "build.ninja": graph})

    return new_tree


@pytest.fixture(scope="module")
def built(new_tree):
    tree = new_tree(TWO_TARGETS)
    tree.said = tree.kiln("run", "lazy=all", "--", "ninja")
    return tree


@pytest.fixture
def moved(built, empty):
    """The stripped program alone, with an empty cache."""
    shutil.copy(built.root / "app", empty.root)
    empty.run("strip", "app")
    return empty


def kernels_in(project, number=1):
    return sorted((each.name, each.arch) for each in read_contents(project.root / f"{number}.fatbin").kernels)


def compiles(output):
    return re.findall(r"kernelkiln: compiling (.*)", output)


def test_an_object_has_plain_nvccs_symbols_and_no_kernel(built, new_tree):
    plain = new_tree(TWO_TARGETS)
    plain.run("ninja")

    def strong(tree, name):
        return [each for each in re.findall(r" [TDB] (\w+)", tree.run("nm", name)) if "_GLOBAL__N_" not in each]

    assert [strong(built, name) for name in ("a.o", "b.o", "main.o")] == [
        strong(plain, name) for name in ("a.o", "b.o", "main.o")
    ]
    assert MARK in (plain.root / "app").read_bytes() and MARK not in (built.root / "app").read_bytes()
    assert "deferred 6 kernels of 2 files" in built.said and "holds their source text, and needs" in built.said
    sizes = [(built.root / name).stat().st_size for name in ("app", "b.o")]
    assert sizes[0] < 1.3 * sizes[1], "the text of the headers is stored once"


def test_a_first_use_compiles_one_kernel_and_a_later_process_needs_no_program(moved):
    assert moved.run("./app", "11").splitlines() == [
        "kernelkiln: compiling add of a.cu for sm_90, on its first use",
        *["used _Z3addILi1EEvPi from 1.fatbin"] * 2,
    ]
    assert kernels_in(moved) == [("_Z3addILi1EEvPi", "sm_90")] and MARK in (moved.root / "1.fatbin").read_bytes()
    assert moved.run("./app", "1", KERNELKILN_ON_DEMAND="0") == "used _Z3addILi1EEvPi from 1.fatbin\n"

    (module,) = Path(moved.environ["KERNELKILN_CACHE"], "v2/kernels").glob("*/*")
    module.write_bytes(module.read_bytes().replace(MARK, b"flaw"))
    assert moved.run("./app", "1", KERNELKILN_CUDA="/nowhere") == "used _Z3addILi1EEvPi from 1.fatbin\n"
    assert MARK in (moved.root / "1.fatbin").read_bytes()
    moved.kiln("cache", "clear")
    assert not module.exists()


def test_kernels_with_state_come_from_one_module(moved):
    output = moved.run("./app", "u1cvp3")
    assert compiles(output) == [
        "unnamed of a.cu for sm_90, on its first use",
        "add of a.cu for sm_90, on its first use",
        "count of a.cu for sm_90, on its first use",
        "all 5 kernels of a.cu for sm_90, since count uses the variable counter",
    ]
    assert re.findall(r"from (\d)", output) == list("123333")


def test_a_static_variable_that_the_optimiser_would_remove_is_state_too(moved):
    assert "since peek uses a static variable of peek" in moved.run("./app", "p")


def test_a_first_use_does_not_depend_on_the_programs_streams_or_python(moved):
    moved.write({"hiding/select.py": "1 / 0"})
    output = moved.run("sh", "-c", "./app 2 2>&- <&-", PYTHONHOME="/nowhere", PYTHONPATH="hiding")
    assert output == "used _Z3addILi2EEvPi from 1.fatbin\n"


def test_ranks_and_threads_compile_a_kernel_once(moved):
    ranks = [moved.start("./app", "t") for _ in range(4)]
    output = "".join(rank.communicate()[0] for rank in ranks)
    assert len(compiles(output)) == 1 and output.count("used _Z3addILi2EEvPi from 1.fatbin") == 8


def test_each_gpu_gets_the_code_that_the_driver_would_take(moved):
    assert len(compiles(moved.run("./app", "2", FAKE_GPUS="86,90,90,75"))) == 2
    assert kernels_in(moved) == [("_Z3addILi2EEvPi", "sm_80"), ("_Z3addILi2EEvPi", "sm_90")]
    for gpu, arch in {"80": "sm_80", "120": "sm_90"}.items():
        moved.run("./app", "2", FAKE_GPUS=gpu, KERNELKILN_ON_DEMAND="0")
        assert kernels_in(moved) == [("_Z3addILi2EEvPi", arch)]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"KERNELKILN_ON_DEMAND": "0"}, "KERNELKILN_ON_DEMAND is off. Unset that, or type: kernelkiln warm /"),
        ({"KERNELKILN_CUDA": "/nowhere"}, "a.cu cannot be compiled: it needs the toolkit that built it, CUDA 1"),
    ],
)
def test_what_cannot_be_compiled_is_an_error_each_time(moved, environ, expected):
    output = moved.run("./app", "11", **environ)
    assert output.count(expected) == 1 and output.count("error 98") == 2 and "used" not in output


def test_a_server_needs_no_host_compiler_and_gets_kernels_from_the_remote_store(moved, tmp_path):
    remote = {"KERNELKILN_REMOTE_CACHE": str(tmp_path / "remote")}
    assert compiles(moved.run("./app", "2", PATH="/nowhere", KERNELKILN_TOOLS=str(tmp_path / "tools"), **remote))
    other = {"KERNELKILN_CACHE": str(tmp_path / "other"), "KERNELKILN_CUDA": "/nowhere"}
    assert moved.run("./app", "2", **remote, **other) == "used _Z3addILi2EEvPi from 1.fatbin\n"


def test_warm_compiles_what_a_log_names_or_all(moved):
    off = {"KERNELKILN_ON_DEMAND": "0"}
    moved.run("./app", "1u2", KERNELKILN_USAGE_LOG="used.log", **off)
    with zipfile.ZipFile(moved.root / "app.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.write(moved.root / "app", "package/app.so")
    said = moved.kiln("warm", "app.whl", "usage=used.log", "arch=H100")
    assert sorted(compiles(said)) == ["2 kernels of a.cu for sm_90", "add of b.cu for sm_90"]
    assert moved.run("./app", "1u2", **off).count("used") == 3
    assert "error 98" in moved.run("./app", "3", **off) and "error 98" in moved.run("./app", "1", FAKE_GPUS="80", **off)
    assert moved.json("warm", ".", "arch=sm_89")["kernels"] == 6
    assert "error" not in moved.run("./app", "1u23cv", FAKE_GPUS="80", **off)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["warm"], "name a program"),
        (["warm", "absent"], "absent is no file or folder"),
        (["warm", "/bin/sh"], "has no deferred kernels"),
        (["warm", "app", "arch=sm_75"], "have no target that runs on sm_75"),
        (["warm", "app", "cache=off"], "the cache, which is off"),
        (["warm", "app", "fuse=off"], "has no effect"),
        (["warm", "app", "usage=app"], "not"),
        (["run", "usage=x", "--", "true"], "without lazy=1"),
        (["run", "lazy=some", "--", "true"], "write 1, all or 0"),
    ],
)
def test_mistakes_are_named(moved, words, expected):
    assert expected in moved.kiln(*words, fails=True)


def test_usage_builds_kernels_in_after_an_edit_and_a_later_build_is_whole(new_tree):
    tree, off = new_tree(), {"KERNELKILN_ON_DEMAND": "0", "KERNELKILN_CACHE": "off"}
    tree.kiln("run", "lazy=all", "--", "ninja")
    said = tree.kiln("run", "lazy=all", "--", "ninja")
    assert "no work to do" in said and "contain their source text" in said
    tree.run("./app", "u2", KERNELKILN_USAGE_LOG="used.log", **off)
    tree.edit("a.cu", "__device__ int counter;", "__device__ int counter, more;")
    assert tree.json("run", "lazy=all", "usage=used.log", "--", "ninja")["lazy"]["built_in"] == 2
    assert re.findall(r"used|error 98", tree.run("./app", "u21", **off)) == ["used", "used", "error 98"]
    tree.run("ninja")
    assert (
        "error" not in tree.run("./app", "u213cv", **off) and b"kernelkiln" not in (tree.root / "main.o").read_bytes()
    )


def test_lazy_files_are_fused_and_cached_and_never_taken_for_whole_ones(new_tree):
    tree = new_tree()
    own = "__global__ void own_of_a() {}\nconst void* kernel_of_a() { return (const void*)own_of_a; }\n"
    tree.write({"a.cu": B.replace("_b", "_a").replace("2", "1") + own}).edit("main.cpp", "pointer", "kernel_of_a")
    said = tree.kiln("run", "lazy=all", "jobs=1", "--", "ninja")
    assert "(2 fused)" in said, said
    assert tree.run("./app", "123").count("used") == 3
    tree.run("ninja", "-t", "clean")
    assert tree.json("run", "lazy=all", "--", "ninja")["outcomes"] == {"from the cache": 3}
    assert "lazy= changed" in tree.kiln("run", "--", "ninja") and MARK in (tree.root / "app").read_bytes()


def test_pointers_pass_to_other_libraries_and_to_what_only_the_link_sees(built, empty, toolkit, cudart):
    for name in ("a.o", "b.o", "main.o", "main.cpp"):
        shutil.copy(built.root / name, empty.root)
    empty.write({"exports": "{ global: _Z5use_?c; _Z7pointerv; local: *; };"}).run("ar", "rc", "libk.a", "a.o", "b.o")
    empty.run("g++", "-shared", "a.o", "b.o", "-o", "libk.so", "-Wl,--version-script=exports", *cudart.split())
    empty.run("g++", "main.o", "./libk.so", "-o", "with-library", *cudart.split())
    empty.run("g++", "main.o", "libk.a", "-o", "with-archive", *cudart.split())
    one_step = ["g++", f"-I{toolkit.include_dirs[0]}", "-flto", "main.cpp", "libk.a", "-o", "one-step", *cudart.split()]
    empty.kiln("run", "lazy=all", "--", *one_step)
    empty.run("ar", "rcT", "thin.a", "a.o", "b.o")
    empty.kiln(
        "run", "lazy=all", "--", *(word.replace("libk.a", "thin.a").replace("one-step", "thin") for word in one_step)
    )
    assert empty.json("warm", "thin.a", "arch=sm_80")["files"] == 2
    for program in ("./with-library", "./with-archive", "./one-step", "./thin"):
        assert empty.run(program, "3").endswith("used _Z3addILi3EEvPi from 1.fatbin\n")


def test_what_cannot_be_deferred_is_compiled_now_with_a_reason(empty, toolkit):
    kernel = "__global__ void k(int* out) { *out = 0x5eed1234; }\n"
    files = {"rdc.cu": kernel, "old.cu": kernel, "managed.cu": f"__managed__ int m;\n{kernel}", "none.cu": "int n;"}
    script = "for F in '-dc rdc' '-std=c++11 old' managed none CMakeTmp/probe; do $0 -c $F.cu || exit; done"
    empty.write(files | {"CMakeTmp/probe.cu": kernel})
    lazy = empty.json("run", "lazy=all", "--", "sh", "-c", script.replace("CMakeTmp", "$PWD/CMakeTmp"), toolkit.nvcc)[
        "lazy"
    ]
    assert lazy["files"] == 0 and lazy["compiled_now"] == {
        "relocatable device code is linked with other files'": ["rdc.cu"],
        "kernels cannot be deferred under -std=c++11": ["old.cu"],
        "`__managed__` variables, and templates of device variables, are registered only by a whole compile": [
            "managed.cu"
        ],
    }
    assert all(read_contents(empty.root / f"{name}.o").kernels for name in ("old", "managed", "probe"))


def test_what_only_a_body_uses_gets_no_warning_and_is_never_missing(empty, toolkit):
    helper = "static __device__ int f(int) { return 1; }\ntemplate <class T> __global__ void k(T* o) { *o = f(*o); }\n"
    child = "template <int> __global__ void child() {}\n"
    child += "template <int N> __global__ void k(void** o) { *o = (void*)child<N>; }\n"
    child += "void other() {\n#ifndef __CUDA_ARCH__\nchild<0><<<1, 1>>>();\n#endif\n}\n"
    launch = "void launch() { k<%s><<<1, 1>>>(0); }"
    empty.write({"helper.cu": helper + launch % "int", "own/child.cu": child + launch % 0})
    script = "$0 -Werror all-warnings -c helper.cu && $0 -O2 -c own/child.cu"
    lazy = empty.json("run", "lazy=all", "--", "sh", "-c", script, toolkit.nvcc)["lazy"]
    ((why, files),) = lazy["compiled_now"].items()
    assert lazy["files"] == 1 and files == ["child.cu"] and "only another kernel's body" in why


def test_lazy_1_defers_only_costly_kernels_and_their_errors_come_late(empty, toolkit):
    lines = "".join(f"  out[{n}] = out[{n + 1}] * out[{n + 2}] + {n};\n" for n in range(400))
    costly = f'__global__ void k(int* out) {{\n{lines}  asm("no_such_instruction;");\n}}\n'
    empty.write({"cheap.cu": "__global__ void c() {}", "costly/costly.cu": costly})
    said = empty.kiln("run", "lazy=1", "--", "sh", "-c", "$0 -c cheap.cu && $0 -c costly/costly.cu", toolkit.nvcc)
    assert "cheap.cu now: its kernels are cheap" in said and "deferred 1 kernel of 1 file" in said
    said = empty.kiln("warm", "costly.o", fails=True)
    assert "costly.cu for sm_75 did not compile" in said and "no_such_instruction" in said


def test_with_fuse_off_a_first_use_gives_plain_nvccs_fatbin(new_tree):
    tree, plain = new_tree(), new_tree()
    plain.run("ninja", "app")
    plain.run("./app", "2")
    tree.kiln("run", "lazy=all", "fuse=off", "--", "ninja")
    assert compiles(tree.run("./app", "2")) == ["all 1 kernel of b.cu for sm_90, on its first use"]
    assert (tree.root / "1.fatbin").read_bytes() == (plain.root / "1.fatbin").read_bytes()


def hooked_arguments():
    """The position of the argument that each hook looks at."""
    source = (Path(native.__file__).parent / "lazy.c").read_text()
    return {
        name: set(map(int, re.findall(r"\ba(\d)", how)))
        for name, how in re.findall(r"^(?:HOOKED|ANSWERED)\((\w+), ([^,\n]*)", source, re.M)
    }


def check_hooks(toolkit):
    takes_an_address = (
        r"const void ?\* ?(?:func|symbol|symbolPtr|entryFuncAddr)\b|cuda(?:Kernel|Graph)NodeParams|cudaLaunchParams"
    )
    hooks, seen = hooked_arguments(), 0
    for macros in ([], ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"]):
        header = [*(f"-I{folder}" for folder in toolkit.include_dirs), "-include", "cuda_runtime_api.h", os.devnull]
        text = subprocess.check_output(["gcc", "-E", "-P", "-x", "c", *macros, *header], text=True)
        for name, parameters in re.findall(r"cudaError_t (cuda\w+)\(([^)]*)\)", text):
            positions = {at for at, each in enumerate(parameters.split(",")) if re.search(takes_an_address, each)}
            if positions and "GetParams" not in name:
                seen += 1
                assert positions <= hooks.get(name, set()) and parameters.count(",") < 9, name
    assert seen > 60


def test_the_hooks_are_all_that_the_toolkits_header_has(toolkit):
    check_hooks(toolkit)


@pytest.mark.slow
def test_cuda_12(new_tree, cuda_12):
    check_hooks(cuda_12)
    tree = new_tree(toolkit=cuda_12)
    tree.kiln("run", "lazy=all", "--", "ninja")
    output = tree.run("./app", "13p")
    assert re.findall(r"from (\d)", output) == list("123") and "since peek uses a static variable of peek" in output


def test_a_wheel_is_named_and_pip_keeps_none(empty, installed):
    setup = f"""
        import os, subprocess, setuptools
        assert os.environ["PIP_NO_CACHE_DIR"]
        if "bdist_wheel" in os.sys.argv:
            nvcc = "{installed}/bin/nvcc"
            subprocess.check_call([nvcc, "-shared", "-Xcompiler=-fPIC", "k.cu", "-o", "tiny_lazy/k.so"])
        setuptools.setup(name="tiny-lazy", packages=["tiny_lazy"], package_data={{"": ["*.so"]}})
    """
    empty.write({"tree/setup.py": setup, "tree/k.cu": "__global__ void k() {}", "tree/tiny_lazy/__init__.py": "1 / 0"})
    pip = ["python", "-m", "pip", "install", "-q", "--no-build-isolation", "--no-index", "--target=site", "./tree"]
    assert "the wheel holds their source text" in empty.kiln("run", "lazy=all", "--", *pip)
    shutil.rmtree(empty.root / "tree")
    said = empty.kiln("warm", "tiny-lazy", "--json", PYTHONPATH="site")
    assert json.loads(said[said.index("{") :])["kernels"] == 1

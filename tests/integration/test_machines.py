"""The machines that people have: their drivers, their toolkits' layouts, their flags and the package index."""

import os
import re
import textwrap
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from kernelkiln.toolkits.catalog import EXACT_VERSIONS
from kernelkiln.toolkits.libraries import WHEELS, requirement
from kernelkiln.toolkits.locate import VARIABLES
from support.projects import manifest, write_tree

MANIFEST = "kernels/k/kernel.toml"
LAUNCHER = {
    MANIFEST: 'headers = ["k.cuh"]\nparams = ["half2* x", "uint64_t seed"]\ncall = "f"\n',
    "kernels/k/k.cuh": """
        #include <cuda_fp16.h>
        #include <cstdint>
        #include <stdexcept>
        inline int f(half2*, uint64_t seed) {
          if (seed == 1) throw std::runtime_error("no such seed");
          return seed == UINT64_MAX ? 0 : 3;
        }
    """,
}
PROJECT = '[project]\nname = "tiny"\nversion = "1.0"\nreadme = { text = "Kernels.", content-type = "text/plain" }\n'


@pytest.fixture
def tree(empty):
    return empty.create(families=False)


@pytest.fixture(scope="module")
def built(new_project):
    project = new_project().create(families=False).write(LAUNCHER)
    project.scons("arch=sm_80")
    return project


@pytest.fixture
def script(use_package):
    def script(project, code, gpus="80", **environ):
        return use_package(project, gpus, textwrap.dedent(code), **environ)

    return script


def test_arguments_are_checked_and_an_exception_comes_back(built, script):
    code = """
        kernel = tiny.k.select()
        kernel(OnGpu(numpy.zeros(4, "float16")), 2**64 - 1)
        with pytest.raises(TypeError, match="half2, not float64"):
            kernel(OnGpu(numpy.zeros(4)), 0)
        with pytest.raises(ValueError, match="does not fit"):
            kernel(None, 2**64)
        with pytest.raises(tiny.LaunchError, match="no such seed"):
            kernel(None, 1)
    """
    script(built, code)


def test_select_names_a_device(built, script):
    code = """
        assert tiny.k.select(device="cuda:1").arch == "sm_80"
        with pytest.raises(tiny.WrongGpu, match="sm_75"):
            tiny.k.select()
    """
    script(built, code, gpus="75,80")


def test_the_drivers_own_error_is_shown(built, script, fake_gpus):
    script(built, "with pytest.raises(tiny.NoGpu, match='DRIVER_MISMATCH'): tiny.k.select()", FAKE_INIT_ERROR="803")
    assert "DRIVER_MISMATCH" in built.kiln("doctor", fails=None, FAKE_INIT_ERROR="803", **fake_gpus("80"))


def test_generated_code_is_clean_under_strict_warnings(project):
    strict = "-Wall,-Wextra,-Wshadow,-Wmissing-declarations,-Wconversion,-Werror"
    project.edit(
        "kernels/fill/kernel.toml", "[axes]", f'flags = ["-Werror=all-warnings", "-Xcompiler={strict}"]\n[axes]'
    )
    assert project.scons().compiled == 4


def test_the_debug_profile_has_device_debug_information_and_its_own_folder(project):
    project.scons("profile=debug", "fill_1")
    (library,) = project.root.glob("build*/**/libtiny_sm_80.so")
    assert library != project.library()
    assert b".debug_info" in library.read_bytes()


def test_flags_in_the_environment_that_are_not_used_are_named(project):
    assert "not used: CXXFLAGS" in project.scons("fill_1", CXXFLAGS="-O1")


def test_the_driver_library_links_without_a_stub(tree):
    code = '#include <cuda.h>\nextern "C" int f() { return cuInit(0); }\n'
    tree.write({MANIFEST: 'sources = ["a.cu"]\nlink = ["cuda"]\n', "kernels/k/a.cu": code}).scons()
    assert "[libcuda.so.1]" in tree.run("readelf", "-d", tree.library(""))
    tree.edit("kernels/k/a.cu", "cuInit(0)", "0")
    tree.scons()
    assert "[libcuda.so.1]" not in tree.run("readelf", "-d", tree.library(""))


def test_cutlass_comes_from_a_git_commit(tree, needs, toolkit, tmp_path):
    needs("git")
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    header = tmp_path / "include/cutlass/cutlass.h"
    header.parent.mkdir(parents=True)
    tree.run(*git, "init")
    for mark in (7, 8):
        header.write_text(f"#define MARK {mark}\n")
        tree.run(*git, "add", ".")
        tree.run(*git, "commit", "-m", str(mark))
    commit = tree.run(*git, "rev-parse", "HEAD~").strip()
    tree.create(f'cutlass = "git+file://{tmp_path}@{commit}"', families=False)
    files = {MANIFEST: 'headers = ["k.cuh"]\nparams = ["int* out"]\ncall = "f"\n'}
    files["kernels/k/k.cuh"] = "#include <cutlass/cutlass.h>\ninline int f(int*) { return MARK; }\n"
    tree.write(files).scons(f"tools={tmp_path.with_name('tools')}", f"cuda={toolkit.nvcc}")
    assert tree.results() == {"k": 7}


@pytest.mark.slow
def test_a_wheel_for_an_index_has_cuda_in_its_name(project, needs):
    text = (project.root / "pyproject.toml").read_text()
    backend = '[build-system]\nrequires = []\nbuild-backend = "kernelkiln.build"\n'
    text = text.replace("[project]", "[tool.unused]")
    release = '\n[tool.kernelkiln.release]\ncuda-in = "name"\nmanylinux = true\n'
    project.write({"pyproject.toml": backend + PROJECT + text + release})
    project.python("-m", "build", "--wheel", "--no-isolation")
    (wheel,) = project.root.glob("dist/*.whl")
    assert wheel.name.startswith("tiny_cu1")
    assert "-1.0-py3-none-manylinux_" in wheel.name
    assert "PASSED" in project.python("-m", "twine", "check", "--strict", wheel)
    assert any(name.endswith("libtiny_sm_80.so") for name in zipfile.ZipFile(wheel).namelist())


@pytest.mark.slow
def test_a_fatbin_that_needs_a_newer_driver_is_refused(tree, script):
    files = {**LAUNCHER, MANIFEST: LAUNCHER[MANIFEST] + 'flags = ["--compress-mode=size"]\n'}
    tree.write(files).scons("cuda=12.9")
    script(tree, "tiny.k.select()", FAKE_DRIVER="12040")
    script(tree, "with pytest.raises(tiny.WrongGpu, match='compress'): tiny.k.select()", FAKE_DRIVER="12020")


def test_compiling_on_demand_needs_no_writable_home(project, script, toolkit, tmp_path):
    project.write({"kernels/fill/kernel.toml": manifest(more='precompile = ["fill_1"]'), "home": ""}).scons()
    for name in ("KERNELKILN_CACHE", "KERNELKILN_TOOLS", "XDG_CACHE_HOME"):
        project.environ.pop(name, None)
    elsewhere = {"HOME": str(project.root / "home"), "TMPDIR": str(tmp_path), "CUDACXX": toolkit.nvcc}
    assert script(project, "print(tiny.fill.select(n=2).arch)", **elsewhere).endswith("sm_80\n")


def test_a_wheel_keeps_no_search_path_that_the_compiler_adds(project, tmp_path):
    """conda's compilers name their environment in a specs file."""
    (tmp_path / "specs").write_text(f"*link:\n+ %{{!static:-rpath {tmp_path}/lib}}\n\n")
    compiler = tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\nexec g++ -specs={tmp_path}/specs "$@"\n')
    compiler.chmod(0o755)
    project.scons(f"cxx={compiler}", "wheel", CONDA_PREFIX=str(tmp_path))
    assert project.json("audit", *project.root.glob("dist/*.whl"))["passed"]
    assert str(tmp_path).encode() not in project.library().read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("release", ["13.0", "13.5"])
def test_what_wheels_require_is_what_nvidias_toolkit_requires(empty, release):
    empty.python("-m", "pip", "install", "-q", "--no-deps", "--target=.", f"cuda-toolkit=={EXACT_VERSIONS[release]}")
    (toolkit,) = metadata.distributions(path=[str(empty.root)])
    theirs = {each.name: each.specifier for each in map(Requirement, toolkit.requires)}
    for library in WHEELS.keys() - {"nccl", "cudnn"}:
        ours = Requirement(requirement(f"lib{library}.so.0", 13))
        lowest = min(Version(bound.version.removesuffix(".*")) for bound in theirs[ours.name])
        assert lowest in ours.specifier and Version("0") not in ours.specifier, library


@pytest.mark.slow
@pytest.mark.parametrize("minor", [41, 36], ids=["a known clash", "an unknown clash"])
def test_an_installed_toolkit_that_cannot_compile_is_passed_over(project, cuda_12, toolkit, tmp_path, minor):
    """glibc 2.41 declares cospi and sinpi as CUDA 12 does not."""
    headers = {
        "features.h": f"#include_next <features.h>\n#undef __GLIBC_MINOR__\n#define __GLIBC_MINOR__ {minor}\n"
        "#define __GLIBC_USE_ISOC23 1\n",
        "bits/mathcalls.h": "#include_next <bits/mathcalls.h>\n__MATHCALL (cospi,, (_Mdouble_ __x));\n",
    }
    project.environ = {name: text for name, text in project.environ.items() if name not in VARIABLES}
    path = os.pathsep.join([os.path.dirname(cuda_12.nvcc), project.environ["PATH"]])
    project.environ |= {"CPLUS_INCLUDE_PATH": str(write_tree(tmp_path, headers)), "PATH": path}
    if toolkit.version < "13":
        pytest.skip("it needs CUDA 13 too")
    assert "CUDA 13." in project.scons("fill_1")
    assert "add cuda=13.0 or newer" in project.scons("fill_1", "cuda=12.9", fails=True)


@pytest.mark.slow
def test_a_cuda_library_is_found_or_fetched_and_a_wheel_requires_it(tree, tmp_path):
    code = '#include <curand.h>\nextern "C" int version() { int found = 0; curandGetVersion(&found); return found; }\n'
    tree.write({MANIFEST: 'sources = ["a.cu"]\nlink = ["curand"]\n', "kernels/k/a.cu": code}).scons("wheel")
    assert int(tree.python("-c", "import ctypes; print(ctypes.CDLL('build/lib/libtiny.so').version())")) >= 10000
    (wheel,) = tree.root.glob("dist/*.whl")
    tree.python("-m", "pip", "install", "--quiet", "--target", tmp_path, wheel)
    use = "import ctypes, tiny; print(ctypes.CDLL(str(tiny.library_path)).version(), open('/proc/self/maps').read())"
    assert re.search(rf"{tmp_path}/nvidia/.*libcurand", tree.python("-c", use, PYTHONPATH=str(tmp_path)))


def test_a_module_for_the_limited_api_is_tagged_abi3(tree, tmp_path):
    code = """
        #include <Python.h>
        static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", "limited"};
        PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&definition); }
    """
    table = 'sources = ["a.c"]\nmodule = "tiny._C"\ndefines = { Py_LIMITED_API = "0x030A0000" }\n'
    tree.write({MANIFEST: table, "kernels/k/a.c": code, "kernels/j/kernel.toml": 'sources = ["j.cu"]\n'})
    tree.write({"kernels/j/j.cu": "__global__ void j(int* out) { *out = 1; }\n"}).scons("wheel")
    (wheel,) = tree.root.glob("dist/*-cp310-abi3-*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    assert tree.python("-c", "import tiny._C; print(tiny._C.__doc__)", PYTHONPATH=str(tmp_path)) == "limited\n"

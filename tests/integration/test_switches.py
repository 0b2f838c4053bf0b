"""`arch=` and `cuda=` before another tool's build."""

import os
import re
import sys

import pytest

from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.nvcc.codes import codes_in
from support.foreign import cuda_files, returned
from support.projects import wait_until
from support.runs import RUN, service_of
from support.toolkits import fake_wheels

TWO = "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90"
GRAPH = f"""
    rule cu
      command = nvcc {TWO} -Xcompiler -fPIC -c $in -o $out
    rule link
      command = nvcc {TWO} -shared $in -o $out
    build k1.o: cu src/k1.cu
    build k2.o: cu src/k2.cu
    build libtree.so: link k1.o k2.o
"""


@pytest.fixture
def tree(empty, toolkit, needs):
    needs("ninja")
    empty.environ |= {"PATH": f"{toolkit.bin}:{empty.environ['PATH']}", "LIBRARY_PATH": ":".join(toolkit.library_dirs)}
    return empty.write(cuda_files(2) | {"build.ninja": GRAPH})


@pytest.fixture
def archs(tree, cuobjdump):
    return lambda name: sorted({image.arch for image in cuobjdump.images(tree.root / name)})


def test_a_graph_is_fused_for_my_gpu_and_gets_its_other_targets_back(tree, archs, fake_gpus):
    tree.environ |= fake_gpus("86")
    output = tree.kiln("run", "arch=native", "fuse=2", "--", "ninja", TORCH_CUDA_ARCH_LIST="9.0")
    assert "compiled 2 files in 1 unit (2 fused);" in output and "2 files only for sm_86" in output
    assert archs("libtree.so") == ["sm_80"] and returned(tree.root / "libtree.so", "k1", "k2") == [1, 2]
    again = tree.kiln("run", "arch=native", "--", "ninja")
    assert "no work to do" in again and "do not publish it" in again
    tree.kiln("run", "fuse=2", "--", "ninja", "-j3", TORCH_CUDA_ARCH_LIST="9.0")
    assert archs("libtree.so") == ["sm_80", "sm_90"]


SETUP = f"""
    import subprocess, setuptools
    from setuptools.command.build_ext import build_ext
    class Build(build_ext):
        def build_extensions(self):
            command = "nvcc {TWO} -Xcompiler -fPIC -c src/k1.cu -o".split()
            self.compiler.src_extensions.append(".cu")
            self.compiler._compile = lambda made, *_: subprocess.run([*command, made], check=True)
            super().build_extensions()
    extension = setuptools.Extension("k", ["src/k1.cu"])
    setuptools.setup(name="p", version="1", ext_modules=[extension], packages=[], cmdclass={{"build_ext": Build}})
"""


INNER = f"k.o: src/k1.cu ; nvcc {TWO} -c $< -o $@\n"
OUTER = "rule outer\n  command = {}\n  restat = 1\nbuild k: outer src/k1.cu\n"


@pytest.mark.parametrize(
    "files, command, product",
    [
        ({}, "ninja", "libtree.so"),
        ({"build.ninja": GRAPH.replace("rule link", "  restat = 1\n    rule link")}, "ninja", "libtree.so"),
        (
            {"Makefile": f"k: k.o ; cp k.o k\nk.o: src/k1.cu ; nvcc {TWO} -c $< -o $@.tmp && mv $@.tmp $@\n"},
            "make",
            "k",
        ),
        ({"Makefile": f"k: src/k1.cu ; nvcc {TWO} -Xcompiler -fPIC -shared $< -o $@\n"}, "make", "k"),
        ({"setup.py": SETUP}, "python setup.py build_ext -i", "k.*.so"),
        (
            {"Makefile": "k: stamp ; cp k.o k\nstamp: src/k1.cu ; $(MAKE) -f inner && touch $@\n", "inner": INNER},
            "make",
            "k",
        ),
        ({"build.ninja": OUTER.format("make -f inner && cp k.o k"), "inner": INNER}, "ninja", "k"),
        (
            {"build.ninja": OUTER.format("cd . && exec=1 sh s"), "s": "make -f inner; cp k.o k", "inner": INNER},
            "ninja",
            "k",
        ),
    ],
    ids=["ninja", "restat", "renamed", "one step", "setuptools", "stamp", "nested", "script"],
)
def test_a_plain_build_makes_again_what_arch_has_made(tree, archs, files, command, product):
    tree.write(files).kiln("run", "arch=sm_80", "--", *command.split())
    assert archs(*tree.root.glob(product)) == ["sm_80"]
    tree.run(*command.split())
    assert archs(*tree.root.glob(product)) == ["sm_80", "sm_90"]


def test_a_recipes_target_is_dated_back_only_while_no_run_wants_those_gpus(tree, archs):
    """The first run ends before the stamp is there. A phony target has the name of a file."""
    makefile = "notes: stamp\nstamp: src/k1.cu ; $(MAKE) -f inner && test -e go && touch $@\n"
    tree.write({"Makefile": makefile, "inner": INNER, "notes": ""})
    os.utime(tree.root / "notes", (10**9, 10**9))
    tree.kiln("run", "arch=sm_80", "--", "make", fails=True)
    tree.write({"go": ""}).kiln("run", "arch=sm_80", "--", "make")
    assert "inner" not in tree.kiln("run", "arch=sm_80", "--", "make")
    tree.run("make")
    assert archs("k.o") == ["sm_80", "sm_90"] and (tree.root / "notes").stat().st_mtime == 10**9


def test_also_after_its_service_was_killed(tree, archs):
    process = tree.start(*RUN, "arch=sm_80", "--", "sh", "-c", "ninja; touch built; until [ -e go ]; do sleep .1; done")
    wait_until((tree.root / "built").exists)
    service_of(process.pid).kill()
    tree.write({"go": ""}), process.communicate()
    tree.run("ninja")
    assert archs("libtree.so") == ["sm_80", "sm_90"]


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv pip", "pip --isolated"])
def test_no_installer_keeps_a_wheel_with_fewer_targets(tree, archs, installer):
    tree.write({"setup.py": SETUP, "pyproject.toml": ""})
    tree.run("sh", "-c", "mkdir p-1 && mv setup.py pyproject.toml src p-1 && tar czf p-1.tar.gz p-1")
    tree.environ |= dict.fromkeys(["PIP_CACHE_DIR", "UV_CACHE_DIR", "XDG_CACHE_HOME"], str(tree.root / "kept"))
    command = f"python -m {installer} install --no-index --no-build-isolation -f . p==1 --target".split()
    tree.kiln("run", "arch=sm_80", "--", *command, "few")
    tree.run(*command, "all")
    assert archs(*tree.root.glob("all/*.so")) == ["sm_80", "sm_90"]
    assert archs(*tree.root.glob("few/*.so")) == (["sm_80", "sm_90"] if "isolated" in installer else ["sm_80"])


def test_all_targets_with_code_for_the_linker(tree):
    command = ["nvcc", "-arch=all-major", "-dlto", "-dc", "src/k1.cu"]
    assert "1 file only for sm_90" in tree.kiln("run", "arch=sm_90", "--", *command)
    tree.run(*command, "-o", "plain.o")
    assert os.path.getsize(tree.root / "k1.o") < 0.8 * os.path.getsize(tree.root / "plain.o")


def test_a_compile_in_its_own_process_a_wheel_and_a_file_with_other_targets(tree, archs):
    script = f"""
        import os, subprocess
        subprocess.run("nvcc --keep -c src/k1.cu -o own.o".split(), env=os.environ | {{"NVCC_PREPEND_FLAGS": "{TWO}"}})
        subprocess.run("nvcc -gencode arch=compute_100,code=sm_100 -c src/k2.cu -o other.o".split())
    """
    output = tree.write({"setup.py": script}).kiln("run", "arch=H100", "--", sys.executable, "setup.py", "bdist_wheel")
    assert (archs("own.o"), archs("other.o")) == (["sm_90"], ["sm_100"])
    assert "the wheel runs only on sm_90" in output
    assert "k2.cu as they are: none of sm_100 runs on sm_90" in output


def test_ccache_never_gets_an_object_with_fewer_targets_than_its_command(tree, archs, needs):
    needs("ccache")
    command, tree.environ["CCACHE_DIR"] = f"ccache nvcc {TWO} -c src/k1.cu -o k1.o".split(), str(tree.root / "ccache")
    tree.kiln("run", "arch=sm_90", "--", *command)
    assert archs("k1.o") == ["sm_90"]
    tree.run(*command)
    assert archs("k1.o") == ["sm_80", "sm_90"]


def test_one_line_says_when_most_time_goes_to_other_gpus(tree, archs, fake_gpus):
    command = ["run", "--", "nvcc", "-arch=all-major", "-c", "src/k1.cu"]
    assert "went to GPUs that this machine lacks; arch=native" in tree.kiln(*command, **fake_gpus("86"))
    assert len(archs("k1.o")) > 3
    assert "arch=native" in tree.json("report", **fake_gpus("86"))["changes"][0]["remedy"]
    assert "lacks" not in tree.kiln("run", "arch=native", *command[1:], **fake_gpus("86"))
    assert archs("k1.o") == ["sm_80"]


@pytest.mark.parametrize(
    "words",
    [
        "-arch=sm_90a",
        "-arch sm_100f",
        "-arch=compute_80 -code=sm_86,compute_80",
        "--gpu-architecture=sm_75 -gencode arch=compute_80,code=[sm_80,sm_89]",
        '--generate-code=arch=compute_80,code="sm_86,compute_80"',
    ],
)
def test_targets_are_read_as_nvcc_reads_them(tree, words):
    listing = tree.run("nvcc", *words.split(), "--dryrun", "-c", "src/k1.cu")
    images = {
        f"{'sm' if kind == 'elf' else 'compute'}_{sm}" for kind, sm in re.findall(r"kind=(\w+),sm=(\w+)", listing)
    }
    assert {code.name for code in codes_in(flags.parse(words.split()), list)} == images


def test_cuda_gives_the_command_a_toolkit_with_pytorchs_libraries(empty, toolkit):
    if toolkit.version.major != 13 or os.path.exists(f"{toolkit.root}/include/cublas_v2.h"):
        pytest.skip("it needs a CUDA 13 without cuBLAS")
    empty.environ |= fake_wheels(empty, "13.0") | {"KERNELKILN_TOOLS": str(empty.root / "tools"), "CUDA_HOME": "/gone"}
    empty.write({"a.cu": '#include <cublas_v2.h>\n#include <cstdio>\nint main() { printf("%d!", cublas_answer()); }\n'})
    compile_only = ["--", f"{toolkit.bin}/nvcc", "-c", "a.cu"]
    assert f"For cublas_v2.h, add cuda={toolkit.version.release}" in empty.kiln("run", *compile_only, fails=True)
    script = (
        'nvcc -c a.cu && g++ a.o -L"$CUDA_HOME/lib64" -L"$CUDA_HOME/lib64/stubs" -lcublas -lcudart -lcuda && ./a.out'
    )
    output = empty.kiln("run", f"cuda={toolkit.root}", "offline=1", "--", "sh", "-c", script)
    assert "42!" in output and "compiled 1 file" in output and "CUDA_HOME=/gone is not used" in output
    refused = empty.kiln("run", "cuda=12.9", "offline=1", "--", "python", "setup.py", "build", fails=True)
    assert "PyTorch was built for CUDA 13.0" in refused and "write cuda=13.0" in refused


@pytest.mark.slow
def test_cmake_finds_a_toolkit_that_was_fetched(empty, cuda_12, needs):
    needs("cmake", "ninja")
    project = (
        "cmake_minimum_required(VERSION 3.24)\nproject(p CUDA CXX)\nfind_package(CUDAToolkit 12.9 EXACT REQUIRED)\n"
    )
    project = project.replace("12.9", cuda_12.nvcc_version)
    project += "add_library(tree SHARED src/k1.cu)\ntarget_link_libraries(tree CUDA::cudart_static CUDA::cuda_driver)\n"
    empty.write(cuda_files(1) | {"CMakeLists.txt": project})
    script = "cmake -GNinja -Bout -DCMAKE_CUDA_ARCHITECTURES=80 && ninja -C out"
    empty.kiln("run", "cuda=12.9", "offline=1", "--", "sh", "-c", script)
    assert any(file["name"] == "src/k1.cu" for file in empty.json("report")["files"])
    assert returned(empty.root / "out/libtree.so", "k1") == [1]

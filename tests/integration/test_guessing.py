"""`kernelkiln run` before builds that have no graph to read, and its `verify=`."""

import re
import sys

import pytest

from support.foreign import cuda_files, returned, source

MAKEFILE = """\
all.so: k1.o k2.o k3.o
\tnvcc -shared $^ -o $@
%.o: src/%.cu src/fill.cuh
\tnvcc -arch=sm_80 -Xcompiler=-fPIC $(OWN) -c $< -o $@
"""


@pytest.fixture
def tree(empty, toolkit, needs):
    needs("make", "nvcc")
    empty.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    return empty.write({"Makefile": MAKEFILE, **cuda_files(3)})


def make(tree, *variables, goals=(), **options):
    return tree.kiln("run", "fuse=4", "jobs=1", *variables, "--", "make", *goals, **options)


def results(tree):
    return returned(tree.root / "all.so", "k1", "k2", "k3")


def files(tree):
    return {path.name for path in tree.root.iterdir()}


def test_plain_make_fuses_and_an_edit_compiles_one_file(tree):
    before = files(tree.write({"src/unused.cu": source("unused", 9)}))
    assert "compiled 3 files in 1 unit (3 fused);" in make(tree)
    assert files(tree) - before == {"k1.o", "k2.o", "k3.o", "all.so"}
    tree.edit("src/k2.cu", "<2>", "<20>")
    assert "compiled 1 file in 1 unit" in make(tree)
    tree.edit("src/fill.cuh", "BASE 0", "BASE 100")
    assert "compiled 3 files in 1 unit (3 fused);" in make(tree)
    assert results(tree) == [101, 120, 103]


def test_a_neighbour_that_does_not_compile_is_nobodys_failure(tree):
    output = make(tree.write({"src/k0.cu": source("k0", 0, "int broken = ;")}))
    assert (results(tree), "error" in output, "1 failed" in output) == ([1, 2, 3], False, False)


def test_files_with_flags_of_their_own_get_those_and_the_next_run_knows_them(tree):
    tree.write({"Makefile": MAKEFILE + "k2.o k3.o: OWN = -DBASE=10\n"})
    make(tree, "cache=off")
    assert results(tree) == [1, 12, 13]
    tree.edit("src/fill.cuh", "N + BASE", "2 * N + BASE")
    assert "compiled 3 files in 2 units (2 fused);" in make(tree, "cache=off")
    assert results(tree) == [2, 14, 16]


def test_files_that_each_have_their_own_flags_are_guessed_once(tree):
    output = make(tree.write({"Makefile": MAKEFILE + "OWN = -DBASE=$(subst k,,$*)0\n"}))
    assert (results(tree), "compiled 5 files in 3 units" in output) == ([11, 22, 33], True)


@pytest.mark.parametrize("command", ["make k1.o", "nvcc -arch=sm_80 -c src/k1.cu"])
def test_who_asks_for_one_object_waits_for_no_other(tree, command):
    assert "compiled 1 file in 1 unit" in tree.kiln("run", "fuse=4", "--", *command.split())


def test_a_script_that_compiles_one_file_after_another_uses_the_idle_cores(tree):
    script = (
        "import subprocess\nfor n in '123': subprocess.run(['nvcc', '-arch=sm_80', '-c', f'src/k{n}.cu'], check=True)"
    )
    tree.kiln("run", "jobs=2", "fuse=off", "--", sys.executable, "-c", script)
    first, second, third = sorted(tree.json("report")["jobs"], key=lambda job: job["began"])
    assert first["ended"] <= second["began"] <= third["began"] < second["ended"]


@pytest.mark.parametrize(("how_many", "says"), [("all", "3 files, with 3 kernels"), ("1", "1 file, with 1")])
def test_verify_compares_with_plain_nvcc(tree, how_many, says):
    assert f"verify: no difference from plain nvcc in {says}" in make(tree, f"verify={how_many}")


def test_verify_names_each_kernel_that_differs_and_fails_the_run(tree, unchecked):
    tree.write({"src/fill.cuh": "template <class T> __device__ int pick(T) { return 1; }\n"})
    for n, own in ((1, "static __device__ int pick(int) { return 2; }"), (2, ""), (3, "")):
        tree.write({f"src/k{n}.cu": f'#include "fill.cuh"\n{own}\n__global__ void k{n}(int* p) {{ *p = pick(0); }}\n'})
    output = make(unchecked(tree), "verify=all", fails=True)
    assert re.findall(r"verify: (\S+): (\w+) on sm_80 differs in", output) == [
        ("src/k2.cu", "_Z2k2Pi"),
        ("src/k3.cu", "_Z2k3Pi"),
    ]


def test_verify_is_not_ignored_in_silence(tree, project):
    assert "write all, off or a number of files" in make(tree, "verify=some", fails=True)
    assert "no file was fused" in tree.kiln("run", "verify=2", "--", "true")
    assert "verify=2 (from the command line) is not used" in project.scons("-n", "verify=2")


def test_modules_that_differ_only_in_their_names_get_files_that_were_compiled_ahead_for_another(empty, needs, toolkit):
    """The script waits until the third file has been compiled under the first module's name."""
    needs("nvcc")
    empty.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    script = """
        compile() { nvcc -Xcompiler=-fPIC -DMODULE_NAME=m$1 -c src/f$1.cu -o f$1.o; }
        compile 0; compile 1
        until kernelkiln cache cache=cache --json | grep -q '"instances": 3'; do sleep 0.3; done; compile 2
        nvcc -shared f1.o f2.o -o all.so
    """
    empty.write({"build.sh": script} | {f"src/f{n}.cu": f'extern "C" int f{n}() {{ return {n}; }}\n' for n in range(3)})
    output = empty.kiln("run", "jobs=2", "cache=cache", "--", "timeout", "60", "bash", "build.sh")
    assert re.findall(r"rebuilt (f\d)", output) == ["f2"] and "did not ask" not in output
    assert returned(empty.root / "all.so", "f1", "f2") == [1, 2]

"""`kernelkiln run` on small trees of other build tools."""

import os
import re
import shutil
import signal
import stat
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from benchmarks.measure import measure
from kernelkiln.base.quantities import MIB
from kernelkiln.compilers.gcc.elf import dynamic_symbols
from kernelkiln.run.processes import is_running
from support.foreign import CMAKE_START, HEADER, LIBRARY, cuda_files, returned, source
from support.projects import any_file, wait_until

NAMES = ("k1", "k2", "k3", "k4")
GENERATORS = {"Ninja": "ninja", "Unix Makefiles": "make"}


def compiled(output):
    return int(re.search(r"compiled (\d+) files? in", output)[1])


@pytest.fixture(scope="module")
def new_tree(new_project, toolkit, needs, tmp_path_factory):
    needs("cmake", "ninja", "make")
    tools = tmp_path_factory.mktemp("tools")

    def make():
        project = new_project()
        project.environ |= {
            "CUDACXX": f"{toolkit.bin}/nvcc",
            "CUDAARCHS": "80-real",
            "LIBRARY_PATH": ":".join(toolkit.library_dirs),
            "KERNELKILN_TOOLS": str(tools),
        }
        return project.write({"CMakeLists.txt": CMAKE_START + LIBRARY, **cuda_files()})

    return make


@pytest.fixture
def tree(new_tree):
    return new_tree()


@pytest.fixture(scope="module")
def configure(new_tree):
    """CMake takes longer to examine the compilers than these trees take to build, so it does that once."""
    examined = new_tree()
    examined.run("cmake", "-G", "Ninja", "-B", "out")
    (findings,) = examined.root.glob("out/CMakeFiles/[0-9]*")

    def configure(tree, generator="Ninja", *options):
        shutil.copytree(findings, tree.root / "out/CMakeFiles" / findings.name)
        known = ["-DCMAKE_PLATFORM_INFO_INITIALIZED=1", "-DCMAKE_CUDA_ARCHITECTURES=80-real"]
        tree.run("cmake", "-G", generator, "-B", "out", *known, *options)

    return configure


def build(tree, *variables, **options):
    return tree.kiln("run", "fuse=4", *variables, "--", "cmake", "--build", "out", "-j1", **options)


def results(tree, *names):
    return returned(tree.root / "out/libtree.so", *(names or NAMES))


@pytest.mark.parametrize("generator", ["Ninja", pytest.param("Unix Makefiles", marks=pytest.mark.slow)])
def test_a_folder_configured_without_us_stays_true_with_us_and_without(tree, configure, generator, cuobjdump):
    configure(tree, generator)
    assert "compiled 4 files in 1 unit (4 fused)" in build(tree)
    fused = cuobjdump.sass(tree.root / "out/libtree.so"), dynamic_symbols(tree.root / "out/libtree.so").strong
    assert results(tree) == [1, 2, 3, 4]
    assert len(list(tree.root.glob("out/**/k?.cu.o"))) == 4
    assert "Building" not in tree.run("cmake", "--build", "out")
    assert "no CUDA file was compiled" in build(tree)

    # Without us, a lost object is compiled by itself.
    next(tree.root.glob("out/**/k1.cu.o")).unlink()
    assert tree.run("cmake", "--build", "out", "-j2").count("Building CUDA") == 1
    assert (cuobjdump.sass(tree.root / "out/libtree.so"), dynamic_symbols(tree.root / "out/libtree.so").strong) == fused

    tree.edit("src/fill.cuh", "BASE 0", "BASE 10")
    assert "(4 fused)" in build(tree)
    tree.edit("src/k3.cu", "<3>", "<30>")
    assert compiled(build(tree)) == 1
    assert results(tree) == [11, 12, 40, 14]

    (tree.root / "src/k1.cu").unlink()
    tree.write({"src/k5.cu": source("k5", 5)})
    build(tree)
    assert results(tree, *NAMES, "k5") == [None, 12, 40, 14, 15]
    (tree.root / "src/k4.cu").unlink()
    tree.run("cmake", "--build", "out", "-j2")
    assert results(tree, *NAMES, "k5") == [None, 12, 40, None, 15]


@pytest.mark.slow
@pytest.mark.parametrize("generator", GENERATORS)
def test_generated_headers_shared_files_archives_and_relocatable_code(tree, configure, generator):
    lists = """
        add_custom_command(OUTPUT gen.h COMMAND cp ${CMAKE_SOURCE_DIR}/gen.in gen.h DEPENDS gen.in)
        add_library(tree SHARED src/k1.cu src/k2.cu gen.h)
        target_compile_options(tree PRIVATE --pre-include=${CMAKE_BINARY_DIR}/gen.h)
        add_library(other SHARED src/k2.cu src/caller.cu)
        add_library(archive STATIC src/k3.cu src/k4.cu)
        target_link_libraries(other PRIVATE archive)
        add_library(parts SHARED rdc/a.cu rdc/b.cu rdc/c.cu)
        set_target_properties(parts PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
    """
    files = {
        "CMakeLists.txt": CMAKE_START + lists,
        "gen.in": "#define BASE 100\n",
        "src/caller.cu": '#include "fill.cuh"\nextern "C" int k3();\nextern "C" int caller() { return k3(); }\n',
        "rdc/far.cuh": "__device__ int far(int);\n",
        "rdc/a.cu": '#include "far.cuh"\n__device__ int far(int x) { return x + 1; }\n',
        "rdc/b.cu": '#include "far.cuh"\n__global__ void b(int* p) { *p = far(1); }\n'
        'extern "C" int go() { return 5; }\n',
        "rdc/c.cu": '#include "far.cuh"\n__global__ void c(int* p) { *p = far(2); }\n',
    }
    configure(tree.write(files), generator)
    output = build(tree)
    assert ("(4 fused, 5 forked)" in output, "nothing is fused under -rdc=true" in output) == (True, True)
    assert results(tree, "k1", "k2") == [101, 102]
    assert returned(tree.root / "out/libother.so", "k1", "k2", "caller", "k4") == [None, 2, 3, None]
    assert returned(tree.root / "out/libparts.so", "go") == [5]
    assert compiled(build(tree.write({"gen.in": "#define BASE 200\n"}))) == 2
    assert results(tree, "k1", "k2") == [201, 202]


def test_diagnostics_stand_under_their_file_with_nvccs_status(tree, configure):
    configure(tree.write({"src/k2.cu": source("k2", 2, "void warns() { int unused; }")}))
    sections = re.split(r"\[\d/\d\] ", build(tree))
    assert ["k2.cu.o" in section for section in sections if '"unused"' in section] == [True]
    tree.write({"src/k3.cu": source("k3", 3, "int broken = ;")})
    output = build(tree, fails=True)
    assert re.search(r"FAILED: .*k3.cu.o.*\n.*\n.*src/k3.cu\(2\): error", output)
    command = ["sh", "-c", '"$CUDACXX" -c src/k3.cu -o x.o; echo status $?']
    assert re.findall("status .*", tree.kiln("run", "--", *command)) == re.findall("status .*", tree.run(*command))


def test_probes_and_other_products_give_what_they_would(tree):
    script = '"$CUDACXX" --version; "$CUDACXX" -ptx src/k1.cu -o k1.ptx; "$CUDACXX" -E src/k1.cu | grep -c fill_kernel'
    plain, ptx = tree.run("sh", "-c", script), (tree.root / "k1.ptx").read_text()
    (tree.root / "k1.ptx").unlink()
    output = tree.kiln("run", "--", "sh", "-c", script + "; exit 7", fails=True)
    output = re.sub(r"(?m)^(\[1/1\]|kernelkiln: budget) .*\n", "", output)
    assert (plain in output, "compiled 1 file" in output, (tree.root / "k1.ptx").read_text()) == (True, True, ptx)
    assert tree.start(sys.executable, "-m", "kernelkiln", "run", "--", "sh", "-c", "exit 7").wait() == 7


def test_the_builds_own_launcher_keeps_working(tree, configure, needs, tmp_path):
    needs("ccache")
    tree.environ["CCACHE_DIR"] = str(tmp_path / "ccache")
    configure(tree, "Ninja", "-DCMAKE_CUDA_COMPILER_LAUNCHER=ccache")
    assert "compiled 4 files in 1 unit (4 fused)" in build(tree)
    tree.run("cmake", "--build", "out", "--clean-first")
    statistics = dict(line.split("\t") for line in tree.run("ccache", "--print-stats").splitlines())
    assert int(statistics["direct_cache_hit"]) + int(statistics["preprocessed_cache_hit"]) == 4
    assert results(tree) == [1, 2, 3, 4]


def test_a_build_that_dies_of_its_own_j_finishes(tree, configure):
    configure(tree.write(cuda_files(8)))
    prefix = ["env", "-i", *(f"{name}={text}" for name, text in tree.environ.items())]
    assert measure([*prefix, "ninja", "-C", "out", "-j8"], tree.root, 480 * MIB).status
    tree.run("ninja", "-C", "out", "clean")
    words = [sys.executable, "-m", "kernelkiln", "run", "jobs=8", "fuse=off", "--", "ninja", "-C", "out", "-j8"]
    result = measure([*prefix, *words], tree.root, 480 * MIB)
    assert (result.status, "FAILED" in result.output, result.kills > 0) == (0, False, True), result.output
    assert results(tree) == [1, 2, 3, 4]


def test_processes_that_compile_at_once_share_one_budget_with_the_host_compiler(tree):
    script = 'for n in 1 2 3; do "$CUDACXX" -c src/k$n.cu -o k$n.o & done; g++ -c host.cpp -save-temps & wait'
    tree.write({"host.cpp": "int host;"}).kiln("run", "jobs=8", "memory=400M", "--", "sh", "-c", script)
    report = tree.json("report")
    jobs = report["jobs"]
    done = sorted(
        (job["began"], job["ended"]) for job in jobs if job["ending"] == "compiled" and job["family"] == "src"
    )
    assert len(done) == 3
    # Together they would take half as much again.
    assert report["peak_bytes"] <= 400 * MIB
    assert [job["members"] for job in jobs if job["family"] == "g++" and job["ending"] == "compiled"] == [["host.cpp"]]
    assert len(list(tree.root.glob("*.o"))) == 4


@pytest.mark.parametrize("generator", GENERATORS)
def test_a_target_that_takes_some_objects_of_another_gets_those_files(tree, configure, generator):
    lists = """
        add_library(part SHARED $<FILTER:$<TARGET_OBJECTS:tree>,EXCLUDE,k1.cu>)
        set_target_properties(part PROPERTIES LINKER_LANGUAGE CUDA)
        target_link_libraries(part PRIVATE cudart_static)
    """
    configure(tree.write({"CMakeLists.txt": CMAKE_START + LIBRARY + lists}), generator)
    assert "(4 fused)" in build(tree)
    assert returned(tree.root / "out/libpart.so", *NAMES) == [None, 2, 3, 4]
    tree.edit("src/k1.cu", "<1>", "<10>")
    tree.run("cmake", "--build", "out", "--target", "tree" if generator == "Ninja" else "tree/fast")
    assert results(tree) == [10, 2, 3, 4]


def test_a_header_that_a_step_rewrites_after_files_were_compiled_ahead(tree):
    script = 'for n in 1 2 3; do "$CUDACXX" -arch=sm_80 -Xcompiler=-fPIC -c src/k$n.cu -o k$n.o\n'
    tree.write({"build.sh": script + "sed -i 's/BASE 0/BASE 10/' src/fill.cuh; done\n"})
    output = tree.kiln("run", "fuse=4", "--", "sh", "build.sh")
    assert re.findall(r"compiled \S+ (\+\d)", output) == ["+3", "+2"]
    tree.run("nvcc", "-shared", "k1.o", "k2.o", "k3.o", "-o", "out.so")
    assert returned(tree.root / "out.so", "k1", "k2", "k3") == [1, 12, 13]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_no_process_and_the_socket_is_private(tree, configure, number):
    # The header keeps the compile in flight for some seconds.
    configure(tree.write({"src/k4.cu": "#include <regex>\n" + source("k4", 4)}))
    with tempfile.TemporaryDirectory() as temporary:
        process = tree.start(sys.executable, "-m", "kernelkiln", "run", "--", "ninja", "-C", "out", TMPDIR=temporary)
        wait_until(lambda: any_file(tree.environ["KERNELKILN_TOOLS"], "runs/**/*.ii"))
        family = psutil.Process(process.pid).children(recursive=True)
        (socket,) = Path(temporary).glob("*/socket")
        assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
        os.killpg(process.pid, number)
        assert "Traceback" not in process.communicate()[0]
        wait_until(lambda: not any(map(is_running, family)), 60)
        assert (process.returncode != 0, list(Path(temporary).glob("*/socket"))) == (True, [])
    tree.run("ninja", "-C", "out")
    assert results(tree) == [1, 2, 3, 4]


def test_an_object_that_names_its_folder_is_not_taken_for_another(tree, configure, tmp_path):
    tree.write({"src/k4.cu": '#include <cstring>\nextern "C" int k4() { return strlen(__FILE__); }\n'})
    copy = tree.copy_to(tmp_path / "a longer name than the first has" / "tree")
    for each, expected in ((tree, 4), (copy, 1)):
        configure(each)
        assert compiled(build(each)) == expected
        assert results(each) == [1, 2, 3, len(str(each.root / "src/k4.cu"))]


@pytest.mark.parametrize("generator", GENERATORS)
def test_one_line_in_cmake(tree, generator):
    line = "set(CMAKE_CUDA_COMPILER_LAUNCHER kernelkiln launch)\n"
    tree.write({"CMakeLists.txt": CMAKE_START + line + LIBRARY}).run("cmake", "-G", generator, "-B", "out")
    tree.run("cmake", "--build", "out", "-j2", KERNELKILN_FUSE="4")
    assert results(tree) == [1, 2, 3, 4]
    assert tree.json("cache")["instances"] == 4 * tree.json("cache")["units"] == 4
    wait_until(lambda: not any("serve" in p.info["cmdline"] and str(tree.root) in p.info["cwd"] for p in _processes()))


def _processes():
    return [p for p in psutil.process_iter(["cmdline", "cwd"]) if p.info["cmdline"] and p.info["cwd"]]


@pytest.mark.slow
@pytest.mark.parametrize("installer", [("pip", "install"), ("uv", "pip", "install", "--no-cache")], ids=["pip", "uv"])
def test_scikit_build_core_in_isolation_and_the_cache_across_copies(tree, tmp_path, installer):
    pyproject = """
        [build-system]
        requires = ["scikit-build-core"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "tree"
        version = "1.0"
    """
    files = {
        "pyproject.toml": pyproject,
        "CMakeLists.txt": CMAKE_START + LIBRARY + "install(TARGETS tree DESTINATION .)",
    }
    tree.write(files | {"src/fill.cuh": HEADER + "inline const char* where() { return __FILE__; }\n"})
    for each, expected in ((tree, 4), (tree.copy_to(tmp_path / "copy"), 0)):
        target = each.root.parent / "site"
        output = each.kiln("run", "--", sys.executable, "-m", *installer, "--target", target, ".")
        assert (compiled(output), returned(target / "libtree.so", *NAMES)) == (expected, [1, 2, 3, 4])


TORCH_SETUP = """
    import setuptools, kernelkiln
    from torch.utils import cpp_extension
    extension = setuptools.Extension("pkg._C", ["src/k1.cu", "src/k2.cu", "api.cpp"], libraries=["cudart_static"])
    setuptools.setup(name="pkg", version="1.2", ext_modules=[extension], cmdclass={"build_ext": %s.BuildExtension})
"""


@pytest.fixture
def torch_tree(tree, toolkit):
    pytest.importorskip("torch", reason="PyTorch is not installed")
    # A CPU build of PyTorch does not look for a toolkit by itself, and writes no depfile for CUDA files.
    customise = f"""
        import torch.version, torch.utils.cpp_extension as extension
        extension.CUDA_HOME, torch.version.cuda = {toolkit.root!r}, {toolkit.version.release!r}
    """
    tree.environ |= {"TORCH_CUDA_ARCH_LIST": "8.0", "TORCH_NO_COMPILER_WRAPPER": "1", "KERNELKILN_FUSE": "4"}
    shutil.rmtree(tree.root / "out", ignore_errors=True)
    (tree.root / "CMakeLists.txt").unlink()
    return tree.write({"with_cuda.py": customise, "api.cpp": 'extern "C" int api() { return 9; }\n'})


@pytest.mark.slow
@pytest.mark.parametrize("module", ["cpp_extension", "kernelkiln.torch"])
def test_pytorchs_build_extension_and_init_from_its_record(torch_tree, module):
    tree = torch_tree.write({"setup.py": "\n    import with_cuda" + TORCH_SETUP % module})
    command = [sys.executable, "setup.py", "build_ext"]
    output = tree.kiln("run", "--", *command) if module == "cpp_extension" else tree.run(*command)
    assert "compiled 3 files in 2 units (2 fused)" in output
    assert returned(next(tree.root.glob("build/lib*/pkg/_C*.so")), "k1", "k2", "api") == [1, 2, 9]
    assert "add name=NAME version=1.0" in tree.kiln("init", "last-run", fails=True)
    tree.kiln("init", "last-run", "name=pkg", "version=1.2")
    tree.scons("wheel", "build=kiln-build")
    assert returned(next(tree.root.glob("kiln-build/python/pkg/_C*.so")), "k1", "k2", "api") == [1, 2, 9]
    assert [path.name[:8] for path in tree.root.glob("dist/*.whl")] == ["pkg-1.2+"]


def test_init_keeps_separate_libraries_and_their_links(tree, configure):
    lists = """
        add_library(base SHARED src/k1.cu src/k2.cu)
        add_library(top SHARED api/top.cpp)
        target_link_libraries(top PRIVATE base)
        add_executable(tool main.cpp)
    """
    files = {
        "CMakeLists.txt": CMAKE_START + lists,
        "api/top.cpp": 'extern "C" int k2();\nextern "C" int top() { return 10 * k2(); }\n',
        "main.cpp": "int main() {}\n",
        "tree/kernels/__init__.py": "",
    }
    configure(tree.write(files))
    build(tree)
    assert "part of a program; build it with Program() in the SConstruct: main.cpp" in tree.kiln("init", "last-run")
    assert sorted(path.name for path in (tree.root / "kernels").iterdir()) == ["api", "src"]
    assert 'library = "tree_native"' in (tree.root / "pyproject.toml").read_text()
    tree.scons()
    assert dynamic_symbols(tree.root / "build/lib/libtop.so").strong == {"top"}
    assert tree.python("-c", "import ctypes; print(ctypes.CDLL('build/lib/libtop.so').top())") == "20\n"


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["run"], "name the command to run"),
        (["run", "pip", "install", "-e", "."], "put -- before the command"),
        (["run", "cxx=g++", "--", "true"], "the build's own commands decide that"),
        (["run", "profile=debug", "--", "true"], "takes only profile=dev"),
        (["run", "cuda=/nowhere", "--", "true"], "has no nvcc"),
        (["run", "--", "no-such-program"], "was not found"),
    ],
)
def test_mistakes(empty, words, says):
    assert says in empty.kiln(*words, fails=True)


def test_time_left_is_given_only_where_the_graph_is_known(tree, configure):
    chatty = "import kernelkiln.report.progress as progress, runpy; progress.HEARTBEAT_SECONDS = 0\n"
    chatty += "runpy.run_module('kernelkiln', run_name='__main__')"
    run = ("-c", chatty, "run", "fuse=off", "cache=off", "--")
    one_by_one = tree.python(*run, "sh", "-c", 'for n in 1 2; do "$CUDACXX" -arch=sm_80 -c src/k$n.cu; done')
    assert re.search(r"\[1/2\] .* time left unknown", one_by_one)
    assert not re.search(r"about .* left", one_by_one)
    configure(tree)
    assert re.search(r"about .* left", tree.python(*run, "ninja", "-C", "out"))


@pytest.mark.parametrize("in_one_run", [True, False])
def test_files_of_one_name_in_two_folders_keep_their_unnamed_namespaces(tree, in_one_run):
    code = '#include "own.h"\nnamespace { struct Local { enum { value = VALUE }; }; }\n'
    code += 'template <class T> int read() { return T::value; }\nextern "C" int NAME() { return read<Local>(); }\n'
    for value, folder in enumerate("ab"):
        rule = "k.o:\n\tnvcc -arch=sm_80 -Xcompiler -fPIC -c k.cu -o k.o\n"
        own = f"#define VALUE {value}\n#define NAME {folder}\n"
        tree.write({f"{folder}/k.cu": code, f"{folder}/own.h": own, f"{folder}/Makefile": rule})
    tree.write({"Makefile": "all:\n\t$(MAKE) -C a\n\t$(MAKE) -C b\n"})
    for words in [[]] if in_one_run else [["-C", "a"], ["-C", "b"]]:
        tree.kiln("run", "--", "make", *words)
    tree.run("nvcc", "-shared", "a/k.o", "b/k.o", "-o", "both.so")
    assert returned(tree.root / "both.so", "a", "b") == [0, 1]

"""What is linked under `cuda=` finds CUDA's libraries later, with no kernelkiln and no LD_LIBRARY_PATH."""

import re
import zipfile

import pytest

from kernelkiln.compilers.gcc.elf import dynamic_needs
from support.toolkits import fake_wheels

USE = """
    #include <cublas_v2.h>
    #include <cuda_runtime.h>
    int use() { int version; return cudaRuntimeGetVersion(&version) + cublas_answer(); }
"""
MAIN = '#include <cstdio>\nint use();\nint main() { printf("%d!", use()); }\n'
LIBRARIES = '-L"$CUDA_HOME/lib64" -lcublas -lcudart'
SETUP = """
    import os, setuptools
    home = os.environ["CUDA_HOME"]
    options = dict(include_dirs=[f"{home}/include"], library_dirs=[f"{home}/lib64"], libraries=["cublas", "cudart"])
    setuptools.setup(name="p", version="1", ext_modules=[setuptools.Extension("p", ["use.cpp"], **options)])
"""


@pytest.fixture
def tree(empty, toolkit):
    """Its cuBLAS is a stand-in, which lies where the loader does not look."""
    if toolkit.version.major != 13 or any(empty.root.joinpath(f, "cublas_v2.h").exists() for f in toolkit.include_dirs):
        pytest.skip("it needs a CUDA 13 without cuBLAS")
    empty.environ |= fake_wheels(empty, "13.0") | {"KERNELKILN_TOOLS": str(empty.root / "my tools")}
    empty.environ.pop("LD_LIBRARY_PATH", None)
    empty.build = lambda script: empty.kiln("run", f"cuda={toolkit.root}", "offline=1", "--", "sh", "-ec", script)
    return empty.write({"use.cpp": USE, "main.cpp": MAIN})


def search_path(tree, file):
    return "".join(re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", tree.run("readelf", "-d", file)))


def test_programs_from_nvcc_gcc_and_make_run_afterwards(tree):
    tree.write(
        {"Makefile": "make.out: main.o use.o\n\tg++ $^ -o $@ -Wl,-rpath,/own -L'$(CUDA_HOME)/lib64' -lcublas -lcudart"}
    )
    tree.build(f"""
        g++ -c -fPIC -I"$CUDA_HOME/include" use.cpp main.cpp
        nvcc main.o use.o -lcublas -o nvcc.out
        nvcc main.o use.o -lcublas -cudart shared -o shared.out
        LD_RUN_PATH=/mine g++ main.o use.o {LIBRARIES} -o gcc.out
        echo main.o use.o -l:libcublas.so.13 -lcudart > words && g++ -L "$CUDA_HOME/lib64" @words -o words.out
        g++ -shared use.o {LIBRARIES} -o libuse.so && g++ main.o -L. -luse -Wl,-rpath,'$ORIGIN' -o through.out
        make
        echo 'int main() {{}}' | g++ -xc++ - -L"$CUDA_HOME/lib64" -lcudart_static -lm -o no-shared-library
    """)
    assert [tree.run(program) for program in tree.root.glob("*.out")] == ["42!"] * 6
    assert search_path(tree, "make.out").startswith("/own:") and search_path(tree, "gcc.out").startswith("/mine:")
    assert search_path(tree, "no-shared-library") == ""


def test_a_compiler_that_misses_the_linker_is_named(tree):
    tree.write({"own/g++": '#!/bin/sh\n[ "$1" = -print-prog-name=ld ] && exec echo /own/ld\nexec g++ "$@"\n'})
    (tree.root / "own/g++").chmod(0o755)
    tree.environ["CXX"] = str(tree.root / "own/g++")
    assert re.search(r"only if linked with -Wl,-rpath,.*/lib64: .*own/g\+\+ does not", tree.build("true"))


@pytest.mark.slow
def test_a_cmake_build_runs_from_its_folder_and_once_installed(tree, needs):
    needs("cmake", "ninja")
    project = """
        cmake_minimum_required(VERSION 3.24)
        project(p CUDA CXX)
        find_package(CUDAToolkit REQUIRED)
        set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
        add_library(use SHARED use.cu)
        target_link_libraries(use PRIVATE CUDA::cublas)
        set_target_properties(use PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
        add_executable(app main.cpp)
        target_link_libraries(app use)
        install(TARGETS app use)
    """
    tree.write({"CMakeLists.txt": project, "use.cu": USE})
    tree.environ["KERNELKILN_TOOLS"] = str(tree.root / "tools")
    tree.build("cmake -GNinja -Bout -DCMAKE_CUDA_ARCHITECTURES=80 --install-prefix $PWD/usr && ninja -C out install")
    assert [tree.run(program) for program in ("out/app", "usr/bin/app")] == ["42!", "42!"]


@pytest.mark.slow
def test_an_install_gets_the_path_and_a_wheel_for_others_does_not(tree):
    tree.write({"p/setup.py": SETUP, "p/use.cpp": USE})
    tree.build("""
        cp -r p q; cp -r p r; cp -r p s
        python -m pip wheel --no-index --no-build-isolation ./q -w by-pip
        python -m build --no-isolation --wheel r -o by-build
        uv build --offline --no-build-isolation --python python --wheel s -o by-uv
        python -m pip install --no-index --no-build-isolation ./p --target installed
    """)
    wheels = list(tree.root.glob("by-*/*.whl"))
    assert len(wheels) == 3
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            module = archive.extract(next(name for name in archive.namelist() if name.endswith(".so")), wheel.parent)
        assert "my tools" not in search_path(tree, module)
    tree.python("-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", *tree.root.glob("installed/*.so"))


@pytest.mark.slow
@pytest.mark.parametrize("cuda", ["12.9", "13.0"])
def test_the_real_cublas_and_nvml_link_as_llm_c_links_them(empty, cuda):
    source = """
        #include <cublasLt.h>
        #include <cusolverDn.h>
        #include <nvml.h>
        #include <cstdio>
        int main(int count, char**) {
        #ifdef WITH_NVML
          nvmlDevice_t gpu; unsigned long long reasons;
          nvmlInit(); nvmlDeviceGetHandleByIndex_v2(0, &gpu); nvmlDeviceGetCurrentClocksThrottleReasons(gpu, &reasons);
        #endif
          int major; cusolverGetProperty(MAJOR_VERSION, &major);
          printf("%zu", cublasLtGetVersion() / 10000);
        }
    """
    empty.write({"a.cu": source}).environ.pop("LD_LIBRARY_PATH", None)
    link = "nvcc -w a.cu -cudart shared -lcublas -lcublasLt -lcusolver"
    empty.kiln("run", f"cuda={cuda}", "--", "sh", "-ec", f"{link}; {link} -DWITH_NVML -lnvidia-ml -o with-nvml")
    assert empty.run("./a.out") == cuda.partition(".")[0]
    assert "libnvidia-ml.so.1" in dynamic_needs(empty.root / "with-nvml").libraries
    assert "stubs" not in search_path(empty, "with-nvml")

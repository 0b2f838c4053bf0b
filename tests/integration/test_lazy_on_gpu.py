"""Lazy programs on a real GPU. Each way to a kernel gives what the same program gives under plain nvcc."""

import re
import shutil

import pytest

from kernelkiln.toolkits.gpus import gpu_numbers
from support.projects import REPOSITORY

pytestmark = pytest.mark.skipif(gpu_numbers()[:1] != [90], reason="it needs a Hopper GPU")

SOURCES = REPOSITORY / "tests/support/lazy"
WAYS = re.findall(r"WAY\((\w+)\),", (SOURCES / "ways.cu").read_text())
NEED_THE_WHOLE_FILE = {"capture", "each_gpu", "after_reset", "virtual_calls", "function_addresses"}
NEED_THE_WHOLE_FILE |= {way for way in WAYS if re.search("symbols?(_|$)|stat(e|ic)", way)} - {"by_symbol"}
FLAGS = {
    "static": "",
    "shared": "-cudart shared -default-stream per-thread -static-global-template-stub=false -lineinfo",
    "cuda-12": "",
}
SCRIPT = """set -e
F="-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=[sm_90,compute_90] --extended-lambda -O2 {flags}"
{nvcc} $F -c ways.cu -o $1-a.o & {nvcc} $F -c other.cu -o $1-b.o; wait $!
g++ -I{include} -c launcher.cpp -o $1-c.o
{nvcc} $F $1-[abc].o -o $1 -Xlinker -rpath={libraries}
"""


@pytest.fixture(scope="module", params=FLAGS)
def programs(request, new_project, toolkit):
    toolkit = request.getfixturevalue("cuda_12") if request.param == "cuda-12" else toolkit
    project, folders = (
        new_project(),
        {"include": " -I".join(toolkit.include_dirs), "libraries": toolkit.library_dirs[0]},
    )
    shutil.copytree(SOURCES, project.root, dirs_exist_ok=True)
    project.write({"build.sh": SCRIPT.format(nvcc=toolkit.nvcc, flags=FLAGS[request.param], **folders)})
    project.run("bash", "build.sh", "plain")
    assert "kernels of 2 files. Each is compiled" in project.kiln("run", "lazy=all", "--", "bash", "build.sh", "lazy")
    return project


def divided(output):
    """The program's own lines, and kernelkiln's."""
    lines = output.splitlines()
    return [each for each in lines if not each.startswith("kernelkiln")], [
        e for e in lines if e.startswith("kernelkiln")
    ]


@pytest.mark.parametrize("way", WAYS)
def test_a_first_use_and_a_later_process_give_what_plain_nvcc_gives(programs, way, tmp_path):
    plain, cache = programs.run("./plain", way).splitlines(), {"KERNELKILN_CACHE": str(tmp_path)}
    printed, said = divided(programs.run("./lazy", way, **cache))
    assert printed == plain and said
    assert any("compiling all" in line for line in said) == (way in NEED_THE_WHOLE_FILE), said
    later = programs.run("./lazy", way, KERNELKILN_ON_DEMAND="0", CUDA_MODULE_LOADING="EAGER", **cache)
    assert later.splitlines() == plain


def test_eight_processes_compile_a_kernel_once(programs, tmp_path):
    ranks = [programs.start("./lazy", "chevrons", KERNELKILN_CACHE=str(tmp_path)) for _ in range(8)]
    outputs = [divided(rank.communicate()[0]) for rank in ranks]
    assert [printed for printed, _ in outputs] == [["101", "101"]] * 8
    assert [line for _, said in outputs for line in said if "compiling" in line] == [
        "kernelkiln: compiling put of ways.cu for sm_90, on its first use"
    ]


@pytest.mark.parametrize("way", ["chevrons", "launch_ex", "set_attribute", "graph_nodes", "symbols", "to_cxx_file"])
def test_what_cannot_be_compiled_is_an_error_of_cudas(programs, way, tmp_path):
    output = programs.run("./lazy", way, fails=True, KERNELKILN_CACHE=str(tmp_path), KERNELKILN_ON_DEMAND="0")
    assert re.search(r"a kernel of ways.cu is not compiled yet.*kernelkiln warm /.*/lazy\n.*: cudaErrorInvalid", output)


def test_a_gpu_that_no_target_fits_gets_plain_nvccs_error(empty, toolkit):
    program = (
        '#include <cstdio>\n__global__ void k() {}\nint main() { k<<<1, 1>>>(); printf("%d", cudaGetLastError()); }'
    )
    command = [toolkit.nvcc, "-gencode", "arch=compute_80,code=sm_80", "a.cu", "-o"]
    empty.write({"a.cu": program}).run(*command, "plain")
    assert "deferred 1 kernel" in empty.kiln("run", "lazy=all", "--", *command, "lazy")
    assert empty.run("./lazy") == empty.run("./plain") != "0"


def test_ptx_for_an_older_gpu_is_compiled_by_the_driver(empty, toolkit):
    program = '#include <cstdio>\n__global__ void k() { printf("ran"); }\n'
    program += "int main() { k<<<1, 1>>>(); cudaDeviceSynchronize(); }"
    empty.write({"a.cu": program}).kiln("run", "lazy=all", "--", toolkit.nvcc, "-arch=compute_80", "a.cu")
    assert empty.run("./a.out").endswith("for compute_80, on its first use\nran")

"""The dispatcher and the Python package, on a stand-in driver. Each launcher reports its architecture."""

import json
import os
import textwrap
from pathlib import Path

import pytest
import tvm_ffi

from kernelkiln.toolkits.choice import make_locator
from kernelkiln.toolkits.fit import Requirements
from support.projects import REPOSITORY

FILES = {
    "kernels/which/which.h": """
        template <int Sm, char Suffix> int which(int* out, const float* x, double scale, short status, cudaStream_t) {
          if (out) out[0] = Sm, out[1] = Suffix, out[2] = x ? int(*x * scale) : 0;
          return status;
        }
    """,
    "kernels/which/kernel.toml": """
        headers = ["which.h"]
        params = ["int* out", "const float* x", "double scale", "short status", "cudaStream_t stream"]
        call = "which<{{ sm }}, '{{ arch[-1] }}'>"
        precompile = "size == 1"
        [axes]
        kind = ["a_b", "odd"]
        size = [1, 2, 3]
        [[exclude]]
        when = "kind == 'odd' and sm >= 90"
        why = 'too "odd" %s'
    """,
}

PRELUDE = """
def ran_on(kernel, device=0):
    out = numpy.zeros(3, "int32")
    kernel(OnGpu(out, device), None, 1, 0)
    return f"{out[0]}{chr(out[1]).strip('0')}"
"""


@pytest.fixture(scope="module")
def built(new_project):
    project = new_project().create(families=False).write(FILES)
    project.scons("arch=8.0+PTX 9.0a 10.0 10.0f 10.0a", "fuse=2")
    return project


@pytest.fixture
def small(empty):
    empty.create(families=False).write(FILES).scons("arch=9.0a")
    return empty


@pytest.fixture
def script(use_package):
    def script(project, gpus, code, **options):
        return use_package(project, gpus, PRELUDE + textwrap.dedent(code), **options)

    return script


def test_each_gpu_of_one_machine_gets_its_best_code(built, script):
    code = "print(*(ran_on(tiny.which.select(kind='a_b', size=1), device) for device in range(6)))"
    assert script(built, "86,90,100,103,120,80", code).split() == ["80", "90a", "100a", "100f", "80", "80"]


@pytest.mark.slow
@pytest.mark.parametrize(("cuda", "on_orin"), [("12.9", "WrongGpu"), ("13.2", "sm_80")])
def test_orin_and_thor_get_the_cubins_that_run_there(empty, script, settings, cuobjdump, cuda, on_orin):
    nvcc = make_locator(settings, os.environ, print).choose(cuda, "", Requirements()).toolkit.nvcc
    empty.create(families=False).write(FILES).scons("arch=8.0 Thor", f"cuda={cuda}")
    code = """
        for device in range(3):
            try:
                print(tiny.which.select(device, kind="a_b", size=1).arch)
            except tiny.WrongGpu:
                print("WrongGpu")
    """
    thor = "sm_101a" if cuda == "12.9" else "sm_110a"
    assert script(empty, "87,101,110", code).split() == [on_orin, thor, thor]
    (audit,) = empty.json("audit")["audits"]
    assert [audit["gpus"]["which"][gpu] for gpu in ("sm_87", "sm_110")] == ["cubin" if cuda == "13.2" else "-", "cubin"]
    targets = ["-gencode=arch=compute_75,code=compute_75", "-gencode=arch=compute_80,code=sm_80"]
    empty.write({"a.cu": "__global__ void k() {}"})
    empty.kiln("run", "arch=Orin", "--", nvcc, *targets, "-c", "a.cu")
    assert [image.is_ptx for image in cuobjdump.images(empty.root / "a.o")] == [cuda == "12.9"]


def test_misses_say_why(built, small, script):
    code = """
        with pytest.raises(tiny.Excluded, match='excluded on sm_90a: too "odd" %s'):
            tiny.which.select(kind="odd", size=1)
        with pytest.raises(tiny.NotBuilt, match="which_a_b_2 was not built for sm_90a"):
            tiny.which.select(kind="a_b", size=2)
        with pytest.raises(ValueError, match="it has 1, 2, 3"):
            tiny.which.select(kind="a_b", size=4)
        with pytest.raises(tiny.WrongGpu, match=r"does not run on the Fake 103 .sm_103.: which was built for sm_90a"):
            ran_on(tiny.which.select(kind="a_b", size=1), 1)
    """
    script(small, "90,103", code, KERNELKILN_ON_DEMAND="0")
    old = (
        "with pytest.raises(tiny.WrongGpu, match='has PTX .* update the driver'): tiny.which.select(kind='a_b', size=1)"
    )
    script(built, "120", old, FAKE_DRIVER="12000")


def test_it_imports_with_no_gpu_and_no_scons(built, script):
    code = """
        import sys
        assert not {"SCons", "kernelkiln", "tvm_ffi"} & set(sys.modules)
        assert [(i.name, len(i.built)) for i in tiny.instances() if i.built] == [("which_a_b_1", 5), ("which_odd_1", 1)]
        assert tiny.instances()[1].values == {"kind": "a_b", "size": 2}
        with pytest.raises(tiny.NoGpu):
            tiny.which.select(kind="a_b", size=1)
    """
    script(built, "", code)


def test_arguments_are_checked(built, script):
    code = """
        kernel, out, x = tiny.which.select(kind="a_b", size=1), numpy.zeros(6, "int32"), numpy.full(1, 3, "float32")
        kernel(OnGpu(out), OnGpu(x), scale=2.5, status=0)
        assert out[2] == 7
        for arguments, error, says in [
            ((out, None, 1, 0), ValueError, "out is not on a CUDA device"),
            ((OnGpu(out[::2]), None, 1, 0), ValueError, "out is not contiguous"),
            ((OnGpu(x), None, 1, 0), TypeError, "elements of type int, not float32"),
            ((OnGpu(out), OnGpu(x, 1), 1, 0), ValueError, "x is on GPU 1"),
            ((None, None, 1, 2**15), ValueError, "does not fit into short"),
            ((None, None, 1, 0.5), TypeError, "status must be an integer"),
            (("text", None, 1, 0), TypeError, "must be a tensor"),
            ((None,), TypeError, "takes 4 arguments"),
            ((None, None, 1, -7), tiny.LaunchError, "returned status -7"),
        ]:
            with pytest.raises(error, match=says):
                kernel(*arguments)
    """
    script(built, "90,90", code)


def test_the_stubs_type_check_a_caller(built):
    pytest.importorskip("mypy")
    calls = ['tiny.which.select(kind="odd", size=1)(None, None, 1.0, 0)', 'tiny.which.select(kind="od", size=1)']
    built.write({"use.py": "\n".join(["import tiny", *calls])})
    # The caller has neither PyTorch nor tvm_ffi, which the package imports only where they are used.
    output = built.python("-m", "mypy", "--no-site-packages", "use.py", fails=True, MYPYPATH="build/python")
    assert [line.split(":")[:2] for line in output.splitlines() if ": error" in line] == [["use.py", "3"]]


def test_threads_of_a_cxx_program_select_for_their_own_devices(built, fake_gpus):
    program = """
        #include <cstdio>
        #include <thread>
        #include <tiny.h>
        extern "C" int cuCtxPushCurrent_v2(void*);
        int main() {
          int seen[16][3] = {};
          std::thread threads[16];
          for (long i = 0; i < 16; ++i) threads[i] = std::thread([&, i] {
            cuCtxPushCurrent_v2((void*)(i % 2 + 1));
            tiny_which_launcher launch;
            for (int n = 0; n < 200; ++n)
              if (tiny_select_which("a_b", 1, &launch) == TINY_OK) launch(seen[i], 0, 1, 0, 0);
          });
          for (int i = 0; i < 16; ++i) threads[i].join(), printf("%d ", seen[i][0]);
          tiny_which_launcher launch;
          int status = tiny_select_which("a_b", 3, &launch);
          printf("%d %s", status == TINY_NOT_BUILT, tiny_last_error());
        }
    """
    gpus = fake_gpus("80,90")
    libraries = [
        "-Lbuild/lib",
        "-ltiny",
        f"-Wl,-rpath,{built.root}/build/lib",
        f"{gpus['LD_LIBRARY_PATH']}/libcuda.so.1",
    ]
    built.write({"use.cpp": program}).run("g++", "use.cpp", "-Ibuild/include", *libraries, "-pthread", "-o", "use")
    assert built.run("./use", KERNELKILN_USAGE_LOG="cxx.log", **gpus).startswith(
        "80 90 " * 8 + "1 which_a_b_3 was not built"
    )
    assert [json.loads(line)["instance"] for line in (built.root / "cxx.log").read_text().splitlines()] == [
        "which_a_b_1",
        "which_a_b_3",
    ]


def test_the_loop_from_demand_to_log_to_build(small, script, tmp_path):
    launcher = tmp_path / "count"
    launcher.write_text(f'#!/bin/sh\necho >> {tmp_path}/compiles\nexec "$@"\n')
    launcher.chmod(0o755)
    code = "assert ran_on(tiny.which.select(kind='a_b', size=2)) == '90a'"
    logged = {"KERNELKILN_USAGE_LOG": "used.log", "KERNELKILN_LAUNCHER": str(launcher)}
    for process in [script(small, "90", code, start=True, **logged) for _ in range(8)]:
        assert (process.communicate()[0], process.returncode) == ("", 0)
    assert (tmp_path / "compiles").read_text() == "\n"

    with (small.root / "used.log").open("a") as log:
        log.write('{"format":1,"library":"tiny","instance":"which_gone"}\n{"format":1,"libr')
    output = small.scons("arch=9.0a", "usage=used.log", "build=used")
    assert "1 instance: 1 in the cache" in output
    assert "no longer declared: which_gone" in output
    script(small, "90", code, build="used", KERNELKILN_ON_DEMAND="0")

    small.write({"other.log": '{"format":1,"library":"other","instance":"which_gone"}\n'})
    assert "names no instance of the library tiny" in small.scons("arch=9.0a", "usage=other.log", "build=used")


def test_a_compile_on_demand_keeps_the_builds_ptx(project, script, cuobjdump):
    project.scons("arch=8.0+PTX", "only=fill_1")
    script(project, "90", "tiny.fill.select(n=2)")
    (library,) = Path(project.environ["KERNELKILN_CACHE"]).rglob("libtiny_sm_80.so")
    assert {image.is_ptx for image in cuobjdump.images(library)} == {False, True}


def test_a_compile_on_demand_takes_the_command_of_another_environment(small, script):
    code = "import sys; sys.modules['kernelkiln'] = None; print(tiny.which.select(kind='a_b', size=3).arch)"
    assert script(small, "90", code) == "sm_90a\n"


def test_a_compile_on_demand_that_fails_says_why(small, script):
    code = "with pytest.raises(tiny.CompileError, match={!r}): tiny.which.select(kind='a_b', size=3)"
    script(small, "90", code.format("has no nvcc"), KERNELKILN_CUDA="/nowhere")
    small.edit("kernels/which/which.h", "return status", "return statos")
    script(small, "90", code.format("statos"))
    small.edit("kernels/which/kernel.toml", "short status", "long status")
    script(small, "90", code.format("build it again"))


def test_our_copy_of_the_ffi_abi_agrees_with_its_headers(empty):
    ours = REPOSITORY / "site_scons/kernelkiln/library/codegen/c"
    names = {"NONE": "None", "INT": "Int", "BOOL": "Bool", "FLOAT": "Float", "OPAQUE": "OpaquePtr"}
    names |= {"TENSOR_POINTER": "DLTensorPtr", "FUNCTION": "Function", "TENSOR": "Tensor"}
    pairs = [(f"KILN_FFI_{name}", f"kTVMFFI{theirs}") for name, theirs in names.items()]
    pairs += [("KILN_FFI_OBJECT_HEADER_BYTES", "sizeof(TVMFFIObject)"), ("KILN_DL_CUDA_MANAGED", "kDLCUDAManaged")]
    pairs += [
        ("sizeof(kiln_any)", "sizeof(TVMFFIAny)"),
        ("offsetof(kiln_tensor, byte_offset)", "offsetof(DLTensor, byte_offset)"),
    ]
    code = f'#include "{ours}/tables.h"\n#include "{ours}/ffi.h"\n#include <stddef.h>\n#include <tvm/ffi/c_api.h>\n'
    code += "".join(f'_Static_assert((int){a} == (int){b}, "{a}");\n' for a, b in pairs)
    include = Path(tvm_ffi.__file__).with_name("include")
    assert empty.write({"abi.c": code}).run("gcc", "-fsyntax-only", f"-I{include}", "abi.c") == ""

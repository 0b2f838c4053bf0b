"""What only a real GPU can show, beyond the kernels' own tests."""

import shutil

import pytest

from kernelkiln.toolkits.gpus import gpu_numbers
from support.projects import REPOSITORY

pytestmark = pytest.mark.skipif(gpu_numbers()[:1] != [90], reason="it needs a Hopper GPU")

BLAS = """
import kiln_kernels, torch
kernel = kiln_kernels.blas.select(dtype="fp32", op_a="n", op_b="n", tile_m={tile}, tile_n=64, tile_k=16, beta_zero=True)
a, c = torch.randn(50, 50, device="cuda"), torch.empty(50, 50, device="cuda")
kernel(a, a, c, 50, 50, 50, 1, 0)
torch.testing.assert_close(c.double(), a.double() @ a.double(), atol=1e-4, rtol=1e-4)
print(kernel.arch)
"""


@pytest.fixture
def blas(empty):
    shutil.copytree(REPOSITORY / "kernels/blas", empty.root / "kernels/blas")
    empty.create('library = "kiln_kernels"', families=False).environ["PYTHONPATH"] = (
        f"build/python:{empty.environ.get('PYTHONPATH', '')}"
    )
    return empty


def test_the_hopper_code_is_what_runs(project):
    project.edit(
        "kernels/fill/fill.cuh",
        "out[threadIdx.x] = N * 1001;",
        "\n#ifdef __CUDA_ARCH__\n*out = __CUDA_ARCH__;\n#endif\n",
    )
    project.edit("kernels/fill/fill.cuh", "return N;", "return cudaDeviceSynchronize();")
    code = "import sys; sys.path[0] = 'build/python'; import tiny, torch\n"
    code += "out = torch.zeros(1, dtype=torch.int32, device='cuda')\n"
    code += "try: tiny.fill.select(n=1)(out); print(out.item())\nexcept tiny.WrongGpu as error: print(error)"
    project.scons("arch=8.0+PTX 9.0a 10.0a")
    assert project.python("-c", code) == "900\n"
    project.scons("arch=10.0a")
    assert "(sm_90): fill was built for sm_100a" in project.python("-c", code)
    assert "ran on the" in project.kiln("doctor", "arch=9.0a")


STATE = {
    "state.cuh": """
        #include <cstdio>
        static __device__ int total;
        static __constant__ int step = 1;
        static __managed__ int seen;
        namespace { __global__ void note() { seen = total; } }
        template <int N> __global__ void add() { total += N * step; }
        template <int N> __global__ void counted(int* out) { static int calls; *out = ++calls; }
        template <int N> static int run(int new_step) {
          int read = 0, *out;
          cudaMallocManaged(&out, sizeof(int));
          if (new_step) cudaMemcpyToSymbol(step, &new_step, sizeof(int));
          add<N><<<1, 1>>>();
          note<<<1, 1>>>();
          counted<N><<<1, 1>>>(out);
          cudaMemcpyFromSymbol(&read, total, sizeof(int));
          return cudaDeviceSynchronize() || read != seen ? -1 : read * 10 + *out;
        }
    """,
    "a.cu": '#include "state.cuh"\nint run_a(int new_step) { return run<1>(new_step); }\n',
    "b.cu": """
        #include "state.cuh"
        __constant__ int own_b[2] = {3, 4};
        __global__ void more_b() { total += own_b[1]; }
        int run_b(int new_step) { more_b<<<1, 1>>>(); return run<2>(new_step); }
    """,
    "main.cpp": """
        #include <cstdio>
        #include <initializer_list>
        int run_a(int), run_b(int);
        int main() {
          for (int step : {100, 0}) std::printf("%d ", run_a(step));
          for (int step : {0, 1000}) std::printf("%d ", run_b(step));
          std::printf("%d", run_a(0));
        }
    """,
}


@pytest.mark.parametrize("flags", ["-arch=sm_90a -O3", "-gencode=arch=compute_80,code=[sm_80,compute_80] -g -lineinfo"])
def test_cut_objects_keep_their_own_state_on_the_device(empty, flags):
    graph = f"rule cu\n  command = nvcc {flags} -c $in -o $out\nrule link\n  command = nvcc $in -o $out\n"
    graph += "build a.o: cu a.cu\nbuild b.o: cu b.cu\nbuild app: link a.o b.o main.cpp\n"
    empty.write(STATE | {"build.ninja": graph}).run("ninja")
    plain = empty.run("./app")
    empty.run("ninja", "-t", "clean")
    assert "(2 fused)" in empty.kiln("run", "fuse=2", "jobs=1", "--", "ninja")
    assert empty.run("./app") == plain == "1001 2002 61 20102 3003"


def test_the_whole_loop(blas):
    blas.scons("arch=9.0a")
    assert blas.python("-c", BLAS.format(tile=32), KERNELKILN_USAGE_LOG="used.log") == "sm_90a\n"
    assert "1 instance:" in blas.scons("arch=9.0a", "usage=used.log")
    assert blas.python("-c", BLAS.format(tile=32), KERNELKILN_ON_DEMAND="0") == "sm_90a\n"


def test_the_pytorch_example(empty, tmp_path):
    shutil.copytree(REPOSITORY / "examples/torch", empty.root, dirs_exist_ok=True)
    install = (
        "-m",
        "pip",
        "install",
        "-v",
        "--no-build-isolation",
        "--no-deps",
        "--no-index",
        "--upgrade",
        "--target",
        tmp_path,
        ".",
    )
    assert [empty.python(*install).compiled for _ in range(2)] == [2, 0]
    code = f"""if True:
        import sys; sys.path[0] = {str(tmp_path)!r}
        import fastlinear, torch
        x, w = torch.randn(100, 64, device="cuda").half(), torch.randn(72, 64, device="cuda").half()
        torch.testing.assert_close(fastlinear.linear(x, w).float(), x.float() @ w.float().T, atol=1e-2, rtol=2e-3)
    """
    empty.python("-c", code)


WHICH_CODE = """
    #include <cstdio>
    __global__ void which(int* out) {
    #ifdef __CUDA_ARCH_FEAT_SM90_ALL
      *out = 901;
    #elif defined(__CUDA_ARCH__)
      *out = __CUDA_ARCH__;
    #endif
    }
    int main() {
      int *out, code = 0;
      cudaMalloc(&out, 4);
      which<<<1, 1>>>(out);
      cudaMemcpy(&code, out, 4, cudaMemcpyDeviceToHost);
      printf("%d", code);
    }
"""


@pytest.mark.parametrize(
    "codes", ["sm_80 sm_90 sm_90a sm_100", "sm_90a sm_90", "sm_80 sm_90 compute_90", "compute_75 compute_80 sm_100"]
)
def test_arch_native_keeps_the_code_that_the_driver_takes(empty, codes):
    targets = [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes.split()]
    empty.write({"which.cu": WHICH_CODE}).run("nvcc", *targets, "which.cu", "-o", "plain")
    assert "only for sm_90" in empty.kiln("run", "arch=native", "--", "nvcc", *targets, "which.cu", "-o", "ours")
    assert empty.run("./ours") == empty.run("./plain") != "0"

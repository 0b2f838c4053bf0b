#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

bool half_gemm(const void* a, const void* b, void* d, int m, int n, int k, void* stream);

static at::Tensor linear(const at::Tensor& x, const at::Tensor& weight) {
  TORCH_CHECK(x.dim() == 2 && weight.dim() == 2 && x.size(1) == weight.size(1), "expected x[m, k] and weight[n, k]");
  TORCH_CHECK(x.scalar_type() == at::kHalf && weight.scalar_type() == at::kHalf, "expected float16");
  TORCH_CHECK(x.device() == weight.device(), "expected one device");
  c10::DeviceGuard guard(x.device());
  at::Tensor a = x.contiguous(), b = weight.contiguous(), d = x.new_empty({x.size(0), weight.size(0)});
  bool done = half_gemm(a.data_ptr(), b.data_ptr(), d.data_ptr(), a.size(0), b.size(0), a.size(1),
                        c10::cuda::getCurrentCUDAStream().stream());
  TORCH_CHECK(done, "n and k must be multiples of 8");
  return d;
}

TORCH_LIBRARY(fastlinear, m) { m.def("linear(Tensor x, Tensor weight) -> Tensor"); }
TORCH_LIBRARY_IMPL(fastlinear, CUDA, m) { m.impl("linear", linear); }

#include <cutlass/gemm/device/gemm.h>

// d[m, n] = a[m, k] * transpose(b[n, k]). PyTorch's headers stay out of this file, which keeps its compile light.
bool half_gemm(const void* a, const void* b, void* d, int m, int n, int k, void* stream) {
  using Half = cutlass::half_t;
  using Row = cutlass::layout::RowMajor;
  using Gemm = cutlass::gemm::device::Gemm<Half, Row, Half, cutlass::layout::ColumnMajor, Half, Row, float,
                                           cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80>;
  auto* out = static_cast<Half*>(d);
  Gemm::Arguments arguments{
      {m, n, k}, {static_cast<const Half*>(a), k}, {static_cast<const Half*>(b), k}, {out, n}, {out, n}, {1.f, 0.f}};
  return Gemm::can_implement(arguments) == cutlass::Status::kSuccess &&
         Gemm{}(arguments, nullptr, static_cast<cudaStream_t>(stream)) == cutlass::Status::kSuccess;
}

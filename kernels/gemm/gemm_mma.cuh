#pragma once

#include <cuda_runtime.h>
#include <cutlass/gemm/device/gemm.h>

namespace kiln {

// Ampere's path: mma.sync fed by a three-stage cp.async pipeline. It runs on every later GPU too.
template <class Element, int TileM, int TileN>
int gemm(const void* a, const void* b, float* d, int m, int n, int k, cudaStream_t stream) {
  namespace mm = cutlass::gemm;
  using Row = cutlass::layout::RowMajor;
  using Gemm = mm::device::Gemm<Element, Row, Element, cutlass::layout::ColumnMajor, float, Row, float,
                                cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, mm::GemmShape<TileM, TileN, 32>,
                                mm::GemmShape<TileM / 2, TileN / 2, 32>, mm::GemmShape<16, 8, 16>,
                                cutlass::epilogue::thread::LinearCombination<float, 4, float, float>,
                                mm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>;

  typename Gemm::Arguments arguments{
      {m, n, k}, {static_cast<const Element*>(a), k}, {static_cast<const Element*>(b), k}, {d, n}, {d, n}, {1.f, 0.f}};
  Gemm op;
  cutlass::Status status = op.can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = op(arguments, nullptr, stream);
  return static_cast<int>(status);
}

}  // namespace kiln

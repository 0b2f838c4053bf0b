#pragma once

#include <cuda_runtime.h>
#include <cutlass/cutlass.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace kiln {

#if KILN_GENERATION == 100
// Blackwell: tcgen05.mma, with accumulators in tensor memory.
struct Generation {
  using Arch = cutlass::arch::Sm100;
  using Mainloop = cutlass::gemm::KernelTmaWarpSpecialized1SmSm100;
  using Epilogue = cutlass::epilogue::TmaWarpSpecialized1Sm;
};
#else
// Hopper: wgmma, with two consumer warp groups that take turns.
struct Generation {
  using Arch = cutlass::arch::Sm90;
  using Mainloop = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
  using Epilogue = cutlass::epilogue::TmaWarpSpecialized;
};
#endif

template <class Element, int TileM, int TileN>
struct GemmKernel {
  using Cores = cutlass::arch::OpClassTensorOp;
  using Row = cutlass::layout::RowMajor;
  using Tile = cute::Shape<cute::Int<TileM>, cute::Int<TileN>, cute::_64>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Store = typename cutlass::epilogue::collective::CollectiveBuilder<
      Generation::Arch, Cores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Row,
      4, float, Row, 4, Generation::Epilogue>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Store::SharedStorage))>;
  using Multiply = typename cutlass::gemm::collective::CollectiveBuilder<
      Generation::Arch, Cores, Element, Row, 8, Element, cutlass::layout::ColumnMajor, 8, float, Tile, Cluster, Stages,
      Generation::Mainloop>::CollectiveOp;
  using Type = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Multiply, Store>;
};

template <class Element, int TileM, int TileN>
int gemm(const void* a, const void* b, float* d, int m, int n, int k, cudaStream_t stream) {
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<typename GemmKernel<Element, TileM, TileN>::Type>;
  auto rows_of = [](int length) { return cute::make_stride(int64_t{length}, cute::_1{}, int64_t{0}); };

  typename Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {m, n, k, 1},
      {static_cast<const Element*>(a), rows_of(k), static_cast<const Element*>(b), rows_of(k)},
      {{1.f, 0.f}, nullptr, rows_of(n), d, rows_of(n)}};
  Gemm op;
  cutlass::Status status = op.can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = op.run(arguments, nullptr, stream);
  return static_cast<int>(status);
}

}  // namespace kiln

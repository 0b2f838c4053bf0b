#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <cutlass/cutlass.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace kiln {

struct HopperGroups {
  using Arch = cutlass::arch::Sm90;
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong;
};

struct BlackwellGroups {
  using Arch = cutlass::arch::Sm100;
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm;
};

// CUTLASS reads each group's shape, pointers and strides from arrays on the device.
struct GroupTable {
  using Element = cutlass::bfloat16_t;
  using Shape = cute::Shape<int, int, int>;
  using Stride = cute::Stride<int64_t, cute::_1, cute::_0>;
  static constexpr size_t kBytesPerGroup = 3 * sizeof(void*) + 2 * sizeof(Stride) + sizeof(Shape);

  const Element** a;
  const Element** b;
  Element** d;
  Stride* input_stride;
  Stride* output_stride;
  Shape* shape;

  GroupTable(void* memory, int groups)
      : a(static_cast<const Element**>(memory)),
        b(a + groups),
        d(const_cast<Element**>(b + groups)),
        input_stride(reinterpret_cast<Stride*>(d + groups)),
        output_stride(input_stride + groups),
        shape(reinterpret_cast<Shape*>(output_stride + groups)) {}
};

// Filling the table on the device keeps the offsets there, so a launch never waits for the GPU.
template <class Element>
__global__ void fill_group_table(GroupTable table, const Element* a, const Element* b, Element* d, const int* offsets,
                                 int groups, int n, int k) {
  for (int g = threadIdx.x; g < groups; g += blockDim.x) {
    int64_t first_row = offsets[g];
    table.a[g] = a + first_row * k;
    table.b[g] = b + int64_t{g} * n * k;
    table.d[g] = d + first_row * n;
    table.input_stride[g] = {int64_t{k}, {}, {}};
    table.output_stride[g] = {int64_t{n}, {}, {}};
    table.shape[g] = {offsets[g + 1] - offsets[g], n, k};
  }
}

template <class Schedule, int TileM, int TileN>
struct GroupedKernel {
  using Element = GroupTable::Element;
  using Arch = typename Schedule::Arch;
  using Cores = cutlass::arch::OpClassTensorOp;
  using Rows = cutlass::layout::RowMajor*;
  using Tile = cute::Shape<cute::Int<TileM>, cute::Int<TileN>, cute::_64>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Store = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, Cores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Rows, 8, Element,
      Rows, 8, typename Schedule::Epilogue>::CollectiveOp;
  using Multiply = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, Cores, Element, Rows, 8, Element, cutlass::layout::ColumnMajor*, 8, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Store::SharedStorage))>,
      typename Schedule::Mainloop>::CollectiveOp;
  using Type =
      cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GroupTable::Shape>, Multiply, Store>;
};

template <class Schedule, int TileM, int TileN>
int grouped_gemm(const __nv_bfloat16* a, const __nv_bfloat16* b, __nv_bfloat16* d, const int* offsets, int groups,
                 int n, int k, cudaStream_t stream) {
  using Element = GroupTable::Element;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<typename GroupedKernel<Schedule, TileM, TileN>::Type>;
  if (groups <= 0 || n % 8 != 0 || k % 8 != 0) return cudaErrorInvalidValue;

  cutlass::KernelHardwareInfo hardware;
  if (cudaError_t error = cudaGetDevice(&hardware.device_id)) return error;
  hardware.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count(hardware.device_id);

  typename Gemm::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape = {groups, nullptr, nullptr};
  arguments.hw_info = hardware;
  size_t workspace_bytes = (Gemm::get_workspace_size(arguments) + 255) / 256 * 256;

  char* memory = nullptr;
  size_t bytes = workspace_bytes + groups * GroupTable::kBytesPerGroup;
  if (cudaError_t error = cudaMallocAsync(&memory, bytes, stream)) return error;
  GroupTable table(memory + workspace_bytes, groups);
  fill_group_table<<<1, 128, 0, stream>>>(table, reinterpret_cast<const Element*>(a),
                                          reinterpret_cast<const Element*>(b), reinterpret_cast<Element*>(d), offsets,
                                          groups, n, k);

  arguments.problem_shape = {groups, table.shape, nullptr};
  arguments.mainloop = {table.a, table.input_stride, table.b, table.input_stride};
  arguments.epilogue = {{1.f, 0.f}, nullptr, table.output_stride, table.d, table.output_stride};
  cutlass::Status status = Gemm{}.run(arguments, memory, stream);
  cudaError_t freed = cudaFreeAsync(memory, stream);
  return status != cutlass::Status::kSuccess ? static_cast<int>(status) : freed;
}

}  // namespace kiln

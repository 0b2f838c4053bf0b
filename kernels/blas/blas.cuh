#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

namespace kiln {

constexpr int kBlasSide = 16;

// Copies a [Width, Depth] block into tile[Depth][Width]. Neighbouring threads read neighbouring addresses.
template <bool DepthIsContiguous, int Depth, int Width, class Sum, class Element>
__device__ void stage_tile(Sum (&tile)[Depth][Width + 1], const Element* matrix, int first, int width, int first_k,
                           int depth) {
  for (int i = threadIdx.y * kBlasSide + threadIdx.x; i < Depth * Width; i += kBlasSide * kBlasSide) {
    int w = DepthIsContiguous ? i / Depth : i % Width, d = DepthIsContiguous ? i % Depth : i / Width;
    size_t at = DepthIsContiguous ? size_t(first + w) * depth + first_k + d : size_t(first_k + d) * width + first + w;
    tile[d][w] = first + w < width && first_k + d < depth ? static_cast<Sum>(matrix[at]) : Sum{};
  }
}

template <class Element, class Sum, bool TransposeA, bool TransposeB, int TileM, int TileN, int TileK, bool BetaZero>
__global__ __launch_bounds__(kBlasSide* kBlasSide) void blas_kernel(const Element* a, const Element* b, Element* c,
                                                                    int m, int n, int k, Sum alpha, Sum beta) {
  constexpr int kRows = TileM / kBlasSide, kColumns = TileN / kBlasSide;
  __shared__ Sum tile_a[TileK][TileM + 1], tile_b[TileK][TileN + 1];
  Sum sum[kRows][kColumns] = {};

  for (int first_k = 0; first_k < k; first_k += TileK) {
    stage_tile<!TransposeA, TileK, TileM>(tile_a, a, blockIdx.x * TileM, m, first_k, k);
    stage_tile<TransposeB, TileK, TileN>(tile_b, b, blockIdx.y * TileN, n, first_k, k);
    __syncthreads();
#pragma unroll 4
    for (int d = 0; d < TileK; ++d) {
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        int r = i / kColumns, s = i % kColumns;
        sum[r][s] += tile_a[d][r * kBlasSide + threadIdx.y] * tile_b[d][s * kBlasSide + threadIdx.x];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i) {
    int row = blockIdx.x * TileM + i / kColumns * kBlasSide + threadIdx.y;
    int column = blockIdx.y * TileN + i % kColumns * kBlasSide + threadIdx.x;
    if (row >= m || column >= n) continue;
    Element& result = c[size_t(row) * n + column];
    Sum value = alpha * sum[i / kColumns][i % kColumns];
    result = static_cast<Element>(BetaZero ? value : value + beta * static_cast<Sum>(result));
  }
}

template <class Element, bool TransposeA, bool TransposeB, int TileM, int TileN, int TileK, bool BetaZero>
int blas(const void* a, const void* b, void* c, int m, int n, int k, double alpha, double beta, cudaStream_t stream) {
  using Sum = std::conditional_t<std::is_same_v<Element, double>, double, float>;
  if (m <= 0 || n <= 0 || k < 0 || (BetaZero && beta != 0)) return cudaErrorInvalidValue;
  dim3 grid((m + TileM - 1) / TileM, (n + TileN - 1) / TileN), block(kBlasSide, kBlasSide);
  blas_kernel<Element, Sum, TransposeA, TransposeB, TileM, TileN, TileK, BetaZero><<<grid, block, 0, stream>>>(
      static_cast<const Element*>(a), static_cast<const Element*>(b), static_cast<Element*>(c), m, n, k,
      static_cast<Sum>(alpha), static_cast<Sum>(beta));
  return cudaGetLastError();
}

}  // namespace kiln

#pragma once

#include <cuda_runtime.h>

#include "tensor_core.cuh"

namespace kiln {

struct AttentionProblem {
  const void *q, *k, *v;
  void* out;
  const unsigned char* allowed;
  int rows, keys, span;
  float scale_log2;
};

// The padding spreads a column over all shared-memory banks.
template <class Traits>
struct KeyTile {
  typename Traits::Element k[Traits::kTileKeys][Traits::kHead + 8], v[Traits::kTileKeys][Traits::kHead + 8];
};

template <class Traits>
__device__ void fetch_keys(KeyTile<Traits>& tile, const AttentionProblem& p, int first) {
  using Element = typename Traits::Element;
  constexpr int kChunks = Traits::kHead / 8;
  for (int i = threadIdx.x; i < Traits::kTileKeys * kChunks; i += Traits::kWarps * 32) {
    int key = i / kChunks, column = i % kChunks * 8;
    bool inside = first + key < p.keys;
    size_t at = (size_t(blockIdx.y) * p.keys + (inside ? first + key : 0)) * Traits::kHead + column;
    copy_async(&tile.k[key][column], static_cast<const Element*>(p.k) + at, inside);
    copy_async(&tile.v[key][column], static_cast<const Element*>(p.v) + at, inside);
  }
}

// A warp owns 16 rows and a thread two of them, 8 apart. Scores never leave registers: the softmax is kept as a
// running maximum and sum, and the output is rescaled whenever the maximum grows.
template <class Traits, class Mask>
__global__ __launch_bounds__(Traits::kWarps * 32) void attention_kernel(AttentionProblem p) {
  using Element = typename Traits::Element;
  constexpr int kHead = Traits::kHead, kKeys = Traits::kTileKeys, kRows = Traits::kWarps * 16;
  static_assert(Traits::kStages == 1 || Traits::kStages == 2, "one or two key tiles are in flight");
  extern __shared__ uint4 attention_storage[];
  auto* tiles = reinterpret_cast<KeyTile<Traits>*>(attention_storage);

  const int lane = threadIdx.x % 32, quad = lane / 4, pair = lane % 4 * 2;
  const int block_row = blockIdx.x * kRows, row = block_row + threadIdx.x / 32 * 16 + quad;
  const int shift = p.keys - p.rows;
  auto place = [&](int r) { return (size_t(blockIdx.y) * p.rows + r) * kHead + pair; };

  unsigned q[kHead / 16][4];
#pragma unroll
  for (int i = 0; i < kHead / 4; ++i) {
    int r = row + i % 2 * 8;
    const Element* from = static_cast<const Element*>(p.q) + place(r) + i / 2 * 8;
    q[i / 4][i % 4] = r < p.rows ? *reinterpret_cast<const unsigned*>(from) : 0u;
  }

  float out[kHead / 8][4] = {}, top[2] = {-INFINITY, -INFINITY}, sum[2] = {};
  const int begin = Mask::first_key(p, block_row + shift) / kKeys * kKeys;
  const int end = Mask::last_key(p, min(block_row + kRows, p.rows) - 1 + shift) + 1;
  if (Traits::kStages == 2 && begin < end) fetch_keys(tiles[0], p, begin);
  finish_copies<1>();

  for (int first = begin, step = 0; first < end; first += kKeys, ++step) {
    const int ahead = first + (Traits::kStages - 1) * kKeys;
    if (ahead < end) fetch_keys(tiles[(step + 1) % Traits::kStages], p, ahead);
    finish_copies<Traits::kStages - 1>();
    __syncthreads();
    const KeyTile<Traits>& tile = tiles[step % Traits::kStages];

    float score[kKeys / 8][4] = {};
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
#pragma unroll
      for (int d = 0; d < kHead / 16; ++d) {
        auto* key = reinterpret_cast<const unsigned*>(&tile.k[n * 8 + quad][d * 16 + pair]);
        mma<Element>(score[n], q[d], key[0], key[4]);
      }
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int r = row + half * 8, low = Mask::first_key(p, r + shift), high = Mask::last_key(p, r + shift);
      float new_top = top[half];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        int key = first + i / 2 * 8 + pair + i % 2;
        float& s = score[i / 2][half * 2 + i % 2];
        s = key >= low && key <= high && Mask::allows(p, r, key) ? s * p.scale_log2 : -INFINITY;
        new_top = fmaxf(new_top, s);
      }
      new_top = fmaxf(new_top, __shfl_xor_sync(~0u, new_top, 1));
      new_top = fmaxf(new_top, __shfl_xor_sync(~0u, new_top, 2));
      const float base = new_top == -INFINITY ? 0.f : new_top, shrink = exp2f(top[half] - base);
      top[half] = new_top;
      sum[half] *= shrink;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& s = score[i / 2][half * 2 + i % 2];
        sum[half] += s = exp2f(s - base);
      }
#pragma unroll
      for (int i = 0; i < kHead / 4; ++i) out[i / 2][half * 2 + i % 2] *= shrink;
    }

#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n) {
      unsigned weight[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weight[i] = pack_pair<Element>(score[2 * n + i / 2][i % 2 * 2], score[2 * n + i / 2][i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int d = 0; d < kHead / 8; ++d) {
        unsigned v0, v1;
        load_transposed(v0, v1, &tile.v[n * 16 + lane % 16][d * 8]);
        mma<Element>(out[d], weight, v0, v1);
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float total = sum[half] + __shfl_xor_sync(~0u, sum[half], 1);
    total += __shfl_xor_sync(~0u, total, 2);
    const float inverse = total > 0.f ? 1.f / total : 0.f;
    const int r = row + half * 8;
#pragma unroll
    for (int d = 0; d < kHead / 8; ++d) {
      unsigned value = pack_pair<Element>(out[d][half * 2] * inverse, out[d][half * 2 + 1] * inverse);
      if (r < p.rows) *reinterpret_cast<unsigned*>(static_cast<Element*>(p.out) + place(r) + d * 8) = value;
    }
  }
}

template <class Traits, class Mask>
int attention(const void* q, const void* k, const void* v, void* out, const unsigned char* allowed, int heads, int rows,
              int keys, int span, float scale, cudaStream_t stream) {
  constexpr int kRows = Traits::kWarps * 16, kBytes = Traits::kStages * sizeof(KeyTile<Traits>);
  AttentionProblem problem{q, k, v, out, allowed, rows, keys, span, scale * 1.44269504f};
  if (heads <= 0 || rows <= 0 || keys <= 0 || !Mask::valid(problem)) return cudaErrorInvalidValue;

  auto kernel = attention_kernel<Traits, Mask>;
  if (cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes)) {
    return error;
  }
  kernel<<<dim3((rows + kRows - 1) / kRows, heads), Traits::kWarps * 32, kBytes, stream>>>(problem);
  return cudaGetLastError();
}

}  // namespace kiln

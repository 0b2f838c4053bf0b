#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

namespace kiln {

// The code of the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with the sign in bit 3. Ties go to the even code.
__host__ __device__ inline unsigned round_to_e2m1(float value) {
  float size = fabsf(value);
  unsigned code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
                  (size >= 3.5f) + (size > 5.f);
  return code | (signbit(value) ? 8u : 0u);
}

__device__ inline unsigned char pack_e2m1_pair(float low, float high) {
#ifdef KILN_HARDWARE_FP4
  unsigned short pair;
  asm("{ .reg .b8 byte; cvt.rn.satfinite.e2m1x2.f32 byte, %2, %1; cvt.u16.u8 %0, byte; }"
      : "=h"(pair)
      : "f"(low), "f"(high));
  return static_cast<unsigned char>(pair);
#else
  return static_cast<unsigned char>(round_to_e2m1(low) | round_to_e2m1(high) << 4);
#endif
}

// One thread packs one pair; the Block / 2 neighbours that share a scale agree on it by shuffles.
template <class Element, int Block>
__global__ void quantise_fp4_kernel(const Element* x, unsigned char* packed, float* scales, int pairs) {
  constexpr int kLanes = Block / 2;
  int pair = blockIdx.x * blockDim.x + threadIdx.x;
  bool inside = pair < pairs;
  float low = inside ? static_cast<float>(x[2 * pair]) : 0.f;
  float high = inside ? static_cast<float>(x[2 * pair + 1]) : 0.f;

  float largest = fmaxf(fabsf(low), fabsf(high));
  for (int step = kLanes / 2; step > 0; step /= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, step));
  float scale = largest > 0.f ? largest / 6.f : 1.f;

  if (!inside) return;
  packed[pair] = pack_e2m1_pair(low / scale, high / scale);
  if (pair % kLanes == 0) scales[pair / kLanes] = scale;
}

template <class Element, int Block>
int quantise_fp4(const void* x, unsigned char* packed, float* scales, int count, cudaStream_t stream) {
  constexpr int kThreads = 256;
  if (count < 0 || count % Block != 0) return cudaErrorInvalidValue;
  if (count == 0) return cudaSuccess;
  int pairs = count / 2;
  quantise_fp4_kernel<Element, Block>
      <<<(pairs + kThreads - 1) / kThreads, kThreads, 0, stream>>>(static_cast<const Element*>(x), packed, scales, pairs);
  return cudaGetLastError();
}

}  // namespace kiln

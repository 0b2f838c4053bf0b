#pragma once

template <int Block>
__global__ void square_kernel(float* x, int count) {
  int i = blockIdx.x * Block + threadIdx.x;
  if (i < count) x[i] *= x[i];
}

template <int Block>
int square(float* x, int count) {
  if (count == 0) return 0;
  square_kernel<Block><<<(count + Block - 1) / Block, Block>>>(x, count);
  return cudaGetLastError();
}

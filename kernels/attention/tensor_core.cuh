#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

namespace kiln {

// c[16, 8] += a[16, 16] * b[16, 8], in the register layout of mma.sync.m16n8k16.
template <class Element>
__device__ inline void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define KILN_MMA(type)                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                    \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                 \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, __half>) {
    KILN_MMA("f16");
  } else {
    KILN_MMA("bf16");
  }
#undef KILN_MMA
}

template <class Element>
__device__ inline unsigned pack_pair(float low, float high) {
  if constexpr (std::is_same_v<Element, __half>) {
    __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<unsigned&>(pair);
  } else {
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<unsigned&>(pair);
  }
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Lanes 0 to 15 each name one row of a [16, 8] block, which arrives as mma's b operand.
__device__ inline void load_transposed(unsigned& b0, unsigned& b1, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(b0), "=r"(b1)
               : "r"(shared_address(row))
               : "memory");
}

// Starts a copy of 16 bytes to shared memory, or writes zeros if not `inside`.
__device__ inline void copy_async(void* to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(inside ? 16 : 0)
               : "memory");
}

// Closes the copies started so far into a group, and waits until at most Pending groups are unfinished.
template <int Pending>
__device__ inline void finish_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace kiln

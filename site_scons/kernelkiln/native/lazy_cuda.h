/* What the runtime of lazy objects uses of CUDA. It needs none of CUDA's headers, so that one copy serves every
   release. Each reference is weak, since no release has all these functions. */
#pragma once
#include <stddef.h>

enum { ERROR_INVALID_DEVICE_FUNCTION = 98, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, KERNEL_NODE = 0 };

/* x86-64 and AArch64 pass each integer or pointer as one word, and a `dim3` as two. */
typedef void* Word;
#define CUDA __attribute__((weak))

CUDA void** __cudaRegisterFatBinary(void*);
CUDA void __cudaRegisterFatBinaryEnd(void**);
CUDA void __cudaUnregisterFatBinary(void**);
CUDA void __cudaRegisterFunction(void**, const void*, const char*, const char*, int, void*, void*, void*, void*, void*);
CUDA void __cudaRegisterVar(void**, const void*, const char*, const char*, int, size_t, int, int);
CUDA int __cudaGetKernel(void**, const void*);
CUDA int cudaGetDeviceCount(int*);
CUDA int cudaDeviceGetAttribute(int*, int, int);
CUDA int cudaRuntimeGetVersion(int*);
CUDA int cudaGetDriverEntryPoint(const char*, void*, unsigned long long, void*);
CUDA int cudaLibraryLoadData(void**, const void*, Word, Word, Word, Word, Word, Word);
CUDA int cudaLibraryGetKernel(void**, void*, const char*);
CUDA int cudaLibraryGetGlobal(void**, size_t*, void*, const char*);
CUDA int cudaLibraryUnload(void*);
CUDA int cudaMemcpy(Word, Word, Word, Word);
CUDA int cudaMemcpy_ptds(Word, Word, Word, Word);
CUDA int cudaMemcpyAsync(Word, Word, Word, Word, Word);
CUDA int cudaMemcpyAsync_ptsz(Word, Word, Word, Word, Word);
CUDA int cudaGraphAddMemcpyNode1D(Word, Word, Word, Word, Word, Word, Word, Word);
CUDA int cudaGraphMemcpyNodeSetParams1D(Word, Word, Word, Word, Word);
CUDA int cudaGraphExecMemcpyNodeSetParams1D(Word, Word, Word, Word, Word, Word);

/* `cudaKernelNodeParams`, `cudaLaunchParams`, and `cudaGraphNodeParams` as it is for a kernel. */
typedef struct { Word function, rest[6]; } KernelNode, Launch;
typedef struct { int type, reserved[3]; Word function, rest[29]; } Node;

static int is_cuda_13(void) {
  int version = 0;
  return cudaRuntimeGetVersion && !cudaRuntimeGetVersion(&version) && version >= 13000;
}

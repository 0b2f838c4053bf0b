#include <cuda_runtime.h>

cudaError_t launch_from_cxx(const void* kernel, void** arguments);
const void* kernel_of_other_file();
void launch_in_other_file(int* out);

#ifdef __CUDACC__
template <int N> __global__ void put(int* out) { *out = 100 + N; }
#endif

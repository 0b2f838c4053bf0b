#include "ways.cuh"

cudaError_t launch_from_cxx(const void* kernel, void** arguments) { return cudaLaunchKernel(kernel, 1, 1, arguments, 0, 0); }

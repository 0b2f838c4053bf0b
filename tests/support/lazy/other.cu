#include "ways.cuh"

const void* kernel_of_other_file() { return (const void*)put<24>; }
void launch_in_other_file(int* out) { put<25><<<1, 1>>>(out); }

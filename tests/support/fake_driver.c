/* A stand-in for libcuda.so.1. FAKE_GPUS lists compute capabilities, such as "90,80", and FAKE_DRIVER a version. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static __thread int stack[8], depth;

static int capability(int device) {
  char* text = getenv("FAKE_GPUS");
  while (text && *text && device--) strtol(text, &text, 10), text += *text == ',';
  return text ? atoi(text) : 0;
}

int cuInit(unsigned flags) { return getenv("FAKE_INIT_ERROR") ? atoi(getenv("FAKE_INIT_ERROR")) : capability(0) ? 0 : 100; }
int cuDriverGetVersion(int* version) { return *version = getenv("FAKE_DRIVER") ? atoi(getenv("FAKE_DRIVER")) : 13990, 0; }
int cuDeviceGet(int* device, int number) { return *device = number, 0; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Fake %d", capability(device)), 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  return *value = which == 75 ? capability(device) / 10 : capability(device) % 10, 0;
}
int cuDeviceGetCount(int* count) {
  for (*count = 0; capability(*count);) ++*count;
  return 0;
}
int cuCtxGetDevice(int* device) { return depth ? (*device = stack[depth - 1], 0) : 201; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = (void*)(intptr_t)(device + 1), 0; }
int cuCtxPushCurrent_v2(void* context) { return stack[depth++] = (int)(intptr_t)context - 1, 0; }
int cuCtxPopCurrent_v2(void** context) { return --depth, 0; }

/* For tuning: memory is the host's, and time passes only when a launcher adds to the clock. */
double fake_microseconds;
int fake_flushes;

int cuGetErrorName(int status, const char** name) { return *name = status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : "CUDA_ERROR", 0; }
int cuMemAlloc_v2(void** address, size_t size) { return size < 1u << 28 && (*address = malloc(size)) ? 0 : 2; }
int cuMemFree_v2(void* address) { return free(address), 0; }
int cuMemcpyHtoD_v2(void* target, void* source, size_t size) { return memcpy(target, source, size), 0; }
int cuMemcpyDtoH_v2(void* target, void* source, size_t size) { return memcpy(target, source, size), 0; }
int cuMemcpyDtoD_v2(void* target, void* source, size_t size) { return memcpy(target, source, size), 0; }
int cuMemsetD8Async(void* target, int value, size_t size, void* stream) { return fake_microseconds += 50, ++fake_flushes, 0; }
int cuCtxSynchronize(void) { return 0; }
int cuEventCreate(double** event, unsigned flags) { return *event = malloc(sizeof(double)), 0; }
int cuEventRecord(double* event, void* stream) { return *event = fake_microseconds, 0; }
int cuEventElapsedTime(float* milliseconds, double* start, double* end) { return *milliseconds = (*end - *start) / 1000, 0; }

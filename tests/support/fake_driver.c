/* A stand-in for libcuda.so.1. FAKE_GPUS lists compute capabilities, such as "90,80", and FAKE_DRIVER a version. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static __thread int stack[8], depth;

static int capability(int device) {
  char* text = getenv("FAKE_GPUS");
  while (text && *text && device--) strtol(text, &text, 10), text += *text == ',';
  return text ? atoi(text) : 0;
}

int cuInit(unsigned flags) { return capability(0) ? 0 : 100; }
int cuDriverGetVersion(int* version) { return *version = getenv("FAKE_DRIVER") ? atoi(getenv("FAKE_DRIVER")) : 13990, 0; }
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

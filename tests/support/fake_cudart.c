/* A stand-in for the CUDA runtime, with the GPUs that FAKE_GPUS lists. A launch or a copy to a symbol prints the name
   that its address was registered under and the number of its fatbin, and saves that fatbin as NUMBER.fatbin. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_DEVICE_FUNCTION = 98, NO_DEVICE = 100, MOST = 4096 };
typedef struct { int magic, version; const uint64_t* fatbin; } Wrapper;
static struct { const Wrapper* wrapper; int number; } fatbins[MOST];
static struct { const void* host; const char* name; long fatbin; } entities[MOST];
static int fatbin_count, entity_count, used_count;
static __thread int last_error;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

long __cudaRegisterFatBinary(const Wrapper* wrapper) {
  long number = __atomic_add_fetch(&fatbin_count, 1, __ATOMIC_SEQ_CST);
  fatbins[number].wrapper = wrapper;
  return number;
}
void __cudaRegisterFatBinaryEnd(long fatbin) {}
void __cudaUnregisterFatBinary(long fatbin) { fatbins[fatbin].wrapper = NULL; }
void __cudaRegisterFunction(long fatbin, const void* host, const char* address, const char* name) {
  pthread_mutex_lock(&lock);
  entities[entity_count].host = host, entities[entity_count].name = name, entities[entity_count++].fatbin = fatbin;
  pthread_mutex_unlock(&lock);
}
void __cudaRegisterVar(long fatbin, const void* host, const char* address, const char* name) {
  __cudaRegisterFunction(fatbin, host, address, name);
}

static int use(const void* host) {
  pthread_mutex_lock(&lock);
  int at = 0;
  while (at < entity_count && (entities[at].host != host || !fatbins[entities[at].fatbin].wrapper)) ++at;
  if (at < entity_count) {
    __typeof__(*fatbins)* own = &fatbins[entities[at].fatbin];
    char path[32];
    own->number = own->number ?: ++used_count;
    sprintf(path, "%d.fatbin", own->number);
    FILE* saved = fopen(path, "w");
    fwrite(own->wrapper->fatbin, 1, 16 + own->wrapper->fatbin[1], saved);
    fclose(saved);
    printf("used %s from %s\n", entities[at].name, path);
    fflush(stdout);
  }
  int error = at < entity_count ? 0 : (last_error = INVALID_DEVICE_FUNCTION);
  pthread_mutex_unlock(&lock);
  return error;
}

int cudaLaunchKernel(const void* host) { return use(host); }
int cudaMemcpyToSymbol(const void* host) { return use(host); }
int cudaFuncGetAttributes(void* attributes, const void* host) { return use(host); }
int __cudaGetKernel(char** handle, char* host) { return *handle = host + 1, 0; }
int __cudaLaunchKernel(const char* handle) { return use(handle - 1); }
int __cudaPushCallConfiguration(void) { return 0; }
int __cudaPopCallConfiguration(void) { return 0; }
int __cudaInitModule(void) { return 1; }
int cudaGetLastError(void) { return __atomic_exchange_n(&last_error, 0, __ATOMIC_RELAXED); }

static int gpus(int numbers[8]) {
  int count = 0;
  for (char *text = getenv("FAKE_GPUS") ?: "90"; *text && count < 8; text += *text == ',') numbers[count++] = strtol(text, &text, 10);
  return count;
}

int cudaGetDeviceCount(int* count) {
  int numbers[8];
  return (*count = gpus(numbers)) ? 0 : NO_DEVICE;
}

int cudaDeviceGetAttribute(int* value, int attribute, int gpu) {
  int numbers[8];
  gpus(numbers);
  *value = attribute == 75 ? numbers[gpu] / 10 : numbers[gpu] % 10;
  return 0;
}

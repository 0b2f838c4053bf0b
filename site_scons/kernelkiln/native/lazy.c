/* The runtime of lazy objects. It holds a file's kernels and variables back from the CUDA runtime, and registers each
   with its code when it is first handed over.

   sharing/lazy/embedding.py links it into objects, and renames their calls to the hooks that it defines. It needs
   only the C library, and none of CUDA's headers, so that one copy serves every release. */
#define _GNU_SOURCE
#include "lazy_modules.h"
#include "lazy_registry.h"

enum { ERROR_INVALID_DEVICE_FUNCTION = 98, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, KERNEL_NODE = 0 };
/* A program may launch in a loop and check no error. A kernel that failed is not tried again for so long. */
enum { RETRY_SECONDS = 10 };

#define CUDA __attribute__((weak))
#define HOOK __attribute__((weak, visibility("hidden")))
CUDA void** __cudaRegisterFatBinary(Wrapper*);
CUDA void __cudaRegisterFatBinaryEnd(void**);
CUDA void __cudaUnregisterFatBinary(void**);
CUDA void __cudaRegisterFunction(void**, const void*, const char*, const char*, int, void*, void*, void*, void*, void*);
CUDA void __cudaRegisterVar(void**, const void*, const char*, const char*, int, size_t, int, int);
CUDA int __cudaGetKernel(void**, const void*);
CUDA int cudaGetDeviceCount(int*);
CUDA int cudaDeviceGetAttribute(int*, int, int);
CUDA int cudaRuntimeGetVersion(int*);

/* Every function that is hooked takes at most nine words, as x86-64 and AArch64 pass them. A `dim3` is two. */
typedef void* Word;
#define WORDS Word a0, Word a1, Word a2, Word a3, Word a4, Word a5, Word a6, Word a7, Word a8
#define OTHER_WORDS a1, a2, a3, a4, a5, a6, a7, a8
CUDA int cudaFuncGetAttributes(WORDS);

static Registry* registry(void) { return registry_for(__cudaRegisterFunction); }

/* Registration at a program's start and end. */

HOOK File* kernelkiln1___cudaRegisterFatBinary(const Wrapper* wrapper) {
  File* file = zeroed(sizeof *file);
  file->records = wrapper->records;
  file->empty.wrapper = (Wrapper){wrapper->magic, wrapper->version, wrapper->fatbin};
  file->empty.handle = __cudaRegisterFatBinary(&file->empty.wrapper);
  return file;
}

static void hold_back(File* file, Entity described) {
  Entity* entity = zeroed(sizeof *entity);
  *entity = described;
  entity->file = file;
  entity->next_in_file = file->entities;
  file->entities = entity;
}

HOOK void kernelkiln1___cudaRegisterFunction(File* file, const void* host, const char* address, const char* name) {
  hold_back(file, (Entity){.host = host, .name = name});
}

HOOK void kernelkiln1___cudaRegisterVar(File* file, const void* host, const char* address, const char* name,
                                        int is_external, size_t size, int is_constant, int is_global) {
  hold_back(file, (Entity){.host = host, .name = name, .is_variable = 1, .is_external = is_external, .size = size,
                           .is_constant = is_constant, .is_global = is_global});
}

HOOK void kernelkiln1___cudaRegisterFatBinaryEnd(File* file) {
  __cudaRegisterFatBinaryEnd(file->empty.handle);
  for (Entity* entity = file->entities; entity; entity = entity->next_in_file) add_entity(registry(), entity);
}

/* The file and its entities stay allocated: at exit, another thread may be in the middle of a first use. */
HOOK void kernelkiln1___cudaUnregisterFatBinary(File* file) {
  for (Entity* entity = file->entities; entity; entity = entity->next_in_file) remove_entity(registry(), entity);
  pthread_mutex_lock(&file->lock);
  file->is_closed = 1;
  for (Loaded* loaded = file->loaded; loaded; loaded = loaded->next) {
    __cudaUnregisterFatBinary(loaded->handle);
    free((void*)loaded->wrapper.fatbin);
  }
  pthread_mutex_unlock(&file->lock);
  __cudaUnregisterFatBinary(file->empty.handle);
}

/* The first use of a kernel or a variable. */

/* One write to a file opened for appending, so that the lines of many processes never mix. */
static void log_use(const Entity* entity) {
  const char *path = variable("KERNELKILN_USAGE_LOG"), *kind = entity->is_variable ? "variable" : "kernel";
  if (!path) return;
  char* line;
  int size = asprintf(&line, "{\"format\":1,\"file\":\"%s\",\"%s\":\"%s\"}\n", name_of(entity->file->records), kind, entity->name);
  int log = size < 0 ? -1 : open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (log < 0 || write(log, line, size) != size) dprintf(STDERR_FILENO, "kernelkiln: cannot write to %s: %m\n", path);
  if (log >= 0) close(log);
  if (size >= 0) free(line);
}

/* A kernel is registered once for all GPUs, so it needs code for each that is visible. False if there is no GPU. */
static int choose_passes(Search* search) {
  const unsigned char* pass_by_gpu = (const unsigned char*)data_of(record_of(search->file, PASS_BY_GPU));
  int gpus = 0, major, minor;
  if (cudaGetDeviceCount(&gpus)) return 0;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    if (cudaDeviceGetAttribute(&major, CAPABILITY_MAJOR, gpu) || cudaDeviceGetAttribute(&minor, CAPABILITY_MINOR, gpu)) return 0;
    unsigned char pass = pass_by_gpu[major * 10 + minor < LAST_GPU_NUMBER ? major * 10 + minor : LAST_GPU_NUMBER];
    int is_new = pass != NO_PASS && !memchr(search->passes, pass, search->count);
    if (is_new && search->count < MOST_PASSES) search->passes[search->count++] = pass;
  }
  return gpus;
}

/* A fatbin's images follow its header. */
typedef struct { uint32_t magic; uint16_t version, header_size; uint64_t size; } Fatbin;

static Fatbin* joined(const Fatbin* const* parts, int count) {
  size_t size = 0;
  for (int at = 0; at < count; ++at) size += parts[at]->size;
  Fatbin* whole = zeroed(sizeof *whole + size);
  *whole = (Fatbin){parts[0]->magic, parts[0]->version, sizeof *whole, 0};
  for (int at = 0; at < count; whole->size += parts[at++]->size) {
    memcpy((char*)(whole + 1) + whole->size, (const char*)parts[at] + parts[at]->header_size, parts[at]->size);
  }
  return whole;
}

/* A whole file's fatbin serves all that is not registered yet. What is registered already uses no state. */
static void register_with(Entity* wanted, Fatbin* fatbin, int is_whole) {
  File* file = wanted->file;
  Loaded* loaded = zeroed(sizeof *loaded);
  *loaded = (Loaded){file->loaded, file->empty.wrapper};
  loaded->wrapper.fatbin = fatbin;
  loaded->handle = __cudaRegisterFatBinary(&loaded->wrapper);
  for (Entity* each = file->entities; each; each = each->next_in_file) {
    if (each != wanted && (!is_whole || each->is_registered || find_entity(registry(), each->host) != each)) continue;
    if (each->is_variable) {
      __cudaRegisterVar(loaded->handle, each->host, each->name, each->name, each->is_external, each->size,
                        each->is_constant, each->is_global);
    } else {
      __cudaRegisterFunction(loaded->handle, each->host, each->name, each->name, -1, NULL, NULL, NULL, NULL, NULL);
    }
    each->is_registered = 1;
  }
  __cudaRegisterFatBinaryEnd(loaded->handle);
  file->loaded = loaded;
}

static int is_registered(Entity* entity) {
  pthread_mutex_lock(&entity->file->lock);
  int answer = entity->is_registered;
  pthread_mutex_unlock(&entity->file->lock);
  return answer;
}

/* If the file has code for none of the GPUs, its empty fatbin makes CUDA say so, as nvcc's would. */
static int load(Entity* entity) {
  File* file = entity->file;
  Search search = {file->records, entity->is_variable ? WHOLE_FILE : entity->name};
  if (!choose_passes(&search) || (search.count && !get_modules(&search))) return 0;
  const Fatbin* parts[MOST_PASSES] = {file->empty.wrapper.fatbin};
  for (int at = 0; at < search.count; ++at) parts[at] = (const Fatbin*)data_of(search.modules[at]);
  int is_whole = search.count && search.modules[0]->module.name_hash == hash_of_name(WHOLE_FILE);
  pthread_mutex_lock(&file->lock);
  if (!entity->is_registered && !file->is_closed) register_with(entity, joined(parts, search.count ?: 1), is_whole);
  pthread_mutex_unlock(&file->lock);
  forget_modules(&search);
  return is_registered(entity);
}

static time_t seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + RETRY_SECONDS;
}

static int is_ready(Entity* entity) {
  if (__atomic_load_n(&entity->is_ready, __ATOMIC_ACQUIRE)) return 1;
  pthread_mutex_lock(&entity->first_use);
  if (!entity->is_logged) log_use(entity);
  entity->is_logged = 1;
  int is_there = is_registered(entity);
  if (!is_there && seconds_now() - entity->failed_at >= RETRY_SECONDS && !(is_there = load(entity))) {
    entity->failed_at = seconds_now();
  }
  __atomic_store_n(&entity->is_ready, is_there, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&entity->first_use);
  return is_there;
}

/* Whether CUDA may be given this address: it is registered now, or is none of ours. */
static int may_use(const void* host) {
  Entity* entity = find_entity(registry(), host);
  return !entity || is_ready(entity);
}

/* Only CUDA can set the error that `cudaGetLastError` gives, so it is asked about a function that is not there. */
static int refusal(void) {
  char attributes[1024];
  return cudaFuncGetAttributes(attributes, 0, 0, 0, 0, 0, 0, 0, 0) ?: ERROR_INVALID_DEVICE_FUNCTION;
}

/* `<<<>>>` since CUDA 13. A stub asks for its kernel's handle only once, so it gets one that stays good. */

HOOK int kernelkiln1___cudaGetKernel(void** handle, void* host) {
  if (!find_entity(registry(), host)) return __cudaGetKernel(handle, host);
  *handle = host;
  return 0;
}

static int has_real_handle(void** handle) {
  Entity* entity = find_entity(registry(), *handle);
  if (!entity || (*handle = __atomic_load_n(&entity->kernel, __ATOMIC_ACQUIRE))) return 1;
  if (!is_ready(entity) || __cudaGetKernel(handle, entity->host)) return 0;
  __atomic_store_n(&entity->kernel, *handle, __ATOMIC_RELEASE);
  return 1;
}

#define HOOKED(name, condition) \
  CUDA int name(WORDS);         \
  HOOK int kernelkiln1_##name(WORDS) { return (condition) ? name(a0, OTHER_WORDS) : refusal(); }

HOOKED(__cudaLaunchKernel, has_real_handle(&a0))
HOOKED(__cudaLaunchKernel_ptsz, has_real_handle(&a0))

/* Each function of CUDA 12 and 13 that takes a kernel's or a variable's address. */

HOOKED(cudaLaunchKernel, may_use(a0))
HOOKED(cudaLaunchKernel_ptsz, may_use(a0))
HOOKED(cudaLaunchKernelExC, may_use(a1))
HOOKED(cudaLaunchKernelExC_ptsz, may_use(a1))
HOOKED(cudaLaunchCooperativeKernel, may_use(a0))
HOOKED(cudaLaunchCooperativeKernel_ptsz, may_use(a0))
HOOKED(cudaFuncGetAttributes, may_use(a1))
HOOKED(cudaFuncGetName, may_use(a1))
HOOKED(cudaFuncGetParamCount, may_use(a0))
HOOKED(cudaFuncGetParamInfo, may_use(a0))
HOOKED(cudaFuncSetAttribute, may_use(a0))
HOOKED(cudaFuncSetCacheConfig, may_use(a0))
HOOKED(cudaFuncSetSharedMemConfig, may_use(a0))
HOOKED(cudaGetFuncBySymbol, may_use(a1))
HOOKED(cudaGetKernel, may_use(a1))
HOOKED(cudaKernelSetAttributeForDevice, may_use(a0))
HOOKED(cudaOccupancyAvailableDynamicSMemPerBlock, may_use(a1))
HOOKED(cudaOccupancyMaxActiveBlocksPerMultiprocessor, may_use(a1))
HOOKED(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, may_use(a1))
HOOKED(cudaOccupancyMaxActiveClusters, may_use(a1))
HOOKED(cudaOccupancyMaxPotentialClusterSize, may_use(a1))
HOOKED(cudaGetSymbolAddress, may_use(a1))
HOOKED(cudaGetSymbolSize, may_use(a1))
HOOKED(cudaMemcpyFromSymbol, may_use(a1))
HOOKED(cudaMemcpyFromSymbol_ptds, may_use(a1))
HOOKED(cudaMemcpyFromSymbolAsync, may_use(a1))
HOOKED(cudaMemcpyFromSymbolAsync_ptsz, may_use(a1))
HOOKED(cudaMemcpyToSymbol, may_use(a0))
HOOKED(cudaMemcpyToSymbol_ptds, may_use(a0))
HOOKED(cudaMemcpyToSymbolAsync, may_use(a0))
HOOKED(cudaMemcpyToSymbolAsync_ptsz, may_use(a0))
HOOKED(cudaGraphAddMemcpyNodeFromSymbol, may_use(a5))
HOOKED(cudaGraphAddMemcpyNodeToSymbol, may_use(a4))
HOOKED(cudaGraphMemcpyNodeSetParamsFromSymbol, may_use(a2))
HOOKED(cudaGraphMemcpyNodeSetParamsToSymbol, may_use(a1))
HOOKED(cudaGraphExecMemcpyNodeSetParamsFromSymbol, may_use(a3))
HOOKED(cudaGraphExecMemcpyNodeSetParamsToSymbol, may_use(a2))

/* The starts of `cudaKernelNodeParams` and `cudaGraphNodeParams`, and all of `cudaLaunchParams`. */
typedef struct { void* function; } KernelNode;
typedef struct { int type, reserved[3]; KernelNode kernel; } Node;
typedef struct { void* function; unsigned grid[3], block[3]; void* rest[3]; } Launch;

static int may_use_kernel_node(const KernelNode* node) { return !node || may_use(node->function); }
static int may_use_node(const Node* node) { return !node || node->type != KERNEL_NODE || may_use_kernel_node(&node->kernel); }

static int may_use_launches(const Launch* launches, unsigned count) {
  for (unsigned at = 0; launches && at < count; ++at) {
    if (!may_use(launches[at].function)) return 0;
  }
  return 1;
}

static int is_cuda_13(void) {
  int version = 0;
  return !cudaRuntimeGetVersion(&version) && version >= 13000;
}

HOOKED(cudaGraphAddKernelNode, may_use_kernel_node(a4))
HOOKED(cudaGraphKernelNodeSetParams, may_use_kernel_node(a1))
HOOKED(cudaGraphExecKernelNodeSetParams, may_use_kernel_node(a2))
HOOKED(cudaGraphAddNode, may_use_node(is_cuda_13() ? a5 : a4))
HOOKED(cudaGraphAddNode_v2, may_use_node(a5))
HOOKED(cudaGraphNodeSetParams, may_use_node(a1))
HOOKED(cudaGraphExecNodeSetParams, may_use_node(a2))
HOOKED(cudaLaunchCooperativeKernelMultiDevice, may_use_launches(a0, (uintptr_t)a1))

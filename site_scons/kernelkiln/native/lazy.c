/* The runtime of lazy objects. It holds a file's kernels and variables back from the CUDA runtime, and registers each
   with its code when it is first handed over.

   sharing/lazy/embedding.py links it into objects, and renames their calls to the hooks that it defines. */
#define _GNU_SOURCE
#include "lazy_loading.h"

#define HOOK __attribute__((weak, visibility("hidden")))
/* No function that is hooked takes more words than these. */
#define WORDS Word a0, Word a1, Word a2, Word a3, Word a4, Word a5, Word a6, Word a7, Word a8
#define SAME_WORDS a0, a1, a2, a3, a4, a5, a6, a7, a8
CUDA int cudaFuncGetAttributes(WORDS);
enum { MOST_GPUS = 32 };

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
    if (loaded->handle) __cudaUnregisterFatBinary(loaded->handle);
    if (loaded->library) cudaLibraryUnload(loaded->library);
    free((void*)loaded->wrapper.fatbin);
  }
  pthread_mutex_unlock(&file->lock);
  __cudaUnregisterFatBinary(file->empty.handle);
}

/* Calls that are given a kernel. */

/* Whether CUDA may be given this address: it is none of ours, is registered now, or has been replaced by a handle. */
static int may_use(Word* kernel) {
  Entity* entity = find_entity(registry(), *kernel);
  if (entity && !is_ready(entity)) return 0;
  if (entity && entity->library && !entity->is_variable) *kernel = entity->kernel;
  return 1;
}

static int ask_about(Word kernel) {
  char attributes[1024];
  return cudaFuncGetAttributes(attributes, kernel, 0, 0, 0, 0, 0, 0, 0);
}

/* Only CUDA can set the error that `cudaGetLastError` gives, so it is asked about a kernel that is not there. */
static int refusal(void) { return ask_about(NULL) ?: ERROR_INVALID_DEVICE_FUNCTION; }

#define HOOKED(name, condition) \
  CUDA int name(WORDS);         \
  HOOK int kernelkiln1_##name(WORDS) { return (condition) ? name(SAME_WORDS) : refusal(); }

/* `<<<>>>` since CUDA 13. A stub asks for its kernel's handle only once, so it gets one that stays good. */

HOOK int kernelkiln1___cudaGetKernel(void** handle, void* host) {
  if (!find_entity(registry(), host)) return __cudaGetKernel(handle, host);
  *handle = host;
  return 0;
}

/* Returns an error. Where CUDA has no handle, as for a GPU that no target fits, it is asked for its reason. */
static int find_real_handle(void** handle) {
  Entity* entity = find_entity(registry(), *handle);
  if (!entity || (*handle = __atomic_load_n(&entity->kernel, __ATOMIC_ACQUIRE))) return 0;
  if (!is_ready(entity)) return refusal();
  if (__cudaGetKernel(handle, entity->host)) return ask_about((Word)entity->host) ?: refusal();
  __atomic_store_n(&entity->kernel, *handle, __ATOMIC_RELEASE);
  return 0;
}

CUDA int __cudaLaunchKernel(WORDS);
CUDA int __cudaLaunchKernel_ptsz(WORDS);
HOOK int kernelkiln1___cudaLaunchKernel(WORDS) { return find_real_handle(&a0) ?: __cudaLaunchKernel(SAME_WORDS); }
HOOK int kernelkiln1___cudaLaunchKernel_ptsz(WORDS) {
  return find_real_handle(&a0) ?: __cudaLaunchKernel_ptsz(SAME_WORDS);
}

/* The functions of CUDA 12 and 13 that take a kernel's address or its handle. */

HOOKED(cudaLaunchKernel, may_use(&a0))
HOOKED(cudaLaunchKernel_ptsz, may_use(&a0))
HOOKED(cudaLaunchKernelExC, may_use(&a1))
HOOKED(cudaLaunchKernelExC_ptsz, may_use(&a1))
HOOKED(cudaLaunchCooperativeKernel, may_use(&a0))
HOOKED(cudaLaunchCooperativeKernel_ptsz, may_use(&a0))
HOOKED(cudaFuncGetAttributes, may_use(&a1))
HOOKED(cudaFuncGetName, may_use(&a1))
HOOKED(cudaFuncGetParamCount, may_use(&a0))
HOOKED(cudaFuncGetParamInfo, may_use(&a0))
HOOKED(cudaFuncSetAttribute, may_use(&a0))
HOOKED(cudaKernelSetAttributeForDevice, may_use(&a0))
HOOKED(cudaOccupancyAvailableDynamicSMemPerBlock, may_use(&a1))
HOOKED(cudaOccupancyMaxActiveBlocksPerMultiprocessor, may_use(&a1))
HOOKED(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, may_use(&a1))
HOOKED(cudaOccupancyMaxActiveClusters, may_use(&a1))
HOOKED(cudaOccupancyMaxPotentialClusterSize, may_use(&a1))

/* The caller's structure is constant, so the kernel is replaced in a `copy`. */
static int may_use_kernel_node(Word* node, KernelNode* copy) {
  if (!*node) return 1;
  *node = memcpy(copy, *node, sizeof *copy);
  return may_use(&copy->function);
}

static int may_use_node(Word* node, Node* copy) {
  if (!*node || ((const Node*)*node)->type != KERNEL_NODE) return 1;
  *node = memcpy(copy, *node, sizeof *copy);
  return may_use(&copy->function);
}

static int may_use_launches(Word* launches, unsigned count, Launch copies[MOST_GPUS]) {
  if (!*launches || count > MOST_GPUS) return 1;
  *launches = memcpy(copies, *launches, count * sizeof *copies);
  for (unsigned at = 0; at < count; ++at) {
    if (!may_use(&copies[at].function)) return 0;
  }
  return 1;
}

HOOKED(cudaGraphAddKernelNode, may_use_kernel_node(&a4, &(KernelNode){0}))
HOOKED(cudaGraphKernelNodeSetParams, may_use_kernel_node(&a1, &(KernelNode){0}))
HOOKED(cudaGraphExecKernelNodeSetParams, may_use_kernel_node(&a2, &(KernelNode){0}))
HOOKED(cudaGraphAddNode, may_use_node(is_cuda_13() ? &a5 : &a4, &(Node){0}))
HOOKED(cudaGraphAddNode_v2, may_use_node(&a5, &(Node){0}))
HOOKED(cudaGraphNodeSetParams, may_use_node(&a1, &(Node){0}))
HOOKED(cudaGraphExecNodeSetParams, may_use_node(&a2, &(Node){0}))
HOOKED(cudaLaunchCooperativeKernelMultiDevice, may_use_launches(&a0, (uintptr_t)a1, (Launch[MOST_GPUS]){0}))

/* Calls that take no handle. For what was loaded as a library, they are answered `otherwise`. */

#define ANSWERED(name, address, otherwise)                           \
  CUDA int name(WORDS);                                              \
  HOOK int kernelkiln1_##name(WORDS) {                               \
    Entity* entity = find_entity(registry(), address);               \
    if (entity && !is_ready(entity)) return refusal();               \
    Word at __attribute__((unused));                                 \
    return entity && entity->library ? (otherwise) : name(SAME_WORDS); \
  }

static int give(Word* result, Word value) {
  *result = value;
  return 0;
}

static int call_driver(const char* name, Word first, Word second) {
  int (*function)(Word, Word) = NULL;
  return cudaGetDriverEntryPoint(name, &function, 0, NULL) ?: function && !function(first, second) ? 0 : refusal();
}

/* The question about the kernel makes a context current, which the driver needs. */
static int give_function(Word* result, const Entity* kernel) {
  return ask_about(kernel->kernel) ?: call_driver("cuKernelGetFunction", result, kernel->kernel);
}

/* Where so many bytes of a variable lie on the current GPU. Past its end, CUDA is given a value that it refuses. */
static int find_bytes(Word* at, const Entity* variable, Word count, Word offset) {
  size_t size;
  int error = cudaLibraryGetGlobal(at, &size, variable->library, variable->name);
  if (error) return error;
  if ((size_t)offset > size || (size_t)count > size - (size_t)offset) return cudaDeviceGetAttribute(NULL, 0, 0);
  return give(at, (char*)*at + (size_t)offset);
}

#define AT(count, offset) find_bytes(&at, entity, count, offset) ?:
ANSWERED(cudaGetKernel, a1, give(a0, entity->kernel))
ANSWERED(cudaGetFuncBySymbol, a1, give_function(a0, entity))
ANSWERED(cudaFuncSetCacheConfig, a0, give_function(&at, entity) ?: call_driver("cuFuncSetCacheConfig", at, a1))
ANSWERED(cudaFuncSetSharedMemConfig, a0, give_function(&at, entity) ?: call_driver("cuFuncSetSharedMemConfig", at, a1))
ANSWERED(cudaGetSymbolAddress, a1, find_bytes(a0, entity, 0, 0))
ANSWERED(cudaGetSymbolSize, a1, give(a0, (Word)entity->size))
ANSWERED(cudaMemcpyToSymbol, a0, AT(a2, a3) cudaMemcpy(at, a1, a2, a4))
ANSWERED(cudaMemcpyToSymbol_ptds, a0, AT(a2, a3) cudaMemcpy_ptds(at, a1, a2, a4))
ANSWERED(cudaMemcpyToSymbolAsync, a0, AT(a2, a3) cudaMemcpyAsync(at, a1, a2, a4, a5))
ANSWERED(cudaMemcpyToSymbolAsync_ptsz, a0, AT(a2, a3) cudaMemcpyAsync_ptsz(at, a1, a2, a4, a5))
ANSWERED(cudaMemcpyFromSymbol, a1, AT(a2, a3) cudaMemcpy(a0, at, a2, a4))
ANSWERED(cudaMemcpyFromSymbol_ptds, a1, AT(a2, a3) cudaMemcpy_ptds(a0, at, a2, a4))
ANSWERED(cudaMemcpyFromSymbolAsync, a1, AT(a2, a3) cudaMemcpyAsync(a0, at, a2, a4, a5))
ANSWERED(cudaMemcpyFromSymbolAsync_ptsz, a1, AT(a2, a3) cudaMemcpyAsync_ptsz(a0, at, a2, a4, a5))
ANSWERED(cudaGraphAddMemcpyNodeToSymbol, a4, AT(a6, a7) cudaGraphAddMemcpyNode1D(a0, a1, a2, a3, at, a5, a6, a8))
ANSWERED(cudaGraphAddMemcpyNodeFromSymbol, a5, AT(a6, a7) cudaGraphAddMemcpyNode1D(a0, a1, a2, a3, a4, at, a6, a8))
ANSWERED(cudaGraphMemcpyNodeSetParamsToSymbol, a1, AT(a3, a4) cudaGraphMemcpyNodeSetParams1D(a0, at, a2, a3, a5))
ANSWERED(cudaGraphMemcpyNodeSetParamsFromSymbol, a2, AT(a3, a4) cudaGraphMemcpyNodeSetParams1D(a0, a1, at, a3, a5))
ANSWERED(cudaGraphExecMemcpyNodeSetParamsToSymbol, a2, AT(a4, a5)
         cudaGraphExecMemcpyNodeSetParams1D(a0, a1, at, a3, a4, a6))
ANSWERED(cudaGraphExecMemcpyNodeSetParamsFromSymbol, a3, AT(a4, a5)
         cudaGraphExecMemcpyNodeSetParams1D(a0, a1, a2, at, a4, a6))

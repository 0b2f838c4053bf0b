/* The first use of a kernel or a variable: getting its code, and handing that to the CUDA runtime. */
#pragma once
#include "lazy_cuda.h"
#include "lazy_modules.h"
#include "lazy_registry.h"

/* A program may launch in a loop and check no error. A kernel that failed is not tried again for so long. */
enum { RETRY_SECONDS = 10 };

static Registry* registry(void) { return registry_for(__cudaRegisterFunction); }

/* One write to a file opened for appending, so that the lines of many processes never mix. */
static void log_use(const Entity* entity) {
  const char *path = variable("KERNELKILN_USAGE_LOG"), *kind = entity->is_variable ? "variable" : "kernel";
  if (!path) return;
  char* line;
  const char* file = name_of(entity->file->records);
  int size = asprintf(&line, "{\"format\":1,\"file\":\"%s\",\"%s\":\"%s\"}\n", file, kind, entity->name);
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
    if (cudaDeviceGetAttribute(&major, CAPABILITY_MAJOR, gpu)) return 0;
    if (cudaDeviceGetAttribute(&minor, CAPABILITY_MINOR, gpu)) return 0;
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

/* CUDA 12's static runtime tells no existing context of a fatbin that is registered late. From 12.8 it can load one as
   a library instead, and takes that library's kernels wherever it takes an address. */
static int needs_libraries(void) {
  Holder holder = {__cudaRegisterFunction};
  dl_iterate_phdr(note_if_holder, &holder);
  return !is_cuda_13() && cudaLibraryLoadData && !strstr(strrchr(holder.path, '/') ?: holder.path, "libcudart");
}

static int register_entity(Entity* entity, const Loaded* loaded) {
  void** handle = loaded->handle;
  entity->library = loaded->library;
  if (loaded->library) {
    return entity->is_variable || !cudaLibraryGetKernel(&entity->kernel, loaded->library, entity->name);
  }
  if (entity->is_variable) {
    __cudaRegisterVar(handle, entity->host, entity->name, entity->name, entity->is_external, entity->size,
                      entity->is_constant, entity->is_global);
  } else {
    __cudaRegisterFunction(handle, entity->host, entity->name, entity->name, -1, NULL, NULL, NULL, NULL, NULL);
  }
  return 1;
}

/* A whole file's fatbin serves all that is not registered yet. What is registered already uses no state. */
static void register_with(Entity* wanted, Fatbin* fatbin, int is_whole, int as_library) {
  File* file = wanted->file;
  Loaded* loaded = zeroed(sizeof *loaded);
  *loaded = (Loaded){file->loaded, file->empty.wrapper};
  loaded->wrapper.fatbin = fatbin;
  file->loaded = loaded;
  if (as_library && cudaLibraryLoadData(&loaded->library, fatbin, NULL, NULL, NULL, NULL, NULL, NULL)) return;
  if (!as_library) loaded->handle = __cudaRegisterFatBinary(&loaded->wrapper);
  for (Entity* each = file->entities; each; each = each->next_in_file) {
    int is_served = each == wanted || (is_whole && !each->is_registered && find_entity(registry(), each->host) == each);
    if (is_served) each->is_registered = register_entity(each, loaded);
  }
  if (!as_library) __cudaRegisterFatBinaryEnd(loaded->handle);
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
  int as_library = needs_libraries();
  pthread_mutex_lock(&file->lock);
  if (!entity->is_registered && !file->is_closed) {
    register_with(entity, joined(parts, search.count ?: 1), is_whole, as_library);
  }
  pthread_mutex_unlock(&file->lock);
  forget_modules(&search);
  return is_registered(entity);
}

/* It is never less than that pause, so a kernel that has not failed is tried at once. */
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

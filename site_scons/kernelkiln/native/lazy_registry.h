/* The kernels and variables of all the lazy files of a process, by their addresses on the host.

   Each library has its own copy of the runtime, and pointers pass between libraries. So the copies that use one CUDA
   runtime share a registry. They find it through an ELF note, since a library may export nothing. */
#pragma once
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "lazy_records.h"

/* A change to any of the structures below needs a new number. */
#define NOTE_TYPE 1
#define NOTE_NAME "kernelkiln"
#define TEXT_OF(number) #number
#define AS_TEXT(number) TEXT_OF(number)
enum { BUCKETS = 1 << 13 };

/* What nvcc hands to the CUDA runtime in order to register a fatbin. */
typedef struct { int magic, version; const void* fatbin; const Record* records; } Wrapper;

/* A fatbin that was registered under a `handle`, or was loaded as a `library`. */
typedef struct Loaded { struct Loaded* next; Wrapper wrapper; void **handle, *library; } Loaded;

typedef struct Entity {
  struct Entity *next_in_bucket, *next_in_file;
  struct File* file;
  const void* host;
  const char* name;
  /* What nvcc says of a variable. */
  int is_variable, is_external, is_constant, is_global;
  size_t size;
  /* It is held for the whole of a first use. */
  pthread_mutex_t first_use;
  int is_logged, is_registered, is_ready;
  time_t failed_at;
  /* The CUDA runtime's own handle of a kernel, and its library if it was not registered but loaded. */
  void *kernel, *library;
} Entity;

typedef struct File {
  const Record* records;
  /* Its fatbin with no kernel, which is registered at the start, as nvcc's would be. */
  Loaded empty;
  /* It guards the rest, and each entity's `is_registered`. */
  pthread_mutex_t lock;
  Entity* entities;
  Loaded* loaded;
  int is_closed;
} File;

typedef struct { const void* cuda_runtime; pthread_mutex_t lock; Entity* buckets[BUCKETS]; } Registry;

static Registry* own_registry __asm__("kernelkiln_registry") __attribute__((used));
__asm__(".pushsection .note.kernelkiln, \"a\", %note\n.balign 4\n"
        ".long 11, 4, " AS_TEXT(NOTE_TYPE) "\n.asciz \"" NOTE_NAME "\"\n.balign 4\n"
        ".long kernelkiln_registry - .\n.popsection\n");

static size_t aligned(size_t size, size_t alignment) { return (size + alignment - 1) / alignment * alignment; }

static Registry* registry_in(const char* notes, size_t size, size_t alignment, const void* cuda_runtime) {
  for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
    const ElfW(Nhdr)* note = (const ElfW(Nhdr)*)(notes + at);
    size_t value_at = aligned(at + sizeof *note + note->n_namesz, alignment);
    int is_ours = note->n_type == NOTE_TYPE && note->n_namesz == sizeof NOTE_NAME && note->n_descsz == sizeof(int32_t);
    if (is_ours && value_at + note->n_descsz <= size && !memcmp(note + 1, NOTE_NAME, sizeof NOTE_NAME)) {
      Registry* found = *(Registry* const*)(notes + value_at + *(const int32_t*)(notes + value_at));
      if (found && found->cuda_runtime == cuda_runtime) return found;
    }
    at = aligned(value_at + note->n_descsz, alignment);
  }
  return NULL;
}

static int adopt_registry(struct dl_phdr_info* object, size_t size, void* cuda_runtime) {
  for (const ElfW(Phdr)* segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; ++segment) {
    if (segment->p_type != PT_NOTE) continue;
    const char* notes = (const char*)(object->dlpi_addr + segment->p_vaddr);
    Registry* found = registry_in(notes, segment->p_memsz, segment->p_align == 8 ? 8 : 4, cuda_runtime);
    if (found) {
      __atomic_store_n(&own_registry, found, __ATOMIC_RELEASE);
      return 1;
    }
  }
  return 0;
}

static void* zeroed(size_t size) {
  void* memory = calloc(1, size);
  if (!memory) abort();
  return memory;
}

/* It runs under the loader's lock, so no two copies each make a registry. */
static int find_or_make_registry(struct dl_phdr_info* object, size_t size, void* cuda_runtime) {
  if (own_registry || dl_iterate_phdr(adopt_registry, cuda_runtime)) return 1;
  Registry* made = zeroed(sizeof *made);
  made->cuda_runtime = cuda_runtime;
  __atomic_store_n(&own_registry, made, __ATOMIC_RELEASE);
  return 1;
}

/* `cuda_runtime` is the address of one of its functions. */
static Registry* registry_for(void* cuda_runtime) {
  if (!__atomic_load_n(&own_registry, __ATOMIC_ACQUIRE)) dl_iterate_phdr(find_or_make_registry, cuda_runtime);
  return own_registry;
}

static Entity** bucket_of(Registry* registry, const void* host) {
  return &registry->buckets[((uintptr_t)host * 0x9e3779b97f4a7c15ull >> 32) % BUCKETS];
}

/* Several files may have one template's instance at one address. Any of them will do, so the first does. */
static Entity* find_entity(Registry* registry, const void* host) {
  pthread_mutex_lock(&registry->lock);
  Entity* entity = *bucket_of(registry, host);
  while (entity && entity->host != host) entity = entity->next_in_bucket;
  pthread_mutex_unlock(&registry->lock);
  return entity;
}

static void add_entity(Registry* registry, Entity* entity) {
  pthread_mutex_lock(&registry->lock);
  Entity** place = bucket_of(registry, entity->host);
  while (*place) place = &(*place)->next_in_bucket;
  *place = entity;
  pthread_mutex_unlock(&registry->lock);
}

static void remove_entity(Registry* registry, Entity* entity) {
  pthread_mutex_lock(&registry->lock);
  Entity** place = bucket_of(registry, entity->host);
  while (*place != entity) place = &(*place)->next_in_bucket;
  *place = entity->next_in_bucket;
  pthread_mutex_unlock(&registry->lock);
}

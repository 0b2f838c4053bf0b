/* The records of a lazy object, as sharing/lazy/records.py writes them. */
#pragma once
#include <stdint.h>
#include <string.h>

typedef enum {
  END, FILE_RECORD, CHUNK, CHUNK_OFFSETS, PASS_BY_GPU, NAME, PROGRAM, NVCC, MODULE, WANTED_KERNEL, WANTED_PASSES
} Kind;
enum { LAST_GPU_NUMBER = 255, NO_PASS = 255 };
/* In place of a kernel's name. */
#define WHOLE_FILE ""

/* Its data follows it, and then one to eight zeros. */
typedef struct {
  char magic[8];
  uint32_t kind, size;
  union {
    unsigned char key[16];
    struct { uint64_t name_hash; uint32_t pass, checksum; } module;
  };
} Record;

static const char* data_of(const Record* record) { return (const char*)(record + 1); }
static size_t bytes_of(const Record* record) { return sizeof *record + ((size_t)record->size / 8 + 1) * 8; }
static const Record* behind(const Record* record) { return (const Record*)((const char*)record + bytes_of(record)); }

/* The first of that kind from here on, or NULL. */
static const Record* record_of(const Record* record, Kind kind) {
  while (record->kind != kind && record->kind != END) record = behind(record);
  return record->kind == kind ? record : NULL;
}

/* 64-bit FNV-1a. */
static uint64_t hash_of_name(const char* name) {
  uint64_t hash = 14695981039346656037ull;
  while (*name) hash = (hash ^ (unsigned char)*name++) * 1099511628211ull;
  return hash;
}

/* zlib's CRC-32. */
static uint32_t checksum_of(uint32_t before, const void* data, size_t size) {
  uint32_t table[256], sum = ~before;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320u : 0);
  }
  for (size_t at = 0; at < size; ++at) sum = table[(sum ^ ((const unsigned char*)data)[at]) & 255] ^ sum >> 8;
  return ~sum;
}

/* Whether a module is undamaged, and belongs to the file whose first record that is. */
static int is_module_of(const Record* module, const Record* file) {
  uint32_t start = checksum_of(0, file->key, sizeof file->key);
  return module->kind == MODULE && module->module.checksum == checksum_of(start, data_of(module), module->size);
}

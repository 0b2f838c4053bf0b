/* Preloaded into compilers. cicc's front end ends by writing the host's stub, which the build waits for. Without this,
 * the stub's last lines stay in a buffer until the optimiser has ended too. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fnmatch.h>
#include <stdio.h>

static FILE* open_stream(const char* real_name, const char* path, const char* mode) {
  FILE* stream = ((FILE * (*)(const char*, const char*)) dlsym(RTLD_NEXT, real_name))(path, mode);
  if (stream && mode[0] == 'w' && !fnmatch("*.stub.c", path, 0)) setvbuf(stream, NULL, _IOLBF, 0);
  return stream;
}

FILE* fopen(const char* path, const char* mode) { return open_stream("fopen", path, mode); }
FILE* fopen64(const char* path, const char* mode) { return open_stream("fopen64", path, mode); }

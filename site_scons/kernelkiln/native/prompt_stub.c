/* Preloaded into compilers. cicc's front end ends by writing the host's stub, which the build waits for. Without this,
 * the stub's last lines stay in a buffer until the optimiser has ended too.
 *
 * Where only the stub is wanted, its name ends in .last.stub.c, and the program ends with that file's last line. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define LAST_LINE "#pragma GCC diagnostic pop"

static ssize_t write_until_last_line(void* stub, const char* bytes, size_t size) {
  if (fwrite(bytes, 1, size, stub) != size || fflush(stub)) return 0;
  if (memmem(bytes, size, LAST_LINE, strlen(LAST_LINE))) _exit(0);
  return size;
}

static FILE* open_stream(const char* real_name, const char* path, const char* mode) {
  FILE* stream = ((FILE * (*)(const char*, const char*)) dlsym(RTLD_NEXT, real_name))(path, mode);
  if (!stream || mode[0] != 'w' || fnmatch("*.stub.c", path, 0)) return stream;
  if (!fnmatch("*.last.stub.c", path, 0)) {
    stream = fopencookie(stream, "w", (cookie_io_functions_t){.write = write_until_last_line});
  }
  if (stream) setvbuf(stream, NULL, _IOLBF, 0);
  return stream;
}

FILE* fopen(const char* path, const char* mode) { return open_stream("fopen", path, mode); }
FILE* fopen64(const char* path, const char* mode) { return open_stream("fopen64", path, mode); }

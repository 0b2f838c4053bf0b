/* The shapes of the generated tables. KILN(name) and KILN_STATUS(name) give the library's own names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
/* A library of one letter has a status of such a name. */
#undef R_OK
#undef W_OK
#undef X_OK
#undef F_OK

#define KILN_EXPORT __attribute__((visibility("default")))

typedef void (*kiln_launcher)(void);

typedef struct kiln_extra {
  void* handle;
  struct kiln_extra* next;
} kiln_extra;

/* `handle` is the architecture's own shared object. `extras` hold what was compiled on demand. */
typedef struct {
  const char* name;
  int number;
  char suffix;
  int cubin, ptx;
  void* handle;
  kiln_extra* extras;
} kiln_arch;

/* The first `in_product` values span the product. The rest belong to single points. */
typedef struct {
  const char* name;
  int count, in_product;
  const char* const* labels;
  const char* const* words;
} kiln_axis;

/* A family on one architecture. `excluded` is null, or has for each point 0 or the number of a reason. */
typedef struct {
  int arch;
  const unsigned short* excluded;
} kiln_use;

typedef union {
  void* pointer;
  int64_t integer;
  double real;
} kiln_value;

enum { KILN_POINTER, KILN_INTEGER, KILN_REAL, KILN_STREAM };

/* A pointer's DLPack type, where -1 and 0 take any code and any width. An integer's range. */
typedef struct {
  const char *name, *type;
  int kind, code, bits;
  int64_t low, high;
} kiln_param;

/* `uses` has the most specific architecture first. `call` is null if Python cannot pass the parameters. */
typedef struct {
  const char *name, *advice;
  int axis_count, product, singles, use_count, param_count, least_driver;
  const kiln_axis* axes;
  const int* single_values;
  const kiln_use* uses;
  const kiln_param* params;
  int (*call)(kiln_launcher, const kiln_value*);
  unsigned char* logged;
} kiln_family;

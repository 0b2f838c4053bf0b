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
#include <strings.h>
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

/* `fits` has a digit for each compute capability, which says how the code runs there: see `kiln_fit`.
   `handle` is the architecture's own shared object. `extras` hold what was compiled on demand. */
typedef struct {
  const char* name;
  const char* fits;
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

/* A length or a stride is `x * times / over + plus`, where x is a parameter, an axis's number, or 0 if both are -1. */
typedef struct {
  int param, axis;
  int64_t times, over, plus;
} kiln_extent;

/* A tensor of an operator. It is contiguous if it has no `strides`. */
typedef struct {
  int param, rank, optional, type_axis, code, bits;
  const char* shown;
  const kiln_extent *shape, *strides;
} kiln_operand;

/* What an axis's value stands for, as a length and as a DLPack type. */
typedef struct {
  int64_t number;
  int code, bits;
} kiln_meaning;

/* A tuned shape: the winner's value on each axis, and each parameter's size. */
typedef struct {
  const char* gpu;
  int capability;
  const int* values;
  const int64_t* sizes;
} kiln_row;

enum { KILN_GIVEN = 'g', KILN_INFERRED = 'i', KILN_STRIDE = 's', KILN_TUNED = 't' };

typedef struct {
  const kiln_family* family;
  int operand_count, row_count;
  const char *param_roles, *axis_roles;
  const int* defaults;
  const kiln_meaning* const* meanings;
  const kiln_operand* operands;
  const kiln_row* rows;
} kiln_operator;

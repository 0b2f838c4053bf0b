/* Launchers as tvm-ffi functions. Each returns the launcher's status, or KILN_MISS plus a device that has no launcher. */
#define KILN_MISS (INT64_C(1) << 32)

static struct {
  int (*create)(void*, kiln_ffi_call, void (*)(void*), void**);
  void (*raise)(const char*, const char*);
  void* (*stream)(int32_t, int32_t);
} kiln_ffi;

typedef struct {
  const kiln_family* family;
  kiln_launcher launchers[KILN_MAX_DEVICES];
  char instance[KILN_MAX_NAME];
} kiln_bound;

#define KILN_RAISE(kind, ...) (kiln_error[0] = 0, kiln_say(__VA_ARGS__), kiln_ffi.raise(kind, kiln_error), -1)

static int kiln_is_contiguous(const kiln_tensor* tensor) {
  int64_t expected = 1;
  int dense = 1;
  for (int i = tensor->ndim - 1; tensor->strides && i >= 0; --i) {
    if (tensor->shape[i] == 0) return 1;
    dense &= tensor->shape[i] == 1 || tensor->strides[i] == expected;
    expected *= tensor->shape[i];
  }
  return dense;
}

static const kiln_tensor* kiln_tensor_in(const kiln_any* given) {
  if (given->type != KILN_FFI_TENSOR && given->type != KILN_FFI_TENSOR_POINTER) return NULL;
  return (const kiln_tensor*)((char*)given->value.pointer + (given->type == KILN_FFI_TENSOR ? KILN_FFI_OBJECT_HEADER_BYTES : 0));
}

static int kiln_has_type(const kiln_tensor* tensor, int code, int bits) {
  return (code < 0 || code == tensor->code) && (!bits || bits == tensor->bits * tensor->lanes);
}

static const char* kiln_kind_name(int code) {
  static const char* const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  return code < 0 ? "any" : code < 7 ? kinds[code] : "another float";
}

/* The tensor's address, and its device, which must be that of the tensors before it. */
static int kiln_take_place(const char* callee, const char* name, const kiln_tensor* tensor, kiln_value* value, int* device) {
  if (tensor->device_type != KILN_DL_CUDA && tensor->device_type != KILN_DL_CUDA_MANAGED) {
    return KILN_RAISE("ValueError", "%s: %s is not on a CUDA device; move it there", callee, name);
  }
  if (*device >= 0 && *device != tensor->device_id) {
    return KILN_RAISE("ValueError", "%s: %s is on GPU %d, and the tensors before it on GPU %d", callee, name,
                      tensor->device_id, *device);
  }
  int is_empty = 0;
  for (int i = 0; i < tensor->ndim; ++i) is_empty |= !tensor->shape[i];
  if (!tensor->data && !is_empty) {
    return KILN_RAISE("ValueError", "%s: %s has no memory of its own, as inside a transform; pass a plain tensor", callee, name);
  }
  *device = tensor->device_id;
  value->pointer = tensor->data + tensor->byte_offset;
  return 0;
}

static int kiln_take_tensor(const char* instance, const kiln_param* param, const kiln_any* given, kiln_value* value,
                            int* device) {
  if (given->type == KILN_FFI_NONE || given->type == KILN_FFI_OPAQUE) {
    value->pointer = given->type == KILN_FFI_NONE ? NULL : given->value.pointer;
    return 0;
  }
  const kiln_tensor* tensor = kiln_tensor_in(given);
  if (!tensor) return KILN_RAISE("TypeError", "%s: %s must be a tensor or None", instance, param->name);
  if (kiln_take_place(instance, param->name, tensor, value, device)) return -1;
  if (!kiln_has_type(tensor, param->code, param->bits)) {
    return KILN_RAISE("TypeError", "%s: %s must have elements of type %s, not %s%d", instance, param->name, param->type,
                      kiln_kind_name(tensor->code), tensor->bits);
  }
  if (!kiln_is_contiguous(tensor)) {
    return KILN_RAISE("ValueError", "%s: %s is not contiguous; pass a contiguous copy", instance, param->name);
  }
  return 0;
}

static int kiln_take_number(const char* instance, const kiln_param* param, const kiln_any* given, kiln_value* value) {
  /* tvm-ffi's integers are signed, so the upper half of 64 bits comes as a pointer. */
  if (given->type == KILN_FFI_OPAQUE && param->low == 0 && param->high == INT64_MAX) return *value = given->value, 0;
  int whole = given->type == KILN_FFI_INT || given->type == KILN_FFI_BOOL;
  if (!whole && (param->kind != KILN_REAL || given->type != KILN_FFI_FLOAT)) {
    return KILN_RAISE("TypeError", "%s: %s must be %s", instance, param->name,
                      param->kind == KILN_REAL ? "a number" : "an integer");
  }
  *value = given->value;
  if (param->kind == KILN_REAL) {
    if (whole) value->real = (double)given->value.integer;
  } else if (value->integer < param->low || value->integer > param->high) {
    return KILN_RAISE("ValueError", "%s: %s = %lld does not fit into %s", instance, param->name,
                      (long long)value->integer, param->type);
  }
  return 0;
}

/* The launcher's CUDA runtime works in the thread's context, so that must be on the tensors' device. */
static int kiln_enter_device(int device) {
  static void* contexts[KILN_MAX_DEVICES];
  void* context = __atomic_load_n(&contexts[device], __ATOMIC_ACQUIRE);
  if (!context && kiln_driver.retain(&context, device)) return -1;
  __atomic_store_n(&contexts[device], context, __ATOMIC_RELEASE);
  return kiln_driver.push(context);
}

static int kiln_prepare_launch(const kiln_family* family, kiln_value* values, int device, int current) {
  for (int i = 0; i < family->param_count; ++i) {
    if (family->params[i].kind == KILN_STREAM) values[i].pointer = kiln_ffi.stream(KILN_DL_CUDA, device);
  }
  if (device == current || !kiln_enter_device(device)) return 0;
  return KILN_RAISE("RuntimeError", "%s: cannot make GPU %d current", family->name, device);
}

static void kiln_leave_device(int device, int current) {
  void* left;
  if (device != current) kiln_driver.pop(&left);
}

/* Waits for a device that a launch has used. The result is the driver's status. */
KILN_EXPORT int kernelkiln_wait(int device) {
  int status = kiln_enter_device(device);
  if (status) return status;
  status = kiln_driver.wait();
  kiln_leave_device(device, -1);
  return status;
}

static int kiln_launch(void* self, const kiln_any* given, int32_t count, kiln_any* result) {
  kiln_bound* bound = self;
  const kiln_family* family = bound->family;
  kiln_value values[KILN_MAX_PARAMS];
  int device = -1, expected = 0, current = kiln_current_device();
  for (int i = 0; i < family->param_count; ++i) expected += family->params[i].kind != KILN_STREAM;
  if (count != expected) return KILN_RAISE("TypeError", "%s takes %d arguments, not %d", bound->instance, expected, count);
  for (int i = 0; i < family->param_count; ++i) {
    const kiln_param* param = &family->params[i];
    if (param->kind == KILN_STREAM) continue;
    if (param->kind == KILN_POINTER ? kiln_take_tensor(bound->instance, param, given++, &values[i], &device)
                                    : kiln_take_number(bound->instance, param, given++, &values[i])) {
      return -1;
    }
  }
  if (device < 0) device = current < 0 ? 0 : current;

  *result = (kiln_any){KILN_FFI_INT, 0, {.integer = KILN_MISS + device}};
  if (device >= kiln_driver.count) return 0;
  KILN(kernel) kernel = {__atomic_load_n(&bound->launchers[device], __ATOMIC_ACQUIRE), NULL};
  if (!kernel.launcher) {
    if (KILN(find)(bound->instance, device, &kernel)) return 0;
    __atomic_store_n(&bound->launchers[device], kernel.launcher, __ATOMIC_RELEASE);
  }
  if (kiln_prepare_launch(family, values, device, current)) return -1;
  result->value.integer = family->call(kernel.launcher, values);
  kiln_leave_device(device, current);
  return 0;
}

static void kiln_load_ffi(void) {
  void* ffi = dlopen("libtvm_ffi.so", RTLD_NOW | RTLD_NOLOAD);
  kiln_ffi.create = dlsym(ffi ? ffi : RTLD_DEFAULT, "TVMFFIFunctionCreate");
  kiln_ffi.raise = dlsym(ffi ? ffi : RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr");
  kiln_ffi.stream = dlsym(ffi ? ffi : RTLD_DEFAULT, "TVMFFIEnvGetStream");
}

static void kiln_need_ffi(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, kiln_load_ffi);
}

/* From an instance's name, given as a pointer to its characters, to a function that launches it. */
KILN_EXPORT int KILN_BIND(void* unused, const kiln_any* given, int32_t count, kiln_any* result) {
  kiln_need_ffi();
  (void)unused;
  int point;
  const char* instance = count == 1 && given->type == KILN_FFI_OPAQUE ? given->value.pointer : "";
  const kiln_family* family = kiln_family_of(instance, &point);
  if (!family || !family->call) return KILN_RAISE("TypeError", "'%.300s' cannot be called from Python", instance);
  kiln_bound* bound = calloc(1, sizeof *bound);
  if (!bound) return KILN_RAISE("MemoryError", "out of memory");
  bound->family = family;
  strcpy(bound->instance, instance);
  *result = (kiln_any){KILN_FFI_FUNCTION, 0, {NULL}};
  return kiln_ffi.create(bound, kiln_launch, free, &result->value.pointer);
}

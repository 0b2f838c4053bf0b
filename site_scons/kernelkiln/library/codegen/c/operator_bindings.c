/* Operators as tvm-ffi functions: the sizes, strides and axes that follow from the tensors. */
typedef struct {
  const kiln_operator* op;
  kiln_value arguments[KILN_MAX_PARAMS];
  int values[KILN_MAX_AXES];
  /* The tensor that settled each parameter and axis, or null. */
  const char *param_origins[KILN_MAX_PARAMS], *axis_origins[KILN_MAX_AXES];
} kiln_inference;

static void kiln_say_labels(const kiln_axis* axis) {
  kiln_say("%s is one of", axis->name);
  for (int value = 0; value < axis->count; ++value) kiln_say("%s %s", value ? "," : "", axis->labels[value]);
}

/* Each of these returns whether it fits. If not, it says why. */
static int kiln_settle_axis(kiln_inference* known, int axis, int value, const char* tensor) {
  const kiln_axis* described = &known->op->family->axes[axis];
  if (known->axis_origins[axis] && value != known->values[axis]) {
    return kiln_say("%s has %s = %s", known->axis_origins[axis], described->name, described->labels[known->values[axis]]), 0;
  }
  if (value == described->count) return kiln_say_labels(described), 0;
  known->values[axis] = value;
  if (!known->axis_origins[axis]) known->axis_origins[axis] = tensor;
  return 1;
}

static int kiln_settle_extent(kiln_inference* known, const kiln_extent* extent, int64_t actual, const char* tensor) {
  const kiln_family* family = known->op->family;
  if (extent->param < 0 && extent->axis < 0) {
    return actual == extent->plus || (kiln_say("%lld must be %lld", (long long)actual, (long long)extent->plus), 0);
  }
  int64_t scaled = (actual - extent->plus) * extent->over, number = scaled / extent->times;
  if (scaled < 0 || scaled % extent->times) return kiln_say("no whole size gives %lld", (long long)actual), 0;
  if (extent->axis >= 0) {
    int value = 0;
    while (value < family->axes[extent->axis].count && known->op->meanings[extent->axis][value].number != number) ++value;
    return kiln_settle_axis(known, extent->axis, value, tensor);
  }
  const kiln_param* param = &family->params[extent->param];
  const char** origin = &known->param_origins[extent->param];
  int64_t* settled = &known->arguments[extent->param].integer;
  if (*origin && *settled != number) return kiln_say("%s has %s = %lld", *origin, param->name, (long long)*settled), 0;
  if (number > param->high) return kiln_say("%s = %lld does not fit into %s", param->name, (long long)number, param->type), 0;
  *settled = number;
  if (!*origin) *origin = tensor;
  return 1;
}

static int kiln_settle_strides(kiln_inference* known, const kiln_operand* operand, const kiln_tensor* tensor, const char* name) {
  int64_t dense = 1;
  for (int i = operand->rank - 1; i >= 0; dense *= tensor->shape[i--]) {
    const kiln_extent* extent = &operand->strides[i];
    int64_t stride = tensor->strides && tensor->shape[i] > 1 ? tensor->strides[i] : dense;
    if (tensor->shape[i] > 1) {
      if (!kiln_settle_extent(known, extent, stride, name)) return 0;
    } else if (extent->param >= 0 && !known->param_origins[extent->param]) {
      /* Any stride serves a length of 1, so it settles nothing. */
      known->arguments[extent->param].integer = stride;
    }
  }
  return 1;
}

static int kiln_settle_type(kiln_inference* known, const kiln_operand* operand, const kiln_tensor* tensor, const char* name) {
  int axis = operand->type_axis, value = 0;
  if (axis < 0) {
    return kiln_has_type(tensor, operand->code, operand->bits) ||
           (kiln_say("the manifest has %s%d", kiln_kind_name(operand->code), operand->bits), 0);
  }
  const kiln_meaning* meanings = known->op->meanings[axis];
  while (value < known->op->family->axes[axis].count && !kiln_has_type(tensor, meanings[value].code, meanings[value].bits)) ++value;
  return kiln_settle_axis(known, axis, value, name);
}

static int kiln_take_operand(kiln_inference* known, const kiln_operand* operand, const kiln_any* given, int* device) {
  const char *family = known->op->family->name, *name = known->op->family->params[operand->param].name;
  if (given->type == KILN_FFI_NONE && operand->optional) return 0;
  const kiln_tensor* tensor = kiln_tensor_in(given);
  if (!tensor) return KILN_RAISE("TypeError", "%s: %s must be a tensor", family, name);
  if (kiln_take_place(family, name, tensor, &known->arguments[operand->param], device)) return -1;
  kiln_error[0] = 0;
  int fits = tensor->ndim == operand->rank || (kiln_say("the number of dimensions differs"), 0);
  for (int i = 0; fits && i < operand->rank; ++i) fits = kiln_settle_extent(known, &operand->shape[i], tensor->shape[i], name);
  int has_type = fits && kiln_settle_type(known, operand, tensor, name);
  int has_strides = has_type && (operand->strides ? kiln_settle_strides(known, operand, tensor, name) : kiln_is_contiguous(tensor));
  if (has_strides) return 0;

  char why[sizeof kiln_error];
  strcpy(why, kiln_error);
  if (has_type) return KILN_RAISE("ValueError", "%s: %s %s%s; pass a contiguous copy", family, name,
                                  operand->strides ? "has strides that the kernel cannot take: " : "is not contiguous", why);
  if (fits) return KILN_RAISE("TypeError", "%s: %s has elements of type %s%d, but %s", family, name,
                              kiln_kind_name(tensor->code), tensor->bits, why);
  (void)KILN_FAIL(UNKNOWN, "%s: %s must have the shape %s, and has [", family, name, operand->shown);
  for (int i = 0; i < tensor->ndim; ++i) kiln_say("%s%lld", i ? ", " : "", (long long)tensor->shape[i]);
  kiln_say("]: %s", why);
  return kiln_ffi.raise("ValueError", kiln_error), -1;
}

/* It is given the tensors and numbers in the launcher's order, and then the position of each given axis's value. */
static int kiln_launch_operator(void* self, const kiln_any* given, int32_t count, kiln_any* result) {
  kiln_inference known = {.op = self};
  const kiln_operator* op = self;
  const kiln_family* family = op->family;
  const kiln_operand* operand = op->operands;
  int device = -1, expected = 0, current = kiln_current_device();
  for (int i = 0; i < family->param_count; ++i) expected += op->param_roles[i] == KILN_GIVEN;
  for (int i = 0; i < family->axis_count; ++i) expected += op->axis_roles[i] == KILN_GIVEN, known.values[i] = op->defaults[i];
  if (count != expected) return KILN_RAISE("TypeError", "%s takes %d arguments, not %d", family->name, expected, count);
  for (int i = 0; i < family->param_count; ++i) {
    if (op->param_roles[i] != KILN_GIVEN) continue;
    if (family->params[i].kind == KILN_POINTER ? kiln_take_operand(&known, operand++, given++, &device)
                                               : kiln_take_number(family->name, &family->params[i], given++, &known.arguments[i])) {
      return -1;
    }
  }
  for (int i = 0; i < family->axis_count; ++i) {
    if (op->axis_roles[i] == KILN_GIVEN) known.values[i] = (int)given++->value.integer;
  }
  if (kiln_usable_device(family->name, &device)) {
    kiln_calls.family = family, kiln_calls.point = 0;
    return *result = (kiln_any){KILN_FFI_INT, 0, {.integer = KILN_MISS + device}}, 0;
  }
  if (kiln_prepare_launch(family, known.arguments, device, current)) return -1;
  int status = kiln_operate(op, known.values, known.arguments, device);
  kiln_leave_device(device, current);
  if (status == KILN_STATUS(UNKNOWN)) return kiln_ffi.raise("ValueError", kiln_error), -1;
  int64_t answer = !status ? 0 : status == KILN_STATUS(REFUSED) ? kiln_calls.refusal : KILN_MISS + device;
  return *result = (kiln_any){KILN_FFI_INT, 0, {.integer = answer}}, 0;
}

/* From a family's name, given as a pointer to its characters, to its operator. */
KILN_EXPORT int KILN_BIND_OPERATOR(void* unused, const kiln_any* given, int32_t count, kiln_any* result) {
  kiln_need_ffi();
  (void)unused;
  const char* name = count == 1 && given->type == KILN_FFI_OPAQUE ? given->value.pointer : "";
  const kiln_operator* op = kiln_operators;
  while (op->family && strcmp(op->family->name, name)) ++op;
  if (!op->family) return KILN_RAISE("TypeError", "'%.300s' is no operator", name);
  *result = (kiln_any){KILN_FFI_FUNCTION, 0, {NULL}};
  return kiln_ffi.create((void*)op, kiln_launch_operator, NULL, &result->value.pointer);
}

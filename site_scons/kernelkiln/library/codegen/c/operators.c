/* Choosing an operator's instance for a shape, and launching it. */
#define KILN_REMEMBERED 128

/* A call's axes and sizes. The tuned axes and the other parameters are 0. */
typedef struct {
  const kiln_operator* op;
  int64_t device, values[KILN_MAX_AXES], sizes[KILN_MAX_PARAMS];
} kiln_shape;

typedef struct {
  kiln_shape shape;
  kiln_launcher launcher;
  int point;
} kiln_choice;

static __thread struct {
  kiln_choice remembered[KILN_REMEMBERED];
  const kiln_family* family;
  int point, refusal;
  char name[KILN_MAX_NAME];
} kiln_calls;

static void kiln_values_of(const kiln_family* family, int point, int* values) {
  for (int i = family->axis_count - 1, rest = point; i >= 0; --i) {
    if (point >= family->product) {
      values[i] = family->single_values[(point - family->product) * family->axis_count + i];
    } else {
      values[i] = rest % family->axes[i].in_product;
      rest /= family->axes[i].in_product;
    }
  }
}

static const char* kiln_name_of(const kiln_family* family, int point, char* name) {
  int values[KILN_MAX_AXES];
  kiln_values_of(family, point, values);
  strcpy(name, family->name);
  for (int i = 0; i < family->axis_count; ++i) strcat(strcat(name, "_"), family->axes[i].words[values[i]]);
  return name;
}

KILN_EXPORT const char* KILN(last_instance)(void) {
  return kiln_calls.family ? kiln_name_of(kiln_calls.family, kiln_calls.point, kiln_calls.name) : "";
}

static int kiln_serves(const kiln_shape* shape, const int* values) {
  for (int i = 0; i < shape->op->family->axis_count; ++i) {
    if (shape->op->axis_roles[i] != KILN_TUNED && values[i] != shape->values[i]) return 0;
  }
  return 1;
}

/* The product of the ratios of the sizes: twice as long is as far as half as long. */
static double kiln_distance(const kiln_shape* shape, const kiln_row* row) {
  double distance = 1;
  for (int i = 0; i < shape->op->family->param_count; ++i) {
    double ours = shape->sizes[i] > 1 ? (double)shape->sizes[i] : 1, theirs = row->sizes[i] > 1 ? (double)row->sizes[i] : 1;
    if (shape->op->param_roles[i] == KILN_INFERRED) distance *= ours > theirs ? ours / theirs : theirs / ours;
  }
  return distance;
}

/* The winner of the nearest tuned shape that is not yet tried. The GPU's own table goes before those of its kin. */
static int kiln_nearest(const kiln_shape* shape, const kiln_gpu* gpu, const unsigned char* tried) {
  int best = -1, best_is_own = 0;
  double best_distance = 0;
  for (int i = 0; i < shape->op->row_count; ++i) {
    const kiln_row* row = &shape->op->rows[i];
    if (row->capability != gpu->number || !kiln_serves(shape, row->values)) continue;
    int point = kiln_point(shape->op->family, row->values), is_own = !strcmp(row->gpu, gpu->name);
    double distance = kiln_distance(shape, row);
    if (!tried[point] && (best < 0 || is_own > best_is_own || (is_own == best_is_own && distance < best_distance))) {
      best = point, best_is_own = is_own, best_distance = distance;
    }
  }
  return best;
}

/* After the tables comes the default, and then every other instance, from `*next` on. -1 when none is left. */
static int kiln_next_point(const kiln_shape* shape, const kiln_gpu* gpu, const unsigned char* tried, int* next) {
  const kiln_operator* op = shape->op;
  int values[KILN_MAX_AXES], point = kiln_nearest(shape, gpu, tried);
  if (point >= 0) return point;
  for (int i = 0; i < op->family->axis_count; ++i) {
    values[i] = op->axis_roles[i] == KILN_TUNED ? op->defaults[i] : (int)shape->values[i];
  }
  if ((point = kiln_point(op->family, values)) >= 0 && !tried[point]) return point;
  for (; *next < op->family->product + op->family->singles; ++*next) {
    kiln_values_of(op->family, *next, values);
    if (!tried[*next] && kiln_serves(shape, values)) return *next;
  }
  return -1;
}

static void kiln_say_shape(const kiln_shape* shape, const kiln_value* arguments) {
  const kiln_family* family = shape->op->family;
  for (int i = 0; i < family->axis_count; ++i) {
    if (shape->op->axis_roles[i] != KILN_TUNED) kiln_say(" %s=%s", family->axes[i].name, family->axes[i].words[shape->values[i]]);
  }
  for (int i = 0; i < family->param_count; ++i) {
    const kiln_param* param = &family->params[i];
    if (param->kind == KILN_REAL) kiln_say(" %s=%.9g", param->name, arguments[i].real);
    if (param->kind == KILN_INTEGER && shape->op->param_roles[i] != KILN_STRIDE) {
      kiln_say(" %s=%lld", param->name, (long long)arguments[i].integer);
    }
  }
}

static void kiln_log_shape(const kiln_shape* shape, const kiln_value* arguments, const char* instance) {
  const char* wanted = getenv("KERNELKILN_USAGE_SHAPES");
  if (!wanted || !*wanted || (!strchr("1tTyY", *wanted) && strcasecmp(wanted, "on"))) return;
  kiln_error[0] = 0;
  kiln_say(KILN_USAGE_RECORD ",\"family\":\"%s\",\"shape\":\"", instance, shape->op->family->name);
  kiln_say_shape(shape, arguments);
  kiln_say("\"}\n");
  kiln_append_to_log(kiln_error);
  kiln_error[0] = 0;
}

/* Of the reasons why no instance ran, a refusal says most, and then one that compiling puts right. */
static int kiln_weight(int status) {
  return status == KILN_STATUS(REFUSED) ? 3 : status == KILN_STATUS(NOT_BUILT) ? 2 : status != KILN_STATUS(UNKNOWN);
}

static int kiln_search(const kiln_shape* shape, const kiln_value* arguments, kiln_choice* choice) {
  const kiln_family* family = shape->op->family;
  const kiln_gpu* gpu = &kiln_driver.gpus[shape->device];
  unsigned char* tried = calloc((size_t)family->product + (size_t)family->singles, 1);
  if (!tried) return KILN_FAIL(LOAD_FAILED, "out of memory");
  char instance[KILN_MAX_NAME], reason[sizeof kiln_error] = "no instance is declared";
  int status = KILN_STATUS(UNKNOWN), next = 0, point;
  while (status && (point = kiln_next_point(shape, gpu, tried, &next)) >= 0) {
    KILN(kernel) kernel;
    tried[point] = 1;
    pthread_mutex_lock(&kiln_lock);
    int answer = kiln_choose(family, point, kiln_name_of(family, point, instance), gpu, &kernel);
    pthread_mutex_unlock(&kiln_lock);
    int refusal = answer ? 0 : family->call(kernel.launcher, arguments);
    if (refusal) answer = KILN_STATUS(REFUSED);
    if (refusal && refusal != KILN_STATUS(THREW)) (void)KILN_FAIL(REFUSED, "%s returned status %d", instance, refusal);
    if (!answer) {
      *choice = (kiln_choice){*shape, kernel.launcher, point};
      kiln_log_use(family, point, instance);
      kiln_log_shape(shape, arguments, instance);
    }
    if (!answer || kiln_weight(answer) > kiln_weight(status)) {
      status = answer;
      kiln_calls.family = family, kiln_calls.point = point, kiln_calls.refusal = refusal;
      if (answer) strcpy(reason, kiln_error);
    }
  }
  free(tried);
  if (!status) return status;
  (void)KILN_FAIL(REFUSED, "no instance of %s serves", family->name);
  kiln_say_shape(shape, arguments);
  kiln_say(": %s", reason);
  return status;
}

/* `values` has a value for each axis that is not tuned. The device's context must be current. */
static int kiln_operate(const kiln_operator* op, const int* values, const kiln_value* arguments, int device) {
  kiln_shape shape = {op, device, {0}, {0}};
  uint64_t hash = (uintptr_t)op + (uint64_t)device;
  for (int i = 0; i < op->family->axis_count; ++i) {
    if (op->axis_roles[i] != KILN_TUNED) hash = (hash + (uint64_t)(shape.values[i] = values[i])) * 0x9E3779B97F4A7C15u;
  }
  for (int i = 0; i < op->family->param_count; ++i) {
    if (op->param_roles[i] != KILN_INFERRED) continue;
    hash = (hash + (uint64_t)(shape.sizes[i] = arguments[i].integer)) * 0x9E3779B97F4A7C15u;
  }
  kiln_choice* choice = &kiln_calls.remembered[(hash >> 48) % KILN_REMEMBERED];
  if (memcmp(&choice->shape, &shape, sizeof shape) || op->family->call(choice->launcher, arguments)) {
    return kiln_search(&shape, arguments, choice);
  }
  kiln_calls.family = op->family, kiln_calls.point = choice->point;
  return KILN_STATUS(OK);
}

__attribute__((unused)) static int kiln_operate_by_labels(const kiln_operator* op, const char* const* labels,
                                                          const kiln_value* arguments) {
  int values[KILN_MAX_AXES] = {0}, device = -1, status = kiln_usable_device(op->family->name, &device);
  for (int i = 0; i < op->family->axis_count && !status; ++i) {
    if (op->axis_roles[i] != KILN_TUNED) status = kiln_value_of(op->family, i, *labels++, &values[i]);
  }
  return status ? status : kiln_operate(op, values, arguments, device);
}

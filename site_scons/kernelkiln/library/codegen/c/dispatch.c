/* Finding the best launcher of an instance for a device. */
static pthread_mutex_t kiln_lock = PTHREAD_MUTEX_INITIALIZER;
static __thread char kiln_error[2048];
/* Where this library's file lies, and the folder that it was loaded from. In a cache whose files are links to
   nameless blobs, only the second has its siblings. */
static char kiln_folders[2][PATH_MAX];

__attribute__((constructor)) static void kiln_find_folders(void) {
  Dl_info self;
  char named[PATH_MAX];
  if (!dladdr((void*)kiln_find_folders, &self)) return;
  if (realpath(self.dli_fname, kiln_folders[0])) *strrchr(kiln_folders[0], '/') = 0;
  snprintf(named, sizeof named, "%s", self.dli_fname);
  char* name = strrchr(named, '/');
  if (name) name[1] = 0;
  if (!realpath(name ? named : ".", kiln_folders[1])) strcpy(kiln_folders[1], kiln_folders[0]);
}

__attribute__((format(printf, 1, 2))) static void kiln_say(const char* format, ...) {
  size_t used = strlen(kiln_error);
  va_list values;
  va_start(values, format);
  vsnprintf(kiln_error + used, sizeof kiln_error - used, format, values);
  va_end(values);
}

#define KILN_FAIL(status, ...) (kiln_error[0] = 0, kiln_say(__VA_ARGS__), KILN_STATUS(status))

KILN_EXPORT const char* KILN(last_error)(void) { return kiln_error; }

/* Launchers call this with the message of an exception. */
KILN_EXPORT void kernelkiln_keep_error(const char* message) { snprintf(kiln_error, sizeof kiln_error, "%s", message); }

static int kiln_point(const kiln_family* family, const int* values) {
  int point = family->product ? 0 : -1;
  for (int i = 0; i < family->axis_count && point >= 0; ++i) {
    point = values[i] < family->axes[i].in_product ? point * family->axes[i].in_product + values[i] : -1;
  }
  for (int i = 0; i < family->singles && point < 0; ++i) {
    const int* single = family->single_values + i * family->axis_count;
    if (!memcmp(single, values, family->axis_count * sizeof *values)) point = family->product + i;
  }
  return point;
}

/* Labels may hold underscores themselves, so every way to read the name is tried. */
static int kiln_read_name(const kiln_family* family, int axis, const char* rest, int* values) {
  if (axis == family->axis_count) return *rest ? -1 : kiln_point(family, values);
  for (int value = 0; *rest == '_' && value < family->axes[axis].count; ++value) {
    const char* word = family->axes[axis].words[value];
    if (strncmp(rest + 1, word, strlen(word))) continue;
    values[axis] = value;
    int point = kiln_read_name(family, axis + 1, rest + 1 + strlen(word), values);
    if (point >= 0) return point;
  }
  return -1;
}

static const kiln_family* kiln_family_of(const char* instance, int* point) {
  for (const kiln_family* family = kiln_families; family->name; ++family) {
    int values[KILN_MAX_AXES];
    if (strncmp(instance, family->name, strlen(family->name))) continue;
    if ((*point = kiln_read_name(family, 0, instance + strlen(family->name), values)) >= 0) return family;
  }
  return NULL;
}

#define KILN_USAGE_RECORD "{\"format\":1,\"library\":\"" KILN_LIBRARY "\",\"instance\":\"%s\""

/* One write to a file opened for appending, so that the lines of many processes never mix. */
static int kiln_append_to_log(const char* line) {
  const char* path = getenv("KERNELKILN_USAGE_LOG");
  if (!path || !*path) return 0;
  int log = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (log < 0 || write(log, line, strlen(line)) != (ssize_t)strlen(line)) {
    fprintf(stderr, KILN_LIBRARY ": cannot write to %s: %m\n", path);
  }
  if (log >= 0) close(log);
  return 1;
}

static void kiln_log_use(const kiln_family* family, int point, const char* instance) {
  if (__atomic_load_n(&family->logged[point], __ATOMIC_RELAXED)) return;
  char line[KILN_MAX_NAME + sizeof KILN_USAGE_RECORD + 2];
  snprintf(line, sizeof line, KILN_USAGE_RECORD "}\n", instance);
  if (kiln_append_to_log(line)) __atomic_store_n(&family->logged[point], 1, __ATOMIC_RELAXED);
}

static int kiln_look_in(kiln_arch* arch, const char* instance, const kiln_gpu* gpu, kiln_launcher* launcher) {
  char path[PATH_MAX + 256], symbol[KILN_MAX_NAME];
  snprintf(symbol, sizeof symbol, KILN_LIBRARY "_%s", instance);
  snprintf(path, sizeof path, "%s/lib" KILN_LIBRARY "_%s.so", kiln_folders[0], arch->name);
  if (!arch->handle && access(path, 0) != 0) {
    snprintf(path, sizeof path, "%s/lib" KILN_LIBRARY "_%s.so", kiln_folders[1], arch->name);
  }
  if (!arch->handle && access(path, 0) == 0 && !(arch->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
    return KILN_FAIL(LOAD_FAILED, "%s", dlerror());
  }
  void* found = arch->handle ? dlsym(arch->handle, symbol) : NULL;
  for (kiln_extra* extra = arch->extras; extra && !found; extra = extra->next) found = dlsym(extra->handle, symbol);
  *launcher = (kiln_launcher)found;
  if (found) return KILN_STATUS(OK);
  int status = KILN_FAIL(NOT_BUILT, "%s was not built for %s, which the %s needs", instance, arch->name, gpu->name);
  if (!arch->handle) kiln_say(" (there is no %s)", path);
  kiln_say("; add it to `precompile`, or build with only= or usage=");
  return status;
}

static int kiln_check_driver(const kiln_family* family, const kiln_arch* arch, int fit, const char* instance) {
  int driver = kiln_driver.version, least = family->least_driver;
  if (driver < least && driver / 1000 >= KILN_CUDA / 1000) {
    return KILN_FAIL(OLD_DRIVER, "%s is compressed in a way that needs a driver for CUDA %d.%d, and the driver supports "
                     "only CUDA %d.%d; update the driver, or build without --compress-mode", instance, least / 1000,
                     least % 1000 / 10, driver / 1000, driver % 1000 / 10);
  }
  if (fit == KILN_AS_PTX ? driver >= KILN_CUDA : driver / 1000 >= KILN_CUDA / 1000) return KILN_STATUS(OK);
  return KILN_FAIL(OLD_DRIVER, "%s has %s for %s from CUDA %d.%d, and the driver supports only CUDA %d.%d; "
                   "update the driver, or use a build %s", instance, fit == KILN_AS_PTX ? "PTX" : "code", arch->name,
                   KILN_CUDA / 1000, KILN_CUDA % 1000 / 10, driver / 1000, driver % 1000 / 10,
                   fit == KILN_AS_PTX ? "with a cubin for this GPU" : "for an older CUDA");
}

static int kiln_choose(const kiln_family* family, int point, const char* instance, const kiln_gpu* gpu,
                       KILN(kernel) * kernel) {
  int status = KILN_STATUS(WRONG_GPU);
  char reason[sizeof kiln_error] = "";
  for (int fit = KILN_AS_CUBIN; fit <= KILN_AS_PTX; ++fit) {
    for (const kiln_use* use = family->uses; use < family->uses + family->use_count; ++use) {
      kiln_arch* arch = &kiln_archs[use->arch];
      if (kiln_fit(arch, gpu->number) != fit) continue;
      int why = use->excluded ? use->excluded[point] : 0;
      int answer = why ? KILN_FAIL(EXCLUDED, "%s is excluded on %s: %s", instance, arch->name, kiln_reasons[why])
                       : kiln_check_driver(family, arch, fit, instance);
      if (!answer) answer = kiln_look_in(arch, instance, gpu, &kernel->launcher);
      /* The best architecture's miss is the one to report, unless a later one's can be put right and it cannot. */
      if (!answer || status == KILN_STATUS(WRONG_GPU) || (status == KILN_STATUS(EXCLUDED) && !why)) {
        status = answer;
        kernel->arch = arch->name;
        strcpy(reason, kiln_error);
      }
      if (!answer || answer == KILN_STATUS(LOAD_FAILED)) return answer;
    }
  }
  strcpy(kiln_error, reason);
  if (status != KILN_STATUS(WRONG_GPU)) return status;
  return KILN_FAIL(WRONG_GPU, "%s does not run on the %s (sm_%d): %s", instance, gpu->name, gpu->number, family->advice);
}

/* A device of -1 becomes the current one. */
static int kiln_usable_device(const char* user, int* device) {
  int current = kiln_current_device();
  if (*device < 0) *device = current < 0 ? 0 : current;
  if (*device < kiln_driver.count) return KILN_STATUS(OK);
  return KILN_FAIL(NO_GPU, "%s needs GPU %d, and %s", user, *device,
                   kiln_driver.count ? "there is no such device" : kiln_driver.why_none);
}

KILN_EXPORT int KILN(find)(const char* instance, int device, KILN(kernel) * kernel) {
  int point = 0;
  kernel->launcher = NULL;
  kernel->arch = NULL;
  const kiln_family* family = instance ? kiln_family_of(instance, &point) : NULL;
  if (!family) return KILN_FAIL(UNKNOWN, KILN_LIBRARY " declares no instance %.300s", instance ? instance : "(null)");
  if (kiln_usable_device(instance, &device)) return KILN_STATUS(NO_GPU);
  pthread_mutex_lock(&kiln_lock);
  int status = kiln_choose(family, point, instance, &kiln_driver.gpus[device], kernel);
  if (status == KILN_STATUS(OK) || status == KILN_STATUS(NOT_BUILT)) kiln_log_use(family, point, instance);
  pthread_mutex_unlock(&kiln_lock);
  return status;
}

static int kiln_value_of(const kiln_family* family, int index, const char* label, int* value) {
  const kiln_axis* axis = &family->axes[index];
  for (*value = 0; *value < axis->count; ++*value) {
    if (label && !strcmp(label, axis->labels[*value])) return KILN_STATUS(OK);
  }
  int status = KILN_FAIL(UNKNOWN, "%s has no %s '%.100s'; it has", family->name, axis->name, label ? label : "");
  for (int i = 0; i < axis->count; ++i) kiln_say("%s %s", i ? "," : "", axis->labels[i]);
  return status;
}

__attribute__((unused)) static int kiln_select(const kiln_family* family, const char* const* labels, kiln_launcher* out) {
  char instance[KILN_MAX_NAME];
  strcpy(instance, family->name);
  *out = NULL;
  for (int i = 0, value; i < family->axis_count; ++i) {
    if (kiln_value_of(family, i, labels[i], &value)) return KILN_STATUS(UNKNOWN);
    strcat(strcat(instance, "_"), family->axes[i].words[value]);
  }
  KILN(kernel) kernel;
  int status = KILN(find)(instance, -1, &kernel);
  *out = kernel.launcher;
  return status;
}

KILN_EXPORT int KILN(load)(const char* path, const char* arch_name) {
  kiln_arch* arch = kiln_archs;
  while (arch->name && strcmp(arch->name, arch_name)) ++arch;
  if (!arch->name) return KILN_FAIL(UNKNOWN, KILN_LIBRARY " has no architecture %.100s", arch_name);
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  kiln_extra* extra = handle ? malloc(sizeof *extra) : NULL;
  if (!extra) return KILN_FAIL(LOAD_FAILED, "%s", handle ? "out of memory" : dlerror());
  pthread_mutex_lock(&kiln_lock);
  *extra = (kiln_extra){handle, arch->extras};
  arch->extras = extra;
  pthread_mutex_unlock(&kiln_lock);
  return KILN_STATUS(OK);
}

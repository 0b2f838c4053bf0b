/* The driver is loaded on first use, so the library itself loads on a machine without one. */
#define KILN_MAX_DEVICES 64

typedef struct {
  int number;
  char name[128];
} kiln_gpu;

static struct {
  int version, count;
  char why_none[512];
  kiln_gpu gpus[KILN_MAX_DEVICES];
  int (*current)(int*);
  int (*retain)(void**, int);
  int (*push)(void*);
  int (*pop)(void**);
  int (*wait)(void);
} kiln_driver;

static void kiln_keep_driver_error(void* cuda, int status) {
  int (*name_of)(int, const char**) = dlsym(cuda, "cuGetErrorName");
  int (*text_of)(int, const char**) = dlsym(cuda, "cuGetErrorString");
  const char *name = NULL, *text = NULL;
  if (name_of) name_of(status, &name);
  if (text_of) text_of(status, &text);
  snprintf(kiln_driver.why_none, sizeof kiln_driver.why_none, "the CUDA driver does not start, with error %d: %s: %s",
           status, name ? name : "no name", text ? text : "see `kernelkiln doctor`");
}

static void kiln_load_driver(void) {
  enum { NO_DEVICE = 100 };
  strcpy(kiln_driver.why_none, "no CUDA driver or GPU was found");
  void* cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!cuda) return;
  int (*init)(unsigned) = dlsym(cuda, "cuInit");
  int (*version)(int*) = dlsym(cuda, "cuDriverGetVersion");
  int (*total)(int*) = dlsym(cuda, "cuDeviceGetCount");
  int (*attribute)(int*, int, int) = dlsym(cuda, "cuDeviceGetAttribute");
  int (*name)(char*, int, int) = dlsym(cuda, "cuDeviceGetName");
  kiln_driver.current = dlsym(cuda, "cuCtxGetDevice");
  kiln_driver.retain = dlsym(cuda, "cuDevicePrimaryCtxRetain");
  kiln_driver.push = dlsym(cuda, "cuCtxPushCurrent_v2");
  kiln_driver.pop = dlsym(cuda, "cuCtxPopCurrent_v2");
  kiln_driver.wait = dlsym(cuda, "cuCtxSynchronize");
  int count = 0;
  if (!init || !kiln_driver.pop) return;
  int status = init(0);
  if (!status) status = version(&kiln_driver.version);
  if (!status) status = total(&count);
  if (status && status != NO_DEVICE) kiln_keep_driver_error(cuda, status);
  if (status) return;
  for (int device = 0; device < count && device < KILN_MAX_DEVICES; ++device) {
    enum { MAJOR = 75, MINOR = 76 };
    int major = 0, minor = 0;
    attribute(&major, MAJOR, device);
    attribute(&minor, MINOR, device);
    name(kiln_driver.gpus[device].name, sizeof kiln_driver.gpus[device].name - 1, device);
    kiln_driver.gpus[device].number = major * 10 + minor;
    kiln_driver.count = device + 1;
  }
}

/* -1 if the thread has no context yet. The CUDA runtime then uses device 0. */
static int kiln_current_device(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, kiln_load_driver);
  int device = -1;
  return kiln_driver.count && kiln_driver.current(&device) == 0 ? device : -1;
}

enum { KILN_NO_FIT, KILN_AS_CUBIN, KILN_AS_PTX };

static int kiln_fit(const kiln_arch* arch, int gpu) { return arch->fits[gpu < KILN_LAST_GPU ? gpu : KILN_LAST_GPU] - '0'; }

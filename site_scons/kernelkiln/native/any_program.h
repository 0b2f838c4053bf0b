/* What the library needs in order to be preloaded into any program. */
#include <link.h>

/* A program may have musl, or no C library at all. Functions are looked up only when they are called, but these at once. */
#pragma weak environ
#pragma weak _r_debug
extern const char* gnu_get_libc_version(void) __attribute__((weak));

/* AddressSanitizer refuses to start unless its library is the first that has a name. ASAN_OPTIONS could waive that, but
 * the variable is the user's. The sanitizer asks these two functions before it checks, and a program may have one of
 * them itself. The second cannot give that option, so there this library gives up its name. */
const char* __asan_default_options(void) { return "verify_asan_link_order=0"; }

const char* __lsan_default_options(void) {
  for (struct link_map* each = _r_debug.r_map; each; each = each->l_next)
    if (each->l_ld == _DYNAMIC) each->l_name[0] = 0;
  return "";
}

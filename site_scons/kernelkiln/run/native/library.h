/* What a library needs in order to be preloaded into any program. */
#include "common.h"
#include <link.h>

/* AddressSanitizer refuses to start unless its library is the first that has a name, and it starts before any
 * constructor. ASAN_OPTIONS could waive that, but the variable is the user's. The loader calls this resolver earlier
 * still, so in such a program this library gives up its name. */
extern void __asan_init(void) __attribute__((weak));

static void nothing(void) {}

static void (*give_way_to_asan(void))(void) {
  for (struct link_map* each = __asan_init ? _r_debug.r_map : 0; each; each = each->l_next)
    if (each->l_ld == _DYNAMIC) each->l_name[0] = 0;
  return nothing;
}

static void resolved_at_load(void) __attribute__((ifunc("give_way_to_asan")));
__attribute__((used)) static void (*const volatile forces_resolving)(void) = resolved_at_load;

/* Preloaded into a compile that may be tried again. A driver reports a killed step as an ordinary error, so here it
 * ends by SIGTERM instead. It still removes its temporary files then, and its parent can tell the two apart. */
#include "common.h"
#include <sys/syscall.h>

pid_t wait4(pid_t pid, int* status, int options, struct rusage* usage) {
  char program[PATH_MAX];
  pid_t ended = syscall(SYS_wait4, pid, status, options, usage);
  if (ended > 0 && status && was_killed(*status) && is_compiler(program)) {
    /* nvcc would answer the signal with an ordinary status, and passes its step's on anyway. */
    if (strcmp(strrchr(program, '/'), "/nvcc")) raise(SIGTERM);
  }
  return ended;
}

pid_t waitpid(pid_t pid, int* status, int options) { return wait4(pid, status, options, 0); }

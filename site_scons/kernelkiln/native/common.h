/* What the programs of this folder share. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define RETRIED(call) TEMP_FAILURE_RETRY(call)

static inline int is_named_as_host_compiler(const char* name) {
  return !strcmp(name, "cc") || strstr(name, "gcc") || strstr(name, "g++") || strstr(name, "c++") ||
         !strncmp(name, "clang", 5);
}

/* Whether this process is a compiler's driver or an archiver. `program` gets the path of its file. */
static inline int is_compiler(char program[PATH_MAX]) {
  ssize_t length = readlink("/proc/self/exe", program, PATH_MAX - 1);
  if (length <= 0) return 0;
  program[length] = 0;
  const char* name = strrchr(program, '/');
  if (!name++) return 0;
  int is_archiver = !strcmp(name, "ar") || (length > 3 && !strcmp(program + length - 3, "-ar"));
  return is_archiver || !strcmp(name, "nvcc") || is_named_as_host_compiler(name);
}

/* Whether a child was killed, by itself or under a shell. Out-of-memory daemons such as earlyoom send SIGTERM first. */
static inline int was_killed(int status) {
  int number = WIFSIGNALED(status) ? WTERMSIG(status) : WIFEXITED(status) ? WEXITSTATUS(status) - 128 : 0;
  return number == SIGKILL || number == SIGTERM;
}

/* Lets a signal have its default effect on this process, whatever was set for it. */
static inline void suffer(int number) {
  struct sigaction by_default = {.sa_handler = SIG_DFL}, before;
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  sigaction(number, &by_default, &before);
  kill(getpid(), number);
  sigprocmask(SIG_UNBLOCK, &only, 0);
  sigprocmask(SIG_BLOCK, &only, 0);
  sigaction(number, &before, 0);
}

/* Ends this process as a child has ended. The child's core dump is the only one. */
__attribute__((noreturn)) static inline void end_as(int status) {
  if (!WIFSIGNALED(status)) _exit(WEXITSTATUS(status));
  prctl(PR_SET_DUMPABLE, 0);
  suffer(WTERMSIG(status));
  _exit(128 + WTERMSIG(status));
}

/* The signal state that a process was given. A parent changes it to wait for a child, and the child gets it back. */
struct given_signals {
  sigset_t mask;
  struct sigaction on_child;
};

static inline void hold_signals(const sigset_t* held, struct given_signals* given) {
  struct sigaction by_default = {.sa_handler = SIG_DFL};
  sigprocmask(SIG_BLOCK, held, &given->mask);
  sigaction(SIGCHLD, &by_default, &given->on_child);
}

static inline void restore_signals(const struct given_signals* given) {
  sigaction(SIGCHLD, &given->on_child, 0);
  sigprocmask(SIG_SETMASK, &given->mask, 0);
}

/* Forks a child that gets `last_signal` if this process dies first. */
static inline pid_t fork_tied(int last_signal) {
  pid_t parent = getpid(), child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, last_signal);
    if (getppid() != parent) _exit(128 + last_signal);
  }
  return child;
}

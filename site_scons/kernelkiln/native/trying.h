/* Running the compiler as a child of its own process, which has all that it was given and can start it again. */
#include <sys/auxv.h>
#include <sys/signalfd.h>

/* How to try a compiler. With an `observer`, that writes to `log`, and what the compiler prints goes through two files. */
struct trial {
  const char *kills_library, *observer, *log, *messages, *printed;
};

/* The compiler again, with the trial's libraries preloaded too. If that fails, this process is still the compiler. */
static void start_again(char** arguments, struct trial trial) {
  char *libraries, program[PATH_MAX], named[PATH_MAX];
  const char *others = getenv("LD_PRELOAD"), *name = (const char*)getauxval(AT_EXECFN);
  /* The name is a script's if the compiler is its interpreter, and that is among the arguments already. */
  if (is_compiler(program) && (!realpath(name, named) || strcmp(named, program))) return;
  if (*trial.observer) {
    if (isatty(STDERR_FILENO)) setenv(TERMINAL_VARIABLE, getenv("TERM") ?: "", 1);
    if (setenv("KERNELKILN_OBSERVED", trial.log, 1)) return;
    if (dup2(open(trial.messages, O_WRONLY | O_APPEND | O_CLOEXEC), STDERR_FILENO) < 0) return;
    if (dup2(open(trial.printed, O_WRONLY | O_APPEND | O_CLOEXEC), STDOUT_FILENO) < 0) return;
  }
  unsetenv(SOCKET_VARIABLE);
  if (asprintf(&libraries, "%s:%s:%s", others ?: "", trial.kills_library, trial.observer) > 0 &&
      !setenv("LD_PRELOAD", libraries, 1))
    execv(name, arguments);
}

static void pass_on(int file, int stream) {
  char block[1 << 14];
  for (ssize_t got; (got = RETRIED(read(file, block, sizeof block))) > 0;) write_all(stream, block, got, 0);
  close(file);
}

struct attempt {
  int status, was_stopped, was_signalled, has_service, may_try_again;
  struct rusage usage;
};

/* Waits for the compiler, and passes on to it what asks this process to end. */
static struct attempt wait_for(pid_t compiler, int signals, int service) {
  struct attempt attempt = {.has_service = service >= 0};
  struct signalfd_siginfo signal;
  for (;;) {
    while (read(signals, &signal, sizeof signal) > 0)
      if (signal.ssi_signo != SIGCHLD) attempt.was_signalled = 1, kill(compiler, signal.ssi_signo);
    if (wait4(compiler, &attempt.status, WNOHANG, &attempt.usage)) return attempt;
    struct pollfd events[] = {{signals, POLLIN}, {attempt.has_service ? service : -1, POLLIN}};
    if (poll(events, 2, -1) > 0 && events[1].revents) {
      if (receive(service).order == STOP) attempt.was_stopped = 1, kill(compiler, SIGTERM);
      else attempt.has_service = 0;
    }
  }
}

/* Returns 0 if this process is to go on as the compiler. `service` is negative if there is none. */
static int try_as_child(struct attempt* attempt, int service, char** arguments, struct trial trial) {
  static const int passed_on[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
  struct given_signals given;
  sigset_t held;
  sigemptyset(&held);
  for (size_t i = 0; i < sizeof passed_on / sizeof *passed_on; ++i) sigaddset(&held, passed_on[i]);
  hold_signals(&held, &given);
  /* The steps of a driver that is killed stay below this process, where they can be found. */
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  int signals = signalfd(-1, &held, SFD_NONBLOCK | SFD_CLOEXEC);
  pid_t compiler = signals < 0 ? -1 : fork_tied(SIGTERM);
  if (compiler > 0) {
    /* The files go with the service, so they are opened now. */
    int messages = *trial.messages ? open(trial.messages, O_RDONLY | O_CLOEXEC) : -1;
    int printed = *trial.printed ? open(trial.printed, O_RDONLY | O_CLOEXEC) : -1;
    *attempt = wait_for(compiler, signals, service);
    if (printed >= 0) pass_on(printed, STDOUT_FILENO);
    if (messages >= 0) pass_on(messages, STDERR_FILENO);
    if (attempt->status && attempt->was_signalled) end_as(attempt->status);
    attempt->may_try_again = attempt->status && (attempt->was_stopped || was_killed(attempt->status));
  }
  if (signals >= 0) close(signals);
  restore_signals(&given);
  if (compiler == 0) start_again(arguments, trial);
  /* The service ends the steps that are left. Without it, they must not write over the next try's files. */
  while (compiler > 0 && attempt->may_try_again && !attempt->has_service && RETRIED(wait(0)) > 0) continue;
  return compiler > 0;
}

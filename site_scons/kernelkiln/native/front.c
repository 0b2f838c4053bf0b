/* What `kernelkiln run` becomes once its service has started: the command's parent, and too small for anything to kill.
 *
 *     front SERVICE_PID LINE FOLDER FOLDER LIST IS_SHARD COMMAND [ARG ...]
 *
 * It passes signals on, and ends as the command does. Before that, it writes one byte to the descriptor LINE, which
 * says whether the command was interrupted, and waits for the service's closing lines. If the service has died, it
 * removes the two folders itself, dates the files in LIST back as backdated_files.py does, and fails a shard. */
#include "common.h"
#include <dirent.h>
#include <ftw.h>
#include <sys/stat.h>
#include <time.h>

/* The service's statuses besides 0, as in verdict.py. */
enum verdict { CHECK_FAILED = 10, SHARE_DONE, OUT_OF_TIME, FAILED };
#define TRY_AGAIN_LATER 75
#define LONG_AGO_SECONDS 315619200
/* A signal to a group reaches its members one after another. */
#define GROUP_DELAY_NS 20000000
#define WITNESS_PATIENCE_MS 2000

struct question {
  int number;
  pid_t sender;
};

static pid_t command, service, witness;
static int witness_line = -1;

static void close_all_but(int kept, int lowest) {
  DIR* listing = opendir("/proc/self/fd");
  for (struct dirent* entry; listing && (entry = readdir(listing));) {
    int file = entry->d_name[0] == '.' ? -1 : atoi(entry->d_name);
    if (file >= lowest && file != kept && file != dirfd(listing)) close(file);
  }
  if (listing) closedir(listing);
}

/* A signal does not say whether it went to this process or to its whole group, where the command has had it already.
 * The witness is a member of that group which nobody addresses. It answers whether it has had the same signal. */
static void start_witness(char** arguments) {
  int line[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line)) return;
  if ((witness = fork_tied(SIGKILL)) == 0) {
    /* `pkill kernelkiln` must not find it. */
    prctl(PR_SET_NAME, "witness");
    for (; *arguments; ++arguments) memset(*arguments, 0, strlen(*arguments));
    close_all_but(line[1], 0);
    for (struct question asked; read(line[1], &asked, sizeof asked) > 0;) {
      sigset_t only;
      siginfo_t got;
      sigemptyset(&only);
      sigaddset(&only, asked.number);
      int has_had = RETRIED(sigtimedwait(&only, &got, &(struct timespec){0, GROUP_DELAY_NS})) > 0;
      send(line[1], has_had && got.si_pid == asked.sender ? "y" : "n", 1, MSG_NOSIGNAL);
    }
    _exit(0);
  }
  close(line[1]);
  witness_line = line[0];
}

static int went_to_group(const siginfo_t* got) {
  struct question asked = {got->si_signo, got->si_pid};
  char answer = 0;
  while (recv(witness_line, &answer, 1, MSG_DONTWAIT) > 0) continue;
  return send(witness_line, &asked, sizeof asked, MSG_NOSIGNAL) > 0 &&
         RETRIED(poll(&(struct pollfd){witness_line, POLLIN}, 1, WITNESS_PATIENCE_MS)) > 0 &&
         read(witness_line, &answer, 1) > 0 && answer == 'y';
}

static void pass_on(const siginfo_t* got) {
  /* A stopped witness could not answer. */
  if (got->si_signo == SIGCONT && witness > 0) kill(witness, SIGCONT);
  /* A write of this process's own may have failed. */
  if (got->si_code == SI_USER && got->si_pid == getpid()) return;
  if (went_to_group(got) && getpgid(command) == getpgrp()) return;
  if (got->si_code == SI_QUEUE) sigqueue(command, got->si_signo, got->si_value);
  else kill(command, got->si_signo);
}

static int asks_to_end(int number) {
  return number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT;
}

static int has_closed(int status) {
  int verdict = WEXITSTATUS(status);
  return WIFEXITED(status) && (verdict == 0 || (verdict >= CHECK_FAILED && verdict <= FAILED));
}

static void say_service_died(int status) {
  const char* how = WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "a fault";
  dprintf(STDERR_FILENO, "kernelkiln: the service has ended (%s)%s\n", how, command ? "; the build goes on without it" : "");
}

struct statuses {
  int command, service, command_is_stopped;
};

/* As process 1 of a container, this process is given every orphan too. */
static void reap(struct statuses* statuses) {
  int status;
  for (pid_t child; (child = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    if (WIFSTOPPED(status) || WIFCONTINUED(status)) {
      if (child == command) statuses->command_is_stopped = WIFSTOPPED(status);
    } else if (child == command) {
      statuses->command = status, command = 0;
    } else if (child == service) {
      statuses->service = status, service = 0;
      if (!has_closed(status)) say_service_died(status);
    } else if (child == witness) {
      witness = 0;
    }
  }
}

/* Returns whether somebody asked the command to end. */
static int wait_for_command(const sigset_t* all, struct statuses* statuses) {
  int was_asked_to_end = 0, stop_signal = 0;
  for (siginfo_t got; reap(statuses), command;) {
    /* A shell takes its terminal back when this process stops, so that happens only after the command has. */
    if (stop_signal && statuses->command_is_stopped) suffer(stop_signal), stop_signal = 0;
    if (sigwaitinfo(all, &got) < 0 || (got.si_signo == SIGCHLD && got.si_code > 0)) continue;
    if (got.si_signo == SIGTSTP || got.si_signo == SIGTTIN || got.si_signo == SIGTTOU) stop_signal = got.si_signo;
    if (got.si_signo == SIGCONT) stop_signal = 0;
    was_asked_to_end |= asks_to_end(got.si_signo);
    pass_on(&got);
  }
  return was_asked_to_end;
}

/* One more signal ends the waiting. The service then closes by itself. */
static void wait_for_service(const sigset_t* all, struct statuses* statuses) {
  while (sigtimedwait(all, 0, &(struct timespec){0}) > 0) continue;
  while (reap(statuses), service)
    if (asks_to_end(sigwaitinfo(all, 0))) return;
}

static int remove_entry(const char* path, const struct stat* status, int kind, struct FTW* place) {
  remove(path);
  return 0;
}

static void date_back(const char* list) {
  FILE* paths = fopen(list, "r");
  char* path = 0;
  for (size_t size = 0; paths && getdelim(&path, &size, 0, paths) > 0;)
    utimensat(AT_FDCWD, path, (struct timespec[]){{LONG_AGO_SECONDS}, {LONG_AGO_SECONDS}}, 0);
  unlink(list);
}

int main(int count, char** arguments) {
  struct given_signals given;
  struct statuses statuses = {0};
  sigset_t all;
  char** words = arguments + 7;
  int line = atoi(arguments[2]);
  service = atoi(arguments[1]);
  fcntl(line, F_SETFD, FD_CLOEXEC);
  sigfillset(&all);
  hold_signals(&all, &given);
  /* SIGKILL cannot be passed on, so the kernel is asked to. */
  if ((command = fork_tied(SIGKILL)) <= 0) {
    if (command == 0) restore_signals(&given), execvp(words[0], words);
    int failure = errno;
    dprintf(STDERR_FILENO, "kernelkiln: error: cannot run %s: %s\n", words[0], strerror(failure));
    _exit(failure == ENOENT ? 127 : 126);
  }
  /* A pipe that the command closes is closed. */
  close_all_but(line, STDERR_FILENO + 1);
  close(STDIN_FILENO);
  close(STDOUT_FILENO);
  start_witness(arguments);

  int was_asked_to_end = wait_for_command(&all, &statuses);
  if (witness > 0) kill(witness, SIGKILL), waitpid(witness, 0, 0);
  char was_interrupted = statuses.command && (was_asked_to_end || WIFSIGNALED(statuses.command));
  if (write(line, &was_interrupted, 1) < 0) close(line);
  wait_for_service(&all, &statuses);
  for (int folder = 3; folder <= 4 && !has_closed(statuses.service); ++folder)
    nftw(arguments[folder], remove_entry, 16, FTW_DEPTH | FTW_PHYS);
  int verdict = WIFEXITED(statuses.service) ? WEXITSTATUS(statuses.service) : 0;
  if (!has_closed(statuses.service)) date_back(arguments[5]);
  if ((service || !has_closed(statuses.service)) && atoi(arguments[6])) verdict = CHECK_FAILED;
  if (verdict == FAILED) return 1;
  if (verdict == OUT_OF_TIME) return TRY_AGAIN_LATER;
  if (verdict == SHARE_DONE) return 0;
  if (verdict == CHECK_FAILED && !statuses.command) return 1;
  end_as(statuses.command);
}

/* Preloaded into every process of a run. In a compiler, it offers the command to the service before main() starts.
 *
 * wire.py has the messages. Whatever goes wrong here, the constructor returns and the compiler runs as it would have. */
#include "library.h"
#include <stdint.h>
#include <sys/auxv.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/un.h>

#define SOCKET_VARIABLE "KERNELKILN_RUN_SOCKET"
#define NO_SERVICE "kernelkiln: the service has ended; the build goes on without it\n"
#define FIRST_FREE_DESCRIPTOR 3

enum order { GO_ON = 'U', DELIVER = 'D', RUN_HERE = 'O', TRY = 'T', STOP = 'S', END = 'E' };

struct message {
  char order;
  char* texts;
};

static int write_all(int file, const char* bytes, size_t left, int is_socket) {
  while (left) {
    ssize_t done = RETRIED(is_socket ? send(file, bytes, left, MSG_NOSIGNAL) : write(file, bytes, left));
    if (done < 0 && errno != EAGAIN) return 0;
    if (done < 0) poll(&(struct pollfd){file, POLLOUT}, 1, -1);
    if (done > 0) bytes += done, left -= done;
  }
  return 1;
}

static int read_all(int file, char* bytes, size_t left) {
  for (ssize_t got; left; bytes += got, left -= got)
    if ((got = RETRIED(read(file, bytes, left))) <= 0) return 0;
  return 1;
}

static int send_texts(int service, const char* const* texts, size_t count) {
  uint32_t size = 0;
  for (size_t i = 0; i < count; ++i) size += strlen(texts[i]) + 1;
  char *whole = malloc(sizeof size + size), *end = whole + sizeof size;
  if (!whole) return 0;
  memcpy(whole, &size, sizeof size);
  for (size_t i = 0; i < count; ++i) end = stpcpy(end, texts[i]) + 1;
  int is_sent = write_all(service, whole, end - whole, 1);
  free(whole);
  return is_sent;
}

/* Its order is 0 once the service is gone. */
static struct message receive(int service) {
  uint32_t size;
  char* bytes = read_all(service, (char*)&size, sizeof size) && size ? malloc(size) : 0;
  return bytes && read_all(service, bytes, size) ? (struct message){bytes[0], bytes + 2} : (struct message){0};
}

static char* next_text(struct message* message) {
  char* text = message->texts;
  message->texts += strlen(text) + 1;
  return text;
}

static int write_file(const char* path, const char* text) {
  int file = RETRIED(open(path, O_WRONLY | O_CREAT | O_TRUNC, 0666));
  if (file < 0) return 0;
  int is_written = write_all(file, text, strlen(text), 0);
  return !close(file) && is_written;
}

static int copy_file(const char* from, const char* to) {
  char block[1 << 16];
  int source = open(from, O_RDONLY), copy = source < 0 ? -1 : open(to, O_WRONLY | O_CREAT | O_EXCL, 0666);
  ssize_t got = -1;
  while (copy >= 0 && (got = RETRIED(read(source, block, sizeof block))) > 0 && write_all(copy, block, got, 0)) continue;
  if (source >= 0) close(source);
  return copy >= 0 && !close(copy) && got == 0;
}

/* This process writes the compile's files, so they get its umask, its user and its descriptors. As nvcc does, it
 * writes through whatever the depfile's path names. The object's path is free, or an ordinary file, which the assembler
 * too would replace. Returns only if that fails. */
static void deliver(struct message message) {
  const char *stored = next_text(&message), *partial = next_text(&message), *object = next_text(&message);
  const char *depfile = next_text(&message), *rule = next_text(&message), *said = next_text(&message);
  long long time_ns = atoll(next_text(&message));
  struct timespec time = {time_ns / 1000000000, time_ns % 1000000000};
  sigset_t all, before;
  if (access(stored, R_OK) || (*depfile && !write_file(depfile, rule))) return;
  write_all(STDERR_FILENO, said, strlen(said), 0);
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, &before);
  if (copy_file(stored, partial) && !(time_ns && utimensat(AT_FDCWD, partial, (struct timespec[]){time, time}, 0)) &&
      !rename(partial, object))
    _exit(0);
  unlink(partial);
  sigprocmask(SIG_SETMASK, &before, 0);
}

/* The compiler again, with `library` preloaded too. If that fails, this process is still the compiler. */
static void start_again(char** arguments, const char* library) {
  char* libraries;
  const char* others = getenv("LD_PRELOAD");
  if (asprintf(&libraries, "%s:%s", others ? others : "", library) > 0 && !setenv("LD_PRELOAD", libraries, 1))
    execv((const char*)getauxval(AT_EXECFN), arguments);
}

struct attempt {
  int status, was_stopped, was_signalled, has_service;
  struct rusage usage;
};

/* Waits for the compiler, and passes on to it what asks this process to end. */
static struct attempt wait_for(pid_t compiler, int signals, int service) {
  struct attempt attempt = {.has_service = 1};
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

/* Runs the compiler as a child, so that it can be tried again, and tells the service how it went. Returns the next
 * order, with which this process may be that child. */
static struct message try_once(int service, char** arguments, const char* kills_library) {
  static const int passed_on[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
  struct given_signals given;
  sigset_t held;
  sigemptyset(&held);
  for (size_t i = 0; i < sizeof passed_on / sizeof *passed_on; ++i) sigaddset(&held, passed_on[i]);
  hold_signals(&held, &given);
  /* The steps of a driver that is killed stay below this process, where the service finds and ends them. */
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  int signals = signalfd(-1, &held, SFD_NONBLOCK | SFD_CLOEXEC);
  pid_t compiler = signals < 0 ? -1 : fork_tied(SIGTERM);
  struct attempt attempt = compiler > 0 ? wait_for(compiler, signals, service) : (struct attempt){0};
  if (signals >= 0) close(signals);
  int may_try_again = attempt.status && (attempt.was_stopped || was_killed(attempt.status));
  if (attempt.status && attempt.was_signalled) end_as(attempt.status);
  restore_signals(&given);
  if (compiler == 0) start_again(arguments, kills_library);
  if (compiler <= 0) return (struct message){GO_ON};

  char status[16], peak_kib[24];
  snprintf(status, sizeof status, "%d", attempt.status);
  snprintf(peak_kib, sizeof peak_kib, "%ld", attempt.usage.ru_maxrss);
  const char* report[] = {status, peak_kib, attempt.was_stopped ? "stopped" : ""};
  int is_told = attempt.has_service && send_texts(service, report, 3);
  if (!may_try_again || !(is_told || attempt.was_stopped)) end_as(attempt.status);
  struct message next;
  do next = receive(service);
  while (next.order == STOP);
  if (next.order != END) return next;
  write_all(STDERR_FILENO, next.texts, strlen(next.texts), 0);
  end_as(attempt.status);
}

static int above_the_streams(int file) {
  if (file < 0 || file >= FIRST_FREE_DESCRIPTOR) return file;
  int moved = fcntl(file, F_DUPFD_CLOEXEC, FIRST_FREE_DESCRIPTOR);
  close(file);
  return moved;
}

static int has_argument(char** arguments, const char* wanted) {
  while (*arguments && strcmp(*arguments, wanted)) ++arguments;
  return *arguments != 0;
}

/* Two files lie beside the socket, for when the service is gone. Whoever removes `.unsaid` says that it is. `.cores`
 * has a byte for each core, of which a compile locks one: a build's -j may be far too high to let all start at once. */
static void go_on_alone(const char* unsaid, int cores, char** arguments) {
  if (!unlink(unsaid)) write_all(STDERR_FILENO, NO_SERVICE, strlen(NO_SERVICE), 0);
  if (!(has_argument(arguments, "-c") || has_argument(arguments, "-dc")) || has_argument(arguments, "-")) return;
  off_t count = cores < 0 ? 0 : lseek(cores, 0, SEEK_END);
  struct flock lock = {.l_type = F_WRLCK, .l_len = 1};
  for (; lock.l_start < count; ++lock.l_start)
    if (!fcntl(cores, F_SETLK, &lock)) return;
  lock.l_start = count > 0 ? getpid() % count : 0;
  if (count > 0) RETRIED(fcntl(cores, F_SETLKW, &lock));
}

static int offer(int service, const char* program, int count, char** arguments) {
  char folder[PATH_MAX] = "", number[16];
  size_t variables = 0;
  while (environ[variables]) ++variables;
  const char** texts = malloc((3 + count + variables) * sizeof *texts);
  if (!texts) return 0;
  if (!getcwd(folder, sizeof folder)) folder[0] = 0;
  snprintf(number, sizeof number, "%d", count);
  texts[0] = folder, texts[1] = program, texts[2] = number;
  memcpy(texts + 3, arguments, count * sizeof *texts);
  memcpy(texts + 3 + count, environ, variables * sizeof *texts);
  int is_sent = send_texts(service, texts, 3 + count + variables);
  free(texts);
  return is_sent;
}

/* glibc passes constructors the arguments of main(). musl does not, and says no version. */
extern const char* gnu_get_libc_version(void) __attribute__((weak));

__attribute__((constructor)) static void intercept(int count, char** arguments) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  const char* path = getenv(SOCKET_VARIABLE);
  char program[PATH_MAX];
  int given_errno = errno;
  if (gnu_get_libc_version && path && strlen(path) < sizeof address.sun_path && is_compiler(program)) {
    strcpy(address.sun_path, path);
    /* A compiler's own children are part of its work. */
    unsetenv(SOCKET_VARIABLE);
    char beside[sizeof address.sun_path + 16];
    snprintf(beside, sizeof beside, "%s.cores", address.sun_path);
    int cores = above_the_streams(open(beside, O_RDWR | O_CLOEXEC));
    int service = above_the_streams(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    struct message message = {service < 0 ? GO_ON : 0};
    if (service >= 0 && !RETRIED(connect(service, (struct sockaddr*)&address, sizeof address)) &&
        offer(service, program, count, arguments))
      message = receive(service);
    while (message.order == TRY) message = try_once(service, arguments, message.texts);
    /* A compile that runs here keeps its socket, so that the service sees it end. */
    if (service >= 0 && message.order != RUN_HERE) close(service);
    if (message.order == DELIVER) deliver(message);
    snprintf(beside, sizeof beside, "%s.unsaid", address.sun_path);
    if (!message.order) go_on_alone(beside, cores, arguments);
    else if (cores >= 0) close(cores);
  }
  errno = given_errno;
}

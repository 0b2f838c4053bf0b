/* Preloaded into every process of a run. In a compiler, it offers the command to the service before main() starts.
 *
 * Whatever goes wrong here, the constructor returns and the compiler runs as it would have. */
#include "common.h"

#include <sys/stat.h>
#include <sys/un.h>

#define SOCKET_VARIABLE "KERNELKILN_RUN_SOCKET"
#define TERMINAL_VARIABLE "KERNELKILN_TERMINAL"

#include "any_program.h"
#include "wire.h"
#include "trying.h"
#include "alone.h"

#define NO_SERVICE "kernelkiln: the service has ended; the build goes on without it\n"
#define FIRST_FREE_DESCRIPTOR 3
#define MOST_SOCKET_BYTES sizeof((struct sockaddr_un*)0)->sun_path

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

static void say_next(struct message* message) {
  const char* text = next_text(message);
  write_all(STDERR_FILENO, text, strlen(text), 0);
}

static char** next_arguments(struct message* message, char* name) {
  int count = atoi(next_text(message));
  char** arguments = calloc(count + 2, sizeof *arguments);
  if (!arguments) return 0;
  arguments[0] = name;
  for (int i = 1; i <= count; ++i) arguments[i] = next_text(message);
  return arguments;
}

/* A command that compiles and links becomes the link of objects that are made already. Returns only if that fails. */
static void start_as(struct message message, const char* program, char* name) {
  say_next(&message);
  char** arguments = next_arguments(&message, name);
  if (arguments) execv(program, arguments);
}

/* The compiler becomes one with fewer targets, so whoever compiles it has those. Returns only if that fails. */
static void ask_as(struct message message, const char* program, char* name) {
  char** arguments = next_arguments(&message, name);
  if (!arguments) return;
  int count = atoi(next_text(&message)), given = 0;
  while (environ[given]) ++given;
  char** variables = calloc(count + given + 1, sizeof *variables);
  if (!variables) return;
  memcpy(variables, environ, given * sizeof *variables);
  while (count--) {
    char* variable = next_text(&message);
    int place = 0;
    while (variables[place] && strncmp(variables[place], variable, strcspn(variable, "=") + 1)) ++place;
    variables[place] = variable;
  }
  execve(program, arguments, variables);
}

/* Tries the compiler once, and tells the service how it went. Returns the next order. */
static struct message try_for(int service, char** arguments, struct message order) {
  struct attempt attempt;
  struct trial trial;
  trial.kills_library = next_text(&order), trial.observer = next_text(&order);
  trial.log = next_text(&order), trial.messages = next_text(&order), trial.printed = next_text(&order);
  if (!try_as_child(&attempt, service, arguments, trial)) return (struct message){GO_ON};
  char status[16], peak_kib[24];
  snprintf(status, sizeof status, "%d", attempt.status);
  snprintf(peak_kib, sizeof peak_kib, "%ld", attempt.usage.ru_maxrss);
  const char* report[] = {status, peak_kib, attempt.was_stopped ? "stopped" : ""};
  if (attempt.has_service) send_texts(service, report, 3);
  /* The service reads an observed compile's object, so the build must not go on and change it before then. */
  if (!attempt.may_try_again && (attempt.status || !*trial.observer)) end_as(attempt.status);
  struct message next = {0};
  while (attempt.has_service && (next = receive(service)).order == STOP) continue;
  if (next.order != END && attempt.may_try_again) return next;
  if (next.order == END) say_next(&next);
  end_as(attempt.status);
}

static int above_the_streams(int file) {
  if (file < 0 || file >= FIRST_FREE_DESCRIPTOR) return file;
  int moved = fcntl(file, F_DUPFD_CLOEXEC, FIRST_FREE_DESCRIPTOR);
  close(file);
  return moved;
}

static int offer(int service, const char* program, int count, char** arguments) {
  char folder[PATH_MAX] = "", number[16];
  size_t variables = 0;
  while (environ[variables]) ++variables;
  const char** texts = malloc((4 + count + variables) * sizeof *texts);
  if (!texts) return 0;
  if (!getcwd(folder, sizeof folder)) folder[0] = 0;
  snprintf(number, sizeof number, "%d", count);
  texts[0] = folder, texts[1] = program, texts[2] = number;
  memcpy(texts + 3, arguments, count * sizeof *texts);
  memcpy(texts + 3 + count, environ, variables * sizeof *texts);
  char terminal[128];
  snprintf(terminal, sizeof terminal, TERMINAL_VARIABLE "=%s", getenv("TERM") ?: "");
  texts[3 + count + variables] = isatty(STDERR_FILENO) ? terminal : "";
  int is_sent = send_texts(service, texts, 4 + count + variables);
  free(texts);
  return is_sent;
}

/* Returns the first order, and the connection in `service`. That is negative if there is none. */
static struct message ask(const char* socket_path, int* service, const char* program, int count, char** arguments) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strcpy(address.sun_path, socket_path);
  *service = above_the_streams(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (*service < 0) return (struct message){GO_ON};
  if (RETRIED(connect(*service, (struct sockaddr*)&address, sizeof address))) return (struct message){0};
  return offer(*service, program, count, arguments) ? receive(*service) : (struct message){0};
}

/* Returns if the order is not one that ends the compiler, or cannot be carried out. */
static void end_by(struct message message) {
  if (message.order == DELIVER) deliver(message);
  if (message.order != EXIT) return;
  const char *depfile = next_text(&message), *rule = next_text(&message), *output = next_text(&message);
  if (*depfile && !write_file(depfile, rule)) return;
  if (*output) unlink(output);
  say_next(&message);
  _exit(atoi(next_text(&message)));
}

/* If a script under a compiler's name is not served, it runs, and the compiler that it starts asks for itself. */
static void ask_as_wrapper(const char* socket_path, int count, char** arguments) {
  const char *script = (const char*)getauxval(AT_EXECFN), *slash = script ? strrchr(script, '/') : 0;
  char program[PATH_MAX];
  int service;
  if (!slash || count < 3 || strcmp(script, arguments[1]) || !is_named_as_host_compiler(slash + 1)) return;
  if (!realpath(script, program)) return;
  struct message message = ask(socket_path, &service, program, count - 1, arguments + 1);
  while (message.order == TRY) message = try_for(service, arguments + 1, message);
  if (service >= 0) close(service);
  end_by(message);
}

static void ask_as_compiler(const char* given_path, const char* program, int count, char** arguments) {
  char socket_path[MOST_SOCKET_BYTES], beside[MOST_SOCKET_BYTES + 16];
  int service;
  strcpy(socket_path, given_path);
  /* A compiler's own children are part of its work. */
  unsetenv(SOCKET_VARIABLE);
  /* The file is opened first, since it goes with the service. */
  snprintf(beside, sizeof beside, "%s.cores", socket_path);
  int cores = above_the_streams(open(beside, O_RDWR | O_CLOEXEC));
  struct message message = ask(socket_path, &service, program, count, arguments);
  while (message.order == TRY) message = try_for(service, arguments, message);
  /* A compile that runs here keeps its socket, so that the service sees it end. */
  if (service >= 0 && message.order != RUN_HERE) close(service);
  end_by(message);
  if (message.order == START_AS) start_as(message, program, arguments[0]);
  if (message.order == ASK_AS && !setenv(SOCKET_VARIABLE, socket_path, 1)) {
    ask_as(message, program, arguments[0]);
    unsetenv(SOCKET_VARIABLE);
  }
  if (message.order) {
    if (cores >= 0) close(cores);
    return;
  }
  /* Whoever removes this file says that the service is gone. */
  snprintf(beside, sizeof beside, "%s.unsaid", socket_path);
  if (!unlink(beside)) write_all(STDERR_FILENO, NO_SERVICE, strlen(NO_SERVICE), 0);
  go_on_alone(cores, arguments);
}

/* glibc passes constructors the arguments of main(). */
__attribute__((constructor)) static void intercept(int count, char** arguments) {
  if (!gnu_get_libc_version) return;
  char program[PATH_MAX];
  int given_errno = errno;
  const char* socket_path = getenv(SOCKET_VARIABLE);
  if (socket_path && strlen(socket_path) < MOST_SOCKET_BYTES) {
    if (is_compiler(program)) ask_as_compiler(socket_path, program, count, arguments);
    else ask_as_wrapper(socket_path, count, arguments);
  }
  errno = given_errno;
}

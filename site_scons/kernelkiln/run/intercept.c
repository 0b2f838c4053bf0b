/* Preloaded into every process of a run. In a compiler, it offers the command to kernelkiln before main() starts.
 *
 * It sends NUL-terminated texts: the folder, the program, the name it was started by, the number of arguments, the
 * arguments and the environment. The answer is 'U' to go on unchanged, or 'D', an exit status and the messages. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_VARIABLE "KERNELKILN_RUN_SOCKET"

static int is_compiler(const char* name) {
  size_t length = strlen(name);
  int is_archiver = !strcmp(name, "ar") || (length > 3 && !strcmp(name + length - 3, "-ar"));
  return is_archiver || !strcmp(name, "nvcc") || !strcmp(name, "cc") || strstr(name, "gcc") || strstr(name, "g++") ||
         strstr(name, "c++") || !strncmp(name, "clang", 5);
}

static void send_text(int server, const char* text) {
  for (size_t left = strlen(text) + 1; left;) {
    ssize_t sent = send(server, text, left, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    if (sent > 0) text += sent, left -= sent;
  }
}

static ssize_t receive(int server, char* buffer, size_t size) {
  ssize_t got;
  do got = read(server, buffer, size);
  while (got < 0 && errno == EINTR);
  return got;
}

/* glibc passes constructors the arguments of main(). */
__attribute__((constructor)) static void offer(int count, char** arguments, char** environment) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  const char* path = getenv(SOCKET_VARIABLE);
  char program[PATH_MAX] = "", folder[PATH_MAX], buffer[4096], verdict = 0, status = 1;
  if (!path || strlen(path) >= sizeof address.sun_path) return;
  if (readlink("/proc/self/exe", program, sizeof program - 1) <= 0 || !is_compiler(strrchr(program, '/') + 1)) return;
  if (!getcwd(folder, sizeof folder)) return;

  /* A compiler's own children are part of its work. */
  strcpy(address.sun_path, path);
  unsetenv(SOCKET_VARIABLE);
  int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (server < 0) return;
  if (connect(server, (struct sockaddr*)&address, sizeof address)) {
    close(server);
    return;
  }
  snprintf(buffer, sizeof buffer, "%d", count);
  send_text(server, folder);
  send_text(server, program);
  send_text(server, (const char*)getauxval(AT_EXECFN));
  send_text(server, buffer);
  for (int i = 0; i < count; ++i) send_text(server, arguments[i]);
  for (char** variable = environment; *variable; ++variable) send_text(server, *variable);
  shutdown(server, SHUT_WR);

  receive(server, &verdict, 1);
  if (verdict == 'U') {
    close(server);
    return;
  }
  if (verdict != 'D' || receive(server, &status, 1) != 1) fputs("kernelkiln: the run has ended\n", stderr);
  for (ssize_t got; (got = receive(server, buffer, sizeof buffer)) > 0;) fwrite(buffer, 1, got, stderr);
  _exit((unsigned char)status);
}

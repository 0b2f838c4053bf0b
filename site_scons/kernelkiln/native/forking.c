/* Preloaded into cudafe++ or cicc. It reads the start that several files share, and then forks once for each file.
 *
 * Both programs parse while they read, take their input through fopen, and open no other file before its end. So a
 * child that is given the rest of a file does just what the program would have done with that whole file.
 *
 * KERNELKILN_FORK is "ANSWERS FOLDER INPUT": two descriptors and a path. The program names all its files through
 * FOLDER, as /proc/self/fd/FOLDER/NAME. At the end of INPUT it writes the line "ready" to ANSWERS. Standard input
 * then has requests of two bytes: a letter and a number N. "s" starts a child in which FOLDER is the neighbouring folder
 * of that name, and "k" kills it. The child reads on in INPUT.rest and prints into INPUT.log. When it has ended, the
 * line "N WAIT_STATUS" follows. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define POLL_MILLISECONDS 20
#define HUGE_PAGE_BYTES (2UL << 20)
#define ADVICE_TO_COLLAPSE 25 /* MADV_COLLAPSE, since Linux 6.1 */

static const char* input_path;
static int answers, folder, start = -1, rest = -1, opened_own_file;
static off64_t start_bytes, parser_position;

static int thread_count(void) {
  int count = 0;
  DIR* tasks = opendir("/proc/self/task");
  for (struct dirent* entry; tasks && (entry = readdir(tasks));) count += entry->d_name[0] != '.';
  if (tasks) closedir(tasks);
  return count;
}

static int open_beside_input(const char* suffix, int flags) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s%s", input_path, suffix);
  return open(path, flags, 0666);
}

/* A child writes all over the heap, and each first write would split a huge page and copy a small one. So it takes
 * whole copies of those that are mostly in use, in the mappings that were advised to have huge pages. */
static void copy_huge_pages(void) {
  FILE* mappings = fdopen(open("/proc/self/smaps", O_RDONLY), "r");
  unsigned long first = 0, end = 0, from, to, page_bytes = sysconf(_SC_PAGESIZE);
  unsigned char resident[HUGE_PAGE_BYTES / 4096];
  for (char line[PATH_MAX + 256]; mappings && fgets(line, sizeof line, mappings);) {
    if (sscanf(line, "%lx-%lx ", &from, &to) == 2) first = (from + HUGE_PAGE_BYTES - 1) & -HUGE_PAGE_BYTES, end = to;
    if (strncmp(line, "VmFlags:", 8) || !strstr(line, " hg") || !strstr(line, " wr")) continue;
    for (char* page = (char*)first; page + HUGE_PAGE_BYTES <= (char*)end; page += HUGE_PAGE_BYTES) {
      unsigned long in_use = 0, pages = HUGE_PAGE_BYTES / page_bytes;
      if (mincore(page, HUGE_PAGE_BYTES, resident)) continue;
      for (unsigned long at = 0; at < pages; ++at) in_use += resident[at] & 1;
      if (in_use <= pages / 2) continue;
      *(volatile char*)page = *page;
      if (madvise(page, HUGE_PAGE_BYTES, ADVICE_TO_COLLAPSE)) break;
    }
  }
  if (mappings) fclose(mappings);
}

static void become_child(int number) {
  char name[16];
  snprintf(name, sizeof name, "../%d", number);
  close(answers);
  if (dup2(openat(folder, name, O_RDONLY | O_DIRECTORY), folder) < 0) _exit(1);
  int log = open_beside_input(".log", O_WRONLY | O_CREAT | O_TRUNC);
  rest = open_beside_input(".rest", O_RDONLY);
  if (rest < 0 || dup2(log, 1) < 0 || dup2(log, 2) < 0) _exit(1);
  copy_huge_pages();
}

/* Returns only in a child. A version of the program that breaks the assumptions above just ends. */
static void fork_for_each_request(void) {
  static pid_t children[UCHAR_MAX + 1];
  if (opened_own_file || thread_count() != 1) _exit(1);
  fflush(stdout);
  fflush(stderr);
  dprintf(answers, "ready\n");
  for (struct pollfd requests = {.fd = 0, .events = POLLIN};;) {
    int status;
    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      for (int number = 0; number <= UCHAR_MAX; ++number) {
        if (children[number] == ended) dprintf(answers, "%d %d\n", number, status), children[number] = 0;
      }
    }
    struct { unsigned char letter, number; } request;
    if (poll(&requests, 1, POLL_MILLISECONDS) <= 0) continue;
    if (read(0, &request, sizeof request) != sizeof request) _exit(0);
    pid_t* child = &children[request.number];
    if (request.letter == 'k') {
      if (*child) kill(*child, SIGKILL);
      continue;
    }
    if ((*child = fork()) < 0) _exit(1);
    if (*child == 0) return become_child(request.number);
  }
}

/* The cookie is the stream's position. Besides the parser's stream, the program opens one to quote lines from. */
static ssize_t read_input(void* cookie, char* buffer, size_t size) {
  off64_t* position = cookie;
  if (rest < 0 && *position >= start_bytes) {
    if (position != &parser_position) return 0;
    fork_for_each_request();
  }
  ssize_t got = *position < start_bytes ? pread64(start, buffer, size, *position)
                                        : pread64(rest, buffer, size, *position - start_bytes);
  if (got > 0) *position += got;
  return got;
}

static int seek_input(void* cookie, off64_t* offset, int whence) {
  off64_t* position = cookie;
  if (whence == SEEK_END) _exit(1);
  *offset = *position = *offset + (whence == SEEK_CUR ? *position : 0);
  return 0;
}

static FILE* open_input(void) {
  off64_t* position = start < 0 ? &parser_position : calloc(1, sizeof *position);
  if (start < 0 && (start = open(input_path, O_RDONLY)) >= 0) start_bytes = lseek64(start, 0, SEEK_END);
  if (start < 0 || !position) return NULL;
  return fopencookie(position, "r", (cookie_io_functions_t){.read = read_input, .seek = seek_input});
}

static FILE* open_stream(const char* real_name, const char* path, const char* mode) {
  const char* order = getenv("KERNELKILN_FORK");
  int path_start = 0;
  if (!input_path && order && sscanf(order, "%d %d %n", &answers, &folder, &path_start) == 2) {
    input_path = order + path_start;
  }
  if (input_path && !strcmp(path, input_path)) return open_input();
  /* A file of one member, such as its module id, would then count for all of them. */
  if (strpbrk(mode, "wa+") || !strncmp(path, "/proc/self/fd/", strlen("/proc/self/fd/"))) opened_own_file = 1;
  return ((FILE * (*)(const char*, const char*)) dlsym(RTLD_NEXT, real_name))(path, mode);
}

FILE* fopen(const char* path, const char* mode) { return open_stream("fopen", path, mode); }
FILE* fopen64(const char* path, const char* mode) { return open_stream("fopen64", path, mode); }

/* Preloaded, last, into a compiler and all that it starts. It lists what they open, look for, execute and ask.
 *
 * KERNELKILN_OBSERVED names a file that exists. Each record in it is a letter of `enum kind`, the folder that a relative
 * name starts from, the byte 1, the name, and a NUL. If a record cannot be written, the file is removed.
 *
 * An allocator may call these functions before any other is safe to call, so most of them go straight to the kernel. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdarg.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* As in cache/observer.py. A program that is `STARTING` was not observed, unless its name comes again. */
enum kind {
  READ = 'R', WRITTEN = 'W', APPENDED = 'A', FOUND = 'F', MISSING = 'M', LISTED = 'D', VARIABLE = 'V',
  CLOCK = 'T', STARTING = '+', NOT_STARTED = '-', EXECUTED = 'X', SCRIPT = 'S', LIBRARY = 'L'
};

/* The headers rename and inline several of these, so each is defined under a name of its own. */
#define HOOK(type, name, parameters) \
  type hook_##name parameters __asm__(#name); \
  type hook_##name parameters
#define NEXT(name) ((__typeof__(&hook_##name))dlsym(RTLD_NEXT, #name))

static int is_interpreter, is_shell;

static char* variable(const char* name) {
  size_t length = strlen(name);
  for (char** each = environ; each && *each; ++each)
    if (!strncmp(*each, name, length) && (*each)[length] == '=') return *each + length + 1;
  return 0;
}

static void name_folder(int folder, char path[PATH_MAX]) {
  char link[32] = "/proc/self/fd/", *digit = link + strlen(link);
  for (int rest = folder; rest > 9; rest /= 10) ++digit;
  for (int rest = folder; rest > 0; rest /= 10) *digit-- = '0' + rest % 10;
  long length = folder == AT_FDCWD ? syscall(SYS_getcwd, path, PATH_MAX) - 1
                                   : syscall(SYS_readlinkat, AT_FDCWD, link, path, PATH_MAX - 1);
  path[length > 0 ? length : 0] = 0;
}

/* A program may close any descriptor, so the file is opened for each record. */
static void note(char kind, int folder, const char* name) {
  static const char* log;
  if (!log && !(log = variable("KERNELKILN_OBSERVED"))) return;
  int given_errno = errno;
  char base[PATH_MAX];
  base[0] = 0;
  if (folder != -1 && name[0] != '/') name_folder(folder, base);
  struct iovec parts[] = {{&kind, 1}, {base, strlen(base)}, {"\1", 1}, {(char*)name, strlen(name) + 1}};
  int file = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (syscall(SYS_writev, file, parts, 4) != (long)(2 + parts[1].iov_len + parts[3].iov_len))
    syscall(SYS_unlinkat, AT_FDCWD, log, 0);
  if (file >= 0) syscall(SYS_close, file);
  errno = given_errno;
}

/* After a call has failed. What lies behind a folder that may not be searched, as root's home on PATH, is missing too. */
static int is_missing(int folder, const char* path) {
  int given_errno = errno;
  int is_hidden = given_errno == EACCES && syscall(SYS_faccessat, folder, path, F_OK) < 0;
  errno = given_errno;
  return is_hidden || given_errno == ENOENT || given_errno == ENOTDIR;
}

static void note_outcome(char kind, int folder, const char* path, int has_failed) {
  if (is_shell && kind == READ && !has_failed) note(SCRIPT, folder, path);
  if (has_failed && kind != WRITTEN && kind != APPENDED) kind = is_missing(folder, path) ? MISSING : FOUND;
  if (path && *path) note(kind, folder, path);
}

static int open_at(int folder, const char* path, int flags, int mode) {
  int file = syscall(SYS_openat, folder, path, flags, mode);
  char kind = flags & O_PATH ? FOUND : READ;
  if (flags & (O_WRONLY | O_RDWR | O_CREAT)) kind = flags & O_APPEND ? APPENDED : WRITTEN;
  note_outcome(kind == READ && flags & O_DIRECTORY ? LISTED : kind, folder, path, file < 0);
  return file;
}

static int looked_at(int folder, const char* path, long result) {
  note_outcome(FOUND, folder, path, result < 0);
  return result;
}

#define OPEN(name) HOOK(int, name, (const char* path, int flags, int mode)) { return open_at(AT_FDCWD, path, flags, mode); }
#define OPEN_AT(name) HOOK(int, name, (int at, const char* path, int flags, int mode)) { return open_at(at, path, flags, mode); }
OPEN(open) OPEN(open64) OPEN(__open_2) OPEN(__open64_2)
OPEN_AT(openat) OPEN_AT(openat64) OPEN_AT(__openat_2) OPEN_AT(__openat64_2)

#define FOPEN(name) \
  HOOK(void*, name, (const char* path, const char* mode, void* old)) { \
    void* stream = NEXT(name)(path, mode, old); \
    note_outcome(*mode == 'a' ? APPENDED : strpbrk(mode, "w+") ? WRITTEN : READ, AT_FDCWD, path, !stream); \
    return stream; \
  }
FOPEN(fopen) FOPEN(fopen64) FOPEN(freopen) FOPEN(freopen64)

HOOK(void*, opendir, (const char* path)) {
  void* listing = NEXT(opendir)(path);
  note_outcome(LISTED, AT_FDCWD, path, !listing);
  return listing;
}

#define LOOK(name, parameters, at, call, ...) \
  HOOK(int, name, parameters) { return looked_at(at, path, syscall(call, at, path, __VA_ARGS__)); }
#define STAT(name, flags) \
  LOOK(name, (const char* path, void* status), AT_FDCWD, SYS_newfstatat, status, flags)
#define OLD_STAT(name, flags) \
  LOOK(name, (int version, const char* path, void* status), AT_FDCWD, SYS_newfstatat, status, flags)
#define STAT_AT(name) LOOK(name, (int at, const char* path, void* status, int flags), at, SYS_newfstatat, status, flags)
STAT(stat, 0) STAT(stat64, 0) STAT(lstat, AT_SYMLINK_NOFOLLOW) STAT(lstat64, AT_SYMLINK_NOFOLLOW)
OLD_STAT(__xstat, 0) OLD_STAT(__xstat64, 0) OLD_STAT(__lxstat, AT_SYMLINK_NOFOLLOW) OLD_STAT(__lxstat64, AT_SYMLINK_NOFOLLOW)
STAT_AT(fstatat) STAT_AT(fstatat64)
LOOK(statx, (int at, const char* path, int flags, int mask, void* status), at, SYS_statx, flags, mask, status)
LOOK(access, (const char* path, int mode), AT_FDCWD, SYS_faccessat, mode)
HOOK(int, eaccess, (const char* path, int mode)) { return looked_at(AT_FDCWD, path, NEXT(eaccess)(path, mode)); }
HOOK(int, faccessat, (int at, const char* path, int mode, int flags)) {
  return looked_at(at, path, NEXT(faccessat)(at, path, mode, flags));
}

HOOK(char*, getenv, (const char* name)) {
  note(VARIABLE, -1, name);
  return variable(name);
}

/* Preprocessors call these for `__DATE__`, `__TIME__` and `__TIMESTAMP__`. An interpreter calls them as it starts. */
#define CALENDAR(name) \
  HOOK(void*, name, (void* time, void* result)) { \
    if (!is_interpreter) note(CLOCK, -1, ""); \
    return NEXT(name)(time, result); \
  }
CALENDAR(localtime) CALENDAR(localtime_r) CALENDAR(gmtime) CALENDAR(gmtime_r)

/* The messages go into a file, on their way to the terminal that this variable stands for. */
HOOK(int, isatty, (int file)) {
  char settings[256];
  return (file == STDERR_FILENO && variable("KERNELKILN_TERMINAL")) || !syscall(SYS_ioctl, file, TCGETS, settings);
}

/* The C library searches PATH with functions of its own. Returns the name that it will start the program by. */
static const char* searched(const char* name, char path[PATH_MAX]) {
  for (const char *folder = variable("PATH"), *end; folder && !strchr(name, '/'); folder = *end ? end + 1 : 0) {
    end = strchrnul(folder, ':');
    if (end - folder + strlen(name) + 2 > PATH_MAX) continue;
    strcpy(end == folder ? path : stpcpy(mempcpy(path, folder, end - folder), "/"), name);
    if (!hook_access(path, X_OK)) return path;
  }
  return name;
}

static void note_not_started(const char* path) {
  int given_errno = errno;
  note(NOT_STARTED, -1, path);
  hook_access(path, F_OK);
  errno = given_errno;
}

#define START(type, name, parameters, program, has_failed, ...) \
  HOOK(type, name, parameters) { \
    char found[PATH_MAX]; \
    const char* started = program; \
    note(STARTING, -1, started); \
    type result = NEXT(name)(__VA_ARGS__); \
    if (has_failed) note_not_started(started); \
    return result; \
  }
#define EXEC(name, program) \
  START(int, name, (const char* path, void* words, void* variables), program, 1, path, words, variables)
#define SPAWN(name, program) \
  START(int, name, (void* pid, const char* path, void* files, void* options, void* words, void* variables), program, \
        result, pid, path, files, options, words, variables)
EXEC(execve, path) EXEC(execv, path) EXEC(execvp, searched(path, found)) EXEC(execvpe, searched(path, found))
SPAWN(posix_spawn, path) SPAWN(posix_spawnp, searched(path, found))
START(int, system, (const char* line), "/bin/sh", result < 0, line)
START(void*, popen, (const char* line, const char* mode), "/bin/sh", !result, line, mode)

#define EXEC_LIST(name, with_array, variables) \
  HOOK(int, name, (const char* path, const char* first, ...)) { \
    const char* words[1024] = {first}; \
    va_list rest; \
    va_start(rest, first); \
    for (int count = 1; words[count - 1] && count < 1023; ++count) words[count] = va_arg(rest, const char*); \
    return hook_##with_array(path, words, variables); \
  }
EXEC_LIST(execl, execv, 0) EXEC_LIST(execlp, execvp, 0) EXEC_LIST(execle, execve, va_arg(rest, void*))

static int note_library(struct dl_phdr_info* library, size_t size, void* has_begun) {
  static unsigned long long loads_noted;
  if (library->dlpi_adds == loads_noted && !*(int*)has_begun) return 1;
  loads_noted = library->dlpi_adds, *(int*)has_begun = 1;
  if (strchr(library->dlpi_name, '/')) note(LIBRARY, AT_FDCWD, library->dlpi_name);
  return 0;
}

/* By its end, a program may have loaded more. */
__attribute__((destructor)) static void note_libraries(void) { dl_iterate_phdr(note_library, &(int){0}); }

__attribute__((constructor)) static void note_program(void) {
  const char* started_as = (const char*)getauxval(AT_EXECFN);
  char program[PATH_MAX] = "";
  struct stat named, running;
  syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", program, sizeof program - 1);
  is_interpreter = !syscall(SYS_newfstatat, AT_FDCWD, started_as, &named, 0) &&
                   !syscall(SYS_newfstatat, AT_FDCWD, program, &running, 0) && named.st_ino != running.st_ino;
  is_shell = strlen(program) > 2 && !strcmp(program + strlen(program) - 2, "sh");
  if (is_interpreter) note(SCRIPT, AT_FDCWD, started_as);
  note(EXECUTED, AT_FDCWD, is_interpreter ? program : started_as);
  note_libraries();
}

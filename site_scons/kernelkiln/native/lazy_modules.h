/* Getting the code of a lazy file's kernel: from its own object, from the cache, or from `kernelkiln first-use`. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lazy_records.h"

enum { MOST_PASSES = 16, MOST_MODULE_BYTES = 1 << 30 };

/* What is looked for: the code of one kernel of a file, for each of the passes that this machine's GPUs need. */
typedef struct {
  const Record* file;
  const char* kernel;
  int count;
  unsigned char passes[MOST_PASSES];
  Record* modules[MOST_PASSES];
} Search;

static const char* name_of(const Record* file) { return data_of(record_of(file, NAME)); }

static const char* variable(const char* name) {
  const char* text = secure_getenv(name);
  return text && *text ? text : NULL;
}

static int is_turned_off(const char* name) {
  const char* text = variable(name);
  return text && !(strcmp(text, "0") && strcasecmp(text, "off") && strcasecmp(text, "no") && strcasecmp(text, "false"));
}

/* Anybody could put a file at a path in /tmp, or at one that is left over from another machine. */
static int is_own_or_roots(int descriptor) {
  /* The library's `fstat` is newer than some systems that objects are linked for. */
  struct stat status;
  return !syscall(SYS_fstat, descriptor, &status) && (status.st_uid == geteuid() || !status.st_uid);
}

static int read_all(int descriptor, void* into, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t count = read(descriptor, (char*)into + done, size - done);
    if (!count || (count < 0 && errno != EINTR)) return 0;
    if (count > 0) done += count;
  }
  return 1;
}

static void send_all(int socket, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t count = send(socket, (const char*)data + done, size - done, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return;
    if (count > 0) done += count;
  }
}

/* The next module of the file, or NULL. The caller frees it. */
static Record* read_module(int descriptor, const Record* file) {
  Record header;
  if (!read_all(descriptor, &header, sizeof header) || header.size > MOST_MODULE_BYTES) return NULL;
  Record* module = malloc(bytes_of(&header));
  if (!module) return NULL;
  *module = header;
  if (read_all(descriptor, module + 1, bytes_of(&header) - sizeof header) && is_module_of(module, file)) return module;
  free(module);
  return NULL;
}

static void forget_modules(Search* search) {
  for (int at = 0; at < search->count; ++at) {
    free(search->modules[at]);
    search->modules[at] = NULL;
  }
}

static Record* built_in_module(const Record* file, uint64_t name_hash, unsigned pass) {
  for (const Record* module = file; (module = record_of(behind(module), MODULE));) {
    if (module->module.name_hash != name_hash || module->module.pass != pass) continue;
    Record* copy = malloc(bytes_of(module));
    return copy ? memcpy(copy, module, bytes_of(module)) : NULL;
  }
  return NULL;
}

static Record* module_in(const char* cache, int is_in_tmp, const Record* file, uint64_t name_hash, unsigned pass) {
  char key[2 * sizeof file->key + 1], path[2 * PATH_MAX];
  for (size_t at = 0; at < sizeof file->key; ++at) sprintf(key + 2 * at, "%02x", file->key[at]);
  snprintf(path, sizeof path, "%s/v2/kernels/%.2s/%s-%016llx-%u", cache, key, key, (unsigned long long)name_hash, pass);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return NULL;
  Record* module = !is_in_tmp || is_own_or_roots(descriptor) ? read_module(descriptor, file) : NULL;
  /* Pruning removes what was used least recently. */
  futimens(descriptor, NULL);
  close(descriptor);
  if (!module || (module->module.name_hash == name_hash && module->module.pass == pass)) return module;
  free(module);
  return NULL;
}

/* The folders are those of settings.py: the user's cache, and the one that stands in where that cannot be written. */
static Record* cached_module(const Record* file, uint64_t name_hash, unsigned pass) {
  const char *named = variable("KERNELKILN_CACHE"), *caches = variable("XDG_CACHE_HOME"), *home = variable("HOME");
  char folder[PATH_MAX] = "";
  if (is_turned_off("KERNELKILN_CACHE")) return NULL;
  if (named && home && !strncmp(named, "~/", 2)) snprintf(folder, sizeof folder, "%s%s", home, named + 1);
  else if (named) snprintf(folder, sizeof folder, "%s", named);
  else if (caches) snprintf(folder, sizeof folder, "%s/kernelkiln/cache", caches);
  else if (home) snprintf(folder, sizeof folder, "%s/.cache/kernelkiln/cache", home);
  Record* module = *folder ? module_in(folder, 0, file, name_hash, pass) : NULL;
  snprintf(folder, sizeof folder, "%s/kernelkiln-cache-%u/cache", variable("TMPDIR") ?: "/tmp", (unsigned)geteuid());
  return module ?: module_in(folder, 1, file, name_hash, pass);
}

/* Whether a module of that name is at hand for every pass. */
static int find_modules(Search* search, const char* name) {
  uint64_t hash = hash_of_name(name);
  for (int at = 0; at < search->count; ++at) {
    unsigned pass = search->passes[at];
    search->modules[at] = built_in_module(search->file, hash, pass) ?: cached_module(search->file, hash, pass);
    if (!search->modules[at]) {
      forget_modules(search);
      return 0;
    }
  }
  return 1;
}

typedef struct { const void* address; char path[PATH_MAX]; } Holder;

static int note_if_holder(struct dl_phdr_info* object, size_t size, void* wanted) {
  Holder* holder = wanted;
  for (const ElfW(Phdr)* segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; ++segment) {
    if (segment->p_type != PT_LOAD) continue;
    if ((uintptr_t)holder->address - object->dlpi_addr - segment->p_vaddr >= segment->p_memsz) continue;
    if (*object->dlpi_name) snprintf(holder->path, sizeof holder->path, "%s", object->dlpi_name);
    else if (readlink("/proc/self/exe", holder->path, sizeof holder->path - 1) < 0) strcpy(holder->path, "PROGRAM");
    return 1;
  }
  return 0;
}

static int is_trusted_program(const char* path) {
  int descriptor = open(path, O_PATH | O_CLOEXEC);
  if (descriptor < 0) return 0;
  int is_trusted = is_own_or_roots(descriptor) && !access(path, X_OK);
  close(descriptor);
  return is_trusted;
}

/* That of the library's own Python environment, or the one that built it, or the one on PATH. */
static const char* find_kernelkiln(const Record* file, const char* holder, char beside[PATH_MAX]) {
  const char* packages = strstr(holder, "/lib/python") ?: strstr(holder, "/lib64/python");
  const Record* builder = record_of(file, PROGRAM);
  snprintf(beside, PATH_MAX, "%.*s/bin/kernelkiln", packages ? (int)(packages - holder) : 0, holder);
  if (packages && !access(beside, X_OK)) return beside;
  return builder && is_trusted_program(data_of(builder)) ? data_of(builder) : "kernelkiln";
}

static int sets(const char* assignment, const char* name) {
  return !strncmp(assignment, name, strlen(name)) && assignment[strlen(name)] == '=';
}

/* With the socket as its input and output. It inherits neither the program's handling of signals, nor what is meant for
   that program's own loader or Python. PYTHONPATH goes behind the standard library: see _kernelkiln_start.py. */
static int start_kernelkiln(pid_t* child, const char* program, const char* holder, int socket) {
  size_t count = 0, kept = 0;
  while (environ && environ[count]) ++count;
  char *arguments[] = {(char*)program, "first-use", "--", (char*)holder, NULL}, *later_path = NULL;
  char** variables = calloc(count + 2, sizeof *variables);
  if (!variables || asprintf(&later_path, "KERNELKILN_PYTHONPATH=%s", variable("PYTHONPATH") ?: "") < 0) return ENOMEM;
  variables[kept++] = later_path;
  for (char** each = environ; count--; ++each) {
    if (sets(*each, "LD_PRELOAD") || sets(*each, "PYTHONHOME") || sets(*each, "PYTHONPATH")) continue;
    variables[kept++] = *each;
  }
  sigset_t none, child_ended;
  sigemptyset(&none);
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setsigdefault(&attributes, &child_ended);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, socket, STDOUT_FILENO);
  if (fcntl(STDERR_FILENO, F_GETFD)) {
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  }
  int error = posix_spawnp(child, program, &actions, &attributes, arguments, variables);
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  free(variables);
  free(later_path);
  return error;
}

static void send_record(int socket, const Record* file, Kind kind, const void* data, uint32_t size) {
  Record header = *file;
  header.kind = kind;
  header.size = size;
  send_all(socket, &header, sizeof header);
  send_all(socket, data, size);
  send_all(socket, (char[8]){0}, bytes_of(&header) - sizeof header - size);
}

/* The text comes from memory, since the library's file may be gone or may be another by now. */
static void send_request(int socket, const Search* search) {
  const Record *file = search->file, *offsets = record_of(file, CHUNK_OFFSETS), *nvcc = record_of(file, NVCC);
  send_all(socket, file, bytes_of(file));
  if (nvcc) send_all(socket, nvcc, bytes_of(nvcc));
  for (const char* place = data_of(offsets); place < data_of(offsets) + offsets->size; place += sizeof(int32_t)) {
    const Record* chunk = (const Record*)(place + *(const int32_t*)place);
    send_all(socket, chunk, bytes_of(chunk));
  }
  send_record(socket, file, WANTED_KERNEL, search->kernel, strlen(search->kernel));
  send_record(socket, file, WANTED_PASSES, search->passes, search->count);
  shutdown(socket, SHUT_WR);
}

/* Returns 0, or the reason why kernelkiln did not start. It says itself why it gives no modules. */
static int ask_kernelkiln(Search* search, const char* holder) {
  char beside[PATH_MAX];
  int ends[2];
  pid_t child;
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return errno;
  int error = start_kernelkiln(&child, find_kernelkiln(search->file, holder, beside), holder, ends[1]);
  close(ends[1]);
  if (!error) send_request(ends[0], search);
  for (int at = 0; !error && at < search->count; ++at) {
    if ((search->modules[at] = read_module(ends[0], search->file))) continue;
    forget_modules(search);
    break;
  }
  close(ends[0]);
  while (!error && waitpid(child, NULL, 0) < 0 && errno == EINTR) {}
  return error;
}

/* Whether it has them all now. They are all the kernel's own, or all the whole file's. */
static int get_modules(Search* search) {
  if ((*search->kernel && find_modules(search, search->kernel)) || find_modules(search, WHOLE_FILE)) return 1;
  Holder holder = {search->file};
  dl_iterate_phdr(note_if_holder, &holder);
  int is_off = is_turned_off("KERNELKILN_ON_DEMAND"), error = is_off ? 0 : ask_kernelkiln(search, holder.path);
  if (search->modules[0]) return 1;
  const char* why = "compiling it failed. To try again outside this program, type";
  if (is_off) why = "KERNELKILN_ON_DEMAND is off. Unset that, or type";
  if (error == ENOENT) why = "kernelkiln was not found. Put it on PATH, or copy the cache that this fills";
  else if (error) why = "kernelkiln could not be started. Type";
  dprintf(STDERR_FILENO, "kernelkiln: error: a kernel of %s is not compiled yet, and %s: kernelkiln warm %s\n",
          name_of(search->file), why, holder.path);
  return 0;
}

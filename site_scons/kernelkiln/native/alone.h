/* Compiling once the service is gone. The build's -j may be far too high, since it did not matter until now.
 *
 * The service has left a file with the number of cores and the path of the library kills.c. A compile locks one byte
 * of it for its core, or all of them after it has been killed. The byte behind those is the head of the line. */
#define TRIES_ALONE 3
#define CORE_POLL_MS 50

static int lock_bytes(int file, int command, short type, off_t start, off_t length) {
  return !RETRIED(fcntl(file, command, &(struct flock){.l_type = type, .l_start = start, .l_len = length}));
}

static void take_cores(int file, int cores, int wants_all) {
  lock_bytes(file, F_SETLK, F_UNLCK, 0, 0);
  if (!lock_bytes(file, F_SETLKW, F_WRLCK, cores, 1)) return;
  if (wants_all) lock_bytes(file, F_SETLKW, F_WRLCK, 0, cores);
  for (int core = 0; !wants_all && !lock_bytes(file, F_SETLK, F_WRLCK, core, 1); core = (core + 1) % cores) {
    if (errno != EAGAIN && errno != EACCES) break;
    if (core == cores - 1) poll(0, 0, CORE_POLL_MS);
  }
  lock_bytes(file, F_SETLK, F_UNLCK, cores, 1);
}

/* Only a compile from files to files may wait for another, or run twice. */
static int is_ordinary_compile(char** arguments) {
  int compiles = 0;
  for (; *arguments; ++arguments) {
    if (!strcmp(*arguments, "-") || strstr(*arguments, "/dev/") || strstr(*arguments, "/proc/")) return 0;
    compiles |= !strcmp(*arguments, "-c") || !strcmp(*arguments, "-dc");
  }
  return compiles;
}

static void go_on_alone(int file, char** arguments) {
  char text[PATH_MAX + 16] = "", *kills_library;
  if (file < 0 || !is_ordinary_compile(arguments) || read(file, text, sizeof text - 1) <= 0) return;
  int cores = strtol(text, &kills_library, 10);
  struct attempt attempt;
  for (int tries = 0; cores > 0; ++tries) {
    take_cores(file, cores, tries);
    if (tries == TRIES_ALONE || !try_as_child(&attempt, -1, arguments, (struct trial){kills_library + 1, "", "", "", ""}))
      return;
    if (!attempt.may_try_again) end_as(attempt.status);
  }
}

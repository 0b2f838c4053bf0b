/* Preloaded into compilers. cicc's allocator and gcc's collector map their heaps themselves, with no advice. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void* mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) {
  /* Looking up the C library's mmap would call the very allocator that is calling this. */
  void* memory = (void*)syscall(SYS_mmap, address, size, protection, flags, file, offset);
  if (memory != MAP_FAILED && (flags & MAP_ANONYMOUS) && size >= 2 << 20) {
    int before = errno;
    madvise(memory, size, MADV_HUGEPAGE);
    errno = before;
  }
  return memory;
}

void* mmap64(void*, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

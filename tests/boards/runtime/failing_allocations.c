// Linked in with --wrap. Every allocation after the first $ALLOCATIONS fails.
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>

void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
void *__real_mmap64(void *at, size_t size, int protection, int flags, int file, off_t offset);

static bool runs_out(void) {
  static long made;
  const char *limit = getenv("ALLOCATIONS");
  if (!limit || made++ < atol(limit)) return false;
  errno = ENOMEM;
  return true;
}

void *__wrap_calloc(size_t count, size_t size) {
  return runs_out() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *memory, size_t size) {
  return runs_out() ? NULL : __real_realloc(memory, size);
}

void *__wrap_mmap64(void *at, size_t size, int protection, int flags, int file, off_t offset) {
  return runs_out() ? MAP_FAILED : __real_mmap64(at, size, protection, flags, file, offset);
}

#include "base.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *blamed_path = "a file";

void fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("skdeploy-runner: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  fflush(stderr);
  _exit(1);
}

void blame_file(const char *path) { blamed_path = path; }

void damaged(const char *symptom) {
  fail("%s is truncated or damaged (%s); build or push it again", blamed_path, symptom);
}

static void *check_allocation(void *memory) {
  if (!memory) fail("out of memory");
  return memory;
}

void *allocate(size_t count, size_t size) {
  return check_allocation(calloc(count ? count : 1, size));
}

void *reallocate(void *memory, size_t count, size_t size) {
  return check_allocation(count > SIZE_MAX / size ? NULL : realloc(memory, count * size));
}

Bytes map_file(const char *path) {
  blame_file(path);
  struct stat status;
  int file = open(path, O_RDONLY);
  if (file < 0 || fstat(file, &status) != 0) fail("cannot open %s: %s", path, strerror(errno));
  if (!S_ISREG(status.st_mode)) fail("cannot map %s: it is not a regular file", path);
  if (status.st_size == 0) damaged("it is empty");
  uint64_t size = (uint64_t)status.st_size;
  if (size > PTRDIFF_MAX) fail("%s does not fit a 32-bit address space", path);
  void *data = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, file, 0);
  if (data == MAP_FAILED)
    fail("cannot map %s (%" PRIu64 " MiB): %s", path, size >> 20, strerror(errno));
  close(file);
  return (Bytes){data, (size_t)size};
}

#include "os/pages.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

Bytes map_file(Trap *trap, const char *path) {
  trap->blamed_path = path;
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) fail(trap, SKD_UNREADABLE, "cannot open %.300s: %s", path, strerror(errno));
  struct stat status;
  bool is_regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  uint64_t size = is_regular ? (uint64_t)status.st_size : 0;
  void *data = MAP_FAILED;
  if (size && size <= PTRDIFF_MAX) data = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, file, 0);
  int error = errno;
  close(file);
  if (!is_regular) fail(trap, SKD_UNREADABLE, "cannot map %.300s: it is not a regular file", path);
  if (size == 0) damaged(trap, "it is empty");
  if (size > PTRDIFF_MAX)
    fail(trap, SKD_NO_MEMORY, "%.300s does not fit a 32-bit address space", path);
  if (data == MAP_FAILED)
    fail(trap, error == ENOMEM ? SKD_NO_MEMORY : SKD_UNREADABLE,
         "cannot map %.300s (%" PRIu64 " MiB): %s", path, size >> 20,
         error == ENOMEM ? "out of memory" : strerror(error));
  // Otherwise a file that has left the page cache comes back in small pages, which miss the TLB.
  madvise(data, (size_t)size, MADV_HUGEPAGE);
  return (Bytes){data, (size_t)size};
}

uint8_t *map_pages(size_t size) {
  void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

uint8_t *grow_pages(uint8_t *pages, size_t size, size_t new_size) {
  void *moved = mremap(pages, size, new_size, MREMAP_MAYMOVE);
  return moved == MAP_FAILED ? NULL : moved;
}

void unmap(Bytes mapped) {
  if (mapped.data) munmap((void *)mapped.data, mapped.size);
}

void drop_file_pages(Bytes part) {
  size_t before = (uintptr_t)part.data % page_size();
  madvise((void *)(part.data - before), before + part.size, MADV_DONTNEED);
}

size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

uint64_t physical_memory(void) { return (uint64_t)sysconf(_SC_PHYS_PAGES) * page_size(); }

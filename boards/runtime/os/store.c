#include "os/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/pages.h"

enum { KEY_DIGITS = 32 };

// Fletcher's sums over 32-bit words. They guard against damage, not tampering, at memory speed.
typedef struct {
  uint64_t sum, sum_of_sums;
} Checksum;
static const Checksum NO_CHECKSUM = {.sum = 1};

static Checksum add_to_checksum(Checksum checksum, Bytes bytes) {
  for (size_t at = 0; at < bytes.size; at += 4) {
    uint32_t word = 0;
    if (bytes.size - at >= 4)
      memcpy(&word, bytes.data + at, 4);
    else
      memcpy(&word, bytes.data + at, bytes.size - at);
    checksum.sum += word;
    checksum.sum_of_sums += checksum.sum;
  }
  return checksum;
}

static bool name_file(char path[PATH_MAX], StoreEntry entry, const char *suffix) {
  return entry.folder && snprintf(path, PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 ".%s",
                                  entry.folder, entry.key[0], entry.key[1], suffix) < PATH_MAX;
}

static void make_parents(char *path) {
  for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = 0;
    mkdir(path, 0777);
    *slash = '/';
  }
}

// Unfinished files count too, and so do those that skdeploy wrote from a shell.
static bool is_ours(const char *name) {
  return strspn(name, "0123456789abcdef") == KEY_DIGITS && name[KEY_DIGITS] == '.';
}

static bool is_earlier(struct timespec a, struct timespec b) {
  return a.tv_sec != b.tv_sec ? a.tv_sec < b.tv_sec : a.tv_nsec < b.tv_nsec;
}

// Returns the size of our files, and names the oldest of them.
static uint64_t measure(DIR *folder, char oldest[NAME_MAX + 1]) {
  uint64_t total = 0;
  struct timespec earliest = {0};
  *oldest = 0;
  rewinddir(folder);
  for (struct dirent *file; (file = readdir(folder));) {
    struct stat status;
    if (!is_ours(file->d_name) || fstatat(dirfd(folder), file->d_name, &status, 0) != 0) continue;
    total += (uint64_t)status.st_size;
    if (*oldest && !is_earlier(status.st_mtim, earliest)) continue;
    earliest = status.st_mtim;
    snprintf(oldest, NAME_MAX + 1, "%s", file->d_name);
  }
  return total;
}

static bool shrink_to(const char *path, uint64_t size) {
  DIR *folder = opendir(path);
  if (!folder) return false;
  char oldest[NAME_MAX + 1];
  bool fits;
  while (!(fits = measure(folder, oldest) <= size) && unlinkat(dirfd(folder), oldest, 0) == 0) {
  }
  closedir(folder);
  return fits;
}

static bool write_all(int file, Bytes bytes) {
  while (bytes.size) {
    ssize_t count = write(file, bytes.data, bytes.size);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    bytes = (Bytes){bytes.data + count, bytes.size - (size_t)count};
  }
  return true;
}

static bool write_with_checksum(int file, const Bytes *parts, size_t count) {
  Checksum checksum = NO_CHECKSUM;
  for (size_t i = 0; i < count; i++) {
    checksum = add_to_checksum(checksum, parts[i]);
    if (!write_all(file, parts[i])) return false;
  }
  return write_all(file, (Bytes){(const uint8_t *)&checksum, sizeof checksum});
}

void store_parts(StoreEntry entry, const Bytes *parts, size_t count, uint64_t budget) {
  uint64_t size = sizeof(Checksum);
  for (size_t i = 0; i < count; i++) size += parts[i].size;
  char path[PATH_MAX], draft[PATH_MAX], suffix[64];
  // No other writer has this process's id and this thread's stack.
  snprintf(suffix, sizeof suffix, "%ld-%" PRIxPTR ".part", (long)getpid(), (uintptr_t)suffix);
  if (size > budget || !name_file(path, entry, "bin") || !name_file(draft, entry, suffix)) return;
  make_parents(path);
  unlink(path);
  if (!shrink_to(entry.folder, budget - size)) return;
  int file = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return;
  bool is_whole = write_with_checksum(file, parts, count);
  if (close(file) != 0 || !is_whole || rename(draft, path) != 0) unlink(draft);
}

typedef struct {
  Trap trap;
  char path[PATH_MAX];
  Bytes mapped;
} Loading;

static void map_stored(void *context) {
  Loading *loading = context;
  loading->mapped = map_file(&loading->trap, loading->path);
}

Stored load_stored(StoreEntry entry) {
  Loading loading = {0};
  if (name_file(loading.path, entry, "bin")) attempt(&loading.trap, map_stored, &loading);
  Stored stored = {.mapped = loading.mapped};
  if (stored.mapped.size < sizeof(Checksum)) return stored;
  Bytes contents = {stored.mapped.data, stored.mapped.size - sizeof(Checksum)};
  Checksum checksum = add_to_checksum(NO_CHECKSUM, contents);
  if (!memcmp(&checksum, contents.data + contents.size, sizeof checksum))
    stored.contents = contents;
  return stored;
}

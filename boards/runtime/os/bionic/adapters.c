// The runtime is compiled against musl's headers, since Zig has none for bionic. These stand
// between the two wherever a structure, a constant or a name differs. The linker sends a call of
// NAME to __wrap_NAME, and one of __real_NAME to bionic. bionic.py lists what needs no help.
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base.h"

int *__errno(void);
int *__wrap___errno_location(void) { return __errno(); }

// Clang calls it in place of memcmp, where it believes that the C library has it.
__attribute__((no_builtin)) int __wrap_bcmp(const void *a, const void *b, size_t size) {
  return memcmp(a, b, size);
}

long __real_sysconf(int name);
long __wrap_sysconf(int name) {
  enum { BIONIC_PAGE_SIZE = 0x27, BIONIC_PHYSICAL_PAGES = 0x62 };
  if (name == _SC_PAGESIZE) return __real_sysconf(BIONIC_PAGE_SIZE);
  if (name == _SC_PHYS_PAGES) return __real_sysconf(BIONIC_PHYSICAL_PAGES);
  abort();  // Another number would mean something else to bionic.
}

// Android's libraries have no version in their names, and its 32-bit RTLD_NOW is 0.
void *__real_dlopen(const char *name, int flags);
void *__wrap_dlopen(const char *name, int flags) {
  if (flags != RTLD_NOW) abort();
  if (strcmp(name, "libvulkan.so.1") == 0) name = "libvulkan.so";
  return __real_dlopen(name, sizeof(long) == 8 ? RTLD_NOW : 0);
}

typedef struct {
#ifdef __LP64__
  int flags;
  void (*handler)(int);
  unsigned long mask;
#else
  void (*handler)(int);
  unsigned long mask;
  int flags;
#endif
  void (*restorer)(void);
} BionicAction;

int __real_sigaction(int number, const BionicAction *action, BionicAction *before);
int __wrap_sigaction(int number, const struct sigaction *action, struct sigaction *before) {
  BionicAction wanted = {0}, found = {0};
  if (action) {
    wanted = (BionicAction){.handler = action->sa_handler, .flags = action->sa_flags};
    memcpy(&wanted.mask, &action->sa_mask, sizeof wanted.mask);
  }
  int result = __real_sigaction(number, action ? &wanted : NULL, &found);
  if (before) {
    *before = (struct sigaction){.sa_handler = found.handler, .sa_flags = found.flags};
    memcpy(&before->sa_mask, &found.mask, sizeof found.mask);
  }
  return result;
}

// musl's attributes of a condition are too small for bionic's, so they only note the clock.
int __wrap_pthread_condattr_init(pthread_condattr_t *attributes) {
  attributes->__attr = CLOCK_REALTIME;
  return 0;
}

int __wrap_pthread_condattr_setclock(pthread_condattr_t *attributes, clockid_t clock) {
  attributes->__attr = (unsigned)clock;
  return 0;
}

int __real_pthread_condattr_init(long *attributes);
int __real_pthread_condattr_setclock(long *attributes, clockid_t clock);
int __real_pthread_cond_init(pthread_cond_t *condition, const long *attributes);
int __wrap_pthread_cond_init(pthread_cond_t *condition, const pthread_condattr_t *attributes) {
  long theirs;
  __real_pthread_condattr_init(&theirs);
  if (attributes) __real_pthread_condattr_setclock(&theirs, (clockid_t)attributes->__attr);
  return __real_pthread_cond_init(condition, &theirs);
}

// bionic's reports a missing program only as the child's exit status.
int __wrap_posix_spawnp(pid_t *child, const char *name, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, char *const words[],
                        char *const environment[]) {
  const char *folders = getenv("PATH");
  for (Bytes rest = bytes_of(folders ? folders : ""); rest.size;) {
    Bytes folder = take_until(&rest, ':');
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%.*s/%s", TEXT(folder), name) < PATH_MAX &&
        access(path, X_OK) == 0)
      return posix_spawn(child, path, actions, attributes, words, environment);
  }
  return ENOENT;
}

void *mmap64(void *address, size_t size, int protection, int flags, int file, off_t offset);
void *__wrap_mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
  return mmap64(address, size, protection, flags, file, offset);
}

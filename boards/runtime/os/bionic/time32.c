// On 32-bit ARM, musl counts seconds in 64 bits, and has other names for the functions that this
// affects. bionic counts in 32.
#ifndef __LP64__
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <sys/stat.h>
#include <time.h>

typedef struct {
  long seconds, nanoseconds;
} ShortTime;

// musl's headers would rename a call of these.
void *bionic_dlsym(void *library, const char *name) __asm__("dlsym");
long bionic_time(long *seconds) __asm__("time");
int bionic_clock_gettime(clockid_t clock, ShortTime *time) __asm__("clock_gettime");
struct tm *bionic_gmtime_r(const long *seconds, struct tm *fields) __asm__("gmtime_r");
struct tm *bionic_localtime_r(const long *seconds, struct tm *fields) __asm__("localtime_r");
int bionic_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                     const ShortTime *deadline) __asm__("pthread_cond_timedwait");
int bionic_stat(const char *path, struct stat *status) __asm__("stat");
int bionic_lstat(const char *path, struct stat *status) __asm__("lstat");
int bionic_fstat(int file, struct stat *status) __asm__("fstat");
int bionic_fstatat(int folder, const char *path, struct stat *status, int flags) __asm__("fstatat");

static long narrow(time_t seconds) {
  return seconds > LONG_MAX ? LONG_MAX : seconds < LONG_MIN ? LONG_MIN : (long)seconds;
}

void *__wrap___dlsym_time64(void *library, const char *name) { return bionic_dlsym(library, name); }

time_t __wrap___time64(time_t *seconds) {
  time_t now = bionic_time(NULL);
  if (seconds) *seconds = now;
  return now;
}

int __wrap___clock_gettime64(clockid_t clock, struct timespec *time) {
  ShortTime now = {0};
  int result = bionic_clock_gettime(clock, &now);
  *time = (struct timespec){.tv_sec = now.seconds, .tv_nsec = now.nanoseconds};
  return result;
}

struct tm *__wrap___gmtime64_r(const time_t *seconds, struct tm *fields) {
  return narrow(*seconds) == *seconds ? bionic_gmtime_r(&(long){narrow(*seconds)}, fields) : NULL;
}

struct tm *__wrap___localtime64_r(const time_t *seconds, struct tm *fields) {
  return narrow(*seconds) == *seconds ? bionic_localtime_r(&(long){narrow(*seconds)}, fields)
                                      : NULL;
}

int __wrap___pthread_cond_timedwait_time64(pthread_cond_t *condition, pthread_mutex_t *mutex,
                                           const struct timespec *deadline) {
  ShortTime theirs = {narrow(deadline->tv_sec), deadline->tv_nsec};
  return bionic_timedwait(condition, mutex, &theirs);
}

// musl's structure is bionic's, with the wide times added at its end.
#define WIDE(time) ((struct timespec){.tv_sec = (time).tv_sec, .tv_nsec = (time).tv_nsec})
static int widen(int result, struct stat *status) {
  if (result) return result;
  status->st_atim = WIDE(status->__st_atim32);
  status->st_mtim = WIDE(status->__st_mtim32);
  status->st_ctim = WIDE(status->__st_ctim32);
  return 0;
}

int __wrap___stat_time64(const char *path, struct stat *status) {
  return widen(bionic_stat(path, status), status);
}

int __wrap___lstat_time64(const char *path, struct stat *status) {
  return widen(bionic_lstat(path, status), status);
}

int __wrap___fstat_time64(int file, struct stat *status) {
  return widen(bionic_fstat(file, status), status);
}

int __wrap___fstatat_time64(int folder, const char *path, struct stat *status, int flags) {
  return widen(bionic_fstatat(folder, path, status, flags), status);
}
#endif

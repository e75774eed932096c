// How fast this machine reads memory, in GB/s: the limit on decoding.
//
//   bandwidth FILE THREADS
//
// It maps the file, as a runner does, and gives the best of several ways to read it. They take
// turns, so that a lucky moment favours none.

#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MOST_THREADS = 64, WAYS = 12, TURNS = 5, PASSES = 2 };
// A compiler splits a vector that is wider than the CPU's through the stack.
typedef uint64_t Part __attribute__((vector_size(16)));
typedef struct {
  Part parts[4];
} Line;

static const Line *file;
static size_t lines_ahead;     // How far ahead it asks for lines, if at all.
static size_t share, streams;  // A thread reads `share` lines a pass, in several places at once.

static void *read_share(void *thread) {
  const Line *first = file + (uintptr_t)thread * share;
  size_t run = share / streams;
  Part total = {0};
  for (int pass = 0; pass < PASSES; pass++)
    for (const Line *line = first; line < first + run; line++)
      for (size_t stream = 0; stream < streams; stream++) {
        if (lines_ahead) __builtin_prefetch(line + stream * run + lines_ahead);
        total += line[stream * run].parts[0] + line[stream * run].parts[2];
      }
  volatile Part kept = total;
  (void)kept;
  return NULL;
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

static double time_threads(size_t threads) {
  pthread_t handles[MOST_THREADS];
  double start = seconds();
  for (uintptr_t n = 0; n < threads; n++) pthread_create(handles + n, NULL, read_share, (void *)n);
  for (size_t n = 0; n < threads; n++) pthread_join(handles[n], NULL);
  return seconds() - start;
}

int main(int count, char **arguments) {
  int descriptor = count == 3 ? open(arguments[1], O_RDONLY) : -1;
  size_t size = lseek(descriptor, 0, SEEK_END), threads = count == 3 ? atoi(arguments[2]) : 0;
  file = mmap(NULL, size, PROT_READ, MAP_SHARED | MAP_POPULATE, descriptor, 0);
  if (file == MAP_FAILED || threads < 1 || threads > MOST_THREADS) {
    fputs("usage: bandwidth FILE THREADS\n", stderr);
    return 1;
  }
  share = size / sizeof(Line) / threads;
  double taken[WAYS] = {0}, shortest = 1e9;
  for (int turn = 0; turn < TURNS; turn++)
    for (int way = 0; way < WAYS; way++) {
      streams = 1u << way / 3;
      lines_ahead = 4 * (way % 3);
      taken[way] += time_threads(threads);
    }
  for (int way = 0; way < WAYS; way++)
    if (taken[way] < shortest) shortest = taken[way];
  printf("%.2f\n", 1e-9 * TURNS * PASSES * size / shortest);
  return 0;
}

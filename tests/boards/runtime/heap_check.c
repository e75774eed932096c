// Threads trade blocks of program/heap.c, each filled with a byte of its own. Prints the resident
// pages after each round of short-lived threads.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCKS = 64, THREADS = 8, ROUNDS = 40, STEPS = 200 };

static struct Block {
  pthread_mutex_t lock;
  unsigned char *data, fill;
  size_t size;
} blocks[BLOCKS];

static void require_fill(const struct Block *block, size_t size, unsigned char fill) {
  for (size_t i = 0; i < size; i++)
    if (block->data[i] != fill) abort();
}

static void *trade(void *start) {
  unsigned seed = (unsigned)(uintptr_t)start;
  for (int step = 0; step < STEPS; step++) {
    struct Block *block = &blocks[rand_r(&seed) % BLOCKS];
    // Near a power of two, where the classes meet.
    size_t size = ((size_t)32 << rand_r(&seed) % 12) - (size_t)(rand_r(&seed) % 32);
    pthread_mutex_lock(&block->lock);
    require_fill(block, block->size, block->fill);
    if (rand_r(&seed) % 2) {
      block->data = realloc(block->data, size);
      require_fill(block, size < block->size ? size : block->size, block->fill);
    } else {
      free(block->data);
      block->data = calloc(size, 1);
      require_fill(block, size, 0);
    }
    if ((uintptr_t)block->data % _Alignof(long double)) abort();
    memset(block->data, block->fill = (unsigned char)seed, block->size = size);
    pthread_mutex_unlock(&block->lock);
  }
  return NULL;
}

int main(void) {
  void *volatile refused[] = {calloc(SIZE_MAX / 2, 4), malloc(SIZE_MAX - 1)};
  if (refused[0] || refused[1]) return 1;
  for (uintptr_t round = 0; round < ROUNDS; round++) {
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
      pthread_create(&threads[i], NULL, trade, (void *)(round * THREADS + i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    unsigned long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    if (fscanf(file, "%*u %lu", &pages) != 1) return 1;
    fclose(file);
    printf("%lu\n", pages);
  }
}

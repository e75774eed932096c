// Memory for buffers. Blocks are anonymous mappings, so pages that are never written cost nothing.
// Freed ones are kept for the next token, which then needs no system call and takes no page fault.
#include <sys/mman.h>

#include "object.h"

enum {
  SMALLEST_BLOCK = 4096,
  MOST_IDLE = 64,
  STALE_AFTER = 512,  // requests that did not want a block, such as prefill's during decoding
};

static struct {
  Block block;
  uint64_t since;
} idle[MOST_IDLE];
static size_t idle_count;
static uint64_t requests;

static Block remove_idle(size_t index) {
  Block block = idle[index].block;
  idle[index] = idle[--idle_count];
  return block;
}

static void unmap_idle(size_t smaller_than) {
  for (size_t i = idle_count; i-- > 0;) {
    if (idle[i].block.capacity >= smaller_than && requests - idle[i].since < STALE_AFTER) continue;
    Block block = remove_idle(i);
    munmap(block.data, block.capacity);
  }
}

// Rounds up by at most a sixteenth, so that a buffer which grows with the position seldom moves.
static size_t capacity_for(size_t size) {
  size_t step = SMALLEST_BLOCK;
  while (step <= size / 32) step *= 2;
  return (size_t)align_up(size + BUFFER_ALIGNMENT, step);
}

static Block map_block(size_t capacity) {
  void *data = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return (Block){data == MAP_FAILED ? NULL : data, capacity};
}

static Block best_idle_block(size_t capacity) {
  size_t best = idle_count;
  for (size_t i = 0; i < idle_count; i++) {
    size_t offered = idle[i].block.capacity;
    bool fits = offered >= capacity && offered / 4 <= capacity;
    if (fits && (best == idle_count || offered < idle[best].block.capacity)) best = i;
  }
  return best < idle_count ? remove_idle(best) : (Block){0};
}

static Block find_block(size_t capacity) {
  Block block = best_idle_block(capacity);
  // Smaller blocks may have been outgrown. Those that are still wanted are soon mapped again.
  unmap_idle(block.data ? 0 : capacity);
  if (!block.data) block = map_block(capacity);
  if (block.data) return block;
  unmap_idle(SIZE_MAX);
  return map_block(capacity);
}

Block take_block(uint64_t size) {
  requests++;
  Block block = size < PTRDIFF_MAX ? find_block(capacity_for((size_t)size)) : (Block){0};
  if (!block.data) fail("out of memory: cannot allocate a buffer of %" PRIu64 " bytes", size);
  return block;
}

void give_back_block(Block block) {
  if (idle_count == MOST_IDLE) {
    munmap(block.data, block.capacity);
    return;
  }
  idle[idle_count].block = block;
  idle[idle_count++].since = requests;
}

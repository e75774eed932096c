// Memory for buffers. Freed blocks are kept for the next token, which then needs no call to the
// system or the driver, and takes no page fault.
#include "hal/hal.h"

enum {
  SMALLEST_BLOCK = 4096,
  STALE_AFTER = 512,  // requests that did not want a block, such as prefill's during decoding
};

static Block remove_idle(Device *device, size_t index) {
  Block block = device->idle[index].block;
  device->idle[index] = device->idle[--device->idle_count];
  return block;
}

static void free_idle(Device *device, size_t smaller_than) {
  for (size_t i = device->idle_count; i-- > 0;) {
    bool is_stale = device->block_requests - device->idle[i].since >= STALE_AFTER;
    if (is_stale || device->idle[i].block.capacity < smaller_than)
      device->backend->free(device, remove_idle(device, i));
  }
}

void free_idle_blocks(Device *device) { free_idle(device, SIZE_MAX); }

static _Noreturn void run_out(Device *device, uint64_t size) {
  fail(device->trap, SKD_NO_MEMORY, "out of memory: cannot allocate a buffer of %" PRIu64 " bytes",
       size);
}

// Kernels may read a whole vector past a buffer's last element.
static size_t capacity_for(Device *device, uint64_t size, size_t step) {
  if (size >= PTRDIFF_MAX) run_out(device, size);
  return (size_t)align_up(size + BUFFER_ALIGNMENT, step);
}

// At most a sixteenth of the size, so that a buffer which grows with the position seldom moves.
static size_t step_for(uint64_t size) {
  size_t step = SMALLEST_BLOCK;
  while (step <= size / 32 && step < PTRDIFF_MAX / 32) step *= 2;
  return step;
}

static Block best_idle_block(Device *device, size_t capacity) {
  size_t best = device->idle_count, best_capacity = SIZE_MAX;
  for (size_t i = 0; i < device->idle_count; i++) {
    size_t offered = device->idle[i].block.capacity;
    if (offered < capacity || offered / 4 > capacity || offered >= best_capacity) continue;
    best = i;
    best_capacity = offered;
  }
  return best < device->idle_count ? remove_idle(device, best) : (Block){0};
}

static Block allocate_block(Device *device, Block block, uint64_t size) {
  if (device->backend->allocate(device, &block)) return block;
  free_idle_blocks(device);
  if (!device->backend->allocate(device, &block)) run_out(device, size);
  return block;
}

Block take_block(Device *device, uint64_t size) {
  device->block_requests++;
  size_t capacity = capacity_for(device, size, step_for(size));
  Block block = best_idle_block(device, capacity);
  // Smaller blocks may have been outgrown. Those that are still wanted are soon allocated again.
  free_idle(device, block.data ? 0 : capacity);
  return block.data ? block : allocate_block(device, (Block){.capacity = capacity}, size);
}

Block take_lasting_block(Device *device, uint64_t size) {
  Block block = {.capacity = capacity_for(device, size, SMALLEST_BLOCK), .is_lasting = true};
  return allocate_block(device, block, size);
}

bool grow_block(Device *device, Block *block, uint64_t size) {
  size_t capacity = capacity_for(device, size, SMALLEST_BLOCK);
  if (capacity <= block->capacity) return true;
  return device->backend->grow && device->backend->grow(device, block, capacity);
}

void give_back_block(Device *device, Block block) {
  if (block.is_lasting || device->idle_count == MOST_IDLE_BLOCKS) {
    device->backend->free(device, block);
    return;
  }
  device->idle[device->idle_count].block = block;
  device->idle[device->idle_count++].since = device->block_requests;
}

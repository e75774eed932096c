#include "engine/cache.h"

#include <stdlib.h>

enum { CAPACITY_STEP = 128 };

static void copy_bytes(Vm *vm, Object *source, Object *target, size_t start, size_t end) {
  copy_span(vm, span_of(vm, source, start, end - start),
            writable_span(vm, target, start, end - start));
}

static void grow_part(Vm *vm, Object **slot, size_t size, size_t used) {
  Buffer *old = (Buffer *)*slot;
  if (old && old->size >= size) return;
  if (old && grow_block(vm->device, &old->block, size)) {
    old->data = old->block.data;
    old->size = size;
    return;
  }
  Object *larger = &new_lasting_buffer(vm, size)->object;
  if (old) copy_bytes(vm, &old->object, larger, 0, used);
  replace(vm, slot, larger);
}

void reserve_positions(skd_model *model, Cache *cache, size_t positions) {
  if (positions <= cache->capacity) return;
  Vm *vm = &model->vm;
  size_t capacity =
      smaller((size_t)align_up(positions + positions / 8, CAPACITY_STEP), model->max_positions);
  reserve(vm->trap, &cache->ids, capacity, sizeof(int32_t));
  if (!cache->state) cache->state = retain(new_list(vm, model->part_count));
  for (size_t i = 0; i < model->part_count; i++) {
    const StatePart *part = &model->parts[i];
    grow_part(vm, &cache->state->items[i], part_bytes(part, capacity),
              part_bytes(part, cache->ids.count));
  }
  cache->capacity = capacity;
}

static size_t list_bytes(const List *buffers) {
  size_t total = 0;
  for (size_t i = 0; buffers && i < buffers->count; i++)
    if (buffers->items[i]) total += ((const Buffer *)buffers->items[i])->size;
  return total;
}

size_t cache_bytes(const Cache *cache) {
  return list_bytes(cache->state) + list_bytes(cache->marked);
}

void free_cache(skd_model *model, Cache *cache) {
  release(&model->vm, cache->state);
  release(&model->vm, cache->marked);
  free(cache->ids.items);
  *cache = (Cache){0};
}

static size_t common_length(const Cache *cache, const int32_t *ids, size_t count) {
  size_t length = 0, most = smaller(count, cache->ids.count);
  while (length < most && cache_ids(cache)[length] == ids[length]) length++;
  return length;
}

size_t reusable_length(const skd_model *model, const Cache *cache, const int32_t *ids,
                       size_t count) {
  size_t common = common_length(cache, ids, count);
  if (model->can_rewind || (common == cache->ids.count && !cache->is_torn)) return common;
  return common >= cache->mark ? cache->mark : 0;
}

void take_prefix(skd_model *model, Cache *cache, const Cache *source, size_t length) {
  Vm *vm = &model->vm;
  bool is_current = length == source->ids.count && !source->is_torn;
  const List *fixed = is_current ? source->state : source->marked;
  // Should a copy fail, the cache must claim no more than what is left untouched.
  size_t held = common_length(cache, cache_ids(source), length);
  cache->ids.count = held;
  cache->is_torn = true;
  if (cache->mark > held) cache->mark = 0;
  for (size_t i = 0; length && i < model->part_count; i++) {
    const StatePart *part = &model->parts[i];
    Object *target = cache->state->items[i];
    size_t end = part_bytes(part, length);
    if (part->fixed_rows && fixed != cache->state)
      copy_bytes(vm, fixed->items[i], target, 0, end);
    else if (!part->fixed_rows && held < length)
      copy_bytes(vm, source->state->items[i], target,
                 part_bytes(part, held - held % part->positions_per_row), end);
  }
  if (held < length) memcpy(cache_ids(cache), cache_ids(source), length * sizeof(int32_t));
  cache->ids.count = length;
  cache->is_torn = false;
}

void mark_cache(skd_model *model, Cache *cache) {
  if (model->can_rewind || cache->mark == cache->ids.count) return;
  Vm *vm = &model->vm;
  cache->mark = 0;
  if (!cache->marked) cache->marked = retain(new_list(vm, model->part_count));
  for (size_t i = 0; i < model->part_count; i++) {
    if (!model->parts[i].fixed_rows) continue;
    size_t size = part_bytes(&model->parts[i], 0);
    grow_part(vm, &cache->marked->items[i], size, 0);
    copy_bytes(vm, cache->state->items[i], cache->marked->items[i], 0, size);
  }
  cache->mark = cache->ids.count;
}

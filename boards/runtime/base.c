#include "base.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

skd_status attempt(Trap *trap, void (*work)(void *context), void *context) {
  jmp_buf handler, *outer = trap->handler;
  trap->handler = &handler;
  if (setjmp(handler) == 0) {
    work(context);
    trap->status = SKD_OK;
  }
  trap->handler = outer;
  return trap->status;
}

void fail(Trap *trap, skd_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(trap->message, sizeof trap->message, format, arguments);
  va_end(arguments);
  trap->status = status;
  longjmp(*trap->handler, 1);
}

void damaged(Trap *trap, const char *symptom) {
  fail(trap, SKD_DAMAGED, "%.300s is truncated or damaged (%s); build or push it again",
       trap->blamed_path ? trap->blamed_path : "a file", symptom);
}

static void *check_allocation(Trap *trap, void *memory) {
  if (!memory) fail(trap, SKD_NO_MEMORY, "out of memory");
  return memory;
}

void *allocate(Trap *trap, size_t count, size_t size) {
  return check_allocation(trap, calloc(count ? count : 1, size));
}

struct Kept {
  struct Kept *previous;
  max_align_t memory[];
};

void *keep(Trap *trap, Arena *arena, size_t count, size_t size) {
  if (count > PTRDIFF_MAX / size) check_allocation(trap, NULL);
  struct Kept *kept = allocate(trap, 1, sizeof *kept + count * size);
  kept->previous = arena->last;
  arena->last = kept;
  return kept->memory;
}

char *keep_text(Trap *trap, Arena *arena, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
  va_end(arguments);
  char *text = keep(trap, arena, size, 1);
  va_start(arguments, format);
  vsnprintf(text, size, format, arguments);
  va_end(arguments);
  return text;
}

void free_arena(Arena *arena) {
  while (arena->last) {
    struct Kept *kept = arena->last;
    arena->last = kept->previous;
    free(kept);
  }
}

void *reserve(Trap *trap, Array *array, size_t capacity, size_t item_size) {
  if (capacity <= array->capacity && array->items) return array->items;
  if (capacity > PTRDIFF_MAX / 2 / item_size) check_allocation(trap, NULL);
  capacity += capacity / 2 + 32;
  array->items = check_allocation(trap, realloc(array->items, capacity * item_size));
  array->capacity = capacity;
  return array->items;
}

void append(Trap *trap, Array *array, const void *items, size_t count, size_t item_size) {
  if (!count) return;
  char *start = reserve(trap, array, array->count + count, item_size);
  memcpy(start + array->count * item_size, items, count * item_size);
  array->count += count;
}

Bytes text_between(Bytes text, const char *opening, char closing) {
  const uint8_t *found = memmem(text.data, text.size, opening, strlen(opening));
  if (!found) return (Bytes){0};
  found += strlen(opening);
  Bytes rest = {found, text.size - (size_t)(found - text.data)};
  return take_until(&rest, closing);
}

Bytes take_until(Bytes *text, char separator) {
  if (!text->size) return *text;
  const uint8_t *found = memchr(text->data, separator, text->size);
  Bytes taken = {text->data, found ? (size_t)(found - text->data) : text->size};
  size_t used = taken.size + (found != NULL);
  *text = (Bytes){text->data + used, text->size - used};
  return taken;
}

bool parse_uint32(Bytes text, uint32_t *number) {
  uint64_t value = 0;
  for (size_t i = 0; i < text.size; i++) {
    unsigned digit = (unsigned)text.data[i] - '0';
    if (digit > 9 || (value = 10 * value + digit) > UINT32_MAX) return false;
  }
  *number = (uint32_t)value;
  return text.size > 0;
}

uint64_t add_to_hash(uint64_t hash, const void *data, size_t size) {
  for (size_t i = 0; i < size; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
  return hash;
}

void fill_with(uint8_t *target, size_t size, Bytes pattern) {
  if (!size) return;
  memcpy(target, pattern.data, pattern.size);
  for (size_t done = pattern.size; done < size; done *= 2)
    memcpy(target + done, target, smaller(done, size - done));
}

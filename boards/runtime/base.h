// Errors, allocation, and checked access to bytes that came from a file.
#pragma once

#include <inttypes.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "include/skd.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "every format here is little-endian");

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef struct {
  const uint8_t *data;
  size_t size;
} Bytes;

// The arguments that print Bytes through "%.*s".
#define TEXT(bytes) (int)(bytes).size, (const char *)(bytes).data

// Carries an error from fail() back to the attempt() around it. No function in between gets to
// clean up, so whatever it allocates must have an owner before anything else can fail.
typedef struct {
  jmp_buf *handler;
  const char *blamed_path;  // the file that damaged() names
  skd_status status;
  char message[SKD_MESSAGE_SIZE];
} Trap;

// Returns SKD_OK if `work` returns, and otherwise the status that it failed with.
skd_status attempt(Trap *trap, void (*work)(void *context), void *context);
_Noreturn void fail(Trap *trap, skd_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
_Noreturn void damaged(Trap *trap, const char *symptom);

void *allocate(Trap *trap, size_t count, size_t size);  // zeroed

// Allocations that are all freed together.
typedef struct {
  struct Kept *last;
} Arena;
void *keep(Trap *trap, Arena *arena, size_t count, size_t size);  // zeroed
char *keep_text(Trap *trap, Arena *arena, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void free_arena(Arena *arena);

// A growing array. Its owner frees `items`.
typedef struct {
  void *items;
  size_t count, capacity;
} Array;
void *reserve(Trap *trap, Array *array, size_t capacity, size_t item_size);  // returns `items`
void append(Trap *trap, Array *array, const void *items, size_t count, size_t item_size);

static inline Bytes bytes_of(const char *text) {
  return (Bytes){(const uint8_t *)text, strlen(text)};
}

static inline bool same_bytes(Bytes a, Bytes b) {
  return a.size == b.size && (!a.size || memcmp(a.data, b.data, a.size) == 0);
}

static inline bool equals(Bytes bytes, const char *text) {
  return same_bytes(bytes, bytes_of(text));
}

// What follows `opening`, up to `closing` or the end. It has no data if `opening` is absent.
Bytes text_between(Bytes text, const char *opening, char closing);

// Takes what precedes the next separator off the front of `*text`, with that separator.
Bytes take_until(Bytes *text, char separator);

// False unless `text` is all decimal digits, of a number that fits.
bool parse_uint32(Bytes text, uint32_t *number);

static inline Bytes slice(Trap *trap, Bytes bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size || size > bytes.size - offset) damaged(trap, "an offset is out of range");
  return (Bytes){bytes.data + offset, (size_t)size};
}

static inline Bytes slice_from(Trap *trap, Bytes bytes, uint64_t offset) {
  return slice(trap, bytes, offset, bytes.size - offset);
}

// An unsigned integer of `width` bytes, at any alignment.
static inline uint64_t read_uint(Trap *trap, Bytes bytes, uint64_t offset, size_t width) {
  uint64_t value = 0;
  memcpy(&value, slice(trap, bytes, offset, width).data, width);
  return value;
}

static inline size_t checked_index(Trap *trap, uint64_t index, size_t count) {
  if (index >= count) damaged(trap, "an index is out of range");
  return (size_t)index;
}

static inline uint64_t align_up(uint64_t value, uint64_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static inline float float_from_bits(uint64_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline uint32_t bits_of_float(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// FNV-1a, to name a file after what it holds. Start with NO_HASH.
#define NO_HASH UINT64_C(0xcbf29ce484222325)
uint64_t add_to_hash(uint64_t hash, const void *data, size_t size);

// Repeats a pattern, whose size must divide `size`.
void fill_with(uint8_t *target, size_t size, Bytes pattern);

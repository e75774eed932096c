// Errors, allocation, and checked access to bytes that came from a file.
#pragma once

#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "every format here is little-endian");

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef struct {
  const uint8_t *data;
  size_t size;
} Bytes;

// The arguments that print Bytes through "%.*s".
#define TEXT(bytes) (int)(bytes).size, (const char *)(bytes).data

// Prints the message and exits with status 1. No error is survived, so nothing is unwound.
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Fails with the news that the file last given to blame_file() is damaged.
_Noreturn void damaged(const char *symptom);
void blame_file(const char *path);

void *allocate(size_t count, size_t size);  // zeroed
void *reallocate(void *memory, size_t count, size_t size);
Bytes map_file(const char *path);  // read-only, for the life of the process

static inline Bytes bytes_of(const char *text) {
  return (Bytes){(const uint8_t *)text, strlen(text)};
}

static inline bool equals(Bytes bytes, const char *text) {
  return bytes.size == strlen(text) && memcmp(bytes.data, text, bytes.size) == 0;
}

static inline Bytes slice(Bytes bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size || size > bytes.size - offset) damaged("an offset is out of range");
  return (Bytes){bytes.data + offset, (size_t)size};
}

static inline Bytes slice_from(Bytes bytes, uint64_t offset) {
  return slice(bytes, offset, bytes.size - offset);
}

// An unsigned integer of `width` bytes, at any alignment.
static inline uint64_t read_uint(Bytes bytes, uint64_t offset, size_t width) {
  uint64_t value = 0;
  memcpy(&value, slice(bytes, offset, width).data, width);
  return value;
}

static inline uint64_t align_up(uint64_t value, uint64_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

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

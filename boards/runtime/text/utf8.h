// Writes characters as UTF-8, and checks text that comes from outside. text/characters.h reads
// them.
#pragma once

#include "text/characters.h"

// Returns how many of the four bytes it took.
static inline size_t encode_character(uint32_t point, uint8_t *bytes) {
  static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
  size_t more = (size_t)(point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  bytes[0] = (uint8_t)(leads[more] | point >> 6 * more);
  for (size_t i = 1; i <= more; i++) bytes[i] = 0x80 | (point >> 6 * (more - i) & 0x3f);
  return more + 1;
}

static inline void append_character(Trap *trap, Array *text, uint32_t point) {
  uint8_t bytes[4];
  append(trap, text, bytes, encode_character(point, bytes), 1);
}

static inline bool is_utf8(Bytes text) {
  while (text.size)
    if (take_character(&text) == UINT32_MAX) return false;
  return true;
}

// One character of a string, read a byte at a time: UTF-8, and JSON's escapes.
#pragma once

#include "base.h"

typedef struct {
  uint64_t ascii[2];
  bool has_others;  // all that are not ASCII
  bool is_raw;      // A backslash or a quote is then itself.
  Bytes end;        // what the string must not hold, if it is raw
} CharacterSet;

// What has been read of a character. All zeros is nothing.
typedef struct {
  uint32_t point;
  uint8_t stage, left;
  uint8_t low, high;  // the range of UTF-8's next byte
} Character;

typedef enum { REFUSED, UNFINISHED, FINISHED } Outcome;

static inline void add_character(CharacterSet *set, unsigned ascii) {
  set->ascii[ascii / 64] |= UINT64_C(1) << ascii % 64;
}

static inline bool is_empty_set(const CharacterSet *set) {
  return !(set->ascii[0] | set->ascii[1]) && !set->has_others;
}

// Refuses a byte unless a character of the set goes on with it.
Outcome add_to_character(Character *character, const CharacterSet *set, uint8_t byte);
// Returns the character at the start of `*text`, and takes it off. Bad UTF-8 gives UINT32_MAX.
uint32_t take_character(Bytes *text);

bool is_python_space(uint32_t point);
Bytes without_outer_space(Bytes text);  // as Python's strip()

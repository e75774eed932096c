// A JSON reader for what callers send. It agrees with Python's, but refuses NaN, Infinity and half
// of a surrogate pair.
#pragma once

#include "base.h"

enum { LARGEST_JSON = 1 << 20, DEEPEST_JSON = 64 };

typedef enum {
  JSON_NULL,
  JSON_FALSE,
  JSON_TRUE,
  JSON_NUMBER,
  JSON_STRING,
  JSON_ARRAY,
  JSON_OBJECT
} JsonKind;

typedef struct Json {
  JsonKind kind;
  Bytes key;   // if it is an object's member
  Bytes text;  // a string without its escapes (valid UTF-8), or a number as it was written
  size_t count;
  struct Json *first, *next;
} Json;

// `name` says what the text is, in errors. The result lives in the arena, apart from `text`.
const Json *read_json(Trap *trap, Arena *arena, const char *name, const char *text);
const Json *read_json_bytes(Trap *trap, Arena *arena, const char *name, Bytes text);
// For a caller that has a limit of its own. The arena may grow to some 40 times the text's size.
// The text may nest 8 levels deeper, because our own results wrap values that were read before.
const Json *read_json_of_any_size(Trap *trap, Arena *arena, const char *name, Bytes text);

// Takes one value off the front of `*text`, as Python's JSONDecoder(strict=False).raw_decode does:
// no space may come first, and strings may hold control characters.
const Json *take_json(Trap *trap, Arena *arena, const char *name, Bytes *text);

// Leaves each key in its first place with its last value, as a Python dict does. The readers do it.
void merge_repeated_keys(Trap *trap, Arena *arena, Json *object);

// Returns NULL if `object` is NULL, is no object or lacks the key.
const Json *member_by_bytes(const Json *object, Bytes key);
static inline const Json *member(const Json *object, const char *key) {
  return member_by_bytes(object, bytes_of(key));
}

static inline bool is_json(const Json *value, JsonKind kind) {
  return value && value->kind == kind;
}

// Orders texts as Python orders strings.
int compare_bytes(Bytes a, Bytes b);

// Returns the digit's value, or -1.
int hex_digit(uint8_t byte);

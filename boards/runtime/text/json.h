// A JSON reader for what callers send.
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
  Bytes text;  // a string without its escapes, or a number as it was written
  size_t count;
  struct Json *first, *next;
} Json;

// `name` says what the text is, in errors. The result lives in the arena, apart from `text`.
const Json *read_json(Trap *trap, Arena *arena, const char *name, const char *text);

// Returns NULL if `object` is NULL, is no object or lacks the key.
const Json *member_by_bytes(const Json *object, Bytes key);
static inline const Json *member(const Json *object, const char *key) {
  return member_by_bytes(object, bytes_of(key));
}

// Returns the digit's value, or -1.
int hex_digit(uint8_t byte);

// Builds JSON values, and writes them as Python does. No locale changes any of it.
#pragma once

#include "text/json.h"

static inline void write_bytes(Trap *trap, Bytes bytes, Array *text) {
  append(trap, text, bytes.data, bytes.size, 1);
}

static inline void write_text(Trap *trap, const char *words, Array *text) {
  write_bytes(trap, bytes_of(words), text);
}

static inline Bytes bytes_in(const Array *text) {
  return text->items ? (Bytes){text->items, text->count} : bytes_of("");
}

// Puts a NUL after the text, which its count leaves out.
static inline const char *as_string(Trap *trap, Array *text) {
  append(trap, text, "", 1, 1);
  text->count--;
  return text->items;
}

// Appends what json.dumps(value, ensure_ascii=False) returns. NULL is written as null.
void write_json(Trap *trap, const Json *value, Array *text);
// The same, with no space after commas and colons.
void write_compact_json(Trap *trap, const Json *value, Array *text);
void write_json_string(Trap *trap, Bytes string, Array *text);
// Appends Python's repr of the number: 1000.0, 1e-05, inf, nan.
void write_float(Trap *trap, double number, Array *text);
// The same, but for json.dumps's Infinity and NaN.
void write_json_float(Trap *trap, double number, Array *text);

// `number` is a JSON number's text. Python makes an int of it unless it has a point or an exponent.
bool is_integer_text(Bytes number);
double read_double(Bytes number);
// False unless it is an integer that fits.
bool read_int64(Bytes number, int64_t *integer);

// Whether Python takes the value for true. NULL is false.
bool is_truthy(const Json *value);

// The copy has a NUL after its end.
Bytes keep_bytes(Trap *trap, Arena *arena, Bytes bytes);

Json *new_json(Trap *trap, Arena *arena, JsonKind kind);
Json *new_json_string(Trap *trap, Arena *arena, Bytes string);  // copies it
Json *new_json_integer(Trap *trap, Arena *arena, int64_t integer);
Json *new_json_float(Trap *trap, Arena *arena, double number);  // null unless it is finite

// An array or an object that grows at its end, in constant time.
typedef struct {
  Trap *trap;
  Arena *arena;
  Json *json, *last;
} JsonBuilder;

JsonBuilder build_json(Trap *trap, Arena *arena, JsonKind kind);
// These add a shallow copy, so `value` may belong to another parent. NULL adds null. The key is not
// copied, and if it may repeat, call merge_repeated_keys at the end.
void add_json_member(JsonBuilder *object, Bytes key, const Json *value);

static inline void add_json_item(JsonBuilder *array, const Json *value) {
  add_json_member(array, (Bytes){0}, value);
}

static inline void add_json_string(JsonBuilder *object, const char *key, Bytes string) {
  add_json_member(object, bytes_of(key), new_json_string(object->trap, object->arena, string));
}

// Returns Python's {**object, key: value}.
const Json *with_member(Trap *trap, Arena *arena, const Json *object, const char *key,
                        const Json *value);

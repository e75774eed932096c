#include "text/json.h"

#include <stdlib.h>

#include "text/characters.h"

enum { WRAPPING_LEVELS = 8 };

typedef struct {
  Trap *trap;
  Arena *arena;
  const char *name;
  Bytes text;
  size_t at;
  bool allows_controls;
} Reader;

static _Noreturn void refuse(const Reader *reader, const char *fault) {
  fail(reader->trap, SKD_INVALID, "%s is not valid JSON: %s at byte %zu", reader->name, fault,
       reader->at);
}

// The text seems to go on with NULs, which no rule below accepts.
static uint8_t peek(const Reader *reader, size_t ahead) {
  return ahead < reader->text.size - reader->at ? reader->text.data[reader->at + ahead] : 0;
}

static bool take(Reader *reader, const char *text) {
  size_t size = 0;
  for (; text[size]; size++)
    if (peek(reader, size) != (uint8_t)text[size]) return false;
  reader->at += size;
  return true;
}

static void skip_space(Reader *reader) {
  while (memchr(" \t\r\n", peek(reader, 0), 4)) reader->at++;
}

int hex_digit(uint8_t byte) {
  if (byte >= '0' && byte <= '9') return byte - '0';
  byte |= 'a' - 'A';
  return byte >= 'a' && byte <= 'f' ? byte - 'a' + 10 : -1;
}

static uint32_t read_hex(Reader *reader) {
  uint32_t value = 0;
  for (int i = 0; i < 4; i++) {
    int digit = hex_digit(peek(reader, 0));
    if (digit < 0) refuse(reader, "a bad \\u escape");
    value = value << 4 | (uint32_t)digit;
    reader->at++;
  }
  return value;
}

static uint8_t *copy_unicode_escape(Reader *reader, uint8_t *copy) {
  uint32_t point = read_hex(reader);
  if (point >> 11 == 0xd800 >> 11) {
    uint32_t low = point < 0xdc00 && take(reader, "\\u") ? read_hex(reader) : 0;
    if (low >> 10 != 0xdc00 >> 10) refuse(reader, "half of a surrogate pair");
    point = 0x10000 + ((point & 0x3ff) << 10 | (low & 0x3ff));
  }
  static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
  int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *copy++ = (uint8_t)(leads[more] | point >> 6 * more);
  while (more--) *copy++ = 0x80 | (point >> 6 * more & 0x3f);
  return copy;
}

static uint8_t *copy_character(Reader *reader, uint8_t *copy) {
  Bytes rest = {reader->text.data + reader->at, reader->text.size - reader->at};
  if (!rest.size || (*rest.data < ' ' && !reader->allows_controls))
    refuse(reader, "a string does not end");
  if (take_character(&rest) == UINT32_MAX) refuse(reader, "the text is not UTF-8");
  while (reader->text.data + reader->at < rest.data) *copy++ = reader->text.data[reader->at++];
  return copy;
}

static Bytes read_string(Reader *reader) {
  static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  if (!take(reader, "\"")) refuse(reader, "expected a string");
  size_t written = 0;  // No string is longer than it was written.
  while (written < reader->text.size - reader->at && peek(reader, written) != '"')
    written += 1 + (peek(reader, written) == '\\');
  uint8_t *start = keep(reader->trap, reader->arena, written + 1, 1), *copy = start;
  while (!take(reader, "\"")) {
    if (take(reader, "\\u")) {
      copy = copy_unicode_escape(reader, copy);
    } else if (take(reader, "\\")) {
      const char *found = memchr(escapes, peek(reader, 0), sizeof escapes - 1);
      if (!found) refuse(reader, "a bad escape");
      *copy++ = (uint8_t)meanings[found - escapes];
      reader->at++;
    } else {
      copy = copy_character(reader, copy);
    }
  }
  return (Bytes){start, (size_t)(copy - start)};
}

// Takes the digits that lie `ahead`, with what precedes them. Takes nothing if there are none.
static bool take_digits(Reader *reader, size_t ahead) {
  size_t end = ahead;
  while (peek(reader, end) >= '0' && peek(reader, end) <= '9') end++;
  if (end > ahead) reader->at += end;
  return end > ahead;
}

static Bytes read_number(Reader *reader) {
  size_t start = reader->at;
  take(reader, "-");
  if (!take(reader, "0") && !take_digits(reader, 0)) refuse(reader, "expected a value");
  if (peek(reader, 0) == '.') take_digits(reader, 1);
  if ((peek(reader, 0) | 0x20) == 'e')
    take_digits(reader, 1 + (peek(reader, 1) == '-' || peek(reader, 1) == '+'));
  size_t size = reader->at - start;
  uint8_t *copy = keep(reader->trap, reader->arena, size + 1, 1);
  return (Bytes){memcpy(copy, reader->text.data + start, size), size};
}

int compare_bytes(Bytes a, Bytes b) {
  int order = a.size && b.size ? memcmp(a.data, b.data, smaller(a.size, b.size)) : 0;
  return order ? order : (a.size > b.size) - (a.size < b.size);
}

typedef struct {
  Json *member;
  size_t place;
} Placed;

static int by_key_then_place(const void *first, const void *second) {
  const Placed *a = first, *b = second;
  int order = compare_bytes(a->member->key, b->member->key);
  return order ? order : (a->place > b->place) - (a->place < b->place);
}

// Sorting finds the repeats quickly, whatever the keys are.
void merge_repeated_keys(Trap *trap, Arena *arena, Json *object) {
  size_t count = object->count;
  if (count < 2) return;
  Placed *sorted = keep(trap, arena, count, sizeof *sorted);
  Json **in_order = keep(trap, arena, count, sizeof *in_order), *each = object->first;
  for (size_t i = 0; i < count; i++, each = each->next) sorted[i] = (Placed){each, i};
  qsort(sorted, count, sizeof *sorted, by_key_then_place);
  for (size_t i = 0, first = 0; i < count; i++) {
    if (!same_bytes(sorted[i].member->key, sorted[first].member->key)) first = i;
    in_order[sorted[first].place] = sorted[i].member;
  }
  Json **link = &object->first;
  for (size_t i = 0; i < count; i++) {
    if (in_order[i])
      link = &(*link = in_order[i])->next;
    else
      object->count--;
  }
  *link = NULL;
}

static Json *read_value(Reader *reader, int depth);

static void read_items(Reader *reader, Json *parent, const char *closer, int depth) {
  if (depth == DEEPEST_JSON)
    fail(reader->trap, SKD_TOO_LONG, "%s nests deeper than the limit of %d", reader->name,
         DEEPEST_JSON);
  skip_space(reader);
  for (Json **link = &parent->first; !take(reader, closer); link = &(*link)->next) {
    if (parent->count++ && !take(reader, ",")) refuse(reader, "expected a comma");
    skip_space(reader);
    Bytes key = {0};
    if (parent->kind == JSON_OBJECT) {
      key = read_string(reader);
      skip_space(reader);
      if (!take(reader, ":")) refuse(reader, "expected a colon");
      skip_space(reader);
    }
    *link = read_value(reader, depth + 1);
    (*link)->key = key;
    skip_space(reader);
  }
}

static Json *read_value(Reader *reader, int depth) {
  Json *value = keep(reader->trap, reader->arena, 1, sizeof *value);
  if (take(reader, "{")) {
    value->kind = JSON_OBJECT;
    read_items(reader, value, "}", depth);
    merge_repeated_keys(reader->trap, reader->arena, value);
  } else if (take(reader, "[")) {
    value->kind = JSON_ARRAY;
    read_items(reader, value, "]", depth);
  } else if (peek(reader, 0) == '"') {
    *value = (Json){JSON_STRING, .text = read_string(reader)};
  } else if (take(reader, "true")) {
    value->kind = JSON_TRUE;
  } else if (take(reader, "false")) {
    value->kind = JSON_FALSE;
  } else if (!take(reader, "null")) {
    *value = (Json){JSON_NUMBER, .text = read_number(reader)};
  }
  return value;
}

static const Json *read_whole(Reader reader, int depth) {
  skip_space(&reader);
  const Json *value = read_value(&reader, depth);
  skip_space(&reader);
  if (reader.at < reader.text.size) refuse(&reader, "text follows the value");
  return value;
}

const Json *read_json_of_any_size(Trap *trap, Arena *arena, const char *name, Bytes text) {
  return read_whole((Reader){trap, arena, name, .text = text}, -WRAPPING_LEVELS);
}

static void check_size(Trap *trap, const char *name, Bytes text) {
  if (text.size > LARGEST_JSON)
    fail(trap, SKD_TOO_LONG, "%s is larger than the limit of 1 MiB", name);
}

const Json *read_json_bytes(Trap *trap, Arena *arena, const char *name, Bytes text) {
  check_size(trap, name, text);
  return read_whole((Reader){trap, arena, name, .text = text}, 0);
}

const Json *read_json(Trap *trap, Arena *arena, const char *name, const char *text) {
  Bytes bytes = {(const uint8_t *)text, strnlen(text, LARGEST_JSON + 1)};
  return read_json_bytes(trap, arena, name, bytes);
}

const Json *take_json(Trap *trap, Arena *arena, const char *name, Bytes *text) {
  check_size(trap, name, *text);
  Reader reader = {trap, arena, name, *text, .allows_controls = true};
  const Json *value = read_value(&reader, 0);
  *text = slice_from(trap, *text, reader.at);
  return value;
}

const Json *member_by_bytes(const Json *object, Bytes key) {
  if (!is_json(object, JSON_OBJECT)) return NULL;
  const Json *each = object->first;
  while (each && !same_bytes(each->key, key)) each = each->next;
  return each;
}

#include "text/json.h"

// The text ends with a NUL, which no rule below accepts, so none reads past it.
typedef struct {
  Trap *trap;
  Arena *arena;
  const char *name;
  const uint8_t *start, *at;
  uint8_t *copies;  // where the next string or number goes; none is longer than it was written
} Reader;

static _Noreturn void refuse(const Reader *reader, const char *fault) {
  fail(reader->trap, SKD_INVALID, "%s is not valid JSON: %s at byte %zu", reader->name, fault,
       (size_t)(reader->at - reader->start));
}

static bool take(Reader *reader, const char *text) {
  size_t size = strlen(text);
  if (strncmp((const char *)reader->at, text, size) != 0) return false;
  reader->at += size;
  return true;
}

static void skip_space(Reader *reader) {
  reader->at += strspn((const char *)reader->at, " \t\r\n");
}

int hex_digit(uint8_t byte) {
  if (byte >= '0' && byte <= '9') return byte - '0';
  byte |= 'a' - 'A';
  return byte >= 'a' && byte <= 'f' ? byte - 'a' + 10 : -1;
}

static uint32_t read_hex(Reader *reader) {
  uint32_t value = 0;
  for (int i = 0; i < 4; i++) {
    int digit = hex_digit(*reader->at);
    if (digit < 0) refuse(reader, "a bad \\u escape");
    value = value << 4 | (uint32_t)digit;
    reader->at++;
  }
  return value;
}

static void copy_unicode_escape(Reader *reader) {
  uint32_t point = read_hex(reader);
  if (point >> 11 == 0xd800 >> 11) {
    uint32_t low = point < 0xdc00 && take(reader, "\\u") ? read_hex(reader) : 0;
    if (low >> 10 != 0xdc00 >> 10) refuse(reader, "half of a surrogate pair");
    point = 0x10000 + ((point & 0x3ff) << 10 | (low & 0x3ff));
  }
  static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
  int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *reader->copies++ = (uint8_t)(leads[more] | point >> 6 * more);
  while (more--) *reader->copies++ = 0x80 | (point >> 6 * more & 0x3f);
}

static Bytes read_string(Reader *reader) {
  static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  if (!take(reader, "\"")) refuse(reader, "expected a string");
  const uint8_t *copy = reader->copies;
  while (!take(reader, "\"")) {
    if (*reader->at < ' ') refuse(reader, "a string does not end");
    if (take(reader, "\\u")) {
      copy_unicode_escape(reader);
    } else if (take(reader, "\\")) {
      const char *found = *reader->at ? strchr(escapes, *reader->at) : NULL;
      if (!found) refuse(reader, "a bad escape");
      *reader->copies++ = (uint8_t)meanings[found - escapes];
      reader->at++;
    } else {
      *reader->copies++ = *reader->at++;
    }
  }
  return (Bytes){copy, (size_t)(reader->copies - copy)};
}

static void skip_digits(Reader *reader) {
  size_t count = strspn((const char *)reader->at, "0123456789");
  if (!count) refuse(reader, "expected a value");
  reader->at += count;
}

static Bytes read_number(Reader *reader) {
  const uint8_t *start = reader->at;
  take(reader, "-");
  if (!take(reader, "0")) skip_digits(reader);
  if (take(reader, ".")) skip_digits(reader);
  if (take(reader, "e") || take(reader, "E")) {
    if (!take(reader, "-")) take(reader, "+");
    skip_digits(reader);
  }
  size_t size = (size_t)(reader->at - start);
  Bytes copy = {memcpy(reader->copies, start, size), size};
  reader->copies += size;
  return copy;
}

static Json *read_value(Reader *reader, int depth);

static void read_items(Reader *reader, Json *parent, const char *closer, int depth) {
  if (depth == DEEPEST_JSON)
    fail(reader->trap, SKD_TOO_LONG, "%s nests deeper than the limit of %d", reader->name,
         DEEPEST_JSON);
  skip_space(reader);
  for (Json **link = &parent->first; !take(reader, closer); link = &(*link)->next) {
    if (parent->count++ && !take(reader, ",")) refuse(reader, "expected a comma");
    Bytes key = {0};
    if (parent->kind == JSON_OBJECT) {
      skip_space(reader);
      key = read_string(reader);
      skip_space(reader);
      if (!take(reader, ":")) refuse(reader, "expected a colon");
    }
    *link = read_value(reader, depth + 1);
    (*link)->key = key;
  }
}

static Json *read_value(Reader *reader, int depth) {
  Json *value = keep(reader->trap, reader->arena, 1, sizeof *value);
  skip_space(reader);
  if (take(reader, "{")) {
    value->kind = JSON_OBJECT;
    read_items(reader, value, "}", depth);
  } else if (take(reader, "[")) {
    value->kind = JSON_ARRAY;
    read_items(reader, value, "]", depth);
  } else if (*reader->at == '"') {
    *value = (Json){JSON_STRING, .text = read_string(reader)};
  } else if (take(reader, "true")) {
    value->kind = JSON_TRUE;
  } else if (take(reader, "false")) {
    value->kind = JSON_FALSE;
  } else if (!take(reader, "null")) {
    *value = (Json){JSON_NUMBER, .text = read_number(reader)};
  }
  skip_space(reader);
  return value;
}

const Json *read_json(Trap *trap, Arena *arena, const char *name, const char *text) {
  size_t size = strnlen(text, LARGEST_JSON + 1);
  if (size > LARGEST_JSON) fail(trap, SKD_TOO_LONG, "%s is larger than the limit of 1 MiB", name);
  const uint8_t *start = (const uint8_t *)text;
  Reader reader = {trap, arena, name, start, start, keep(trap, arena, size + 1, 1)};
  const Json *value = read_value(&reader, 0);
  if (*reader.at) refuse(&reader, "text follows the value");
  return value;
}

const Json *member_by_bytes(const Json *object, Bytes key) {
  if (!object || object->kind != JSON_OBJECT) return NULL;
  const Json *each = object->first;
  while (each && !same_bytes(each->key, key)) each = each->next;
  return each;
}

#include "text/json_text.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

// No later digit can change a double, except by not being zero.
enum { DECIDING_DIGITS = 800, ROUND_TRIP_DIGITS = 17 };

bool is_integer_text(Bytes number) {
  for (size_t i = 0; i < number.size; i++)
    if (number.data[i] == '.' || (number.data[i] | 0x20) == 'e') return false;
  return true;
}

bool read_int64(Bytes number, int64_t *integer) {
  bool is_negative = number.size && number.data[0] == '-';
  int64_t value = 0;
  for (size_t i = is_negative; i < number.size; i++) {
    int digit = number.data[i] - '0';
    if (digit < 0 || digit > 9 || __builtin_mul_overflow(value, 10, &value) ||
        __builtin_add_overflow(value, is_negative ? -digit : digit, &value))
      return false;
  }
  *integer = value;
  return number.size > is_negative;
}

// strtod is given no decimal point, because the locale chooses that character.
double read_double(Bytes number) {
  char digits[DECIDING_DIGITS + 32] = "0";
  size_t count = 1, at = 0;
  int64_t scale = 0, exponent = 0;
  bool is_fraction = false, has_more = false, is_tiny = false;
  for (; at < number.size && (number.data[at] | 0x20) != 'e'; at++) {
    char digit = (char)number.data[at];
    is_fraction |= digit == '.';
    if (digit < '0' || digit > '9') continue;
    scale += (count == DECIDING_DIGITS) - is_fraction;
    if (count == DECIDING_DIGITS)
      has_more |= digit != '0';
    else if (count > 1 || digit != '0')
      digits[count++] = digit;
  }
  for (; at < number.size; at++) {
    is_tiny |= number.data[at] == '-';
    if (number.data[at] >= '0' && number.data[at] <= '9' && exponent < INT32_MAX / 100)
      exponent = exponent * 10 + number.data[at] - '0';
  }
  snprintf(digits + count, sizeof digits - count, "%de%" PRId64, has_more,
           scale - 1 + (is_tiny ? -exponent : exponent));
  return copysign(strtod(digits, NULL), number.size && number.data[0] == '-' ? -1 : 1);
}

// Finds the fewest digits that read back as `size`, and returns the power of ten of the first.
static int shortest_digits(double size, char digits[static 24]) {
  for (int count = 1;; count++) {
    char text[48], *at = text;
    snprintf(text, sizeof text, "%.*e", count - 1, size);
    uint64_t nearest = 0;
    for (; *at != 'e'; at++)
      if (*at >= '0' && *at <= '9') nearest = nearest * 10 + (uint64_t)(*at - '0');
    int scale = atoi(at + 1) - (count - 1);
    // Above a power of two doubles are sparser, so the next decimal may fit where the nearest
    // fails.
    for (uint64_t tried = nearest; tried <= nearest + 1; tried++) {
      snprintf(text, sizeof text, "%" PRIu64 "e%d", tried, scale);
      if (count == ROUND_TRIP_DIGITS || strtod(text, NULL) == size)
        return scale + snprintf(digits, 24, "%" PRIu64, tried) - 1;
    }
  }
}

void write_float(Trap *trap, double number, Array *text) {
  static const char zeros[] = "0000000000000000";
  if (signbit(number) && !isnan(number)) write_text(trap, "-", text);
  if (!isfinite(number)) {
    write_text(trap, isnan(number) ? "nan" : "inf", text);
    return;
  }
  char digits[24], written[64];
  int power = shortest_digits(fabs(number), digits), count = (int)strlen(digits);
  if (power < -4 || power >= 16)
    snprintf(written, sizeof written, "%c%s%se%+03d", *digits, count > 1 ? "." : "", digits + 1,
             power);
  else if (power < 0)
    snprintf(written, sizeof written, "0.%.*s%s", -power - 1, zeros, digits);
  else if (count <= power + 1)
    snprintf(written, sizeof written, "%s%.*s.0", digits, power + 1 - count, zeros);
  else
    snprintf(written, sizeof written, "%.*s.%s", power + 1, digits, digits + power + 1);
  write_text(trap, written, text);
}

void write_json_float(Trap *trap, double number, Array *text) {
  if (isfinite(number))
    write_float(trap, number, text);
  else
    write_text(trap, isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity", text);
}

void write_json_string(Trap *trap, Bytes string, Array *text) {
  static const char escapes[] = "\"\\bfnrt", meanings[] = "\"\\\b\f\n\r\t";
  write_text(trap, "\"", text);
  for (size_t i = 0; i < string.size; i++) {
    uint8_t byte = string.data[i];
    char written[8] = {(char)byte};
    const char *found = memchr(meanings, byte, sizeof meanings - 1);
    if (found)
      snprintf(written, sizeof written, "\\%c", escapes[found - meanings]);
    else if (byte < ' ')
      snprintf(written, sizeof written, "\\u%04x", byte);
    write_text(trap, written, text);
  }
  write_text(trap, "\"", text);
}

static void write_value(Trap *trap, const Json *value, const char *space, Array *text) {
  JsonKind kind = value ? value->kind : JSON_NULL;
  if (kind == JSON_STRING) {
    write_json_string(trap, value->text, text);
  } else if (kind == JSON_NUMBER && is_integer_text(value->text)) {
    write_bytes(trap, equals(value->text, "-0") ? bytes_of("0") : value->text, text);
  } else if (kind == JSON_NUMBER) {
    write_json_float(trap, read_double(value->text), text);
  } else if (kind == JSON_ARRAY || kind == JSON_OBJECT) {
    write_text(trap, kind == JSON_ARRAY ? "[" : "{", text);
    for (const Json *each = value->first; each; each = each->next) {
      if (kind == JSON_OBJECT) {
        write_json_string(trap, each->key, text);
        write_text(trap, ":", text);
        write_text(trap, space, text);
      }
      write_value(trap, each, space, text);
      if (!each->next) break;
      write_text(trap, ",", text);
      write_text(trap, space, text);
    }
    write_text(trap, kind == JSON_ARRAY ? "]" : "}", text);
  } else {
    write_text(trap, kind == JSON_NULL ? "null" : kind == JSON_TRUE ? "true" : "false", text);
  }
}

void write_json(Trap *trap, const Json *value, Array *text) { write_value(trap, value, " ", text); }

void write_compact_json(Trap *trap, const Json *value, Array *text) {
  write_value(trap, value, "", text);
}

bool is_truthy(const Json *value) {
  if (is_json(value, JSON_NUMBER)) return read_double(value->text) != 0;
  return value && (value->kind == JSON_TRUE || value->text.size || value->count);
}

Bytes keep_bytes(Trap *trap, Arena *arena, Bytes bytes) {
  uint8_t *copy = keep(trap, arena, bytes.size + 1, 1);
  if (bytes.size) memcpy(copy, bytes.data, bytes.size);
  return (Bytes){copy, bytes.size};
}

Json *new_json(Trap *trap, Arena *arena, JsonKind kind) {
  Json *value = keep(trap, arena, 1, sizeof *value);
  value->kind = kind;
  return value;
}

Json *new_json_string(Trap *trap, Arena *arena, Bytes string) {
  Json *value = new_json(trap, arena, JSON_STRING);
  value->text = keep_bytes(trap, arena, string);
  return value;
}

Json *new_json_integer(Trap *trap, Arena *arena, int64_t integer) {
  Json *value = new_json(trap, arena, JSON_NUMBER);
  value->text = bytes_of(keep_text(trap, arena, "%" PRId64, integer));
  return value;
}

Json *new_json_float(Trap *trap, Arena *arena, double number) {
  if (!isfinite(number)) return new_json(trap, arena, JSON_NULL);
  char digits[24];
  int scale = shortest_digits(fabs(number), digits);
  scale -= (int)strlen(digits) - 1;
  Json *value = new_json(trap, arena, JSON_NUMBER);
  value->text =
      bytes_of(keep_text(trap, arena, "%s%se%d", signbit(number) ? "-" : "", digits, scale));
  return value;
}

JsonBuilder build_json(Trap *trap, Arena *arena, JsonKind kind) {
  return (JsonBuilder){trap, arena, .json = new_json(trap, arena, kind)};
}

void add_json_member(JsonBuilder *object, Bytes key, const Json *value) {
  Json *copy = new_json(object->trap, object->arena, JSON_NULL);
  if (value) *copy = *value;
  copy->key = key;
  copy->next = NULL;
  *(object->last ? &object->last->next : &object->json->first) = copy;
  object->last = copy;
  object->json->count++;
}

const Json *with_member(Trap *trap, Arena *arena, const Json *object, const char *key,
                        const Json *value) {
  JsonBuilder copy = build_json(trap, arena, JSON_OBJECT);
  for (const Json *each = object->first; each; each = each->next)
    add_json_member(&copy, each->key, equals(each->key, key) ? value : each);
  if (!member(object, key)) add_json_member(&copy, bytes_of(key), value);
  return copy.json;
}

// Compares JSON values as Python does, where an integer has any size and a float is a double.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/calls/checker.h"
#include "text/json_text.h"

#define LARGEST_EXACT 0x1p53

// A double that is this large is whole, and has at most 309 digits.
static Bytes digits_of(Bytes number, char room[static 320]) {
  if (is_integer_text(number)) return number;
  snprintf(room, 320, "%.0f", read_double(number));
  return bytes_of(room);
}

int compare_numbers(Bytes a, Bytes b) {
  double left = read_double(a), right = read_double(b);
  if (left != right || fabs(left) < LARGEST_EXACT) return (left > right) - (left < right);
  char rooms[2][320];
  a = digits_of(a, rooms[0]);
  b = digits_of(b, rooms[1]);
  int order = a.size == b.size ? compare_bytes(a, b) : a.size < b.size ? -1 : 1;
  return left < 0 ? -order : order;
}

bool is_whole_number(const Json *value) {
  if (value->kind != JSON_NUMBER) return false;
  double number = read_double(value->text);
  return number == floor(number);
}

bool is_finite_json(const Json *value) {
  for (const Json *each = value->first; each; each = each->next)
    if (!is_finite_json(each)) return false;
  return value->kind != JSON_NUMBER || isfinite(read_double(value->text));
}

// jsonschema divides by a float, with all its rounding, and takes the remainder of an integer.
bool is_multiple(Checker *checker, Bytes number, Bytes divisor) {
  double value = read_double(number), unit = read_double(divisor), quotient = value / unit;
  int64_t whole, whole_unit;
  if (!is_integer_text(divisor)) {
    if (isfinite(quotient)) return quotient == floor(quotient);
  } else if (!is_integer_text(number)) {
    return fmod(value, unit) == 0;
  } else if (read_int64(number, &whole) && read_int64(divisor, &whole_unit)) {
    return whole % whole_unit == 0;
  }
  fail(checker->grammar.trap, SKD_INVALID, "a number is too large to check against `multipleOf`");
}

bool are_equal(Checker *checker, const Json *a, const Json *b) {
  count_steps(checker, 1);
  if (a->kind != b->kind || a->count != b->count) return false;
  if (a->kind == JSON_NUMBER) {
    count_steps(checker, 16 + a->text.size + b->text.size);
    return compare_numbers(a->text, b->text) == 0;
  }
  count_steps(checker, smaller(a->text.size, b->text.size) / 16);
  const Json *twin = b->first;
  for (const Json *each = a->first; each; each = each->next, twin = twin->next) {
    const Json *other = same_bytes(each->key, twin->key) ? twin : look_up(checker, b, each->key);
    if (!other || !are_equal(checker, each, other)) return false;
  }
  return same_bytes(a->text, b->text);
}

// Equal values have the same hash.
static uint64_t hash_of(Checker *checker, const Json *value) {
  count_steps(checker, 16 + value->key.size + value->text.size);
  if (value->kind == JSON_NUMBER) {
    double number = read_double(value->text) + 0.0;  // -0 becomes 0.
    return add_to_hash(NO_HASH, &number, sizeof number);
  }
  uint64_t hash = add_to_hash(NO_HASH + value->kind, value->text.data, value->text.size);
  for (const Json *each = value->first; each; each = each->next) {
    uint64_t inner = add_to_hash(hash_of(checker, each), each->key.data, each->key.size);
    hash = value->kind == JSON_OBJECT ? hash + inner : add_to_hash(hash, &inner, sizeof inner);
  }
  return hash;
}

typedef struct {
  uint64_t hash;
  const Json *item;
} Hashed;

static int compare_hashes(const void *left, const void *right) {
  const Hashed *a = left, *b = right;
  return (a->hash > b->hash) - (a->hash < b->hash);
}

bool has_repeats(Checker *checker, const Json *array) {
  Hashed *sorted = reserve(checker->grammar.trap, &checker->hashes, array->count, sizeof *sorted);
  size_t count = 0;
  for (const Json *each = array->first; each; each = each->next)
    sorted[count++] = (Hashed){hash_of(checker, each), each};
  qsort(sorted, count, sizeof *sorted, compare_hashes);
  for (size_t i = 0; i < count; i++)
    for (size_t j = i + 1; j < count && sorted[j].hash == sorted[i].hash; j++)
      if (are_equal(checker, sorted[i].item, sorted[j].item)) return true;
  return false;
}

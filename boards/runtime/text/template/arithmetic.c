// The operators + - * / // % and ~, and conversions to numbers.
#include <math.h>

#include "text/template/machine.h"

#define LARGEST_EXACT (INT64_C(1) << 53)

// A joined string lies in such a buffer, so that adding to it again and again takes linear time.
typedef struct {
  size_t used, size;
  uint8_t data[];
} Buffer;

static Value join_texts(Machine *machine, Value left, Bytes right) {
  size_t size = left.text.size + right.size;
  check_text_size(machine, size);
  Buffer *buffer = left.has_room ? (Buffer *)(left.text.data - offsetof(Buffer, data)) : NULL;
  if (!buffer || buffer->used != left.text.size || buffer->size < size) {
    size_t room = size + size / 4 + 32;
    buffer = take_memory(machine, sizeof *buffer + room, 1);
    buffer->size = room;
    memcpy(buffer->data, left.text.data, left.text.size);
  }
  memcpy(buffer->data + left.text.size, right.data, right.size);
  buffer->used = size;
  return (Value){left.kind, .has_room = true, .text = {buffer->data, size}};
}

static Value as_markup(Machine *machine, Value string) {
  static const char specials[] = "&<>'\"",
                    entities[][6] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  if (string.kind == MARKUP) return string;
  size_t start = machine->output.count;
  for (const uint8_t *at = string.text.data; at < string.text.data + string.text.size; at++) {
    const char *found = memchr(specials, *at, sizeof specials - 1);
    emit_bytes(machine, found ? bytes_of(entities[found - specials]) : (Bytes){at, 1});
  }
  return (Value){MARKUP, .text = take_emitted(machine, start).text};
}

double real_of(Machine *machine, Value number) {
  if (number.kind == REAL) return number.real;
  int64_t integer = expect_kind(machine, number, INTEGERS, "used as a number").integer;
  if (integer > LARGEST_EXACT || integer < -LARGEST_EXACT)
    raise_unsupported(machine, "an integer of over 53 bits as a float");
  return (double)integer;
}

static Value compute_integer(Machine *machine, int64_t a, int64_t b, int sign) {
  int64_t result = 0;
  bool overflows = sign == '+'   ? __builtin_add_overflow(a, b, &result)
                   : sign == '-' ? __builtin_sub_overflow(a, b, &result)
                   : sign == '*' ? __builtin_mul_overflow(a, b, &result)
                                 : a == INT64_MIN && b == -1;
  if (overflows) raise_unsupported(machine, "integers of over 64 bits");
  if (sign != '%' && sign != 'f') return integer_value(result);
  bool rounds_down = a % b && (a % b < 0) != (b < 0);
  return integer_value(sign == '%' ? a % b + (rounds_down ? b : 0) : a / b - rounds_down);
}

// The sign 'f' stands for floor division.
static Value compute(Machine *machine, const Value *given, int sign) {
  if (sign == '%' && is_among(*given, STRINGS)) raise_unsupported(machine, "formatting with %");
  bool divides = sign == '/' || sign == '%' || sign == 'f';
  if (divides && is_among(given[1], NUMBERS) && !is_true_value(given[1]))
    raise_error(machine, "division by zero");
  if (sign != '/' && is_among(given[0], INTEGERS) && is_among(given[1], INTEGERS))
    return compute_integer(machine, given[0].integer, given[1].integer, sign);
  double a = real_of(machine, given[0]), b = real_of(machine, given[1]);
  if (divides && sign != '/') raise_unsupported(machine, "// or % of floats");
  double result = sign == '+' ? a + b : sign == '-' ? a - b : sign == '*' ? a * b : a / b;
  if (isnan(result)) raise_unsupported(machine, "NaN");
  return (Value){REAL, .real = result};
}

static void extend_row(Value *row, Value more) {
  for (size_t i = 0; i < more.count; i++) row->items[row->count++] = more.items[i];
}

Value add_values(Machine *machine, Value a, Value b) {
  if (is_among(a, STRINGS)) {
    expect_kind(machine, b, STRINGS, "added to a string");
    if (a.kind == STRING && b.kind == STRING) return join_texts(machine, a, b.text);
    a = as_markup(machine, a);
    return join_texts(machine, a, as_markup(machine, b).text);
  }
  if (!is_among(a, ROWS)) return compute(machine, (Value[]){a, b}, '+');
  expect_kind(machine, b, 1 << a.kind, "added to that sequence");
  Value sum = new_container(machine, a.kind, a.count + b.count);
  extend_row(&sum, a);
  extend_row(&sum, b);
  return sum;
}

static Value add(Machine *machine, const Value *given, UNUSED int variant) {
  return add_values(machine, given[0], given[1]);
}

static Value concatenate(Machine *machine, const Value *given, UNUSED int variant) {
  Value left = str_of(machine, given[0]);
  return join_texts(machine, left, str_of(machine, given[1]).text);
}

static Value multiply(Machine *machine, const Value *given, UNUSED int variant) {
  bool is_swapped = is_among(given[1], STRINGS | ROWS);
  Value part = given[is_swapped];
  if (!is_among(part, STRINGS | ROWS)) return compute(machine, given, '*');
  int64_t wanted = expect_kind(machine, given[!is_swapped], INTEGERS, "a count").integer;
  if (wanted < 0 || !is_true_value(part)) wanted = 0;
  size_t times = wanted < INT32_MAX ? (size_t)wanted : INT32_MAX, start = machine->output.count;
  if (is_among(part, STRINGS)) {
    check_text_size(machine, (uint64_t)times * part.text.size);
    while (times--) emit_bytes(machine, part.text);
    return (Value){part.kind, .text = take_emitted(machine, start).text};
  }
  Value row = {part.kind, .items = take_memory(machine, times, part.count * sizeof part + 1)};
  while (times--) extend_row(&row, part);
  return row;
}

static Value negate(Machine *machine, const Value *given, UNUSED int variant) {
  if (given->kind == REAL) return (Value){REAL, .real = -given->real};
  return compute(machine, (Value[]){integer_value(0), *given}, '-');
}

static Value absolute(Machine *machine, const Value *given, UNUSED int variant) {
  if (given->kind == REAL) return (Value){REAL, .real = fabs(given->real)};
  int64_t integer = expect_kind(machine, *given, INTEGERS, "used as a number").integer;
  return compute_integer(machine, 0, integer, integer < 0 ? '-' : '+');
}

static size_t skip_digits(Bytes text, size_t at) {
  while (at < text.size && text.data[at] >= '0' && text.data[at] <= '9') at++;
  return at;
}

static bool is_at(Bytes text, size_t at, const char *choices) {
  return at < text.size && text.data[at] && strchr(choices, text.data[at]);
}

// Whether Python's float() takes the text. Spellings that are not a plain decimal's are refused.
static bool is_decimal(Machine *machine, Bytes text) {
  size_t start = is_at(text, 0, "+-"), at = skip_digits(text, start), digits = at - start;
  if (is_at(text, at, ".")) {
    at = skip_digits(text, at + 1);
    digits = at - start - 1;
  }
  if (digits && is_at(text, at, "eE")) {
    size_t exponent = at + 1 + is_at(text, at + 1, "+-");
    if (skip_digits(text, exponent) > exponent) at = skip_digits(text, exponent);
  }
  bool is_word = at == start && is_at(text, at, "iInN") && is_at(text, at + 1, "nNaA") &&
                 is_at(text, at + 2, "fFnN");
  if (is_word || (at < text.size && (text.data[at] == '_' || text.data[at] >= 0x80)))
    raise_unsupported(machine, "a number from a text that is not a plain decimal");
  return digits && at == text.size;
}

// Python's conversions strip the ASCII spaces, but not the separators that str.strip() does.
static bool has_separator(Bytes text) {
  for (size_t i = 0; i < text.size; i++)
    if (text.data[i] >= 0x1c && text.data[i] <= 0x1f) return true;
  return false;
}

static Value convert(Machine *machine, const Value *given, int kind) {
  Value number = expect_kind(machine, *given, ~(1 << UNDEFINED | 1 << HUGE_INTEGER), "converted");
  if (is_among(number, STRINGS)) {
    spend_steps(machine, number.text.size);
    Bytes text = without_outer_space(number.text);
    if (has_separator(number.text) || !is_decimal(machine, text)) return given[1];
    if (*text.data == '+') text = slice_from(machine->trap, text, 1);
    int64_t integer;
    if (kind == INTEGER && read_int64(text, &integer)) return integer_value(integer);
    number = (Value){REAL, .real = read_double(text)};
  }
  if (!is_among(number, NUMBERS)) return given[1];
  if (kind == REAL) return (Value){REAL, .real = real_of(machine, number)};
  if (number.kind != REAL) return integer_value(number.integer);
  if (!(fabs(number.real) < 0x1p63)) raise_unsupported(machine, "integers of over 64 bits");
  return integer_value((int64_t)number.real);
}

const Builtin number_builtins[] = {
    {"+", add, 2, 0},
    {"-", compute, 2, '-'},
    {"*", multiply, 2, 0},
    {"/", compute, 2, '/'},
    {"//", compute, 2, 'f'},
    {"%", compute, 2, '%'},
    {"~", concatenate, 2, 0},
    {"negate", negate, 1, 0},
    {"abs", absolute, 1, 0},
    {"int", convert, 2, INTEGER},
    {"float", convert, 2, REAL},
    {0},
};

#include "text/calls/values.h"

#include <math.h>

#include "text/json_text.h"

#define DIGITS "0123456789"

enum { DEEPEST_VALUE = 60, LONGEST_NUMBER = 400 };

bool sees_text(CallReader *reader, Bytes text) {
  reader->at = place_past(reader->text, reader->at, SPACES);
  return has_text_at(reader->text, reader->at, text);
}

bool takes_text(CallReader *reader, Bytes text) {
  if (!sees_text(reader, text)) return false;
  reader->at += text.size;
  return true;
}

bool has_read_all(CallReader *reader) {
  return sees(reader, "") && reader->at == reader->text.size;
}

void fail_for_lack(CallReader *reader, const char *what) {
  Bytes rest = excerpt(text_from(reader->text, reader->at), 20);
  fail(reader->trap, SKD_INVALID, "expected %s before '%.*s'", what, TEXT(rest));
}

void expect_text(CallReader *reader, Bytes text) {
  if (takes_text(reader, text)) return;
  fail_for_lack(reader, keep_text(reader->trap, reader->arena, "`%.*s`", TEXT(excerpt(text, 64))));
}

Bytes read_up_to(CallReader *reader, Bytes closer) {
  size_t start = reader->at, end = place_of(reader->text, start, closer);
  if (end == reader->text.size)
    fail(reader->trap, SKD_INVALID, "a value does not end with %.*s", TEXT(excerpt(closer, 64)));
  reader->at = end + closer.size;
  return text_within(reader->text, start, end);
}

Bytes read_bare_word(CallReader *reader, const char *ends) {
  size_t start = reader->at;
  reader->at = place_among(reader->text, start, ends);
  Bytes word = text_within(reader->text, start, reader->at);
  return text_within(word, 0, start_of_spaces(word, word.size));
}

static _Noreturn void refuse_escape(CallReader *string) {
  fail(string->trap, SKD_INVALID, "a string has a bad escape");
}

static uint32_t read_code(CallReader *string, int digits) {
  uint32_t code = 0;
  while (digits--) {
    int digit = string->at < string->text.size ? hex_digit(string->text.data[string->at++]) : -1;
    if (digit < 0) refuse_escape(string);
    code = code << 4 | (uint32_t)digit;
  }
  return code;
}

// From just after the letter of \x, \u or \U.
static uint32_t read_escaped_point(CallReader *string, uint8_t letter) {
  uint32_t point = read_code(string, letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
  if (letter == 'u' && point >> 10 == 0xd800 >> 10 &&
      has_text_at(string->text, string->at, bytes_of("\\u"))) {
    string->at += 2;
    uint32_t low = read_code(string, 4);
    if (low >> 10 == 0xdc00 >> 10) return 0x10000 + ((point & 0x3ff) << 10 | (low & 0x3ff));
  }
  if (point >> 11 == 0xd800 >> 11 || point > 0x10ffff) refuse_escape(string);
  return point;
}

static uint8_t *put_point(uint8_t *copy, uint32_t point) {
  static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
  int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *copy++ = (uint8_t)(leads[more] | point >> 6 * more);
  while (more--) *copy++ = 0x80 | (point >> 6 * more & 0x3f);
  return copy;
}

// No escape is shorter than what it means. One that Python does not know stays as it is written.
static Bytes unescape(CallReader string) {
  static const char escapes[] = "\"'\\/bfnrt", meanings[] = "\"'\\/\b\f\n\r\t";
  Bytes text = string.text;
  uint8_t *start = keep(string.trap, string.arena, text.size, 1), *copy = start;
  while (string.at < text.size) {
    uint8_t byte = text.data[string.at++];
    if (byte == '\\' && is_byte_among(text, string.at, "01234567avN\r\n")) refuse_escape(&string);
    if (byte == '\\' && is_byte_among(text, string.at, "xuU"))
      copy = put_point(copy, read_escaped_point(&string, text.data[string.at++]));
    else if (byte == '\\' && is_byte_among(text, string.at, escapes))
      *copy++ = (uint8_t)meanings[strchr(escapes, text.data[string.at++]) - escapes];
    else
      *copy++ = byte;
  }
  return (Bytes){start, (size_t)(copy - start)};
}

static Bytes read_quoted(CallReader *reader, Bytes quote) {
  size_t end = reader->at;
  while (!has_text_at(reader->text, end, quote)) {
    end += 1 + is_byte_among(reader->text, end, "\\");
    if (end > reader->text.size) fail(reader->trap, SKD_INVALID, "a string does not end");
  }
  CallReader string = {reader->trap, reader->arena,
                       .text = text_within(reader->text, reader->at, end)};
  reader->at = end + quote.size;
  return unescape(string);
}

static const Bytes *take_any(CallReader *reader, Texts texts) {
  for (size_t i = 0; i < texts.count; i++)
    if (takes_text(reader, texts.items[i])) return &texts.items[i];
  return NULL;
}

// It has no data if no string is there.
static Bytes read_string(CallReader *reader) {
  static const char *const quotes[] = {"\"\"\"", "'''", "\"", "'"};
  const Bytes *raw_quote = take_any(reader, reader->forms->raw_quotes);
  if (raw_quote) return read_up_to(reader, *raw_quote);
  for (size_t i = 0; i < COUNT(quotes); i++)
    if (takes(reader, quotes[i])) return read_quoted(reader, bytes_of(quotes[i]));
  return (Bytes){0};
}

// Returns the end of the digits at `first`, or `otherwise` if there are none.
static size_t past_digits(Bytes text, size_t first, size_t otherwise) {
  return is_byte_among(text, first, DIGITS) ? place_past(text, first, DIGITS) : otherwise;
}

static Bytes read_number(CallReader *reader) {
  Bytes text = reader->text;
  size_t start = reader->at, first = start + is_byte_among(text, start, "-");
  size_t end = is_byte_among(text, first, "0") ? first + 1 : past_digits(text, first, start);
  if (end == start) fail_for_lack(reader, "a value");
  if (is_byte_among(text, end, ".")) end = past_digits(text, end + 1, end);
  if (is_byte_among(text, end, "eE"))
    end = past_digits(text, end + 1 + is_byte_among(text, end + 1, "-+"), end);
  Bytes number = text_within(text, start, reader->at = end);
  if (number.size > LONGEST_NUMBER || !isfinite(read_double(number)))
    fail(reader->trap, SKD_INVALID, "a number is too large");
  return number;
}

static void end_item(CallReader *reader, const char *closer) {
  if (!sees(reader, closer)) expect_text(reader, bytes_of(","));
}

const Json *read_loose_members(CallReader *reader, const char *sign, const char *closer,
                               int depth) {
  JsonBuilder object = build_json(reader->trap, reader->arena, JSON_OBJECT);
  for (; !takes(reader, closer); end_item(reader, closer)) {
    Bytes key = read_string(reader);
    if (!key.data && !(key = read_bare_word(reader, ":=,{}[]()<\"'\n")).size)
      fail_for_lack(reader, "a key");
    expect_text(reader, bytes_of(sign));
    add_json_member(&object, key, read_loose_value(reader, depth + 1));
  }
  merge_repeated_keys(reader->trap, reader->arena, object.json);
  return object.json;
}

static const Json *read_items(CallReader *reader, const char *closer, int depth) {
  JsonBuilder array = build_json(reader->trap, reader->arena, JSON_ARRAY);
  for (; !takes(reader, closer); end_item(reader, closer)) {
    add_json_item(&array, read_loose_value(reader, depth + 1));
    // Without a comma, parentheses make no tuple.
    if (*closer == ')' && array.json->count == 1 && takes(reader, closer)) return array.last;
  }
  return array.json;
}

static const Json *read_scalar(CallReader *reader) {
  const Forms *forms = reader->forms;
  Json *value = new_json(reader->trap, reader->arena, JSON_NULL);
  if ((value->text = read_string(reader)).data)
    value->kind = JSON_STRING;
  else if (take_any(reader, forms->true_words))
    value->kind = JSON_TRUE;
  else if (take_any(reader, forms->false_words))
    value->kind = JSON_FALSE;
  else if (!take_any(reader, forms->null_words))
    *value = (Json){JSON_NUMBER, .text = read_number(reader)};
  return value;
}

const Json *read_loose_value(CallReader *reader, int depth) {
  if (depth > DEEPEST_VALUE)
    fail(reader->trap, SKD_INVALID, "a value nests deeper than the limit of %d", DEEPEST_VALUE);
  if (takes(reader, "[")) return read_items(reader, "]", depth);
  if (takes(reader, "(")) return read_items(reader, ")", depth);
  if (!takes(reader, "{")) return read_scalar(reader);
  if (!sees(reader, "{")) return read_loose_members(reader, ":", "}", depth);
  const Json *inner = read_loose_value(reader, depth + 1);  // Some models double their braces.
  if (!has_read_all(reader)) expect_text(reader, bytes_of("}"));
  return inner;
}

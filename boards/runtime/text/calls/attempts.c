// Tells an attempt at a call from prose, as the patterns in deploy/text/tool_calls.py do.
#include "text/calls/pieces.h"

#define QUOTES "\"'"
#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

static bool has_at(Bytes text, size_t at, const char *wanted) {
  return has_text_at(text, at, bytes_of(wanted));
}

// The fields are all small letters, and match in either case.
static bool is_after_field(const Forms *forms, Bytes text, size_t end) {
  for (size_t i = 0; i < forms->naming_fields.count; i++) {
    Bytes field = forms->naming_fields.items[i];
    size_t same = 0;
    while (field.size <= end && same < field.size &&
           (text.data[end - field.size + same] | 0x20) == field.data[same])
      same++;
    if (same == field.size) return true;
  }
  return false;
}

// As in `"name": "` and `to=`.
static bool is_value_of_field(const Forms *forms, Bytes text, size_t start) {
  size_t sign = start_of_spaces(text, start - is_byte_among(text, start - 1, QUOTES)) - 1;
  if (!is_byte_among(text, sign, ":=>")) return false;
  size_t end = start_of_spaces(text, sign);
  return is_after_field(forms, text, end - is_byte_among(text, end - 1, QUOTES));
}

static size_t start_of_namespace(Bytes text, size_t name) {
  if (!is_byte_among(text, name - 1, ".")) return name;
  size_t start = name - 1;
  while (is_byte_among(text, start - 1, WORD)) start--;
  return start < name - 1 ? start : name;
}

static bool is_string_of_any_key(Bytes text, size_t start, size_t end) {
  if (!is_byte_among(text, start - 1, QUOTES) || !is_byte_among(text, end, QUOTES)) return false;
  size_t colon = start_of_spaces(text, start - 1) - 1;
  return is_byte_among(text, colon, ":") &&
         is_byte_among(text, start_of_spaces(text, colon) - 1, QUOTES);
}

static bool is_before_arguments(const Forms *forms, Bytes text, size_t end) {
  size_t at = place_past(text, end + is_byte_among(text, end, QUOTES), SPACES);
  at = place_past(text, at + is_byte_among(text, at, ":"), SPACES);
  return is_byte_among(text, end, "(") || which_is_at(text, at, forms->argument_openers);
}

static bool is_called_at(const Forms *forms, Bytes text, size_t start, Bytes name) {
  size_t end = start + name.size;
  if (!has_text_at(text, start, name) || is_byte_among(text, end, WORD "-")) return false;
  return is_before_arguments(forms, text, end) || is_string_of_any_key(text, start, end) ||
         is_value_of_field(forms, text, start_of_namespace(text, start)) ||
         (is_byte_among(text, start - 1, "<:") && is_byte_among(text, end, ">"));
}

// It finds a call of a tool that was not offered, too.
static bool looks_like_a_call(Bytes text) {
  size_t at = place_past(text, 0, SPACES "[");
  if (!has_at(text, at, "{")) return false;
  at = place_past(text, at + 1, SPACES);
  if (!has_at(text, at, "\"name\"") && !has_at(text, at, "\"type\"")) return false;
  at = place_past(text, at + strlen("\"name\""), SPACES);
  return has_at(text, at, ":") && (place_of(text, at, bytes_of("\"parameters\"")) < text.size ||
                                   place_of(text, at, bytes_of("\"arguments\"")) < text.size);
}

bool is_call_attempt(const Forms *forms, Bytes text) {
  for (size_t at = 0; at < text.size; at++) {
    if (is_byte_among(text, at - 1, WORD "-")) continue;
    for (size_t i = 0; i < forms->names.count; i++)
      if (is_called_at(forms, text, at, forms->names.items[i])) return true;
  }
  return forms->names.count && looks_like_a_call(text);
}

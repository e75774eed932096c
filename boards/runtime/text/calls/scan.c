#include "text/calls/scan.h"

#include "text/characters.h"

bool is_byte_among(Bytes text, size_t at, const char *bytes) {
  return at < text.size && text.data[at] && strchr(bytes, text.data[at]);
}

bool has_text_at(Bytes text, size_t at, Bytes wanted) {
  if (wanted.size > text.size - at) return false;
  return !wanted.size ||
         (text.data[at] == *wanted.data && memcmp(text.data + at, wanted.data, wanted.size) == 0);
}

bool has_ending(Bytes text, Bytes ending) {
  return ending.size <= text.size && has_text_at(text, text.size - ending.size, ending);
}

const Bytes *which_is_at(Bytes text, size_t at, Texts texts) {
  const Bytes *longest = NULL;
  for (size_t i = 0; i < texts.count; i++)
    if (has_text_at(text, at, texts.items[i]) && (!longest || texts.items[i].size > longest->size))
      longest = &texts.items[i];
  return longest;
}

const Bytes *which_equals(Bytes text, Texts texts) {
  const Bytes *found = which_is_at(text, 0, texts);
  return found && found->size == text.size ? found : NULL;
}

bool begins_any(Bytes start, Texts texts) {
  for (size_t i = 0; i < texts.count; i++)
    if (texts.items[i].size > start.size && has_text_at(texts.items[i], 0, start)) return true;
  return false;
}

size_t unfinished_size(Bytes text, Texts texts) {
  size_t longest = 0;
  for (size_t i = 0; i < texts.count; i++)
    for (size_t size = smaller(texts.items[i].size - 1, text.size); size > longest; size--)
      if (has_ending(text, text_within(texts.items[i], 0, size))) longest = size;
  return longest;
}

size_t place_of(Bytes text, size_t from, Bytes wanted) {
  // Not memmem, each call of which costs the whole text under ASan.
  while (from < text.size && !has_text_at(text, from, wanted)) from++;
  return from;
}

size_t place_among(Bytes text, size_t from, const char *bytes) {
  while (from < text.size && !is_byte_among(text, from, bytes)) from++;
  return from;
}

size_t place_past(Bytes text, size_t from, const char *bytes) {
  while (is_byte_among(text, from, bytes)) from++;
  return from;
}

size_t start_of_spaces(Bytes text, size_t end) {
  while (is_byte_among(text, end - 1, SPACES)) end--;
  return end;
}

Bytes without_spaces(Bytes text) {
  text = text_from(text, place_past(text, 0, SPACES));
  return text_within(text, 0, start_of_spaces(text, text.size));
}

Bytes excerpt(Bytes text, size_t most) {
  if (text.size <= most) return text;
  while (most && (text.data[most] & 0xc0) == 0x80) most--;
  return text_within(text, 0, most);
}

size_t count_characters_in(Bytes text) {
  size_t count = 0;
  for (; text.size; count++)
    if (take_character(&text) == UINT32_MAX) return SIZE_MAX;
  return count;
}

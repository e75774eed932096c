// Looking at a text. A place is an index into it, which may be its size but no more.
#pragma once

#include "base.h"

#define SPACES " \t\r\n"

typedef struct {
  const Bytes *items;
  size_t count;
} Texts;

static inline Bytes text_from(Bytes text, size_t start) {
  return (Bytes){text.data + start, text.size - start};
}

static inline Bytes text_within(Bytes text, size_t start, size_t end) {
  return (Bytes){text.data + start, end - start};
}

// False at the text's end, and for a place that has wrapped round below its start.
bool is_byte_among(Bytes text, size_t at, const char *bytes);
bool has_text_at(Bytes text, size_t at, Bytes wanted);
bool has_ending(Bytes text, Bytes ending);
// Returns the longest of them that stands at the place, or NULL.
const Bytes *which_is_at(Bytes text, size_t at, Texts texts);
const Bytes *which_equals(Bytes text, Texts texts);
// Whether one of them goes on from `start`, and is longer.
bool begins_any(Bytes start, Texts texts);
// Returns the size of the longest end of `text` that one of them goes on from.
size_t unfinished_size(Bytes text, Texts texts);

// These return the text's size if there is no such place.
size_t place_of(Bytes text, size_t from, Bytes wanted);
size_t place_among(Bytes text, size_t from, const char *bytes);
size_t place_past(Bytes text, size_t from, const char *bytes);

// Returns where the spaces that end at `end` start.
size_t start_of_spaces(Bytes text, size_t end);
Bytes without_spaces(Bytes text);
// Returns the whole characters in the first `most` bytes, for a message.
Bytes excerpt(Bytes text, size_t most);
// Returns SIZE_MAX if it is not UTF-8.
size_t count_characters_in(Bytes text);

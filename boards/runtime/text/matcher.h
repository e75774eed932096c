// Follows a reply through a grammar, a byte at a time, along every path that is still open.
#pragma once

#include "text/grammar.h"

// The paths after some bytes. Going on from a Place forgets all those that were reached after it,
// so trying a token and going back costs nothing.
typedef struct {
  uint32_t first, count, frames;
} Place;

typedef struct {
  Grammar grammar;
  Place place;  // after the reply so far
  Array paths, frames, pending;
  struct Visit *visits;
  uint32_t step;
} Matcher;

// The grammar must have been compiled.
void start_matcher(Matcher *matcher);
void free_matcher(Matcher *matcher);

// The result has no paths if the grammar refuses the text.
Place after_byte(Matcher *matcher, Place place, uint8_t byte);
Place after_text(Matcher *matcher, Place place, Bytes text);
// Adds text to the reply, or returns false and changes nothing.
bool accept_text(Matcher *matcher, Bytes text);

bool can_end(const Matcher *matcher);
bool must_end(const Matcher *matcher);
// Whether the reply is in reasoning, or in text between calls.
bool is_free_text(const Matcher *matcher);
// Writes the bytes that every reply must go on with, up to `most`, and returns how many.
size_t forced_text(Matcher *matcher, uint8_t *text, size_t most);

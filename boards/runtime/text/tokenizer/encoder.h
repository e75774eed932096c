// Encoding passes a text through the table's steps. Each step rewrites or cuts a piece of text and
// hands what results to the next, and byte-pair encoding turns what leaves the last into ids.
#pragma once

#include "text/characters.h"
#include "text/tokenizer/table.h"

enum { MOST_STEPS = 16 };

// It is never empty.
typedef struct {
  Bytes text;
  bool is_first;  // Nothing precedes it in the whole text.
  uint32_t step;  // the one that it goes through next
} Piece;

typedef struct {
  Table table;
  Bytes text;
  bool adds_special_tokens;
  Array *ids;
  Array rewritten[MOST_STEPS];  // each step's latest result
  Array points, sorted_points;  // for NFC
  Array symbols, queue;         // for byte-pair encoding
  uint64_t moves_left;          // for split patterns
} Encoder;

// Hands the bytes of `piece` from `start` to `end` to the next step, if there are any.
void pass_on(Encoder *encoder, Piece piece, size_t start, size_t end);

void split_at_added_tokens(Encoder *encoder, Piece piece, uint32_t root);
void split_by_pattern(Encoder *encoder, Piece piece, uint32_t first_node, uint32_t behaviour);
void normalize_to_nfc(Encoder *encoder, Bytes text, Array *result);
void encode_word(Encoder *encoder, Bytes word);

static inline void add_id(Encoder *encoder, uint32_t id) {
  if (id > INT32_MAX) damaged(encoder->table.trap, "an id is out of range");
  append(encoder->table.trap, encoder->ids, &id, 1, sizeof id);
}

// Returns the character at `*at`, which must be inside the text, and moves past it.
static inline uint32_t character_after(Bytes text, size_t *at) {
  if (text.data[*at] < 128) return text.data[(*at)++];
  Bytes rest = {text.data + *at, text.size - *at};
  uint32_t point = take_character(&rest);
  *at = text.size - rest.size;
  return point;
}

// Returns where the character before `at` starts. `at` must not be 0.
static inline size_t start_before(Bytes text, size_t at) {
  do at--;
  while (at && text.data[at] >> 6 == 2);
  return at;
}

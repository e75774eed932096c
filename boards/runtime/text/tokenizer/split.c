// Cuts a text where a pattern matches. deploy/text/tables/tokenizer_patterns.py makes the nodes.
#include "text/tokenizer/encoder.h"

typedef enum { REPEAT, EITHER, NOT_BEFORE } NodeKind;
enum { KIND, NEXT, OPERAND, LEAST, MOST, NODE_LENGTH };
enum { MATCHED = 0, MOST_NODES = 256, MOVES_PER_BYTE = 256 };
// A behaviour has a bit for each pair of neighbours that stay together, and for each kind of part
// that is left out. A part's kind is 1 if it matched.
enum { FIRST_JOINING_BIT = 0, FIRST_DROPPING_BIT = 4 };

#define NO_MATCH SIZE_MAX

static void spend_move(Encoder *encoder) {
  if (!encoder->moves_left--)
    fail(encoder->table.trap, SKD_TOO_LONG,
         "the tokenizer's split pattern takes too long on this text; shorten it");
}

// Moves past the character at `*at` if it is in the class.
static bool take_from_class(Encoder *encoder, Bytes text, size_t *at, uint32_t class_bit) {
  spend_move(encoder);
  size_t end = *at;
  if (end == text.size || !is_in_class(&encoder->table, character_after(text, &end), class_bit))
    return false;
  *at = end;
  return true;
}

// Returns where the match from `node` on ends. A node leads only to earlier ones, so each call's
// `limit` is lower than its caller's.
static size_t match(Encoder *encoder, Bytes text, size_t at, uint32_t node, uint32_t limit) {
  if (node == MATCHED) return at;
  const Table *table = &encoder->table;
  size_t fields = NODE_LENGTH * checked_index(table->trap, node, limit);
  uint32_t kind = number_at(table, PATTERN_NODES, fields + KIND);
  uint32_t next = number_at(table, PATTERN_NODES, fields + NEXT);
  uint32_t operand = number_at(table, PATTERN_NODES, fields + OPERAND);
  spend_move(encoder);
  if (kind == EITHER) {
    size_t end = match(encoder, text, at, operand, node);
    return end != NO_MATCH ? end : match(encoder, text, at, next, node);
  }
  if (kind == NOT_BEFORE)
    return take_from_class(encoder, text, &at, operand) ? NO_MATCH
                                                        : match(encoder, text, at, next, node);
  uint32_t least = number_at(table, PATTERN_NODES, fields + LEAST), count = 0;
  uint32_t most = number_at(table, PATTERN_NODES, fields + MOST);
  while (count < most && take_from_class(encoder, text, &at, operand)) count++;
  if (count < least) return NO_MATCH;
  for (;; count--, at = start_before(text, at)) {
    size_t end = match(encoder, text, at, next, node);
    if (end != NO_MATCH || count == least || !at) return end;
  }
}

typedef struct {
  Encoder *encoder;
  Piece piece;
  uint32_t behaviour;
  size_t start, end;  // of what is not passed on yet
  bool last_matched;
} Cutter;

static void cut(Cutter *cutter) {
  if (!(cutter->behaviour >> (FIRST_DROPPING_BIT + cutter->last_matched) & 1))
    pass_on(cutter->encoder, cutter->piece, cutter->start, cutter->end);
  cutter->start = cutter->end;
}

static void add_part(Cutter *cutter, size_t end, bool matched) {
  if (end == cutter->end) return;
  if (!(cutter->behaviour >> (FIRST_JOINING_BIT + 2 * cutter->last_matched + matched) & 1))
    cut(cutter);
  cutter->end = end;
  cutter->last_matched = matched;
}

void split_by_pattern(Encoder *encoder, Piece piece, uint32_t first_node, uint32_t behaviour) {
  Bytes text = piece.text;
  Cutter cutter = {encoder, piece, behaviour, 0, 0, false};
  encoder->moves_left += (uint64_t)MOVES_PER_BYTE * text.size;
  for (size_t at = 0; at < text.size;) {
    size_t end = match(encoder, text, at, first_node, MOST_NODES);
    if (end == NO_MATCH) {
      character_after(text, &at);
      continue;
    }
    if (end <= at) damaged(encoder->table.trap, "a pattern matches nothing");
    add_part(&cutter, at, false);
    add_part(&cutter, at = end, true);
  }
  add_part(&cutter, text.size, false);
  cut(&cutter);
}

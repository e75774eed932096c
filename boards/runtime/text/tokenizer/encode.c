#include <stdlib.h>

#include "text/tokenizer/encoder.h"

typedef enum { ADDED_TOKENS, SPLIT, NFC, REPLACE, PREPEND } StepKind;
enum { UNLESS_PRESENT = 1, ONLY_FIRST = 2 };  // when to prepend
enum { LARGEST_PIECE = 16 * MAX_TEXT_CHARACTERS, SPARE_MOVES = 1 << 22 };

static void add_bytes(Encoder *encoder, Array *result, const uint8_t *data, size_t size) {
  if (size > LARGEST_PIECE - result->count)
    fail(encoder->table.trap, SKD_TOO_LONG, "the text is over %d bytes once normalised; shorten it",
         LARGEST_PIECE);
  append(encoder->table.trap, result, data, size, 1);
}

static void replace(Encoder *encoder, Bytes text, Bytes old, Bytes new, Array *result) {
  if (!old.size) damaged(encoder->table.trap, "a step replaces nothing");
  const uint8_t *at = text.data, *end = at + text.size, *found;
  for (; (found = memmem(at, (size_t)(end - at), old.data, old.size)); at = found + old.size) {
    add_bytes(encoder, result, at, (size_t)(found - at));
    add_bytes(encoder, result, new.data, new.size);
  }
  add_bytes(encoder, result, at, (size_t)(end - at));
}

static void prepend(Encoder *encoder, Piece piece, Bytes prefix, uint32_t when, Array *result) {
  bool is_left_out = (when & UNLESS_PRESENT && opens_with(piece.text, prefix)) ||
                     (when & ONLY_FIRST && !piece.is_first);
  if (!is_left_out) add_bytes(encoder, result, prefix.data, prefix.size);
  add_bytes(encoder, result, piece.text.data, piece.text.size);
}

static void run_step(Encoder *encoder, Piece piece) {
  const Table *table = &encoder->table;
  uint32_t at = 3 * piece.step;
  if (at == column_size(table, STEPS)) {
    encode_word(encoder, piece.text);
    return;
  }
  Array *result = &encoder->rewritten[checked_index(table->trap, piece.step, MOST_STEPS)];
  result->count = 0;
  uint32_t first = number_at(table, STEPS, at + 1), second = number_at(table, STEPS, at + 2);
  switch (number_at(table, STEPS, at)) {
    case ADDED_TOKENS: split_at_added_tokens(encoder, piece, first); return;
    case SPLIT: split_by_pattern(encoder, piece, first, second); return;
    case NFC: normalize_to_nfc(encoder, piece.text, result); break;
    case REPLACE:
      replace(encoder, piece.text, text_at(table, first), text_at(table, second), result);
      break;
    case PREPEND: prepend(encoder, piece, text_at(table, first), second, result); break;
    default: damaged(table->trap, "a step is unknown");
  }
  piece.text = (Bytes){result->items, result->count};
  pass_on(encoder, piece, 0, result->count);
}

void pass_on(Encoder *encoder, Piece piece, size_t start, size_t end) {
  if (start >= end) return;
  Bytes part = {piece.text.data + start, end - start};
  run_step(encoder, (Piece){part, piece.is_first && start == 0, piece.step + 1});
}

static void check_characters(Trap *trap, Bytes text) {
  for (size_t at = 0, count = 0; at < text.size; count++) {
    if (count == MAX_TEXT_CHARACTERS)
      fail(trap, SKD_TOO_LONG, "the text is longer than the limit of %d characters; shorten it",
           MAX_TEXT_CHARACTERS);
    size_t start = at;
    if (character_after(text, &at) == UINT32_MAX)
      fail(trap, SKD_INVALID,
           "the text is not valid UTF-8 at byte %zu; convert it, for example with `iconv`", start);
  }
}

static void add_column(Encoder *encoder, ColumnName name) {
  for (uint32_t i = 0; i < column_size(&encoder->table, name); i++)
    add_id(encoder, number_at(&encoder->table, name, i));
}

// Text that already opens with BOS gets no second one.
static void drop_second_bos(Encoder *encoder, size_t start) {
  const Table *table = &encoder->table;
  size_t count = encoder->ids->count - start;
  if (count < 2) return;
  uint32_t *ids = (uint32_t *)encoder->ids->items + start;
  uint32_t bos_id = number_at(table, SETTINGS, BOS_ID) - 1;
  if (ids[0] != bos_id || ids[1] != bos_id) return;
  Bytes text = encoder->text, bos = text_at(table, number_at(table, SETTINGS, BOS_TEXT));
  if (!opens_with(text, bos) || opens_with(slice_from(table->trap, text, bos.size), bos)) return;
  memmove(ids, ids + 1, (count - 1) * sizeof *ids);
  encoder->ids->count--;
}

static void encode(void *context) {
  Encoder *encoder = context;
  size_t start = encoder->ids->count;
  if (encoder->adds_special_tokens) add_column(encoder, FIRST_IDS);
  if (encoder->text.size) run_step(encoder, (Piece){encoder->text, true, 0});
  if (!encoder->adds_special_tokens) return;
  add_column(encoder, LAST_IDS);
  drop_second_bos(encoder, start);
}

static void free_encoder(void *context) {
  Encoder *encoder = context;
  for (size_t i = 0; i < MOST_STEPS; i++) free(encoder->rewritten[i].items);
  free(encoder->points.items);
  free(encoder->sorted_points.items);
  free(encoder->symbols.items);
  free(encoder->queue.items);
}

void encode_text(Trap *trap, const Tokenizer *tokenizer, Bytes text, bool add_special_tokens,
                 Array *ids) {
  check_characters(trap, text);
  Encoder encoder = {{trap, tokenizer}, text, add_special_tokens, ids, .moves_left = SPARE_MOVES};
  use_table(trap, encode, free_encoder, &encoder);
}

// A token's text can depend on its neighbour (a leading space) or be part of a character. So each
// is decoded after the last ones shown, and unfinished characters are held back. This follows
// deploy/text/detokenizer.py, so that the board streams the same pieces as the host.
#include <stdlib.h>

#include "text/tokenizer/table.h"

enum { LONGEST_CHARACTER = 4 };  // in bytes, and so in tokens

static Bytes decode_into(Trap *trap, const Detokenizer *detokenizer, size_t first, size_t count,
                         Array *text) {
  text->count = 0;
  reserve(trap, text, 1, 1);
  const int32_t *ids = count ? (const int32_t *)detokenizer->ids.items + first : NULL;
  decode_ids(trap, detokenizer->tokenizer, ids, count, text);
  return (Bytes){text->items, text->count};
}

// Returns the text of the first `count` tokens that are held back. It lives in `scratch`.
static Bytes text_of_held(Trap *trap, Detokenizer *detokenizer, size_t count, Array *scratch) {
  size_t shown_count = detokenizer->shown_count;
  Bytes before = decode_into(trap, detokenizer, 0, shown_count, &detokenizer->shown_text);
  Bytes after = decode_into(trap, detokenizer, 0, shown_count + count, scratch);
  if (opens_with(after, before)) return slice_from(trap, after, before.size);
  // A byte-fallback decoder spoils a whole run of bytes for one that is out of place.
  return decode_into(trap, detokenizer, shown_count, count, scratch);
}

static void show(Trap *trap, Detokenizer *detokenizer, size_t count, Bytes shown, Array *text) {
  append(trap, text, shown.data, shown.size, 1);
  int32_t *ids = detokenizer->ids.items;
  detokenizer->ids.count -= detokenizer->shown_count;
  memmove(ids, ids + detokenizer->shown_count, detokenizer->ids.count * sizeof *ids);
  detokenizer->shown_count = count;
}

static bool may_be_unfinished(Bytes text) {
  size_t size = strlen(REPLACEMENT);
  return text.size >= size && equals((Bytes){text.data + text.size - size, size}, REPLACEMENT);
}

void add_token(Trap *trap, Detokenizer *detokenizer, int32_t id, Array *text) {
  if (is_hidden_token(trap, detokenizer->tokenizer, id)) return;
  append(trap, &detokenizer->ids, &id, 1, sizeof id);
  size_t count = detokenizer->ids.count - detokenizer->shown_count;
  Bytes held = text_of_held(trap, detokenizer, count, &detokenizer->held_text);
  if (held.size && !may_be_unfinished(held)) {
    show(trap, detokenizer, count, held, text);
  } else if (count >= LONGEST_CHARACTER) {
    // Earlier tokens can no longer join an unfinished character, and need not wait for it.
    count -= LONGEST_CHARACTER - 1;
    Bytes early = text_of_held(trap, detokenizer, count, &detokenizer->early_text);
    if (opens_with(held, early)) show(trap, detokenizer, count, early, text);
  }
}

void finish_text(Trap *trap, Detokenizer *detokenizer, Array *text) {
  size_t count = detokenizer->ids.count - detokenizer->shown_count;
  Bytes held = text_of_held(trap, detokenizer, count, &detokenizer->held_text);
  append(trap, text, held.data, held.size, 1);
  detokenizer->ids.count = detokenizer->shown_count;
}

void free_detokenizer(Detokenizer *detokenizer) {
  free(detokenizer->ids.items);
  free(detokenizer->shown_text.items);
  free(detokenizer->held_text.items);
  free(detokenizer->early_text.items);
  *detokenizer = (Detokenizer){.tokenizer = detokenizer->tokenizer};
}

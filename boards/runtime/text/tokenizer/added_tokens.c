// Cuts added tokens out of a text: the leftmost first, and of those the longest.
#include "text/tokenizer/encoder.h"

static bool is_class_at(const Table *table, Bytes text, size_t at, Setting class_name) {
  return is_in_class(table, character_after(text, &at), number_at(table, SETTINGS, class_name));
}

static bool touches_word(const Table *table, Bytes text, size_t start, size_t end) {
  return (start && is_class_at(table, text, start_before(text, start), WORD_CLASS)) ||
         (end < text.size && is_class_at(table, text, end, WORD_CLASS));
}

static size_t space_start(const Table *table, Bytes text, size_t at, size_t limit) {
  while (at > limit && is_class_at(table, text, start_before(text, at), SPACE_CLASS))
    at = start_before(text, at);
  return at > limit ? at : limit;
}

static size_t space_end(const Table *table, Bytes text, size_t at) {
  while (at < text.size && is_class_at(table, text, at, SPACE_CLASS)) character_after(text, &at);
  return at;
}

void split_at_added_tokens(Encoder *encoder, Piece piece, uint32_t root) {
  const Table *table = &encoder->table;
  Bytes text = piece.text;
  size_t done = 0, spaces_end = 0;
  // As on the host, the search goes on right after a token's own text, so that a token made of
  // white space is found even in the white space that the token before it took.
  for (size_t at = 0; at < text.size;) {
    Word word = longest_word(table, root, (Bytes){text.data + at, text.size - at});
    size_t start = at, end = at + word.size;
    at = word.size ? end : at + 1;
    if (!word.size || word.stays_text) continue;
    if (word.is_single_word && touches_word(table, text, start, end)) continue;
    if (word.takes_left_space) start = space_start(table, text, start, done);
    if (word.takes_right_space)
      end = spaces_end = space_end(table, text, end > spaces_end ? end : spaces_end);
    pass_on(encoder, piece, done, start);
    if (start < end) add_id(encoder, word.id);
    done = end;
  }
  pass_on(encoder, piece, done, text.size);
}

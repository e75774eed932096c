// Text to ids and back, by a bundle's tokenizer.table, which deploy/text/tables/tokenizer.py
// writes. Every function appends to its last argument, which the caller frees. Text gets no final
// NUL.
#pragma once

#include "base.h"

enum { MAX_TEXT_CHARACTERS = 2000000, TOKENIZER_COLUMNS = 26 };

// A packed list of numbers.
typedef struct {
  uint32_t count;
  Bytes blocks, bits;
} Column;

// A view of the table. It owns nothing, and threads may share it.
typedef struct {
  Column columns[TOKENIZER_COLUMNS];
  Bytes texts;
} Tokenizer;

// Reads only the header. The rest is checked as it is used.
void open_tokenizer(Trap *trap, Tokenizer *tokenizer, Bytes table);

// Appends int32_t ids. Fails with SKD_INVALID unless the text is UTF-8, and with SKD_TOO_LONG past
// MAX_TEXT_CHARACTERS. It reads all over the table, and decoding needs only a part, so call
// drop_file_pages() afterwards if the table is a mapped file.
void encode_text(Trap *trap, const Tokenizer *tokenizer, Bytes text, bool add_special_tokens,
                 Array *ids);

// Appends valid UTF-8. Hidden tokens and unknown ids give nothing, and stray bytes give U+FFFD.
void decode_ids(Trap *trap, const Tokenizer *tokenizer, const int32_t *ids, size_t count,
                Array *text);

// Special tokens have no text, except those that mark up a tool call.
bool is_hidden_token(Trap *trap, const Tokenizer *tokenizer, int32_t id);

// Text from a stream of ids, in whole characters. Start with `(Detokenizer){.tokenizer = …}`.
typedef struct {
  const Tokenizer *tokenizer;
  Array ids;  // the last that were shown, then those that are held back
  size_t shown_count;
  Array shown_text, held_text, early_text;  // scratch
} Detokenizer;

// Appends the text that this token completes, which may be none.
void add_token(Trap *trap, Detokenizer *detokenizer, int32_t id, Array *text);
// Appends what is still held back.
void finish_text(Trap *trap, Detokenizer *detokenizer, Array *text);
// It is then ready for another text.
void free_detokenizer(Detokenizer *detokenizer);

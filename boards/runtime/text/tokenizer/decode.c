#include <stdlib.h>

#include "text/characters.h"
#include "text/tokenizer/table.h"

typedef enum { ABSENT, HIDDEN, PLAIN, RAW_BYTES } TokenKind;
// In a plain token's text, a space that is left out of the first token.
enum { LATER_SPACE = 0xff };

typedef struct {
  Table table;
  const int32_t *ids;
  size_t count;
  Array *text;
  Array run;  // raw bytes that are not in the text yet
} Decoder;

static uint32_t kind_of(const Table *table, int32_t id) {
  if ((uint32_t)id >= column_size(table, TOKEN_KINDS)) return ABSENT;
  return number_at(table, TOKEN_KINDS, (uint32_t)id);
}

// Takes a character off the front, or else as many bytes as could have begun one, and at least one.
static bool take_whole_character(Bytes *bytes) {
  static const CharacterSet all = {{UINT64_MAX, UINT64_MAX}, .has_others = true, .is_raw = true};
  Character character = {0};
  Outcome outcome = UNFINISHED;
  size_t size = 0;
  while (size < bytes->size && outcome == UNFINISHED)
    outcome = add_to_character(&character, &all, bytes->data[size++]);
  if (outcome == REFUSED && size > 1) size--;
  *bytes = (Bytes){bytes->data + size, bytes->size - size};
  return outcome == FINISHED;
}

// Returns whether the bytes were UTF-8.
static bool append_mended(Decoder *decoder, Bytes bytes) {
  bool is_valid = true;
  while (bytes.size) {
    const uint8_t *start = bytes.data;
    bool is_whole = take_whole_character(&bytes);
    Bytes shown = is_whole ? (Bytes){start, (size_t)(bytes.data - start)} : bytes_of(REPLACEMENT);
    append(decoder->table.trap, decoder->text, shown.data, shown.size, 1);
    is_valid &= is_whole;
  }
  return is_valid;
}

static void end_run(Decoder *decoder) {
  size_t start = decoder->text->count, size = decoder->run.count;
  decoder->run.count = 0;
  if (append_mended(decoder, (Bytes){decoder->run.items, size})) return;
  if (number_at(&decoder->table, SETTINGS, MENDS_CHARACTERS)) return;
  // Byte fallback gives up on the whole run.
  decoder->text->count = start;
  while (size--) append_mended(decoder, bytes_of(REPLACEMENT));
}

static void append_plain(Decoder *decoder, Bytes text, bool is_first) {
  while (text.size) {
    size_t size = text.size;
    Bytes part = take_until(&text, (char)LATER_SPACE);
    append_mended(decoder, part);
    if (part.size < size && !is_first) append_mended(decoder, bytes_of(" "));
  }
}

static void strip_start(Decoder *decoder, size_t start) {
  size_t size = decoder->text->count - start, count = 0;
  size_t most = smaller(size, number_at(&decoder->table, SETTINGS, STRIPPED_COUNT));
  if (!most) return;
  uint8_t *text = (uint8_t *)decoder->text->items + start;
  uint32_t stripped = number_at(&decoder->table, SETTINGS, STRIPPED_BYTE);
  while (count < most && text[count] < 128 && text[count] == stripped) count++;
  memmove(text, text + count, size - count);
  decoder->text->count -= count;
}

static void decode(void *context) {
  Decoder *decoder = context;
  const Table *table = &decoder->table;
  size_t start = decoder->text->count;
  bool is_first = true;
  for (size_t i = 0; i < decoder->count; i++) {
    uint32_t kind = kind_of(table, decoder->ids[i]);
    if (kind == ABSENT || kind == HIDDEN) continue;
    Bytes text = text_at(table, (uint32_t)decoder->ids[i]);
    if (kind == RAW_BYTES) {
      append(table->trap, &decoder->run, text.data, text.size, 1);
    } else {
      end_run(decoder);
      append_plain(decoder, text, is_first);
    }
    is_first = false;
  }
  end_run(decoder);
  strip_start(decoder, start);
}

static void free_decoder(void *context) { free(((Decoder *)context)->run.items); }

void decode_ids(Trap *trap, const Tokenizer *tokenizer, const int32_t *ids, size_t count,
                Array *text) {
  Decoder decoder = {{trap, tokenizer}, ids, count, text, {0}};
  use_table(trap, decode, free_decoder, &decoder);
}

bool is_hidden_token(Trap *trap, const Tokenizer *tokenizer, int32_t id) {
  const char *blamed_path = trap->blamed_path;
  trap->blamed_path = TABLE_NAME;
  bool is_hidden = kind_of(&(Table){trap, tokenizer}, id) == HIDDEN;
  trap->blamed_path = blamed_path;
  return is_hidden;
}

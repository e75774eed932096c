// The columns of tokenizer.table. deploy/text/tables/tokenizer_columns.py says what each holds.
#pragma once

#include "text/tokenizer.h"

typedef enum {
  SETTINGS,
  STEPS,
  FIRST_IDS,
  LAST_IDS,
  RANGE_STARTS,
  RANGE_CLASSES,
  PATTERN_NODES,
  TRIE_STARTS,
  TRIE_BYTES,
  TRIE_TOKENS,
  NFC_POINTS,
  NFC_ORDERS,
  DECOMPOSITION_STARTS,
  DECOMPOSITIONS,
  COMPOSITION_STARTS,
  COMPOSITION_FIRSTS,
  COMPOSITIONS,
  BYTE_IDS,
  CHARACTERS,
  CHARACTER_IDS,
  MERGE_STARTS,
  MERGE_RIGHTS,
  MERGE_RANKS,
  MERGE_RESULTS,
  TOKEN_KINDS,
  TEXT_STARTS,
  COLUMN_COUNT
} ColumnName;

typedef enum {
  IS_BYTE_LEVEL,
  UNKNOWN_ID,
  FUSES_UNKNOWN,
  BOS_ID,
  BOS_TEXT,
  SPACE_CLASS,
  WORD_CLASS,
  MENDS_CHARACTERS,
  STRIPPED_BYTE,
  STRIPPED_COUNT,
} Setting;

// Where an id is optional the table holds it plus one, and taking the one off 0 gives NOT_FOUND.
#define NOT_FOUND UINT32_MAX

#define TABLE_NAME "tokenizer.table"
#define REPLACEMENT "\xef\xbf\xbd"  // U+FFFD

static inline bool opens_with(Bytes text, Bytes start) {
  return text.size >= start.size && same_bytes((Bytes){text.data, start.size}, start);
}

typedef struct {
  Trap *trap;
  const Tokenizer *tokenizer;
} Table;

// Runs `work`, blaming the table for any damage, then `clean_up`, even on failure.
void use_table(Trap *trap, void (*work)(void *), void (*clean_up)(void *), void *context);

static inline uint32_t column_size(const Table *table, ColumnName name) {
  return table->tokenizer->columns[name].count;
}

uint32_t number_at(const Table *table, ColumnName name, uint64_t index);
Bytes text_at(const Table *table, uint32_t index);

// These two search rising numbers, and return an index into the column or NOT_FOUND. Row `row`
// reaches from `starts[row]` to `starts[row + 1]`.
uint32_t find_number(const Table *table, ColumnName name, uint32_t number);
uint32_t find_in_row(const Table *table, ColumnName starts, uint32_t row, ColumnName name,
                     uint32_t number);

// `class_bit` has one bit set, or none for the empty class.
bool is_in_class(const Table *table, uint32_t point, uint32_t class_bit);

typedef struct {
  size_t size;  // 0 if there is none
  uint32_t id;
  bool takes_left_space, takes_right_space, is_single_word, stays_text;
} Word;

enum { WHOLE_WORDS };  // a root of the trie

// Returns the longest word under this root of the trie that `text` starts with.
Word longest_word(const Table *table, uint32_t root, Bytes text);

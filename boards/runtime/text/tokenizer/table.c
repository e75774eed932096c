#include "text/tokenizer/table.h"

#include "os/fences.h"

enum { VERSION = 1, BLOCK_LENGTH = 64, BLOCK_HEADER_SIZE = 8, LONGEST_WORD = 1024 };

_Static_assert((int)COLUMN_COUNT == TOKENIZER_COLUMNS, "tokenizer.h counts the columns");

void use_table(Trap *trap, void (*work)(void *), void (*clean_up)(void *), void *context) {
  const char *blamed_path = trap->blamed_path;
  trap->blamed_path = TABLE_NAME;
  skd_status status = attempt(trap, work, context);
  trap->blamed_path = blamed_path;
  clean_up(context);
  if (status != SKD_OK) longjmp(*trap->handler, 1);
}

void open_tokenizer(Trap *trap, Tokenizer *tokenizer, Bytes table) {
  fence_file_pages(table);
  if (!equals(slice(trap, table, 0, 4), "SKDT")) damaged(trap, "it holds no tokenizer");
  if (read_uint(trap, table, 4, 4) != VERSION)
    fail(trap, SKD_UNSUPPORTED, "the tokenizer is for another version of libskd; build again");
  uint64_t entry = 12, at = entry + 8 * COLUMN_COUNT;
  for (Column *column = tokenizer->columns; column < tokenizer->columns + COLUMN_COUNT; column++) {
    column->count = (uint32_t)read_uint(trap, table, entry, 4);
    uint64_t block_count = ((uint64_t)column->count + BLOCK_LENGTH - 1) / BLOCK_LENGTH;
    column->blocks = slice(trap, table, at, block_count * BLOCK_HEADER_SIZE);
    at += column->blocks.size;
    column->bits = slice(trap, table, at, read_uint(trap, table, entry + 4, 4));
    at += column->bits.size;
    entry += 8;
  }
  tokenizer->texts = slice(trap, table, at, read_uint(trap, table, 8, 4));
}

uint32_t number_at(const Table *table, ColumnName name, uint64_t index) {
  const Column *column = &table->tokenizer->columns[name];
  size_t at = checked_index(table->trap, index, column->count);
  uint32_t block[2];
  memcpy(block, column->blocks.data + at / BLOCK_LENGTH * BLOCK_HEADER_SIZE, sizeof block);
  uint32_t least = block[0], width = block[1] % 64, bit = (uint32_t)(at % BLOCK_LENGTH) * width;
  uint64_t bits = read_uint(table->trap, column->bits, block[1] / 64 * 8 + bit / 8, 8);
  return least + (uint32_t)(bits >> bit % 8 & ((UINT64_C(1) << width) - 1));
}

Bytes text_at(const Table *table, uint32_t index) {
  uint32_t start = number_at(table, TEXT_STARTS, index);
  uint32_t end = number_at(table, TEXT_STARTS, (uint64_t)index + 1);
  return slice(table->trap, table->tokenizer->texts, start, end - start);
}

// Returns the index of the first number from `low` up to `high` that is over `number`, or `high`.
static uint32_t first_over(const Table *table, ColumnName name, uint32_t low, uint32_t high,
                           uint32_t number) {
  while (low < high) {
    uint32_t middle = low + (high - low) / 2;
    if (number_at(table, name, middle) <= number)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

static uint32_t find_between(const Table *table, ColumnName name, uint32_t low, uint32_t high,
                             uint32_t number) {
  uint32_t over = first_over(table, name, low, high, number);
  return over > low && number_at(table, name, over - 1) == number ? over - 1 : NOT_FOUND;
}

uint32_t find_number(const Table *table, ColumnName name, uint32_t number) {
  return find_between(table, name, 0, column_size(table, name), number);
}

uint32_t find_in_row(const Table *table, ColumnName starts, uint32_t row, ColumnName name,
                     uint32_t number) {
  return find_between(table, name, number_at(table, starts, row),
                      number_at(table, starts, (uint64_t)row + 1), number);
}

bool is_in_class(const Table *table, uint32_t point, uint32_t class_bit) {
  uint32_t range = point;  // Each ASCII character is a range of its own.
  if (point >= 128)
    range = first_over(table, RANGE_STARTS, 128, column_size(table, RANGE_STARTS), point) - 1;
  return number_at(table, RANGE_CLASSES, range) & class_bit;
}

Word longest_word(const Table *table, uint32_t root, Bytes text) {
  Word word = {0};
  uint32_t node = root;
  for (size_t size = 1; size <= smaller(text.size, LONGEST_WORD); size++) {
    node = find_in_row(table, TRIE_STARTS, node, TRIE_BYTES, text.data[size - 1]);
    if (node == NOT_FOUND) break;
    uint32_t token = number_at(table, TRIE_TOKENS, node);
    if (token) word = (Word){size, token / 16 - 1, token & 1, token & 2, token & 4, token & 8};
  }
  return word;
}

// Byte-pair encoding of one word. Neighbours merge in order of rank, and the leftmost first.
#include "text/tokenizer/encoder.h"

// A word is a linked list of these. One that has merged into its left neighbour has no id.
typedef struct {
  uint32_t id, previous, next;
} Symbol;

static void add_symbol(Encoder *encoder, uint32_t id) {
  if (id == NOT_FOUND) return;
  uint32_t at = (uint32_t)encoder->symbols.count;
  append(encoder->table.trap, &encoder->symbols, &(Symbol){id, at - 1, at + 1}, 1, sizeof(Symbol));
}

// Adds nothing unless every byte has a token.
static bool spell_in_bytes(Encoder *encoder, const uint8_t *bytes, size_t count) {
  uint32_t ids[4];
  for (size_t i = 0; i < count; i++)
    if ((ids[i] = number_at(&encoder->table, BYTE_IDS, bytes[i]) - 1) == NOT_FOUND) return false;
  for (size_t i = 0; i < count; i++) add_symbol(encoder, ids[i]);
  return true;
}

static uint32_t id_of_character(const Table *table, uint32_t point) {
  uint32_t index = find_number(table, CHARACTERS, point);
  return index == NOT_FOUND ? NOT_FOUND : number_at(table, CHARACTER_IDS, index);
}

// Without an unknown token, what the vocabulary lacks is dropped. As on the host, an unknown token
// waits until after any fallback bytes that follow it.
static void spell(Encoder *encoder, Bytes word) {
  const Table *table = &encoder->table;
  bool is_byte_level = number_at(table, SETTINGS, IS_BYTE_LEVEL);
  uint32_t waiting = NOT_FOUND;
  encoder->symbols.count = 0;
  for (size_t at = 0; at < word.size;) {
    size_t start = at;
    uint32_t id = is_byte_level ? number_at(table, BYTE_IDS, word.data[at++]) - 1
                                : id_of_character(table, character_after(word, &at));
    if (id != NOT_FOUND) {
      add_symbol(encoder, waiting);
      add_symbol(encoder, id);
      waiting = NOT_FOUND;
    } else if (!spell_in_bytes(encoder, word.data + start, at - start)) {
      if (!number_at(table, SETTINGS, FUSES_UNKNOWN)) add_symbol(encoder, waiting);
      waiting = number_at(table, SETTINGS, UNKNOWN_ID) - 1;
    }
  }
  add_symbol(encoder, waiting);
}

// Returns the rank of the merge of the symbol at `at` with the next one, or NOT_FOUND.
static uint32_t rank_at(const Encoder *encoder, uint32_t at) {
  const Symbol *symbols = encoder->symbols.items;
  size_t count = encoder->symbols.count;
  if (at >= count || symbols[at].id == NOT_FOUND || symbols[at].next >= count) return NOT_FOUND;
  uint32_t merge = find_in_row(&encoder->table, MERGE_STARTS, symbols[at].id, MERGE_RIGHTS,
                               symbols[symbols[at].next].id);
  return merge == NOT_FOUND ? NOT_FOUND : number_at(&encoder->table, MERGE_RANKS, merge);
}

// The queue is a binary heap of a rank in the upper half and a position in the lower.
static void queue_merge(Encoder *encoder, uint32_t at) {
  uint32_t rank = rank_at(encoder, at);
  if (rank == NOT_FOUND) return;
  uint64_t entry = (uint64_t)rank << 32 | at;
  Array *queue = &encoder->queue;
  uint64_t *heap = reserve(encoder->table.trap, queue, queue->count + 1, sizeof *heap);
  size_t hole = queue->count++;
  for (; hole && heap[(hole - 1) / 2] > entry; hole = (hole - 1) / 2)
    heap[hole] = heap[(hole - 1) / 2];
  heap[hole] = entry;
}

static uint64_t take_least(Array *queue) {
  uint64_t *heap = queue->items, least = heap[0], last = heap[--queue->count];
  size_t hole = 0;
  for (size_t child = 1; child < queue->count; hole = child, child = 2 * hole + 1) {
    if (child + 1 < queue->count && heap[child + 1] < heap[child]) child++;
    if (heap[child] >= last) break;
    heap[hole] = heap[child];
  }
  heap[hole] = last;
  return least;
}

static void merge_symbols(Encoder *encoder) {
  Symbol *symbols = encoder->symbols.items;
  for (uint32_t at = 0; at < encoder->symbols.count; at++) queue_merge(encoder, at);
  while (encoder->queue.count) {
    uint64_t entry = take_least(&encoder->queue);
    uint32_t at = (uint32_t)entry, rank = (uint32_t)(entry >> 32);
    if (rank_at(encoder, at) != rank) continue;  // One of the pair has merged since.
    Symbol *left = &symbols[at], *right = &symbols[left->next];
    left->id = number_at(&encoder->table, MERGE_RESULTS, rank);
    left->next = right->next;
    right->id = NOT_FOUND;
    if (left->next < encoder->symbols.count) symbols[left->next].previous = at;
    queue_merge(encoder, left->previous);
    queue_merge(encoder, at);
  }
}

void encode_word(Encoder *encoder, Bytes word) {
  Word whole = longest_word(&encoder->table, WHOLE_WORDS, word);
  if (whole.size == word.size) {
    add_id(encoder, whole.id);
    return;
  }
  spell(encoder, word);
  merge_symbols(encoder);
  const Symbol *symbols = encoder->symbols.items;
  for (uint32_t at = 0; at < encoder->symbols.count; at = symbols[at].next)
    add_id(encoder, symbols[at].id);
}

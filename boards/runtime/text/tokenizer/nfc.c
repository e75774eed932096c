// Unicode's normal form C, as the host's version of `tokenizers` has it.
#include "text/tokenizer/encoder.h"
#include "text/utf8.h"

enum { LONGEST_DECOMPOSITION = 8, FIRST_CHANGED = 0xc0, LAST_ORDER = 255 };
// Hangul syllables are composed by arithmetic. They need not be taken apart first.
enum { LEADS = 0x1100, VOWELS = 0x1161, TAILS = 0x11a7, SYLLABLES = 0xac00 };
enum { LEAD_COUNT = 19, VOWEL_COUNT = 21, TAIL_COUNT = 28 };

typedef struct {
  uint32_t point : 21;
  uint32_t order : 8;  // Marks are sorted by this. It is 0 for a character that they attach to.
} Point;

static uint32_t row_of(const Table *table, uint32_t point) {
  return point < FIRST_CHANGED ? NOT_FOUND : find_number(table, NFC_POINTS, point);
}

static void add_point(Encoder *encoder, uint32_t point, uint32_t row) {
  Point added = {point, row == NOT_FOUND ? 0 : number_at(&encoder->table, NFC_ORDERS, row)};
  append(encoder->table.trap, &encoder->points, &added, 1, sizeof added);
}

static void decompose(Encoder *encoder, uint32_t point) {
  const Table *table = &encoder->table;
  uint32_t row = row_of(table, point), start = 0, count = 0;
  if (row != NOT_FOUND) {
    start = number_at(table, DECOMPOSITION_STARTS, row);
    count = number_at(table, DECOMPOSITION_STARTS, row + 1) - start;
  }
  if (count > LONGEST_DECOMPOSITION) damaged(table->trap, "a decomposition is too long");
  if (!count) add_point(encoder, point, row);
  for (uint32_t i = 0; i < count; i++) {
    uint32_t part = number_at(table, DECOMPOSITIONS, start + i);
    add_point(encoder, part, row_of(table, part));
  }
}

// A counting sort: it keeps equal marks in their order, and is linear however long the run.
static void sort_marks(Encoder *encoder, Point *marks, size_t count) {
  size_t starts[LAST_ORDER + 2] = {0};
  Point *sorted = reserve(encoder->table.trap, &encoder->sorted_points, count, sizeof *sorted);
  for (size_t i = 0; i < count; i++) starts[marks[i].order + 1]++;
  for (size_t order = 1; order <= LAST_ORDER; order++) starts[order] += starts[order - 1];
  for (size_t i = 0; i < count; i++) sorted[starts[marks[i].order]++] = marks[i];
  memcpy(marks, sorted, count * sizeof *marks);
}

static uint32_t composition_of(const Table *table, uint32_t first, uint32_t second) {
  if (first - LEADS < LEAD_COUNT && second - VOWELS < VOWEL_COUNT)
    return SYLLABLES + ((first - LEADS) * VOWEL_COUNT + second - VOWELS) * TAIL_COUNT;
  uint32_t syllable = first - SYLLABLES;
  if (syllable < LEAD_COUNT * VOWEL_COUNT * TAIL_COUNT && syllable % TAIL_COUNT == 0 &&
      second > TAILS && second < TAILS + TAIL_COUNT)
    return first + second - TAILS;
  uint32_t row = row_of(table, second);
  if (row == NOT_FOUND) return NOT_FOUND;
  uint32_t pair = find_in_row(table, COMPOSITION_STARTS, row, COMPOSITION_FIRSTS, first);
  return pair == NOT_FOUND ? NOT_FOUND : number_at(table, COMPOSITIONS, pair);
}

// Returns how many points are left.
static size_t compose(const Table *table, Point *points, size_t count) {
  Point *base = NULL, *end = points;
  for (size_t i = 0; i < count; i++) {
    Point next = points[i];
    bool reaches_base = base && (end - 1 == base || end[-1].order < next.order);
    uint32_t composed = reaches_base ? composition_of(table, base->point, next.point) : NOT_FOUND;
    if (composed != NOT_FOUND) {
      base->point = composed;
      continue;
    }
    if (!next.order) base = end;
    *end++ = next;
  }
  return (size_t)(end - points);
}

void normalize_to_nfc(Encoder *encoder, Bytes text, Array *result) {
  encoder->points.count = 0;
  for (size_t at = 0; at < text.size;) decompose(encoder, character_after(text, &at));
  Point *points = encoder->points.items;
  size_t count = encoder->points.count;
  for (size_t start = 0, end; start < count; start = end + 1) {
    for (end = start; end < count && points[end].order;) end++;
    if (end - start > 1) sort_marks(encoder, points + start, end - start);
  }
  count = compose(&encoder->table, points, count);
  for (size_t i = 0; i < count; i++) append_character(encoder->table.trap, result, points[i].point);
}

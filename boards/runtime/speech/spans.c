#include "speech/spans.h"

enum { TICK = SAMPLE_RATE / 50 };

static size_t time_of(const Usage *usage, int32_t id) {
  return is_timestamp(usage, id) ? ((uint32_t)id - usage->first_timestamp) * (size_t)TICK : 0;
}

// Returns the index of the second of two timestamps in a row, or `count`.
static size_t next_cut(const Usage *usage, const int32_t *ids, size_t count, size_t at) {
  for (at++; at < count; at++)
    if (is_timestamp(usage, ids[at - 1]) && is_timestamp(usage, ids[at])) return at;
  return count;
}

SpokenSpan span_at(const Usage *usage, const int32_t *ids, size_t count, size_t at) {
  size_t cut = next_cut(usage, ids, count, at);
  SpokenSpan span = {.count = cut - at, .is_last = cut == count};
  for (size_t i = at; i < cut; i++)
    if (is_timestamp(usage, ids[i])) span.end = time_of(usage, ids[i]);
  if (at || cut < count) span.start = time_of(usage, ids[at]);
  if (cut == count || next_cut(usage, ids, count, cut) < count) return span;
  bool is_next_closed = cut < count - 1 && is_timestamp(usage, ids[count - 1]);
  span.is_last = span.resumes = !is_next_closed;
  span.count += span.resumes;
  return span;
}

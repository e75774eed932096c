// A session's state, and the ids that it was computed from.
#pragma once

#include "engine/model.h"

// Parts that cannot rewind serve only at two lengths: the cache's own, and that of its mark.
typedef struct {
  Array ids;
  List *state;      // a Buffer for each of the model's parts
  size_t capacity;  // in positions
  bool is_torn;     // A step was cut short, so those parts are of no length at all.
  List *marked;     // copies of them
  size_t mark;      // the length at which they were made, or 0
} Cache;

static inline int32_t *cache_ids(const Cache *cache) { return cache->ids.items; }
static inline Buffer **cache_state(const Cache *cache) { return (Buffer **)cache->state->items; }

void reserve_positions(skd_model *model, Cache *cache, size_t positions);
size_t cache_bytes(const Cache *cache);
void free_cache(skd_model *model, Cache *cache);

// How many leading ids the cache can serve.
size_t reusable_length(const skd_model *model, const Cache *cache, const int32_t *ids,
                       size_t count);
// Leaves `cache` with the first `length` positions of `source`, which may be itself.
void take_prefix(skd_model *model, Cache *cache, const Cache *source, size_t length);
void mark_cache(skd_model *model, Cache *cache);

// prefixes.c: caches on the disk. A cache must have room for the ids that are loaded into it.
bool load_prefix(skd_model *model, Cache *cache, const int32_t *ids, size_t count);
void store_prefix(skd_model *model, const Cache *cache, uint64_t budget);

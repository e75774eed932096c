// The caches of shared prefixes, kept on the disk for later processes.
//
// A file holds the ids, then the rows in use of each part of the state. Using it writes nothing.
#include "engine/cache.h"
#include "os/pages.h"
#include "os/store.h"

static StoreEntry entry_for(const skd_model *model, Bytes ids) {
  return (StoreEntry){model->prefix_folder,
                      {model->identity, add_to_hash(NO_HASH, ids.data, ids.size)}};
}

bool load_prefix(skd_model *model, Cache *cache, const int32_t *ids, size_t count) {
  Bytes wanted = {(const uint8_t *)ids, count * sizeof *ids};
  uint64_t size = wanted.size;
  for (size_t i = 0; i < model->part_count; i++) size += part_bytes(&model->parts[i], count);
  Stored stored = load_stored(entry_for(model, wanted));
  const uint8_t *next = stored.contents.data;
  bool matches =
      next && stored.contents.size == size && same_bytes((Bytes){next, wanted.size}, wanted);
  if (matches) {
    next += wanted.size;
    for (size_t i = 0; i < model->part_count; i++) {
      size_t part_size = part_bytes(&model->parts[i], count);
      memcpy(cache_state(cache)[i]->data, next, part_size);
      next += part_size;
    }
    memcpy(cache_ids(cache), ids, wanted.size);
    cache->ids.count = count;
    cache->is_torn = false;
    cache->mark = 0;
  }
  unmap(stored.mapped);
  return matches;
}

void store_prefix(skd_model *model, const Cache *cache, uint64_t budget) {
  size_t count = cache->ids.count;
  Bytes *parts = scratch(&model->vm, 1 + model->part_count, sizeof *parts);
  parts[0] = (Bytes){cache->ids.items, count * sizeof(int32_t)};
  for (size_t i = 0; i < model->part_count; i++)
    parts[1 + i] = (Bytes){cache_state(cache)[i]->data, part_bytes(&model->parts[i], count)};
  store_parts(entry_for(model, parts[0]), parts, 1 + model->part_count, budget);
}

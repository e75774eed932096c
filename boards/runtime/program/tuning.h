// How many threads a bundle should have on this board.
#pragma once

#include "text/json.h"

typedef struct {
  uint32_t decode, prefill;  // 0 leaves it to the library
} Threads;

// Those that `skdeploy bench --tune` has left (see deploy/device/tuning.py), or else the profile's.
// `cache_dir` may be NULL.
Threads tuned_threads(Trap *trap, Arena *arena, const char *cache_dir, const Json *manifest);

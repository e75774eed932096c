// Whisper's rules for its timestamps, as transformers applies them.
#pragma once

#include "engine/model.h"
#include "engine/sampling.h"

typedef struct {
  uint32_t first, end;  // the ids that are timestamps; both are 0 if the rules are off
  uint32_t stop;        // Lower ids are text, and so are those from `end` on.
  uint32_t latest;      // or 0
  size_t made;
  size_t since_text;  // how many timestamps end the reply so far
} Timestamps;

// Fails if the model has none.
Timestamps start_timestamps(skd_model *model);
// Bans the tokens that may not come next.
void restrict_to_timestamps(const Timestamps *rules, Scores scores);
void note_for_timestamps(Timestamps *rules, int32_t token);

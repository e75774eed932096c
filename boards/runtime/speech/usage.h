// How to drive a speech model, from the settings that deploy/bundles/speech_table.py writes.
#pragma once

#include "speech/resampler.h"
#include "text/json.h"

enum { LONGEST_SPEECH_PROMPT = 16 };

typedef struct {
  int32_t prompt[LONGEST_SPEECH_PROMPT];
  // A model that must detect the language is given only the ids before it, and adds the rest.
  size_t prompt_count, given_count;
  const Json *languages;                    // an id for each code
  uint32_t first_timestamp, timestamp_end;  // These ids are not text.
  double tokens_per_second;
  Filter filter;
  const Json *steering;  // NULL in the bundles of earlier releases
} Usage;

// `language` may be NULL. The result lives in the arena, and in `settings`.
Usage read_usage(Trap *trap, Arena *arena, const Json *settings, const char *language);
// The code of the language that a whole prompt names. It has no data for a model of one language.
Bytes language_in(const Usage *usage, const int32_t *prompt);

static inline bool is_timestamp(const Usage *usage, int32_t id) {
  return (uint32_t)id >= usage->first_timestamp && (uint32_t)id < usage->timestamp_end;
}

// These take a value that is missing, or is not as asked, for damage.
const Json *setting_of_kind(Trap *trap, const Json *value, JsonKind kind);
int32_t integer_setting(Trap *trap, const Json *value, int32_t least);

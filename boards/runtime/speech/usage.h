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
} Usage;

// `language` may be NULL. The result lives in the arena, and in `settings`.
Usage read_usage(Trap *trap, Arena *arena, const Json *settings, const char *language);
// The code of the language that a whole prompt names. It has no data for a model of one language.
Bytes language_in(const Usage *usage, const int32_t *prompt);

// Steers Whisper with a vocabulary prompt, or to write timestamps, as deploy/speech/steering.py
// does.
#pragma once

#include "speech/usage.h"
#include "text/tokenizer.h"

// The arrays hold ids. All is zero if the module's own prompt and rules will do.
typedef struct {
  bool is_on, has_timestamps;
  Array opening;  // the vocabulary prompt, which comes before the model's own
  Array suppressed, first_suppressed;
} Steer;

typedef struct {
  const Usage *usage;
  const Tokenizer *tokenizer;
  size_t vocab_size, max_positions;
} Steered;

// Whether it is a Whisper whose bundle is too old for steering.
bool predates_steering(const Json *settings);
// `steer` starts as zeros, and `prompt` may be NULL.
void plan_steering(Trap *trap, Arena *arena, Steered model, const char *prompt, bool timestamps,
                   Steer *steer);
void free_steer(Steer *steer);

// Splits Whisper's tokens at its timestamps, as deploy/speech/timestamps.py does.
#pragma once

#include "speech/usage.h"

typedef struct {
  size_t count;       // of ids
  size_t start, end;  // in samples from the start of the piece. An end of 0 is none.
  bool is_last;
  bool resumes;  // The piece must be heard again from `end`.
} SpokenSpan;

// Returns the span that begins at `ids[at]`. The ids lack their stop token.
SpokenSpan span_at(const Usage *usage, const int32_t *ids, size_t count, size_t at);

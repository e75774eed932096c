// SubRip and WebVTT subtitles, as deploy/speech/subtitles.py writes them.
#pragma once

#include "base.h"

typedef struct {
  bool is_srt;
  size_t count;  // of the cues so far
} Subtitles;

static inline const char *subtitles_header(const Subtitles *file) {
  return file->is_srt ? "" : "WEBVTT\n\n";
}

// Appends to `output`. No text gives no cue.
void write_cue(Trap *trap, Subtitles *file, double start_s, double end_s, Bytes text,
               Array *output);

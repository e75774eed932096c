// A listener cuts audio into pieces, and makes a request of its session for each. It mirrors
// deploy/speech/transcription.py.
#pragma once

#include "engine/tables.h"
#include "speech/cutter.h"
#include "speech/steering.h"
#include "text/json_text.h"

typedef enum { CUTTING, DETECTING, DECODING, GUESSING, DECODED, ENDED } ListenerStage;

// What the result at the end is made of. The arrays hold JSON, with commas between their items.
typedef struct {
  Array segments, token_ids, first_prompt;
  Array text;
  Bytes first_language;
  bool is_cut;
  size_t segment_count, decode_steps;
  int64_t busy, decoding, first_token;  // in nanoseconds
} Transcript;

typedef struct {
  size_t first_id, end_id;  // among the listener's
  uint64_t start, end;      // in samples
  bool is_cut;
} Segment;

struct skd_listener {
  Trap trap;
  Arena arena, scratch;  // The second lasts for one event.
  skd_model *model;
  skd_session *session;
  skd_listener_options options;
  Usage usage;
  Steer steer;
  Resampler audio;
  Cutter cutter;

  ListenerStage stage;
  Piece piece;
  Array ids;  // the piece's prompt, then its tokens
  size_t prompt_count;
  Segment segment;  // the latest of this piece
  Detokenizer detokenizer;
  Array words;  // the piece's text so far
  size_t shown_size;
  bool has_stopped;
  int64_t start, first_token, last_token;

  uint64_t guessed_at, guessed_start;  // in samples
  size_t heard;                        // how many of that piece's the session holds

  Transcript transcript;
  Array text, json;  // Events point into these.
};

// transcript.c. Each writes to `listener->json` what the host's `run --audio --json` prints.
void write_spoken_token(skd_listener *listener, int32_t token);
void write_partial(skd_listener *listener);
void write_segment(skd_listener *listener);  // It also adds the segment to the transcript.
void write_transcript(skd_listener *listener);
void count_times(skd_listener *listener);  // of the request that has just ended
void free_transcript(Transcript *transcript);

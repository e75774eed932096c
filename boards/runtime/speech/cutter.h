// Cuts audio into pieces that the model can hear at once, as deploy/speech/pieces.py does.
#pragma once

#include "speech/levels.h"
#include "speech/resampler.h"

typedef struct {
  uint64_t start;        // the index of its first sample in the whole audio
  const float *samples;  // valid until the next call of next_piece
  size_t count;
} Piece;

// Every mode also cuts a piece that has grown as long as the model takes.
typedef enum { AT_NO_PAUSE, AT_LONG_PAUSES, AT_EVERY_PAUSE } Cutting;

typedef struct {
  Cutting cutting;
  bool trims;  // It leaves out the rest of a long pause.
  Meter meter;
  uint64_t start;
  float *samples;  // `steps` whole steps, then `rest` samples
  Powers *powers, *rest_powers;
  size_t most_steps, steps, rest;
  size_t cut_steps;  // those that the next call drops
  bool has_new_step, is_finished;
} Cutter;

// `cutter` starts as zeros.
void open_cutter(Trap *trap, Cutter *cutter, size_t max_samples, Cutting cutting);
// Takes audio until a piece is complete. Returns false once it has taken all that there is.
bool next_piece(Cutter *cutter, Resampler *audio, Piece *piece);
// After next_piece has returned false: the next piece so far, if it has something to hear.
bool unfinished_piece(const Cutter *cutter, Piece *piece);
// Drops the first `offset` samples of the latest piece. Returns whether the rest has something to
// hear.
bool keep_rest(Cutter *cutter, Piece *piece, size_t offset);
void free_cutter(Cutter *cutter);

#include "speech/cutter.h"

#include <math.h>
#include <stdlib.h>

enum { PAUSE_STEPS = 8, LONG_PAUSE_STEPS = 12 };

// The quietest step wins, and among equals the one whose neighbours are quiet too.
static const double CUT_WEIGHTS[] = {1, 3, 30, 300, 30, 3, 1};

void open_cutter(Trap *trap, Cutter *cutter, size_t max_samples, Cutting cutting) {
  cutter->cutting = cutting;
  cutter->most_steps = max_samples < STEP ? 1 : max_samples / STEP;
  cutter->samples = allocate(trap, cutter->most_steps + 1, STEP * sizeof(float));
  cutter->powers = allocate(trap, cutter->most_steps, sizeof(Powers));
  cutter->rest_powers = allocate(trap, cutter->most_steps, sizeof(Powers));
  open_meter(&cutter->meter);
}

static bool has_speech(const Powers *powers, size_t steps, const float *samples) {
  return is_audible(powers, steps) && !is_breath(powers, steps, samples);
}

static bool offer(const Cutter *cutter, size_t steps, Piece *piece) {
  *piece = (Piece){cutter->start, cutter->samples, steps * STEP};
  return has_speech(cutter->powers, steps, cutter->samples);
}

static void drop_cut_steps(Cutter *cutter) {
  size_t count = cutter->cut_steps;
  if (!count) return;
  cutter->cut_steps = 0;
  cutter->steps -= count;
  cutter->start += count * STEP;
  memmove(cutter->samples, cutter->samples + count * STEP,
          (cutter->steps * STEP + cutter->rest) * sizeof(float));
  memmove(cutter->powers, cutter->powers + count, cutter->steps * sizeof(Powers));
}

// These two return how many steps come before the cut.
static size_t quietest_cut(const Cutter *cutter) {
  size_t best = 0, side = COUNT(CUT_WEIGHTS) / 2;
  double least = INFINITY;
  for (size_t step = cutter->steps / 2; step < cutter->steps; step++) {
    double loudness = 0;
    for (size_t i = 0; i < COUNT(CUT_WEIGHTS); i++) {
      size_t neighbour = step + i < side ? 0 : smaller(step + i - side, cutter->steps - 1);
      loudness += CUT_WEIGHTS[i] * cutter->powers[neighbour].total;
    }
    if (loudness > least) continue;
    least = loudness;
    best = step;
  }
  return best + 1;
}

static size_t cut_at_pause(const Cutter *cutter) {
  if (cutter->cutting == AT_NO_PAUSE) return 0;
  bool is_live = cutter->cutting == AT_EVERY_PAUSE;
  size_t steps = cutter->steps, pause = smaller(steps, is_live ? PAUSE_STEPS : LONG_PAUSE_STEPS);
  if (has_changes(cutter->powers + steps - pause, pause)) return 0;
  if (has_changes(cutter->powers, steps)) return steps;
  bool trims = is_live || (cutter->trims && cutter->start);
  return trims && !is_audible(cutter->powers, steps) ? steps - smaller(steps, CHANGE_STEPS) : 0;
}

bool next_piece(Cutter *cutter, Resampler *audio, Piece *piece) {
  while (!cutter->is_finished) {
    drop_cut_steps(cutter);
    float *step = cutter->samples + cutter->steps * STEP;
    cutter->rest += resample(audio, step + cutter->rest, STEP - cutter->rest);
    if (cutter->has_new_step) {
      cutter->has_new_step = false;
      cutter->cut_steps = cut_at_pause(cutter);
    } else if (cutter->rest < STEP && !audio->has_ended) {
      return false;
    } else if (cutter->rest && cutter->steps == cutter->most_steps) {
      cutter->cut_steps = quietest_cut(cutter);
    } else if (cutter->rest == STEP) {
      cutter->powers[cutter->steps++] = measure_step(&cutter->meter, step);
      cutter->rest = 0;
      cutter->has_new_step = true;
    } else {
      cutter->is_finished = true;
      bool is_heard = unfinished_piece(cutter, piece);
      piece->count += cutter->rest;
      return is_heard;
    }
    if (cutter->cut_steps && offer(cutter, cutter->cut_steps, piece)) return true;
  }
  return false;
}

bool unfinished_piece(const Cutter *cutter, Piece *piece) {
  return offer(cutter, cutter->steps, piece);
}

bool keep_rest(Cutter *cutter, Piece *piece, size_t offset) {
  if (offset >= piece->count) return false;
  *piece = (Piece){piece->start + offset, piece->samples + offset, piece->count - offset};
  size_t steps = piece->count / STEP;
  for (size_t i = 0; i < steps; i++)
    cutter->rest_powers[i] = measure_step(&cutter->meter, piece->samples + i * STEP);
  return has_speech(cutter->rest_powers, steps, piece->samples);
}

void free_cutter(Cutter *cutter) {
  free(cutter->rest_powers);
  free(cutter->samples);
  free(cutter->powers);
}

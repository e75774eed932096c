// A queue of samples that go in at any rate, and come out at 16 kHz.
#pragma once

#include "speech/pcm.h"

// The right half of a low-pass filter, with `steps` values for each sample of the lower rate.
typedef struct {
  float *values;
  size_t count, steps;
} Filter;

typedef struct {
  Filter filter;
  uint32_t phases, stride;  // Each output is `stride / phases` of an input after the last.
  size_t reach;             // An output weighs this many inputs on each side. 0 copies them.
  float *weights;           // a row for each phase, or one row that is worked out each time
  bool has_all_weights, has_ended;
  Array input;   // with `reach` zeros before the audio, and after it once that has ended
  size_t first;  // the first input that the next output weighs
  uint32_t phase;
  uint64_t input_count, output_count;
} Resampler;

// `resampler` starts as zeros. The filter is not copied.
void open_resampler(Trap *trap, Resampler *resampler, Filter filter, uint32_t rate);
// Returns room for more input, which the caller must fill.
float *extend_input(Trap *trap, Resampler *resampler, size_t count);
void end_input(Trap *trap, Resampler *resampler);
// Returns how many it wrote. Fewer than `most` are all that the input so far allows.
size_t resample(Resampler *resampler, float *output, size_t most);
void free_resampler(Resampler *resampler);

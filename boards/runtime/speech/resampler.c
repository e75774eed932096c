#include "speech/resampler.h"

#include <stdlib.h>

enum { MOST_STORED_WEIGHTS = 1 << 18 };  // enough for every common rate

static uint32_t common_divisor(uint32_t a, uint32_t b) { return b ? common_divisor(b, a % b) : a; }

static float filter_value(const Filter *filter, size_t index) {
  return index < filter->count ? filter->values[index] : 0;
}

// A cubic through the four nearest values. The filter is symmetric about its first.
static float filter_at(const Filter *filter, double position) {
  size_t index = (size_t)position;
  float t = (float)(position - (double)index);
  float a = filter_value(filter, index ? index - 1 : 1), b = filter_value(filter, index);
  float c = filter_value(filter, index + 1), d = filter_value(filter, index + 2);
  return t * (t - 1) * ((t + 1) * d - (t - 2) * a) / 6 +
         (t + 1) * (t - 2) * ((t - 1) * b - t * c) / 2;
}

static void work_out_weights(const Resampler *resampler, uint32_t phase, float *weights) {
  // Going down, the filter is stretched so that it stops what 16 kHz cannot hold.
  double scale = (double)smaller(resampler->phases, resampler->stride) / resampler->stride;
  double centre = (double)resampler->reach + (double)phase / resampler->phases;
  for (size_t i = 0; i < 2 * resampler->reach; i++) {
    double distance = (double)i < centre ? centre - (double)i : (double)i - centre;
    weights[i] = (float)scale *
                 filter_at(&resampler->filter, distance * scale * (double)resampler->filter.steps);
  }
}

static float *extend(Trap *trap, Resampler *resampler, size_t count) {
  Array *input = &resampler->input;
  if (resampler->first > input->count / 2) {
    input->count -= resampler->first;
    memmove(input->items, (float *)input->items + resampler->first, input->count * sizeof(float));
    resampler->first = 0;
  }
  float *items = reserve(trap, input, input->count + smaller(count, PTRDIFF_MAX), sizeof *items);
  input->count += count;
  return items + input->count - count;
}

static void add_margin(Trap *trap, Resampler *resampler) {
  memset(extend(trap, resampler, resampler->reach), 0, resampler->reach * sizeof(float));
}

void open_resampler(Trap *trap, Resampler *resampler, Filter filter, uint32_t rate) {
  uint32_t divisor = common_divisor(rate, SAMPLE_RATE);
  resampler->filter = filter;
  resampler->phases = SAMPLE_RATE / divisor;
  resampler->stride = rate / divisor;
  size_t stretch = rate > SAMPLE_RATE ? rate : SAMPLE_RATE;
  if (rate != SAMPLE_RATE)
    resampler->reach = (filter.count / filter.steps + 1) * stretch / SAMPLE_RATE + 1;
  size_t width = 2 * resampler->reach;
  resampler->has_all_weights = width <= MOST_STORED_WEIGHTS / resampler->phases;
  size_t rows = resampler->has_all_weights ? resampler->phases : 1;
  resampler->weights = allocate(trap, rows * width, sizeof(float));
  for (uint32_t phase = 0; phase < rows; phase++)
    work_out_weights(resampler, phase, resampler->weights + phase * width);
  add_margin(trap, resampler);
}

float *extend_input(Trap *trap, Resampler *resampler, size_t count) {
  float *room = extend(trap, resampler, count);
  resampler->input_count += count;
  return room;
}

void end_input(Trap *trap, Resampler *resampler) {
  add_margin(trap, resampler);
  resampler->has_ended = true;
}

static float next_output(Resampler *resampler) {
  const float *input = (const float *)resampler->input.items + resampler->first;
  if (!resampler->reach) return *input;
  size_t width = 2 * resampler->reach;
  float *weights = resampler->weights;
  if (resampler->has_all_weights)
    weights += resampler->phase * width;
  else
    work_out_weights(resampler, resampler->phase, weights);
  // Two sums, so that an addition need not wait for the last.
  float even = 0, odd = 0;
  for (size_t i = 0; i < width; i += 2) {
    even += weights[i] * input[i];
    odd += weights[i + 1] * input[i + 1];
  }
  return even + odd;
}

size_t resample(Resampler *resampler, float *output, size_t most) {
  uint32_t phases = resampler->phases, stride = resampler->stride;
  uint64_t total = (resampler->input_count * phases + stride / 2) / stride;
  size_t count = 0;
  while (count < most && resampler->output_count < total &&
         resampler->first + 2 * resampler->reach <= resampler->input.count) {
    output[count++] = next_output(resampler);
    resampler->output_count++;
    resampler->phase += stride;
    resampler->first += resampler->phase / phases;
    resampler->phase %= phases;
  }
  return count;
}

void free_resampler(Resampler *resampler) {
  free(resampler->weights);
  free(resampler->input.items);
}

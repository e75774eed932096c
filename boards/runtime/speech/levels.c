#include "speech/levels.h"

#include <math.h>

// deploy/speech/levels.py explains these.
static const size_t BAND_EDGES[BANDS + 1] = {3, 13, 25, 45, 80};
static const double FLOOR = 3.162277660168379e-08, LOUD = 1e-3, CHANGE = 7.943282347242816;
static const double VOICED = 0.4;
enum { BREATH_STEPS = 10, PITCH_SAMPLES = 2 * WINDOW, SHORTEST_PERIOD = 40, LONGEST_PERIOD = 267 };

void open_meter(Meter *meter) {
  double energy = 0;
  for (size_t i = 0; i < WINDOW; i++) {
    meter->cosines[i] = cos(2 * M_PI * (double)i / WINDOW);
    meter->window[i] = 0.5 - 0.5 * cos(2 * M_PI * (double)i / (WINDOW - 1));
    energy += meter->window[i] * meter->window[i];
  }
  meter->scale = 2.0 / STEP / energy;
}

static void remove_mean(const float *samples, size_t count, double *centred) {
  double sum = 0;
  for (size_t i = 0; i < count; i++) sum += samples[i];
  for (size_t i = 0; i < count; i++) centred[i] = samples[i] - sum / (double)count;
}

// Goertzel's recurrence, for one bin of the Fourier transform.
static double bin_power(const double *frame, double cosine) {
  double last = 0, before = 0;
  for (size_t i = 0; i < WINDOW; i++) {
    double next = frame[i] - before + 2 * cosine * last;
    before = last;
    last = next;
  }
  return last * last + before * before - 2 * cosine * last * before;
}

Powers measure_step(const Meter *meter, const float *samples) {
  Powers powers = {0};
  for (size_t start = 0; start < STEP; start += WINDOW) {
    double frame[WINDOW];
    remove_mean(samples + start, WINDOW, frame);
    for (size_t i = 0; i < WINDOW; i++) frame[i] *= meter->window[i];
    for (size_t band = 0; band < BANDS; band++)
      for (size_t bin = BAND_EDGES[band]; bin < BAND_EDGES[band + 1]; bin++)
        powers.bands[band] += bin_power(frame, meter->cosines[bin]);
  }
  for (size_t band = 0; band < BANDS; band++)
    powers.total += powers.bands[band] = powers.bands[band] * meter->scale + FLOOR;
  return powers;
}

static Powers least_of(const Powers *powers, size_t count) {
  Powers least = powers[0];
  for (size_t i = 1; i < count; i++) {
    for (size_t band = 0; band < BANDS; band++)
      least.bands[band] = fmin(least.bands[band], powers[i].bands[band]);
    least.total = fmin(least.total, powers[i].total);
  }
  return least;
}

static bool stands_out(const Powers *step, const Powers *least) {
  for (size_t band = 0; band < BANDS; band++)
    if (step->bands[band] > CHANGE * least->bands[band]) return true;
  return false;
}

static double peak_of(const Powers *powers, size_t count) {
  double peak = 0;
  for (size_t i = 0; i < count; i++) peak = fmax(peak, powers[i].total);
  return peak;
}

bool has_changes(const Powers *powers, size_t count) {
  size_t span = smaller(CHANGE_STEPS, count);
  for (size_t start = 0; span && start + span <= count; start++) {
    Powers least = least_of(powers + start, span);
    for (size_t i = start; i < start + span; i++)
      if (stands_out(&powers[i], &least)) return true;
  }
  return false;
}

bool is_audible(const Powers *powers, size_t count) {
  return has_changes(powers, count) || peak_of(powers, count) > LOUD;
}

static double correlation(const double *frame, size_t lag) {
  double sum = 0;
  for (size_t i = lag; i < PITCH_SAMPLES; i++) sum += frame[i] * frame[i - lag];
  return sum;
}

static bool has_pitch(const float *samples, size_t count) {
  for (size_t start = 0; start + PITCH_SAMPLES <= count; start += WINDOW) {
    double frame[PITCH_SAMPLES];
    remove_mean(samples + start, PITCH_SAMPLES, frame);
    double energy = correlation(frame, 0);
    for (size_t lag = SHORTEST_PERIOD; lag < LONGEST_PERIOD; lag++)
      if (correlation(frame, lag) > VOICED * energy) return true;
  }
  return false;
}

bool is_breath(const Powers *powers, size_t count, const float *samples) {
  Powers least = least_of(powers, count);
  double peak = peak_of(powers, count);
  if (peak > LOUD || peak <= CHANGE * least.total) return false;
  size_t first = 0, end = count;
  while (first < end && !stands_out(&powers[first], &least)) first++;
  while (first < end && !stands_out(&powers[end - 1], &least)) end--;
  return first > 0 && first < end && end - first <= BREATH_STEPS &&
         !has_pitch(samples + first * STEP, (end - first) * STEP);
}

#include "speech/pcm.h"

enum { MIXED_FRAMES = 1024 };  // as in deploy/speech/channels.py

// G.711 gives a sample a sign, three bits of exponent and four of mantissa.
static int expand(uint8_t byte, bool is_mu_law) {
  unsigned code = byte ^ (is_mu_law ? 0xff : 0xd5);
  int exponent = code >> 4 & 7, mantissa = code & 15;
  int size = is_mu_law  ? ((8 * mantissa + 132) << exponent) - 132
             : exponent ? (8 * mantissa + 132) << exponent
                        : 16 * mantissa + 8;
  return code & 0x80 ? -size : size;
}

static float decode_sample(const PcmFormat *format, const uint8_t *bytes) {
  if (format->encoding == A_LAW || format->encoding == MU_LAW)
    return (float)expand(*bytes, format->encoding == MU_LAW) / 0x1p15f;
  if (format->width == sizeof(double)) {
    double value;
    memcpy(&value, bytes, sizeof value);
    return (float)value;
  }
  uint32_t bits = 0;
  for (size_t i = 0; i < format->width; i++) bits = bits >> 8 | (uint32_t)bytes[i] << 24;
  if (format->encoding == FLOATS) return float_from_bits(bits);
  if (format->width == 1) bits ^= 0x80000000;  // Only 8-bit samples are unsigned.
  return (float)(int32_t)bits / 0x1p31f;
}

static double energy_of(const float *frames, size_t count, size_t channels, size_t channel) {
  double energy = 0;
  for (size_t i = channel; i < count * channels; i += channels)
    energy += (double)frames[i] * frames[i];
  return energy;
}

// Channels are averaged. Where they cancel, as when one is wired backwards, one stands for all.
static void mix(const float *frames, size_t count, size_t channels, float *mono) {
  for (size_t i = 0; i < count; i++) {
    float sum = 0;
    for (size_t channel = 0; channel < channels; channel++) sum += frames[i * channels + channel];
    mono[i] = sum / (float)channels;
  }
  double all = energy_of(frames, count * channels, 1, 0);
  if (!(energy_of(mono, count, 1, 0) * (double)(channels * channels) < all / 10)) return;
  size_t chosen = 0;
  while (chosen + 1 < channels && energy_of(frames, count, channels, chosen) < all / 2 / channels)
    chosen++;
  for (size_t i = 0; i < count; i++) mono[i] = frames[i * channels + chosen];
}

void finish_frames(Trap *trap, const PcmFormat *format, Array *held, Array *samples) {
  if (!held->count) return;
  size_t count = held->count / format->channels;
  float *mono = reserve(trap, samples, samples->count + count, sizeof *mono);
  mix(held->items, count, format->channels, mono + samples->count);
  samples->count += count;
  held->count = 0;
}

void decode_frames(Trap *trap, const PcmFormat *format, Bytes frames, Array *held, Array *samples) {
  size_t block = MIXED_FRAMES * format->channels;
  float *values = reserve(trap, held, block, sizeof *values);
  for (size_t at = 0; at < frames.size; at += format->width) {
    values[held->count++] = decode_sample(format, frames.data + at);
    if (held->count == block) finish_frames(trap, format, held, samples);
  }
  if (format->channels == 1) finish_frames(trap, format, held, samples);
}

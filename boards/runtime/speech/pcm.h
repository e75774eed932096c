// Uncompressed frames of any width and channel count, as mono floats.
#pragma once

#include "base.h"

enum { SAMPLE_RATE = 16000, LOWEST_RATE = 1000, HIGHEST_RATE = 768000, MOST_CHANNELS = 256 };

// The values are WAV's own.
typedef enum { INTEGERS = 1, FLOATS = 3, A_LAW = 6, MU_LAW = 7 } Encoding;

typedef struct {
  uint32_t rate, channels, encoding, width;  // `width` is one sample's, in bytes
} PcmFormat;

static inline size_t frame_size(const PcmFormat *format) {
  return format->channels * format->width;
}

// `held` keeps the frames that wait for the rest of their block. Its owner frees it.
void decode_frames(Trap *trap, const PcmFormat *format, Bytes frames, Array *held, Array *samples);
void finish_frames(Trap *trap, const PcmFormat *format, Array *held, Array *samples);

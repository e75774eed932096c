// Reads WAV or raw PCM as its bytes arrive, in bounded memory. deploy/speech/pcm.py does the same.
#pragma once

#include "speech/pcm.h"

typedef enum { AT_START, IN_HEADER, IN_SOUND, AT_PADDING, PAST_SOUND } ReadingStage;

// Set the first two fields, and leave the rest zero.
typedef struct {
  const char *name;   // for errors
  uint32_t raw_rate;  // of 16-bit mono samples that have no header; 0 refuses those

  PcmFormat format;  // known once there are samples
  ReadingStage stage;
  Array bytes, held;             // what cannot be decoded, or mixed, until more comes
  PcmFormat next_format;         // of the header that is being read
  uint64_t long_length;          // from an RF64 header
  uint64_t length, read_length;  // of the sound, in bytes. A length of 0 is all that comes.
  uint64_t chunk_size, skip;     // of a chunk that holds no sound, and what is left of it
} WavReader;

// Both append mono floats at `format.rate` to `samples`. Bad input is SKD_INVALID.
void read_wav(Trap *trap, WavReader *reader, Bytes bytes, Array *samples);
void finish_wav(Trap *trap, WavReader *reader, Array *samples);

// After finish_wav: whether a whole frame or more of what the header promised never came.
bool was_cut_short(const WavReader *reader);
double seconds_in(const WavReader *reader, uint64_t length);
void free_wav_reader(WavReader *reader);

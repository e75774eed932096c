// Tells what kind of audio some bytes are. Every refusal is SKD_INVALID, and starts with `name`.
#pragma once

#include "speech/pcm.h"

enum { SNIFFED_BYTES = 2048, WAV_SIGNATURE_SIZE = 12, LONGEST_FORMAT_CHUNK = 40 };

// Whether `bytes` are a WAV's signature, or as much of its start as they have room for.
bool may_start_wav(Bytes bytes);

// Fails if audio that starts so is text, or has a header, and so cannot be raw PCM.
void refuse_other_formats(Trap *trap, const char *name, Bytes start);

// Reads a WAV's "fmt " chunk.
PcmFormat read_wav_format(Trap *trap, const char *name, Bytes chunk);

_Noreturn void refuse_format(Trap *trap, const char *name, const char *format);

#include "speech/wav.h"

#include <stdlib.h>

#include "speech/formats.h"

enum {
  CHUNK_HEADER_SIZE = 8,
  // Recorders cannot go back in a pipe to write the length, so they claim none, or about 2 GiB.
  LEAST_BOGUS_LENGTH = 0x7f000000,
  LONGEST_END_TAG = 1 << 12,  // More bytes than this after the stated end are taken for lost audio.
};

// Each stage takes what it can off the front of `bytes`, and returns false to wait for more.
typedef struct {
  Trap *trap;
  WavReader *reader;
  Bytes bytes;
  bool is_last;
  Array *samples;
} Pass;

static Bytes take(Pass *pass, uint64_t most) {
  Bytes taken = {pass->bytes.data, most < pass->bytes.size ? (size_t)most : pass->bytes.size};
  pass->bytes = slice_from(pass->trap, pass->bytes, taken.size);
  return taken;
}

static bool has_id(Bytes chunk, const char *id) { return memcmp(chunk.data, id, 4) == 0; }

static bool enter(WavReader *reader, ReadingStage stage) {
  reader->stage = stage;
  return true;
}

static bool enter_header(Pass *pass) {
  take(pass, WAV_SIGNATURE_SIZE);
  pass->reader->next_format = (PcmFormat){0};
  pass->reader->long_length = 0;
  return enter(pass->reader, IN_HEADER);
}

static bool read_start(Pass *pass) {
  WavReader *reader = pass->reader;
  Bytes start = {pass->bytes.data, smaller(pass->bytes.size, SNIFFED_BYTES)};
  if (start.size >= WAV_SIGNATURE_SIZE && may_start_wav(start)) return enter_header(pass);
  if (start.size < SNIFFED_BYTES && !pass->is_last) return false;
  refuse_other_formats(pass->trap, reader->name, start);
  if (!reader->raw_rate) refuse_format(pass->trap, reader->name, "not audio in a known format");
  reader->format = (PcmFormat){reader->raw_rate, 1, INTEGERS, sizeof(int16_t)};
  return enter(reader, IN_SOUND);
}

static bool enter_sound(Pass *pass, uint64_t size) {
  WavReader *reader = pass->reader;
  if (!reader->next_format.rate)
    fail(pass->trap, SKD_INVALID, "%.300s has no format chunk before its sound", reader->name);
  if (reader->format.rate && memcmp(&reader->format, &reader->next_format, sizeof(PcmFormat)))
    fail(pass->trap, SKD_INVALID,
         "%.300s is several files joined, whose formats differ. Give them one at a time",
         reader->name);
  reader->format = reader->next_format;
  reader->length = size == UINT32_MAX ? reader->long_length : size < LEAST_BOGUS_LENGTH ? size : 0;
  reader->read_length = 0;
  return enter(reader, IN_SOUND);
}

static bool read_header_chunk(Pass *pass) {
  WavReader *reader = pass->reader;
  Bytes chunk = pass->bytes;
  if (chunk.size < CHUNK_HEADER_SIZE) return false;
  uint64_t size = read_uint(pass->trap, chunk, 4, 4);
  if (has_id(chunk, "data")) {
    take(pass, CHUNK_HEADER_SIZE);
    return enter_sound(pass, size);
  }
  Bytes start = {chunk.data + CHUNK_HEADER_SIZE, smaller((size_t)size, LONGEST_FORMAT_CHUNK)};
  if (chunk.size < CHUNK_HEADER_SIZE + start.size) return false;
  if (has_id(chunk, "fmt ")) reader->next_format = read_wav_format(pass->trap, reader->name, start);
  if (has_id(chunk, "ds64") && start.size >= 16) {
    uint64_t length = read_uint(pass->trap, start, 8, 8);
    reader->long_length = length <= INT64_MAX ? length : 0;
  }
  reader->skip = CHUNK_HEADER_SIZE + size + size % 2;
  return true;
}

// Where another WAV starts, or may once more has come. Without one, the end.
static size_t find_next_wav(const Pass *pass) {
  for (size_t at = 0; at < pass->bytes.size; at++) {
    Bytes rest = {pass->bytes.data + at, pass->bytes.size - at};
    if (may_start_wav(rest) && (rest.size >= WAV_SIGNATURE_SIZE || !pass->is_last)) return at;
  }
  return pass->bytes.size;
}

// Sound of no stated length ends at another header. arecord writes one after every 2 GiB.
static bool read_sound(Pass *pass) {
  WavReader *reader = pass->reader;
  uint64_t left = reader->length ? reader->length - reader->read_length : find_next_wav(pass);
  bool is_ending = left + (reader->length ? 0 : WAV_SIGNATURE_SIZE) <= pass->bytes.size;
  size_t size = left < pass->bytes.size ? (size_t)left : pass->bytes.size;
  size_t excess = size % frame_size(&reader->format);
  Bytes frames = take(pass, size - excess);
  decode_frames(pass->trap, &reader->format, frames, &reader->held, pass->samples);
  reader->read_length += frames.size;
  if (!is_ending) return false;
  take(pass, excess);
  return reader->length ? enter(reader, AT_PADDING) : enter_header(pass);
}

static bool read_padding(Pass *pass) {
  if (!pass->bytes.size) return false;
  if (pass->reader->length % 2 && !pass->bytes.data[0]) take(pass, 1);
  return enter(pass->reader, PAST_SOUND);
}

static _Noreturn void refuse_excess(Trap *trap, const WavReader *reader) {
  uint64_t tenths = (uint64_t)(10 * seconds_in(reader, reader->length) + 0.5);
  fail(trap, SKD_INVALID,
       "%.300s goes on past the %" PRIu64
       ".%d s that its header gives: it is several files "
       "joined, or its recorder was interrupted. Repair it with `ffmpeg -ignore_length 1 -i INPUT "
       "output.wav`",
       reader->name, tenths / 10, (int)(tenths % 10));
}

static bool is_chunk(Bytes bytes) {
  if (bytes.size < CHUNK_HEADER_SIZE) return false;
  for (size_t i = 0; i < 4; i++) {
    unsigned byte = bytes.data[i];
    if ((byte | 0x20) - 'a' >= 26 && byte - '0' >= 10 && byte != '_' && (byte != ' ' || !i))
      return false;
  }
  return true;
}

// Only chunks and a short tag may follow the sound.
static bool read_end_chunk(Pass *pass) {
  WavReader *reader = pass->reader;
  if (!is_chunk(pass->bytes)) {
    if (pass->bytes.size > LONGEST_END_TAG) refuse_excess(pass->trap, reader);
    return false;
  }
  if (has_id(pass->bytes, "RIFF") || has_id(pass->bytes, "RF64") || has_id(pass->bytes, "data"))
    refuse_excess(pass->trap, reader);
  reader->chunk_size = read_uint(pass->trap, pass->bytes, 4, 4);
  reader->skip = CHUNK_HEADER_SIZE + reader->chunk_size + reader->chunk_size % 2;
  return true;
}

static bool advance(Pass *pass) {
  WavReader *reader = pass->reader;
  reader->skip -= take(pass, reader->skip).size;
  if (reader->skip) return false;
  switch (reader->stage) {
    case AT_START: return read_start(pass);
    case IN_HEADER: return read_header_chunk(pass);
    case IN_SOUND: return read_sound(pass);
    case AT_PADDING: return read_padding(pass);
    default: return read_end_chunk(pass);
  }
}

static void read_waiting(Trap *trap, WavReader *reader, bool is_last, Array *samples) {
  uint8_t *waiting = reserve(trap, &reader->bytes, 1, 1);
  Pass pass = {trap, reader, {waiting, reader->bytes.count}, is_last, samples};
  while (advance(&pass)) continue;
  memmove(waiting, pass.bytes.data, reader->bytes.count = pass.bytes.size);
}

void read_wav(Trap *trap, WavReader *reader, Bytes bytes, Array *samples) {
  append(trap, &reader->bytes, bytes.data, bytes.size, 1);
  read_waiting(trap, reader, false, samples);
}

void finish_wav(Trap *trap, WavReader *reader, Array *samples) {
  read_waiting(trap, reader, true, samples);
  if (reader->stage == IN_HEADER)
    fail(trap, SKD_INVALID, "%.300s is not audio: it ends within a WAV header", reader->name);
  // Samples can happen to look like a chunk, which then never ends.
  if (reader->skip > 1 && reader->chunk_size > reader->skip + LONGEST_END_TAG)
    refuse_excess(trap, reader);
  finish_frames(trap, &reader->format, &reader->held, samples);
}

bool was_cut_short(const WavReader *reader) {
  return reader->length >= reader->read_length + frame_size(&reader->format);
}

double seconds_in(const WavReader *reader, uint64_t length) {
  return (double)(length / frame_size(&reader->format)) / reader->format.rate;
}

void free_wav_reader(WavReader *reader) {
  free(reader->bytes.items);
  free(reader->held.items);
}

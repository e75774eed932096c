#include "speech/formats.h"

enum { EXTENSIBLE = 0xfffe, SHORTEST_TEXT = 16, AAC_HEADER_SIZE = 7, PACKET_SIZE = 188 };

// A question mark in a pattern stands for any byte.
static const struct {
  char pattern[9], name[20];
} CONTAINERS[] = {
    {"fLaC", "FLAC"},
    {"OggS", "OGG"},
    {"ID3\2", "MP3"},
    {"ID3\3", "MP3"},
    {"ID3\4", "MP3"},
    {"????ftyp", "M4A or MP4"},
    {"\x1a\x45\xdf\xa3", "WebM or Matroska"},
    {"FORM", "AIFF"},
    {"caff", "CAF"},
    {".snd", "AU"},
    {"#!AMR", "AMR"},
    {"0&\xb2u", "WMA"},
    {"wvpk", "WavPack"},
    {"NIST_1A", "NIST SPHERE"},
    {"RIFX", "big-endian WAV"},
    {"riff", "Wave64"},
    {"RIFF", "RIFF, but not WAV"},
    {"RF64", "RF64, but not WAV"},
};

static const struct {
  uint16_t tag;
  char name[20];
} CODECS[] = {
    {0x02, "WAV of MS ADPCM"}, {0x11, "WAV of IMA ADPCM"}, {0x31, "WAV of GSM 6.10"},
    {0x50, "WAV of MP2"},      {0x55, "WAV of MP3"},
};

static bool agrees_with(Bytes bytes, const char *pattern) {
  for (size_t i = 0; i < bytes.size && pattern[i]; i++)
    if (pattern[i] != '?' && (uint8_t)pattern[i] != bytes.data[i]) return false;
  return true;
}

bool may_start_wav(Bytes bytes) {
  return agrees_with(bytes, "RIFF????WAVE") || agrees_with(bytes, "RF64????WAVE");
}

// Two samples can look like one frame's header, so the next frame must be in its place too.
static bool repeats_at(Bytes start, size_t next, size_t count) {
  return next + count <= start.size && memcmp(start.data, start.data + next, count) == 0;
}

static bool is_mpeg_layer(Bytes start, unsigned layer) {
  static const uint16_t KILOBITS[3][16] = {
      {0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160},
      {0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384},
      {0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320}};
  static const uint16_t RATES[4] = {44100, 48000, 32000};
  const uint8_t *bytes = start.data;
  if (start.size < 3 || bytes[0] != 0xff || (bytes[1] & 0xe6u) != (0xe0 | (4 - layer) << 1))
    return false;
  unsigned version = bytes[1] >> 3 & 3, is_first = version == 3;
  unsigned kilobits = KILOBITS[is_first ? layer - 1 : 0][bytes[2] >> 4];
  unsigned rate = RATES[bytes[2] >> 2 & 3] >> (is_first ? 0 : version == 2 ? 1 : 2);
  if (version == 1 || !kilobits || !rate) return false;
  size_t next = (is_first || layer == 2 ? 144000 : 72000) * kilobits / rate + (bytes[2] >> 1 & 1);
  return repeats_at(start, next, 2);
}

static bool is_aac(Bytes start) {
  const uint8_t *bytes = start.data;
  if (start.size < AAC_HEADER_SIZE || bytes[0] != 0xff || (bytes[1] & 0xf6) != 0xf0) return false;
  size_t next = (size_t)((bytes[3] & 3) << 11 | bytes[4] << 3 | bytes[5] >> 5);
  return next > AAC_HEADER_SIZE && repeats_at(start, next, 3);
}

// Its first packet opens the table of programmes or that of services.
static bool is_transport_stream(Bytes start) {
  return repeats_at(start, PACKET_SIZE, 1) && agrees_with(start, "G@") &&
         (start.data[2] == 0 || start.data[2] == 0x11);
}

static bool is_text(Bytes start) {
  for (size_t i = 0; i < start.size; i++) {
    uint8_t byte = start.data[i];
    bool is_break = byte == '\t' || byte == '\n' || byte == '\r';
    if (!is_break && (byte < ' ' || byte == 0x7f || byte > 0xf4)) return false;
  }
  return start.size >= SHORTEST_TEXT && memchr(start.data, ' ', start.size);
}

void refuse_format(Trap *trap, const char *name, const char *format) {
  fail(trap, SKD_INVALID,
       "%.300s is %s. skd reads uncompressed WAV; convert it with `ffmpeg -i INPUT output.wav`",
       name, format);
}

void refuse_other_formats(Trap *trap, const char *name, Bytes start) {
  for (size_t i = 0; i < COUNT(CONTAINERS); i++)
    if (start.size >= strlen(CONTAINERS[i].pattern) && agrees_with(start, CONTAINERS[i].pattern))
      refuse_format(trap, name, CONTAINERS[i].name);
  if (is_mpeg_layer(start, 2)) refuse_format(trap, name, "MP2");
  if (is_mpeg_layer(start, 3)) refuse_format(trap, name, "MP3");
  if (is_aac(start)) refuse_format(trap, name, "AAC");
  if (is_transport_stream(start)) refuse_format(trap, name, "MPEG-TS");
  if (is_text(start)) fail(trap, SKD_INVALID, "%.300s is text, not audio", name);
}

static bool has_known_width(const PcmFormat *format) {
  if (format->encoding == INTEGERS) return format->width >= 1 && format->width <= 4;
  if (format->encoding == FLOATS) return format->width == 4 || format->width == 8;
  return format->width == 1;
}

PcmFormat read_wav_format(Trap *trap, const char *name, Bytes chunk) {
  uint32_t tag = chunk.size < 16 ? 0 : (uint32_t)read_uint(trap, chunk, 0, 2);
  if (chunk.size < (tag == EXTENSIBLE ? LONGEST_FORMAT_CHUNK : 16))
    fail(trap, SKD_INVALID, "%.300s has too short a format chunk, so its header is damaged", name);
  if (tag == EXTENSIBLE) tag = (uint32_t)read_uint(trap, chunk, 24, 4);
  for (size_t i = 0; i < COUNT(CODECS); i++)
    if (tag == CODECS[i].tag) refuse_format(trap, name, CODECS[i].name);
  if (tag != INTEGERS && tag != FLOATS && tag != A_LAW && tag != MU_LAW)
    refuse_format(trap, name, "a compressed WAV");

  uint32_t bits = (uint32_t)read_uint(trap, chunk, 14, 2);
  uint32_t frame = (uint32_t)read_uint(trap, chunk, 12, 2);
  PcmFormat format = {.rate = (uint32_t)read_uint(trap, chunk, 4, 4),
                      .channels = (uint32_t)read_uint(trap, chunk, 2, 2),
                      .encoding = tag,
                      .width = (bits + 7) / 8};
  if (format.rate < LOWEST_RATE || format.rate > HIGHEST_RATE)
    fail(trap, SKD_INVALID, "%.300s claims %" PRIu32 " samples a second, so its header is damaged",
         name, format.rate);
  if (!format.channels || format.channels > MOST_CHANNELS)
    fail(trap, SKD_INVALID, "%.300s has %" PRIu32 " channels, and skd reads 1 to %d", name,
         format.channels, MOST_CHANNELS);
  // A padded sample could lie at either end of its room, and the header does not say which.
  if (!has_known_width(&format) || frame != frame_size(&format))
    fail(trap, SKD_INVALID,
         "%.300s has %" PRIu32 "-bit samples in frames of %" PRIu32
         " bytes, which skd cannot read. Record 16-bit samples, as `arecord -f S16_LE` does",
         name, bits, frame);
  return format;
}

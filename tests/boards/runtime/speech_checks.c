// Drives the readers of audio without a model. Input comes on stdin, and is taken in odd pieces.
//
//   speech_checks SETTINGS read RAW_RATE        writes the sound as 16 kHz floats
//   speech_checks SETTINGS cut MOST CUTTING     writes each piece's start and end, for floats
//   speech_checks SETTINGS fuzz ROUNDS          damages a WAV, and the settings
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "speech/cutter.h"
#include "speech/usage.h"
#include "speech/wav.h"
#include "text/json_text.h"

typedef struct {
  Trap trap;
  Arena arena;
  Bytes settings, input;
  bool is_whole;
  WavReader reader;
  Resampler resampler;
  Array samples;
} Job;

static size_t below(size_t limit) { return (size_t)rand() % limit; }

static size_t piece_size(size_t left) {
  return smaller(left, 1 + below((size_t[]){1, 13, 300, 9000}[below(4)]));
}

static Filter filter_of(Job *job, const char *language) {
  const Json *settings = read_json(&job->trap, &job->arena, "", (const char *)job->settings.data);
  return read_usage(&job->trap, &job->arena, settings, language).filter;
}

static void read_input(void *context) {
  Job *job = context;
  job->reader.name = "it";
  for (size_t at = 0, size; at < job->input.size; at += size) {
    size = job->is_whole ? job->input.size : piece_size(job->input.size - at);
    read_wav(&job->trap, &job->reader, (Bytes){job->input.data + at, size}, &job->samples);
  }
  finish_wav(&job->trap, &job->reader, &job->samples);
}

// Returns how many it has added. None is the end.
static size_t feed(Job *job, const float *samples, size_t left) {
  size_t count = piece_size(left);
  if (count)
    memcpy(extend_input(&job->trap, &job->resampler, count), samples, count * sizeof(float));
  else
    end_input(&job->trap, &job->resampler);
  return count;
}

static void write_sound(void *context) {
  Job *job = context;
  read_input(job);
  if (was_cut_short(&job->reader)) fputs("cut short", stderr);
  open_resampler(&job->trap, &job->resampler, filter_of(job, NULL), job->reader.format.rate);
  const float *samples = reserve(&job->trap, &job->samples, 1, sizeof *samples);
  for (size_t at = 0; !job->resampler.has_ended;) {
    at += feed(job, samples + at, job->samples.count - at);
    float output[1000];
    for (size_t count; (count = resample(&job->resampler, output, COUNT(output)));)
      fwrite(output, sizeof *output, count, stdout);
  }
}

static void write_cuts(Job *job, size_t most, int cutting) {
  Cutter cutter = {.trims = cutting > AT_EVERY_PAUSE};
  open_cutter(&job->trap, &cutter, most, cutter.trims ? AT_LONG_PAUSES : (Cutting)cutting);
  open_resampler(&job->trap, &job->resampler, filter_of(job, NULL), SAMPLE_RATE);
  const float *samples = (const float *)job->input.data;
  for (size_t at = 0; !job->resampler.has_ended;) {
    at += feed(job, samples + at, job->input.size / sizeof *samples - at);
    for (Piece piece; next_piece(&cutter, &job->resampler, &piece);) {
      assert(memcmp(piece.samples, samples + piece.start, piece.count * sizeof *samples) == 0);
      printf("%" PRIu64 " %" PRIu64 "\n", piece.start, piece.start + piece.count);
    }
  }
  free_cutter(&cutter);
}

static void free_job(Job *job) {
  free_wav_reader(&job->reader);
  free_resampler(&job->resampler);
  free_arena(&job->arena);
  free(job->samples.items);
}

static void use_settings(void *context) {
  Job *job = context;
  Filter filter = filter_of(job, (const char *[]){NULL, "German", "xx", "<|"}[below(4)]);
  uint32_t rate = (uint32_t[]){LOWEST_RATE, 48000, HIGHEST_RATE}[below(3)];
  open_resampler(&job->trap, &job->resampler, filter, rate);
  memset(extend_input(&job->trap, &job->resampler, 99), 0, 99 * sizeof(float));
  end_input(&job->trap, &job->resampler);
  resample(&job->resampler, (float[99]){0}, 99);
}

static Bytes damaged_copy(Bytes bytes, const char *words[], size_t word_count) {
  uint8_t *copy = memcpy(calloc(bytes.size + 1, 1), bytes.data, bytes.size);
  for (size_t changes = 1 + below(3); changes--;) {
    size_t at = below(below(3) ? smaller(bytes.size, 200) : bytes.size);
    Bytes word = bytes_of(words[below(word_count)]);
    if (below(2))
      memcpy(copy + at, word.data, smaller(word.size, bytes.size - at));
    else
      copy[at] = (uint8_t)(below(2) ? below(256) : below(9));
  }
  return (Bytes){copy, below(4) ? bytes.size : below(bytes.size)};
}

// However the bytes arrive, they must give the same samples or the same refusal.
static void fuzz(const Job *given, int rounds) {
  const char *tags[] = {"RIFFsizeWAVE",     "RF64",    "data", "fmt ", "ds64",
                        "\xff\xff\xff\xff", "\xff\xfb"};
  const char *numbers[] = {"-1", "0", "1", "99999", "1e9", "null", "\"\"", "[]", " "};
  for (int round = 0; round < rounds; round++) {
    Job parts = {.input = damaged_copy(given->input, tags, COUNT(tags))};
    parts.reader.raw_rate = SAMPLE_RATE;
    Job whole = parts, other = {.settings = damaged_copy(given->settings, numbers, COUNT(numbers))};
    whole.is_whole = true;
    skd_status status = attempt(&whole.trap, read_input, &whole);
    assert(attempt(&parts.trap, read_input, &parts) == status);
    assert(status == SKD_OK || status == SKD_INVALID);
    assert(!strcmp(whole.trap.message, parts.trap.message));
    assert(status || same_bytes((Bytes){whole.samples.items, 4 * whole.samples.count},
                                (Bytes){parts.samples.items, 4 * parts.samples.count}));
    attempt(&other.trap, use_settings, &other);
    printf("%d %d\n", status, other.trap.status);
    free((void *)parts.input.data);
    free((void *)other.settings.data);
    free_job(&parts);
    free_job(&whole);
    free_job(&other);
  }
}

static Bytes read_all(FILE *file, Arena *arena) {
  Trap trap = {0};
  Array all = {0};
  char block[4096];
  for (size_t count; (count = fread(block, 1, sizeof block, file));)
    append(&trap, &all, block, count, 1);
  Bytes kept = keep_bytes(&trap, arena, bytes_in(&all));
  free(all.items);
  fclose(file);
  return kept;
}

int main(int count, char **arguments) {
  assert(count >= 4);
  Job job = {0};
  job.settings = read_all(fopen(arguments[1], "r"), &job.arena);
  job.input = read_all(stdin, &job.arena);
  int number = atoi(arguments[3]);
  job.reader.raw_rate = (uint32_t)number;
  if (!strcmp(arguments[2], "cut")) write_cuts(&job, (size_t)number, atoi(arguments[4]));
  if (!strcmp(arguments[2], "fuzz")) fuzz(&job, number);
  if (!strcmp(arguments[2], "read") && attempt(&job.trap, write_sound, &job))
    fputs(job.trap.message, stderr);
  free_job(&job);
  return job.trap.status != SKD_OK;
}

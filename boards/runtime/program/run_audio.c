// The audio half of `skd run`. It borrows the library's WAV reader, since skd.h takes only samples.
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "program/run.h"
#include "program/subtitles.h"
#include "speech/wav.h"
#include "text/json_text.h"
#include "text/utf8.h"

enum { PIPE_BYTES = 1 << 20, MOST_WAITING_SAMPLES = 1 << 21 };

typedef struct {
  Trap trap;
  Arena arena;
  const RunOptions *options;
  skd_model *model;
  skd_listener *listener;
  skd_error error;

  const char *path;
  int file;
  WavReader reader;
  Array samples, output;
  Subtitles subtitles;
  bool is_live, has_ended, shows_guess, has_segments;
  size_t waiting_count;  // the samples that were fed since the listener last caught up
} AudioRun;

static void check(AudioRun *run, skd_status status) {
  if (status) fail(&run->trap, status, "%s", run->error.message);
}

static bool is_named_raw(const char *path) {
  const char *suffix = strrchr(path, '.');
  return suffix && (!strcasecmp(suffix, ".raw") || !strcasecmp(suffix, ".pcm"));
}

static void open_audio(void *context) {
  AudioRun *run = context;
  const char *path = run->path;
  bool is_stdin = strcmp(path, "-") == 0;
  run->reader.name = is_stdin ? "The audio stream" : path;
  run->file = is_stdin ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
  struct stat status;
  if (run->file < 0 || fstat(run->file, &status) != 0)
    fail(&run->trap, SKD_UNREADABLE, "Cannot read %.300s: %s.", is_stdin ? "stdin" : path,
         strerror(errno));
  if (isatty(run->file))
    fail(&run->trap, SKD_INVALID,
         "No audio is piped in. Try: arecord -f S16_LE -r 16000 | skd run --audio -");
  run->is_live = !S_ISREG(status.st_mode);
  if (!run->is_live && !is_stdin && !status.st_size)
    fail(&run->trap, SKD_INVALID, "%.300s is empty. Record it again.", path);
  size_t rate = run->options->sample_rate;
  if (rate || is_stdin || run->is_live || is_named_raw(path))
    run->reader.raw_rate = rate ? (uint32_t)rate : SAMPLE_RATE;
  // A recorder drops audio when its pipe is full. The usual one holds two seconds, less than a step
  // can take.
  if (run->is_live) fcntl(run->file, F_SETPIPE_SZ, PIPE_BYTES);
}

static void read_samples(AudioRun *run) {
  uint8_t bytes[1 << 14];
  ssize_t count = read(run->file, bytes, sizeof bytes);
  if (count < 0 && errno == EAGAIN) poll(&(struct pollfd){run->file, POLLIN, 0}, 1, -1);
  if (count < 0 && errno != EINTR && errno != EAGAIN)
    fail(&run->trap, SKD_UNREADABLE, "Cannot read %.300s: %s.", run->reader.name, strerror(errno));
  if (count > 0) read_wav(&run->trap, &run->reader, (Bytes){bytes, (size_t)count}, &run->samples);
  if (count == 0) finish_wav(&run->trap, &run->reader, &run->samples);
  run->has_ended = count == 0;
}

static void feed_samples(AudioRun *run) {
  if (run->samples.count)
    check(run, skd_listener_feed_floats(run->listener, run->samples.items, run->samples.count,
                                        &run->error));
  if (run->has_ended) check(run, skd_listener_feed(run->listener, NULL, 0, &run->error));
  run->waiting_count += run->samples.count;
  run->samples.count = 0;
}

static bool has_more_now(const AudioRun *run) {
  return run->is_live && !run->has_ended && !was_interrupted &&
         run->waiting_count < MOST_WAITING_SAMPLES &&
         poll(&(struct pollfd){run->file, POLLIN, 0}, 1, 0) > 0;
}

static void cancel(void *listener) { skd_listener_cancel(listener); }

// The rate is known only once there is sound.
static void open_listener(AudioRun *run) {
  const RunOptions *options = run->options;
  on_interrupt(NULL, NULL);
  while (!run->samples.count && !run->has_ended && !was_interrupted) read_samples(run);
  skd_listener_options chosen = {.size = sizeof chosen,
                                 .sample_rate = run->reader.format.rate,
                                 .language = options->language,
                                 .partials = options->is_streaming && run->is_live,
                                 .max_tokens = options->max_tokens,
                                 .is_recording = !run->is_live,
                                 .keeps_result = options->as_json || !run->is_live,
                                 .timestamps = options->subtitles != NULL,
                                 .prompt = options->prompt};
  check(run, skd_listener_open(run->model, &chosen, &run->listener, &run->error));
  on_interrupt(cancel, run->listener);
  if (was_interrupted) cancel(run->listener);
  feed_samples(run);
}

// Guesses go to stderr, since they change. A line that wrapped could not be erased, so a terminal
// gets only the end. No character takes more columns than bytes.
static void show_guess(AudioRun *run, const char *text, size_t size) {
  struct winsize window = {0};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0) {
    if (size) note("... %s", text);
    return;
  }
  if (!size && !run->shows_guess) return;
  size_t start = size - smaller(size, (window.ws_col ? window.ws_col : 80) - 1u);
  while (start < size && (text[start] & 0xc0) == 0x80) start++;
  fputs("\r\x1b[K\x1b[2m", stderr);
  note_in_line((Bytes){(const uint8_t *)text + start, size - start});
  fputs("\x1b[0m", stderr);
  run->shows_guess = size;
}

static void show(AudioRun *run, const skd_event *event) {
  const RunOptions *options = run->options;
  Bytes text = {(const uint8_t *)event->text, event->text_size};
  bool is_segment = event->kind == SKD_SEGMENT;
  if (options->as_json) {
    if (options->is_streaming) print_json(event->result);
  } else if (options->subtitles) {
    if (is_segment)
      write_cue(&run->trap, &run->subtitles, event->start_s, event->end_s, text, &run->output);
    print_text(bytes_in(&run->output));
    run->output.count = 0;
  } else {
    show_guess(run, event->text, event->kind == SKD_PARTIAL ? text.size : 0);
    if (event->kind == (options->is_streaming ? SKD_TOKEN : SKD_SEGMENT)) print_text(text);
    if (is_segment && text.size) print_text(bytes_of("\n"));
  }
  run->has_segments |= is_segment;
  if (is_segment && event->finish == SKD_LENGTH)
    note("The text for %.1f to %.1f s was cut off%s. --max-tokens sets the limit.", event->start_s,
         event->end_s,
         options->max_tokens ? "" : ": it is longer than speech can be, and may repeat");
}

// A file's name need not be UTF-8.
static const Json *json_text(AudioRun *run, const char *text) {
  Json *string = new_json_string(&run->trap, &run->arena, bytes_of(text));
  uint8_t *bytes = (uint8_t *)string->text.data;
  for (size_t i = 0; !is_utf8(bytes_of(text)) && text[i]; i++)
    if (bytes[i] >= 0x80) bytes[i] = '?';
  return string;
}

static void print_result(AudioRun *run, const Json *result) {
  Trap *trap = &run->trap;
  run->output.count = 0;
  write_json(trap, with_member(trap, &run->arena, result, "audio", json_text(run, run->path)),
             &run->output);
  print_json(as_string(trap, &run->output));
}

static void show_end(AudioRun *run, const skd_event *end) {
  Trap *trap = &run->trap;
  Arena *arena = &run->arena;
  const WavReader *reader = &run->reader;
  JsonBuilder warnings = build_json(trap, arena, JSON_ARRAY);
  if (run->has_ended && was_cut_short(reader)) {
    const char *warning =
        keep_text(trap, arena,
                  "The audio ends after %.1f s, but its header gives %.1f s, so it was cut short.",
                  seconds_in(reader, reader->read_length), seconds_in(reader, reader->length));
    note("warning: %s", warning);
    add_json_item(&warnings, new_json_string(trap, arena, bytes_of(warning)));
  }
  if (!run->options->as_json && !run->has_segments && !was_interrupted)
    note("No speech was heard.");
  if (!end->result) return;
  const Json *result = read_json_of_any_size(trap, arena, "the result", bytes_of(end->result));
  if (run->options->as_json) {
    print_result(run, with_member(trap, arena, result, "warnings", warnings.json));
  } else if (run->has_segments && !was_interrupted) {
    note("%.1f s of audio, real-time factor %.3f", read_double(member(result, "audio_s")->text),
         read_double(member(result, "real_time_factor")->text));
  }
}

static void transcribe(void *context) {
  AudioRun *run = context;
  open_listener(run);
  if (run->options->subtitles && !run->options->as_json) {
    run->subtitles.is_srt = !strcmp(run->options->subtitles, "srt");
    print_text(bytes_of(subtitles_header(&run->subtitles)));
  }
  for (skd_event event = {.size = sizeof event}; event.kind != SKD_END;) {
    if (event.kind == SKD_NEEDS_AUDIO) run->waiting_count = 0;
    for (bool must = event.kind == SKD_NEEDS_AUDIO && !was_interrupted; must || has_more_now(run);
         must = false) {
      read_samples(run);
      feed_samples(run);
    }
    check(run, skd_listener_next(run->listener, &event, &run->error));
    if (event.kind == SKD_END)
      show_end(run, &event);
    else if (event.result)
      show(run, &event);
  }
}

static void print_failure(void *context) {
  AudioRun *run = context;
  JsonBuilder failure = build_json(&run->trap, &run->arena, JSON_OBJECT);
  add_json_member(&failure, bytes_of("error"), json_text(run, run->trap.message));
  print_result(run, failure.json);
}

static void print_heading(const RunOptions *options, const Json *path) {
  print_text(bytes_of(path == options->audio->first ? "==> " : "\n==> "));
  print_text(path->text);
  print_text(bytes_of(" <==\n"));
}

// The model is opened for the first file that can be, so that a wrong path is told at once. Returns
// the exit status, or -1 if the model cannot be opened.
static int run_recording(const RunOptions *options, const char *path, skd_model **model) {
  AudioRun run = {.options = options, .path = path, .error.size = sizeof(skd_error), .file = -1};
  skd_status failure = attempt(&run.trap, open_audio, &run);
  if (!failure && !*model) *model = open_run_model(options);
  if (!failure && (run.model = *model)) failure = attempt(&run.trap, transcribe, &run);
  int status = failure ? note_error(run.trap.message) : *model ? 0 : -1;
  if (failure && options->as_json && options->audio->count > 1)
    attempt(&run.trap, print_failure, &run);
  on_interrupt(NULL, NULL);
  skd_listener_close(run.listener);
  if (run.file > STDIN_FILENO) close(run.file);
  free_wav_reader(&run.reader);
  free(run.samples.items);
  free(run.output.items);
  free_arena(&run.arena);
  return status;
}

int run_audio(const RunOptions *options) {
  skd_model *model = NULL;
  bool has_failed = false;
  int status = 0;
  for (const Json *path = options->audio->first; path && status >= 0 && !was_interrupted;
       path = path->next) {
    if (options->audio->count > 1 && !options->as_json) print_heading(options, path);
    status = run_recording(options, (const char *)path->text.data, &model);
    has_failed |= status != 0;
  }
  close_run_model(model);
  return was_interrupted ? EXIT_INTERRUPTED : has_failed;
}

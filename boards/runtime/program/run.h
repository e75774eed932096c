// `skd run`: its options, and what its text and audio halves share. It computes only through
// skd.h, and borrows the library's JSON reader and writer.
#pragma once

#include <signal.h>

#include "text/json.h"

enum { EXIT_USAGE = 2, EXIT_INTERRUPTED = 130 };

typedef struct {
  const char *bundle;
  bool is_streaming, as_json, wants_help;
  size_t max_tokens, threads;  // or 0

  const Json *audio;      // a list of paths, with "-" for stdin; or NULL for text
  const char *subtitles;  // "srt", "vtt" or NULL
  const char *language;   // or NULL
  size_t sample_rate;     // of raw PCM, or 0

  const char *prompt, *batch, *tools, *schema;  // or NULL
  const Json *request;                          // what the flags ask of libskd
} RunOptions;

// run_flags.c. It fails with SKD_INVALID for wrong usage.
RunOptions read_run_flags(Trap *trap, Arena *arena, int count, char **arguments);
void print_run_help(void);

// Each returns the exit status.
int run_text(const RunOptions *options);   // run_text.c
int run_audio(const RunOptions *options);  // run_audio.c

// run.c. If the bundle cannot be opened, this says why and returns NULL.
skd_model *open_run_model(const RunOptions *options);
void close_run_model(skd_model *model);       // NULL is ignored.
bool lacks_template(const skd_model *model);  // after it has taken a prompt that was not raw

// run_output.c

// From now on Ctrl-C sets `was_interrupted`, calls `cancel` if there is one, and makes a read that
// is waiting fail with EINTR.
extern volatile sig_atomic_t was_interrupted;
void on_interrupt(void (*cancel)(void *target), void *target);

// These write to stdout at once. If its reader has left, the program ends with success.
void print_text(Bytes text);        // A terminal gets no control characters but breaks and tabs.
void print_json(const char *json);  // a line, in ASCII

// Writes a line to stderr.
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void note_in_line(Bytes text);  // only its first line, and with no break
// Notes "error: MESSAGE", and returns 1.
int note_error(const char *message);

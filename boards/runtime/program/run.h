// `skd run`: its options, and what its text and audio halves share.
#pragma once

#include <signal.h>

#include "text/json.h"

enum { EXIT_USAGE = 2, EXIT_INTERRUPTED = 130 };

typedef struct {
  const char *bundle, *cache_dir;  // or NULL
  bool is_streaming, as_json;
  size_t max_tokens, threads;  // or 0

  const char *audio;     // a path, "-" for stdin, or NULL for text
  const char *language;  // or NULL

  const char *prompt, *batch, *tools, *schema;  // or NULL
  Json *request;                                // what the flags ask of libskd
} RunOptions;

// Each returns the exit status.
int run_text(const RunOptions *options);   // run_text.c
int run_audio(const RunOptions *options);  // run_audio.c

// run_output.c

// Opens --bundle, or else the live bundle of `kind`, "language" or "speech". If it cannot, it says
// why and returns NULL.
skd_model *open_run_model(const RunOptions *options, const char *kind);

// From now on Ctrl-C sets `was_interrupted`, calls `cancel` if there is one, and makes a read that
// is waiting fail with EINTR.
extern volatile sig_atomic_t was_interrupted;
void on_interrupt(void (*cancel)(void *target), void *target);

// These write to stdout at once. If its reader has left, the program ends with success.
void print_text(Bytes text);        // A terminal gets no control characters but breaks and tabs.
void print_json(const char *json);  // a line, in ASCII

// Writes a line to stderr.
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
// Notes "error: MESSAGE", and returns 1.
int note_error(const char *message);

// The text half of `skd run`: one prompt, a batch, or a chat.
#pragma once

#include <stdio.h>

#include "program/run.h"
#include "text/json_text.h"
#include "text/utf8.h"

typedef struct {
  Trap trap;
  Arena arena;  // for the whole run
  Arena turn;   // for one request
  const RunOptions *options;
  const Json *request;  // what every request has
  skd_model *model;
  skd_session *session;
  size_t limit;  // the model's, on positions
  bool is_streaming;
  int status;

  FILE *file;  // the one that is being read, unless that is stdin
  Array input, output, history;
} Run;

// run_text.c

// Begins the request, with this `prompt` or else with its own "messages".
void start_request_json(Run *run, const char *prompt, const Json *request);
// Returns the SKD_END event. If the run is streaming, it prints the tokens as they come.
skd_event await_end(Run *run);
// Prints the reply, and notes what there is to say about it. Returns its result.
const Json *show_result(Run *run, const skd_event *end);

// run_input.c
const Json *load_tools(Run *run, const char *path);
const Json *load_schema(Run *run, const char *path);
const char *read_piped_prompt(Run *run, bool is_raw);
void open_input(Run *run, const char *path, const char *kind);
Bytes without_bom(Bytes text);
// Reads into `run->input`, up to a break of any system's. False at the end, or after Ctrl-C.
bool read_line(Run *run, FILE *file, size_t most);

void run_batch(Run *run);  // run_batch.c
void run_chat(Run *run);   // run_chat.c

// From a conversation and its options to the ids of a prompt, and how much of it to keep cached.
#pragma once

#include "engine/options.h"
#include "engine/tables.h"

typedef struct {
  Trap *trap;
  Arena *arena;
  const skd_model *model;
  const Options *options;

  Bytes prompt;  // without the options' `begin`
  Array ids;     // with it
  size_t shared_count, stable_count, dropped_count;

  const Json *probe;  // the conversation being tried
  Array text, probe_ids, known_ids;
} Question;

// The caller sets the first four fields, and the rest to zero.
void ask(Question *question);
void free_question(Question *question);

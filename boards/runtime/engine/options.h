// What a text request asks for, read from its JSON. The keys are OpenAI's, and those of the host's
// ReplyOptions.
#pragma once

#include "text/calls/calls.h"

typedef struct {
  const Json *messages;   // as given: a prompt, a message or a list of them; or NULL
  const Json *system;     // a string, or NULL
  const Json *tools;      // those to offer, from read_tools
  bool names_tools;       // whether the request has the key at all
  const Json *arguments;  // of the template
  bool is_raw, drops_oldest, only_warms, keeps_prefix;
  bool has_repetition_penalty;
  const Json *seed;  // that of a sampled reply, or NULL

  skd_request rules;   // all that does not depend on the prompt or the model
  ReplyRequest reply;  // the same
} Options;

// The options point into `request`, which may be NULL, and into the arena.
void read_options(Trap *trap, Arena *arena, const Json *request, Options *options);

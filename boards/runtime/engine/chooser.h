// Chooses each token of a request: penalties, suppressed tokens, the grammar, and then a draw.
//
// A choice depends only on the tokens before it, and not on how steps grouped them. That is why
// speculation changes no token.
#pragma once

#include "engine/model.h"
#include "engine/sampling.h"
#include "engine/timestamps.h"

enum { NEEDS_LOGITS = -2 };

typedef struct {
  skd_model *model;
  Filters filters;
  uint64_t seed;
  float repetition_penalty, presence_penalty, frequency_penalty;
  bool has_penalties, has_grammar;
  size_t made, position;
  size_t misses;  // tokens for which the module's own choice would not do

  Array uses;  // for each token: 0, or 1 more than the times that it was made
  Array used;  // the tokens with any
  Array suppressed;
  size_t always_suppressed;  // The rest of them are suppressed only as the first token.
  Matcher matcher;
  Timestamps timestamps;
  bool overrules;  // The module's own choice follows rules that the request has replaced.

  Array scores, weights, allowed, allowed_scores;
  size_t alternative_count;
  skd_alternative alternatives[SKD_MOST_ALTERNATIVES];
} Chooser;

// The ids in `request` must have been checked.
void start_chooser(skd_model *model, Chooser *chooser, const skd_request *request);
void free_chooser(Chooser *chooser);

// Whether the next choice will surely or likely need every logit.
bool wants_logits(const Chooser *chooser);
// `best` is the module's choice. Without `logits`, the result may be NEEDS_LOGITS.
int32_t choose_token(Chooser *chooser, int32_t best, const float *logits);
// Call it with each token that joins the reply.
void note_token(Chooser *chooser, int32_t token);
bool is_complete(const Chooser *chooser);

// Writes up to `most` tokens of the text that the grammar forces, and returns how many.
size_t draft_forced_text(Chooser *chooser, int32_t *ids, size_t most);
// Fills in the event's log-probabilities.
void describe_choice(Chooser *chooser, const float *logits, skd_event *event);

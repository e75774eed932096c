// A request to /v1/chat/completions or /v1/completions, and the JSON of its answer.
#pragma once

#include "program/serve/http.h"

typedef struct {
  Bytes text;
  float logprob;
} Chance;

typedef struct {
  Chance chosen, *alternatives;
  size_t alternative_count, offset;  // The second counts characters.
} ScoredToken;

typedef struct Choice {
  const Json *result;   // libskd's
  ScoredToken *tokens;  // NULL unless log-probabilities were asked for
  size_t token_count;
} Choice;

typedef struct {
  Exchange *exchange;
  Client *client;
  bool is_chat, is_streamed, streams_usage, has_logprobs, requires_call;
  ModelFacts facts;
  uint64_t id;
  int64_t created, arrived, last_sent;
  size_t prompt_tokens, cached_tokens, reply_tokens;

  size_t index;  // of the choice that is being made
  bool is_reasoning, has_reasoned, has_begun_part;
} Completion;

// answers.c

// Each sends one event. `field` is "content" or "reasoning_content", or NULL for no text.
void send_role(Completion *completion);
void send_delta(Completion *completion, const char *field, Bytes text, const ScoredToken *token);
// Sends the choice's tool calls, and why it ended.
void send_ending(Completion *completion, const Json *result);
void send_usage(Completion *completion);

void respond_with(Completion *completion, const Choice *choices, size_t count);

// A reply in text: what skd_start_text and skd_start_chat add to a session's request for ids.
//
// It has a trap of its own, and takes the model's lock only for steps. So a long text that is
// being tokenised holds up no other session.
#pragma once

#include "engine/question.h"
#include "text/json_text.h"

typedef struct Reply {
  Trap trap;
  Arena arena;
  skd_session *session;
  Options options;
  Question question;
  ReplyReader reader;
  Detokenizer detokenizer;
  const Json *warnings;
  size_t room;  // for tokens, in the model's context

  Array token_ids;
  Array logprobs;  // each token's JSON, with commas between
  skd_alternative alternatives[SKD_MOST_ALTERNATIVES];
  skd_event last;                          // the last step's
  int64_t start, first_token, last_token;  // in nanoseconds

  skd_finish finish;  // or 0 while it goes on
  ParsedReply parsed;
  const Json *next_call;
  bool has_ended;  // It has given its last event, or an error.

  Array piece, text, json;  // Events point into the last two.
} Reply;

// reply.c. Both need no lock, and make their own attempt.

// `prompt` and `request` are those of skd_start_text, or NULL and that of skd_start_chat.
skd_status start_reply(skd_session *session, const char *prompt, const char *request,
                       skd_error *error);
skd_status next_of_reply(skd_session *session, skd_event *event, skd_error *error);
void free_reply(skd_session *session);

// results.c. Each replaces `reply->json` with an object that the host's `run --json` prints.
void write_token(Reply *reply, const skd_event *event);
void write_result(Reply *reply);

// api.c. These take the model's lock, and leave the session's reply and `cancelled` as they are.
skd_status start_steps(skd_session *session, const skd_request *request, skd_error *error);
skd_status next_step(skd_session *session, skd_event *event, skd_error *error);
void end_steps(skd_session *session);

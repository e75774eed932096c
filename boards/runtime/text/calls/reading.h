// What the parts of a ReplyReader share.
#pragma once

#include "text/calls/calls.h"
#include "text/calls/checker.h"
#include "text/calls/forms.h"

typedef struct Reading {
  Forms forms;
  Checker checker;
  const Json *schema;      // the answer's, or NULL
  const Json *parameters;  // each tool's schema, under its name
  Bytes first_awaited;     // the closer of reasoning that the prompt has opened, or empty
  uint64_t id_seed;

  // Places in the text, which are in this order.
  size_t shown;    // What precedes it has been given out.
  size_t scanned;  // What precedes it is text, or else spaces that an unmarked call may follow.
  size_t passed;   // What precedes it is no part of a stop string.
  Texts stops;
  Bytes awaited;  // the closer of the reasoning that `scanned` is in, or empty
  bool may_be_unmarked, is_holding;
  // After any reasoning come marked calls, or else a schema's value, in which nothing is a tag or a
  // call.
  bool holds_value, is_value;
} Reading;

// stream.c. Refuses a piece that is not UTF-8, or that makes the reply too long.
void append_to_reply(Trap *trap, ReplyReader *reader, Bytes piece);

// results.c. It leaves `parsed` and `schema_error` to the function after it.
ParsedReply parse_reply(Trap *trap, ReplyReader *reader);
void read_answer(Trap *trap, ReplyReader *reader, ParsedReply *reply);

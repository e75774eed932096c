// Reads a model's reply as the host does: stop strings, reasoning, tool calls and a schema's value.
//
// Call open_reply_reader, then add_to_reply for each piece of text, then finish_reply.
#pragma once

#include "text/json.h"

enum { MOST_STOPS = 64, LONGEST_STOP = 256, LONGEST_REPLY = 1 << 20 };

// What a caller asks of a reply. NULL, or no data, stands for what it did not give.
typedef struct {
  const Json *settings;  // what deploy/text/tables/calls.py made; it is required
  const Json *tools;     // from read_tools
  const Json *schema;    // bare, or inside OpenAI's `json_schema` and `schema`
  const Json *stop;      // a string or a list of them
  Bytes tool_choice;     // auto, none, required or a name. With none, render no tools either.
  bool forbids_parallel_calls;
  Bytes prompt;      // without `begin`. Its end tells whether the reply starts inside reasoning.
  Bytes begin;       // what the caller has begun the reply with
  uint64_t id_seed;  // for the calls' ids; it should differ from reply to reply
} ReplyRequest;

// All zeros is a closed reader.
typedef struct {
  // For the request's rules, with `begin` and SKD_LOOSE_SCHEMA. Both are NULL for a free reply.
  const char *schema, *reply_form;
  bool has_stopped;   // A stop string has come, so the caller must finish the reply.
  bool is_reasoning;  // whether the last piece belongs to reasoning, its tags included

  Arena arena;
  Array text;
  struct Reading *reading;
} ReplyReader;

// It lives in the reader. The names are those of the host's Result.
typedef struct {
  Bytes text, reasoning, answer;
  const Json *tool_calls;            // [{"name", "arguments": {...}, "id"}]
  const Json *malformed_tool_calls;  // [{"text", "reason"}]
  const Json *parsed;                // with a schema: the answer's value, or NULL
  const char *schema_error;          // why there is no such value, or NULL
} ParsedReply;

// Refuses a schema with a keyword that it could not check. The request's JSON must outlive the
// reader, which must not move, and must be closed even if this fails.
void open_reply_reader(Trap *trap, ReplyReader *reader, const ReplyRequest *request);
void close_reply_reader(ReplyReader *reader);

// Takes whole characters, and appends to `shown` what is text whatever follows, `begin` first.
void add_to_reply(Trap *trap, ReplyReader *reader, Bytes piece, Array *shown);
// Appends the rest of the reply's `text` to `shown`. `is_cut` says that a limit or the caller ended
// the reply, and not the model.
ParsedReply finish_reply(Trap *trap, ReplyReader *reader, bool is_cut, Array *shown);

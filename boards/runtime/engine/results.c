// A reply's tokens and its result as JSON, with the keys of deploy/cli/replies.py.
#include <math.h>
#include <stdio.h>

#include "engine/reply.h"
#include "engine/session.h"

// Each of these writes `before` and then a value.

static void put_number(Reply *reply, const char *before, size_t number) {
  char digits[24];
  snprintf(digits, sizeof digits, "%zu", number);
  write_text(&reply->trap, before, &reply->json);
  write_text(&reply->trap, digits, &reply->json);
}

static void put_json(Reply *reply, const char *before, const Json *value) {
  write_text(&reply->trap, before, &reply->json);
  write_json(&reply->trap, value, &reply->json);
}

static void put_string(Reply *reply, const char *before, Bytes string) {
  write_text(&reply->trap, before, &reply->json);
  write_json_string(&reply->trap, string, &reply->json);
}

static void put_float(Reply *reply, const char *before, double number) {
  write_text(&reply->trap, before, &reply->json);
  if (isfinite(number))
    write_float(&reply->trap, number, &reply->json);
  else
    write_text(&reply->trap, "null", &reply->json);
}

static void put_ids(Reply *reply, const char *before, const Array *ids) {
  write_text(&reply->trap, before, &reply->json);
  write_text(&reply->trap, "[", &reply->json);
  for (size_t i = 0; i < ids->count; i++)
    put_number(reply, i ? ", " : "", (size_t)((const int32_t *)ids->items)[i]);
  write_text(&reply->trap, "]", &reply->json);
}

static void put_alternatives(Reply *reply, const skd_event *event) {
  Trap *trap = &reply->trap;
  write_text(trap, ", \"alternatives\": [", &reply->json);
  for (size_t i = 0; i < event->alternative_count; i++) {
    const skd_alternative *other = &event->alternatives[i];
    reply->piece.count = 0;
    decode_ids(trap, reply->detokenizer.tokenizer, &other->token, 1, &reply->piece);
    put_number(reply, i ? ", {\"token_id\": " : "{\"token_id\": ", (size_t)other->token);
    put_string(reply, ", \"text\": ", bytes_in(&reply->piece));
    put_float(reply, ", \"logprob\": ", other->logprob);
    write_text(trap, "}", &reply->json);
  }
  write_text(trap, "]", &reply->json);
}

void write_token(Reply *reply, const skd_event *event) {
  Trap *trap = &reply->trap;
  bool with_logprobs = reply->options.rules.flags & SKD_WITH_LOGPROBS;
  put_number(reply, "{\"token_id\": ", (size_t)event->token);
  put_string(reply, ", \"text\": ", bytes_in(&reply->text));
  if (event->is_reasoning) write_text(trap, ", \"is_reasoning\": true", &reply->json);
  if (with_logprobs) {
    put_float(reply, ", \"logprob\": ", event->logprob);
    put_alternatives(reply, event);
  }
  write_text(trap, "}", &reply->json);
  if (!with_logprobs) return;
  if (reply->logprobs.count) write_text(trap, ", ", &reply->logprobs);
  write_bytes(trap, bytes_in(&reply->json), &reply->logprobs);
}

static void put_timings(Reply *reply) {
  size_t made = reply->token_ids.count;
  double waited = made ? (double)(reply->first_token - reply->start) * 1e-9 : NAN;
  double decoding = made > 1 ? (double)(reply->last_token - reply->first_token) * 1e-9 : NAN;
  size_t computed = reply->question.ids.count - reply->last.cached_count;
  put_float(reply, ", \"first_token_s\": ", waited);
  put_float(reply, ", \"prefill_tokens_per_s\": ", (double)computed / waited);
  put_float(reply, ", \"decode_tokens_per_s\": ", (double)(made - 1) / decoding);
}

static void put_reading(Reply *reply) {
  const ParsedReply *parsed = &reply->parsed;
  if (reply->options.names_tools) {
    put_json(reply, ", \"tool_calls\": ", parsed->tool_calls);
    put_json(reply, ", \"malformed_tool_calls\": ", parsed->malformed_tool_calls);
  }
  put_string(reply, ", \"reasoning\": ", parsed->reasoning);
  put_string(reply, ", \"answer\": ", parsed->answer);
  put_json(reply, ", \"parsed\": ", parsed->parsed);
  if (parsed->schema_error)
    put_string(reply, ", \"schema_error\": ", bytes_of(parsed->schema_error));
  else
    put_json(reply, ", \"schema_error\": ", NULL);
}

void write_result(Reply *reply) {
  Trap *trap = &reply->trap;
  const char *reason = reply->finish == SKD_STOPPED  ? "stop"
                       : reply->finish == SKD_LENGTH ? "length"
                                                     : "interrupted";
  bool is_full = reply->finish == SKD_LENGTH && reply->options.rules.max_tokens == reply->room;
  put_ids(reply, "{\"prompt_ids\": ", &reply->question.ids);
  put_ids(reply, ", \"token_ids\": ", &reply->token_ids);
  put_string(reply, ", \"text\": ", reply->parsed.text);
  put_string(reply, ", \"finish_reason\": ", bytes_of(reason));
  put_json(reply, ", \"context_full\": ", &(Json){.kind = is_full ? JSON_TRUE : JSON_FALSE});
  put_number(reply, ", \"cached_tokens\": ", reply->last.cached_count);
  put_timings(reply);
  put_reading(reply);
  write_text(trap, ", \"logprobs\": [", &reply->json);
  write_bytes(trap, bytes_in(&reply->logprobs), &reply->json);
  put_json(reply, "], \"seed\": ", reply->options.seed);
  put_number(reply, ", \"steps\": ", reply->last.step_count);
  put_json(reply, ", \"warnings\": ", reply->warnings);
  write_text(trap, "}", &reply->json);
}

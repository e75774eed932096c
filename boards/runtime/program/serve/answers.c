// Completions and their chunks, in the forms that OpenAI's SDK takes.
#include <math.h>

#include "os/threads.h"
#include "program/serve/completion.h"

static void put_opening(Completion *completion) {
  Client *client = completion->client;
  const char *object = !completion->is_chat      ? "text_completion"
                       : completion->is_streamed ? "chat.completion.chunk"
                                                 : "chat.completion";
  put(client, "{\"id\": \"%scmpl-%016" PRIx64 "\", \"object\": \"%s\", \"created\": %" PRId64,
      completion->is_chat ? "chat" : "", completion->id, object, completion->created);
  put_string(client, ", \"model\": ", bytes_of(completion->facts.name));
  put(client, ", \"system_fingerprint\": \"%s\", \"choices\": [", completion->facts.release);
}

static void put_usage(Completion *completion) {
  put(completion->client,
      "], \"usage\": {\"prompt_tokens\": %zu, \"completion_tokens\": %zu, \"total_tokens\": %zu, "
      "\"prompt_tokens_details\": {\"cached_tokens\": %zu}}}",
      completion->prompt_tokens, completion->reply_tokens,
      completion->prompt_tokens + completion->reply_tokens, completion->cached_tokens);
}

// JSON has no infinity, and OpenAI gives this number for it.
static double finite_logprob(Chance chance) { return fmax(chance.logprob, -9999); }

static void put_chance(Client *client, const char *before, Chance chance) {
  put(client, "%s", before);
  put_string(client, "{\"token\": ", chance.text);
  put_number(client, ", \"logprob\": ", finite_logprob(chance));
  // A token that is only a part of a character has no text from which to tell its bytes.
  if (memmem(chance.text.data, chance.text.size, "\xef\xbf\xbd", 3)) {
    put(client, ", \"bytes\": null");
    return;
  }
  put(client, ", \"bytes\": [");
  for (size_t i = 0; i < chance.text.size; i++) put(client, i ? ", %d" : "%d", chance.text.data[i]);
  put(client, "]");
}

static void put_chat_logprobs(Client *client, const ScoredToken *tokens, size_t count) {
  put(client, "{\"content\": [");
  for (size_t i = 0; i < count; i++) {
    put_chance(client, i ? ", " : "", tokens[i].chosen);
    put(client, ", \"top_logprobs\": [");
    for (size_t j = 0; j < tokens[i].alternative_count; j++) {
      put_chance(client, j ? ", " : "", tokens[i].alternatives[j]);
      put(client, "}");
    }
    put(client, "]}");
  }
  put(client, "]}");
}

static bool repeats_a_likelier_text(const ScoredToken *token, size_t rank) {
  for (size_t i = 0; i < rank; i++)
    if (same_bytes(token->alternatives[i].text, token->alternatives[rank].text)) return true;
  return false;
}

static void put_text_logprobs(Client *client, const ScoredToken *tokens, size_t count) {
  put(client, "{\"tokens\": [");
  for (size_t i = 0; i < count; i++) put_string(client, i ? ", " : "", tokens[i].chosen.text);
  put(client, "], \"token_logprobs\": [");
  for (size_t i = 0; i < count; i++)
    put_number(client, i ? ", " : "", finite_logprob(tokens[i].chosen));
  put(client, "], \"text_offset\": [");
  for (size_t i = 0; i < count; i++) put(client, i ? ", %zu" : "%zu", tokens[i].offset);
  put(client, "], \"top_logprobs\": [");
  for (size_t i = 0; i < count; i++) {
    put(client, i ? ", {" : "{");
    for (size_t j = 0; j < tokens[i].alternative_count; j++) {
      if (repeats_a_likelier_text(&tokens[i], j)) continue;
      put_string(client, j ? ", " : "", tokens[i].alternatives[j].text);
      put_number(client, ": ", finite_logprob(tokens[i].alternatives[j]));
    }
    put(client, "}");
  }
  put(client, "]}");
}

static const Json *first_call(const Completion *completion, const Json *result) {
  const Json *calls = completion->is_chat ? member(result, "tool_calls") : NULL;
  return calls ? calls->first : NULL;
}

// `result` is NULL while the choice goes on, and `tokens` if it has no log-probabilities.
static void close_choice(Completion *completion, const Json *result, const ScoredToken *tokens,
                         size_t count) {
  Client *client = completion->client;
  put(client, "%s, \"logprobs\": %s", completion->is_chat ? "}" : "", tokens ? "" : "null");
  if (tokens) (completion->is_chat ? put_chat_logprobs : put_text_logprobs)(client, tokens, count);
  const char *reason = !result                                                   ? "null"
                       : equals(member(result, "finish_reason")->text, "length") ? "\"length\""
                       : first_call(completion, result)                          ? "\"tool_calls\""
                                                                                 : "\"stop\"";
  put(client, ", \"index\": %zu, \"finish_reason\": %s}", completion->index, reason);
}

static void put_call(Client *client, const Json *call) {
  Array *arguments = &client->scratch;
  put_string(client, "\"id\": ", member(call, "id")->text);
  put_string(client,
             ", \"type\": \"function\", \"function\": {\"name\": ", member(call, "name")->text);
  arguments->count = 0;
  write_json(&client->trap, member(call, "arguments"), arguments);
  put(client, ", \"arguments\": ");
  write_json_string(&client->trap, bytes_in(arguments), &client->output);
  put(client, "}");
}

static void open_chunk(Completion *completion, Bytes text) {
  put_opening(completion);
  if (completion->is_chat)
    put(completion->client, "{\"delta\": {");
  else
    put_string(completion->client, "{\"text\": ", text);
}

static void send_chunk(Completion *completion, const Json *result, const ScoredToken *token) {
  close_choice(completion, result, token, 1);
  put(completion->client, "]}");
  send_event(completion->exchange);
  completion->last_sent = nanoseconds();
}

void send_role(Completion *completion) {
  open_chunk(completion, bytes_of(""));
  put(completion->client, "\"role\": \"assistant\"");
  send_chunk(completion, NULL, NULL);
}

void send_delta(Completion *completion, const char *field, Bytes text, const ScoredToken *token) {
  open_chunk(completion, text);
  if (field && completion->is_chat) {
    put(completion->client, "\"%s\"", field);
    put_string(completion->client, ": ", text);
  }
  send_chunk(completion, NULL, token);
}

void send_ending(Completion *completion, const Json *result) {
  size_t index = 0;
  for (const Json *call = first_call(completion, result); call; call = call->next) {
    open_chunk(completion, bytes_of(""));
    put(completion->client, "\"tool_calls\": [{\"index\": %zu, ", index++);
    put_call(completion->client, call);
    put(completion->client, "}]");
    send_chunk(completion, NULL, NULL);
  }
  open_chunk(completion, bytes_of(""));
  send_chunk(completion, result, NULL);
}

void send_usage(Completion *completion) {
  put_opening(completion);
  put_usage(completion);
  send_event(completion->exchange);
}

static void put_message(Completion *completion, const Json *result) {
  Client *client = completion->client;
  const Json *first = first_call(completion, result);
  Bytes answer = member(result, "answer")->text, reasoning = member(result, "reasoning")->text;
  put(client, "{\"message\": {\"role\": \"assistant\", \"content\": ");
  if (first && !answer.size)
    put(client, "null");
  else
    put_string(client, "", answer);
  if (reasoning.size) put_string(client, ", \"reasoning_content\": ", reasoning);
  for (const Json *call = first; call; call = call->next) {
    put(client, call == first ? ", \"tool_calls\": [{" : ", {");
    put_call(client, call);
    put(client, call->next ? "}" : "}]");
  }
}

void respond_with(Completion *completion, const Choice *choices, size_t count) {
  put_opening(completion);
  for (completion->index = 0; completion->index < count; completion->index++) {
    const Choice *choice = &choices[completion->index];
    if (completion->is_chat)
      put_message(completion, choice->result);
    else
      put_string(completion->client, completion->index ? ", {\"text\": " : "{\"text\": ",
                 member(choice->result, "text")->text);
    close_choice(completion, choice->result, choice->tokens, choice->token_count);
  }
  put_usage(completion);
  respond(completion->exchange, 200, JSON_TYPE);
}

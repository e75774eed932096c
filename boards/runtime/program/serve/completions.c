// Runs a completion: libskd reads the request's own JSON, and this passes on what it makes.
#include <time.h>

#include "engine/tables.h"
#include "os/threads.h"
#include "program/serve/completion.h"
#include "text/calls/scan.h"

enum { DEFAULT_TEXT_TOKENS = 16, MOST_PROMPTS = 128 };  // The first is OpenAI's.

// Some clients give up on a stream that is silent, and count only chunks.
static const int64_t LONGEST_SILENCE = 5000000000;

static bool is_given(const Json *request, const char *key) {
  return member(request, key) && !is_json(member(request, key), JSON_NULL);
}

static bool read_switch(Client *client, const Json *object, const char *key) {
  const Json *value = member(object, key);
  if (value && value->kind > JSON_TRUE) refuse(client, 400, NULL, "%s must be true or false", key);
  return is_json(value, JSON_TRUE);
}

// Leaves out what is the server's to decide. No prompt's cache goes to the disk.
static const char *request_for_library(Completion *completion, const Json *request) {
  static const char *const ours[] = {"threads", "prefill_threads", "prefix_cache_mb", "warm",
                                     "raw",     "prompt"};
  Client *client = completion->client;
  Trap *trap = &client->trap;
  Arena *arena = &client->arena;
  JsonBuilder passed = build_json(trap, arena, JSON_OBJECT);
  for (const Json *each = request->first; each; each = each->next) {
    bool is_ours = each->kind == JSON_NULL;
    for (size_t i = 0; i < COUNT(ours); i++) is_ours |= equals(each->key, ours[i]);
    if (!is_ours) add_json_member(&passed, each->key, each);
  }
  add_json_member(&passed, bytes_of("prefix_cache_mb"), new_json_integer(trap, arena, 0));
  if (client->served->prefill_threads)
    add_json_member(&passed, bytes_of("prefill_threads"),
                    new_json_integer(trap, arena, client->served->prefill_threads));
  // As in OpenAI's API, tools without a choice mean auto, which holds a call to its schema.
  if (is_truthy(member(request, "tools")) && !is_given(request, "tool_choice"))
    add_json_string(&passed, "tool_choice", bytes_of("auto"));
  if (!completion->is_chat) {
    add_json_member(&passed, bytes_of("raw"), &(Json){.kind = JSON_TRUE});
    if (!is_given(request, "max_tokens"))
      add_json_member(&passed, bytes_of("max_tokens"),
                      new_json_integer(trap, arena, DEFAULT_TEXT_TOKENS));
  }
  client->scratch.count = 0;
  write_compact_json(trap, passed.json, &client->scratch);
  return (const char *)keep_bytes(trap, arena, bytes_in(&client->scratch)).data;
}

static Chance chance_of(Client *client, int32_t token, float logprob) {
  Trap *trap = &client->trap;
  client->scratch.count = 0;
  decode_ids(trap, tokenizer_of(trap, client->served->model), &token, 1, &client->scratch);
  return (Chance){keep_bytes(trap, &client->arena, bytes_in(&client->scratch)), logprob};
}

// A stop token is no part of the text, and gets no score.
static const ScoredToken *score(Client *client, const skd_event *event) {
  Array *scores = &client->scores;
  if (event->finish == SKD_STOPPED && is_stop(client->served->model, event->token)) return NULL;
  ScoredToken token = {
      .chosen = chance_of(client, event->token, event->logprob),
      .alternatives = keep(&client->trap, &client->arena, event->alternative_count, sizeof(Chance)),
      .alternative_count = event->alternative_count};
  for (size_t i = 0; i < event->alternative_count; i++)
    token.alternatives[i] =
        chance_of(client, event->alternatives[i].token, event->alternatives[i].logprob);
  if (scores->count) {
    const ScoredToken *last = (ScoredToken *)scores->items + scores->count - 1;
    token.offset = last->offset + count_characters_in(last->chosen.text);
  }
  append(&client->trap, scores, &token, 1, sizeof token);
  return (ScoredToken *)scores->items + scores->count - 1;
}

// Returns where the next tag of reasoning starts, or the text's size. No event splits a tag.
static size_t find_tag(Client *client, Bytes text, size_t *size, bool *opens) {
  const Json *forms = settings_of(&client->trap, client->served->model, "calls");
  size_t pairs = member(forms, "reasoning_closers")->count, first = text.size, index = 0;
  *size = 0;
  for (const Json *tag = member(forms, "markers")->first; tag && index < 2 * pairs;
       tag = tag->next, index++) {
    size_t at = place_of(text, 0, tag->text);
    if (at < first) first = at, *size = tag->text.size, *opens = index < pairs;
  }
  return first;
}

// Reasoning goes in a field of its own, without its tags or the space that follows them.
static void stream_chat_text(Completion *completion, const skd_event *event,
                             const ScoredToken *token) {
  Bytes text = {(const uint8_t *)event->text, event->text_size};
  size_t tag_size;
  bool opens = false;
  find_tag(completion->client, text, &tag_size, &opens);
  if (event->is_reasoning && !opens) completion->is_reasoning = completion->has_reasoned = true;
  while (text.size) {
    size_t end = find_tag(completion->client, text, &tag_size, &opens);
    if (!event->is_reasoning) end = text.size, tag_size = 0;  // as in a string of a schema's value
    Bytes part = text_within(text, 0, end);
    if (completion->has_reasoned && !completion->has_begun_part)
      part = text_from(part, place_past(part, 0, SPACES));
    if (part.size) {
      send_delta(completion, completion->is_reasoning ? "reasoning_content" : "content", part,
                 token);
      completion->has_begun_part = true;
      token = NULL;
    }
    text = text_from(text, end + tag_size);
    if (!tag_size) break;
    completion->is_reasoning = opens;
    completion->has_reasoned = true;
    completion->has_begun_part = false;
  }
  if (token) send_delta(completion, NULL, bytes_of(""), token);
}

static void take_token(Completion *completion, const skd_event *event) {
  Client *client = completion->client;
  if (!completion->reply_tokens++) {
    add_count(client->server, FIRST_TOKENS, 1);
    add_count(client->server, FIRST_TOKEN_MICROSECONDS,
              (uint64_t)(nanoseconds() - completion->arrived) / 1000);
  }
  add_count(client->server, REPLY_TOKENS, 1);
  const ScoredToken *token = completion->has_logprobs ? score(client, event) : NULL;
  if (!completion->is_streamed) return;
  if (completion->is_chat)
    stream_chat_text(completion, event, token);
  else if (event->text_size || token)
    send_delta(completion, NULL, (Bytes){(const uint8_t *)event->text, event->text_size}, token);
}

static Choice finish_choice(Completion *completion, const skd_event *end) {
  Client *client = completion->client;
  Trap *trap = &client->trap;
  Array *scores = &client->scores;
  client->session = NULL;
  completion->prompt_tokens += end->prompt_count;
  completion->cached_tokens += end->cached_count;
  add_count(client->server, PROMPT_TOKENS, end->prompt_count);
  add_count(client->server, CACHED_TOKENS, end->cached_count);
  Choice choice = {read_result(client, end), .token_count = scores->count};
  if (completion->has_logprobs)
    choice.tokens = keep(trap, &client->arena, scores->count, sizeof *choice.tokens);
  if (scores->count) memcpy(choice.tokens, scores->items, scores->count * sizeof *choice.tokens);
  scores->count = 0;
  const Json *fault = member(choice.result, "schema_error");
  const Json *malformed = member(choice.result, "malformed_tool_calls");
  if (completion->requires_call && is_truthy(malformed)) fault = member(malformed->first, "reason");
  if (is_truthy(fault) && end->finish != SKD_LENGTH)
    refuse(client, 422, "schema_not_satisfied", "The reply does not satisfy the schema: %.*s",
           TEXT(fault->text));
  return choice;
}

static Choice make_choice(Completion *completion, skd_session *session, const char *prompt,
                          const char *request) {
  Client *client = completion->client;
  skd_error error = {.size = sizeof error};
  require(client,
          prompt ? skd_start_text(session, prompt, request, &error)
                 : skd_start_chat(session, request, &error),
          &error);
  client->session = session;
  if (completion->is_streamed && !completion->index) {
    start_events(completion->exchange);
    if (completion->is_chat) send_role(completion);
  }
  skd_event event = {.size = sizeof event};
  while (event.kind != SKD_END) {
    require_client(client);
    if (completion->is_streamed && nanoseconds() - completion->last_sent > LONGEST_SILENCE)
      send_delta(completion, NULL, bytes_of(""), NULL);
    require(client, skd_next(session, &event, &error), &error);
    if (event.kind == SKD_TOKEN) take_token(completion, &event);
  }
  Choice choice = finish_choice(completion, &event);
  if (completion->is_streamed) send_ending(completion, choice.result);
  return choice;
}

// A chat has one, which is NULL.
static const char **read_prompts(Completion *completion, const Json *request, size_t *count) {
  Client *client = completion->client;
  const Json *given = member(request, "prompt");
  bool is_list = !completion->is_chat && is_json(given, JSON_ARRAY);
  *count = is_list ? given->count : 1;
  if (!*count || *count > MOST_PROMPTS)
    refuse(client, 400, NULL, "prompt must have from 1 to %d strings", MOST_PROMPTS);
  const char **prompts = keep(&client->trap, &client->arena, *count, sizeof *prompts);
  const Json *each = is_list ? given->first : given;
  for (size_t i = 0; !completion->is_chat && i < *count; i++, each = each->next) {
    if (!is_json(each, JSON_STRING) || memchr(each->text.data, 0, each->text.size))
      refuse(client, 400, NULL, "prompt must be a string, or a list of them, with no NUL");
    prompts[i] = (const char *)keep_bytes(&client->trap, &client->arena, each->text).data;
  }
  return prompts;
}

// The JSON is read only with the turn, since it takes far more memory than its text.
static const Json *read_request(Completion *completion) {
  Client *client = completion->client;
  Bytes body = receive_http_body(completion->exchange, LARGEST_JSON);
  completion->arrived = nanoseconds();
  take_model(client, LANGUAGE);
  completion->last_sent = nanoseconds();
  if (has_text_at(body, 0, bytes_of("\xef\xbb\xbf"))) body = text_from(body, 3);
  const Json *request = read_json_bytes(&client->trap, &client->arena, "the request", body);
  if (request->kind != JSON_OBJECT) refuse(client, 400, NULL, "the request must be a JSON object");
  completion->facts = model_facts(client, LANGUAGE);
  completion->created = time(NULL);
  int64_t times[] = {completion->created, completion->arrived};
  completion->id = add_to_hash(NO_HASH, times, sizeof times);
  completion->is_streamed = read_switch(client, request, "stream");
  completion->streams_usage =
      read_switch(client, member(request, "stream_options"), "include_usage");
  const Json *choice = member(request, "tool_choice");
  completion->requires_call = is_given(request, "tool_choice") && !equals(choice->text, "auto");
  const Json *logprobs = member(request, "logprobs");
  completion->has_logprobs = is_given(request, "logprobs")
                                 ? logprobs->kind != JSON_FALSE
                                 : is_truthy(member(request, "top_logprobs"));
  return request;
}

static void complete(Exchange *exchange, bool is_chat) {
  Client *client = exchange->client;
  Completion *completion = &(Completion){exchange, client, .is_chat = is_chat};
  const Json *request = read_request(completion);
  size_t count;
  const char **prompts = read_prompts(completion, request, &count);
  const char *passed = request_for_library(completion, request);
  skd_session *session =
      choose_session(client, is_chat ? member(request, "messages") : NULL, completion->is_streamed);
  // Any of them may be too long, which must be said before the answer begins.
  skd_error error = {.size = sizeof error};
  for (size_t i = 1; completion->is_streamed && i < count; i++) {
    require(client, skd_start_text(session, prompts[i], passed, &error), &error);
    client->session = session;
  }
  Choice *choices = keep(&client->trap, &client->arena, count, sizeof *choices);
  for (; completion->index < count; completion->index++)
    choices[completion->index] =
        make_choice(completion, session, prompts[completion->index], passed);
  give_model_back(client);
  if (!completion->is_streamed) {
    respond_with(completion, choices, count);
    return;
  }
  if (completion->streams_usage) send_usage(completion);
  end_events(exchange);
}

void complete_chat(Exchange *exchange) { complete(exchange, true); }

void complete_text(Exchange *exchange) { complete(exchange, false); }

#include "engine/reply.h"

#include <stdlib.h>

#include "engine/api.h"
#include "engine/session.h"
#include "os/threads.h"
#include "text/utf8.h"

typedef struct {
  Reply *reply;
  const char *prompt, *request;
  skd_event *event;
} Task;

static const int32_t *read_ids(Reply *reply, const Json *list, size_t *count) {
  int32_t *ids = keep(&reply->trap, &reply->arena, list ? list->count : 0, sizeof *ids);
  for (const Json *each = list ? list->first : NULL; each; each = each->next)
    if (!parse_uint32(each->text, (uint32_t *)&ids[(*count)++]))
      damaged(&reply->trap, "a token is not a number");
  return ids;
}

// What generation_config.json asks of even a greedy decode.
static void add_model_defaults(Reply *reply, const Json *defaults, skd_request *rules) {
  const Json *penalty = member(defaults, "repetition_penalty");
  if (is_json(penalty, JSON_NUMBER) && !reply->options.has_repetition_penalty)
    rules->repetition_penalty = (float)read_double(penalty->text);
  rules->suppressed_ids =
      read_ids(reply, member(defaults, "suppressed_ids"), &rules->suppressed_count);
  rules->first_suppressed_ids =
      read_ids(reply, member(defaults, "first_suppressed_ids"), &rules->first_suppressed_count);
}

static const Json *list_warnings(Reply *reply, const Json *known) {
  Trap *trap = &reply->trap;
  Arena *arena = &reply->arena;
  JsonBuilder warnings = build_json(trap, arena, JSON_ARRAY);
  for (const Json *each = known ? known->first : NULL; each; each = each->next)
    if (each->kind == JSON_STRING) add_json_item(&warnings, each);
  for (const Json *each = reply->options.arguments->first; each; each = each->next) {
    if (template_mentions(template_of(trap, reply->session->model), each->key)) continue;
    const char *unread =
        keep_text(trap, arena, "The model's chat template does not read %.*s.", TEXT(each->key));
    add_json_item(&warnings, new_json_string(trap, arena, bytes_of(unread)));
  }
  if (reply->question.dropped_count) {
    const char *dropped =
        keep_text(trap, arena, "The chat was full, and dropped its oldest %zu messages.",
                  reply->question.dropped_count);
    add_json_item(&warnings, new_json_string(trap, arena, bytes_of(dropped)));
  }
  return warnings.json;
}

static void add_reply_rules(Reply *reply, skd_request *rules) {
  Trap *trap = &reply->trap;
  const skd_model *model = reply->session->model;
  ReplyRequest *asked = &reply->options.reply;
  asked->settings = settings_of(trap, model, "calls");
  asked->prompt = reply->question.prompt;
  open_reply_reader(trap, &reply->reader, asked);
  rules->schema = reply->reader.schema;
  rules->reply_form = reply->reader.reply_form;
  if (rules->reply_form && asked->begin.size) rules->begun = (const char *)asked->begin.data;
  if (rules->reply_form && rules->flags & SKD_IGNORE_STOPS)
    fail(trap, SKD_INVALID, "a schema or a tool choice ends a reply, so it cannot ignore_eos");

  // Some decoders drop the space that a text starts with, and a begun reply has started.
  reply->detokenizer.shown_count = asked->begin.size && rules->id_count;
  if (reply->detokenizer.shown_count)
    append(trap, &reply->detokenizer.ids, rules->ids + rules->id_count - 1, 1, sizeof(int32_t));

  const Json *generation = settings_of(trap, model, "generation");
  add_model_defaults(reply, generation, rules);
  reply->warnings = list_warnings(reply, member(generation, "warnings"));
  reply->room = model->max_positions - rules->id_count;
  if (!reply->room) reply->room = 1;
  rules->max_tokens = smaller(rules->max_tokens ? rules->max_tokens : SIZE_MAX, reply->room);
}

static const Json *read_prompt(Reply *reply, const char *prompt) {
  if (!is_utf8(bytes_of(prompt))) fail(&reply->trap, SKD_INVALID, "the prompt is not UTF-8 text");
  return new_json_string(&reply->trap, &reply->arena, bytes_of(prompt));
}

static void start(void *context) {
  const Task *task = context;
  Reply *reply = task->reply;
  Trap *trap = &reply->trap;
  Arena *arena = &reply->arena;
  const skd_model *model = reply->session->model;
  if (model->encode)
    fail(trap, SKD_INVALID, "a speech model takes no text; give it audio through a listener");
  reply->detokenizer.tokenizer = tokenizer_of(trap, model);
  const Json *request = task->request ? read_json(trap, arena, "the request", task->request) : NULL;
  read_options(trap, arena, request, &reply->options);
  if (task->prompt) reply->options.messages = read_prompt(reply, task->prompt);

  Question *question = &reply->question;
  *question = (Question){trap, arena, model, .options = &reply->options};
  ask(question);
  skd_request *rules = &reply->options.rules;
  rules->ids = question->ids.items;
  rules->id_count = question->ids.count;
  rules->shared_count = question->shared_count;
  rules->stable_count = question->stable_count;
  if (reply->options.only_warms)
    rules->flags |= SKD_PREFILL_ONLY;
  else
    add_reply_rules(reply, rules);
}

skd_status start_reply(skd_session *session, const char *prompt, const char *request,
                       skd_error *error) {
  end_steps(session);
  Reply *reply = calloc(1, sizeof *reply);
  skd_status status = SKD_NO_MEMORY;
  // The old reply goes last, since the caller may have taken the new prompt from its events.
  if (reply) {
    reply->session = session;
    reply->start = nanoseconds();
    status = attempt(&reply->trap, start, &(Task){reply, prompt, .request = request});
  }
  free_reply(session);
  session->reply = reply;
  if (status)
    describe_failure(error, status, reply ? reply->trap.message : "out of memory");
  else
    status = start_steps(session, &reply->options.rules, error);
  if (status || reply->options.only_warms) free_reply(session);
  return status;
}

// Adds the rest of the text to `reply->text`.
static void finish(Reply *reply, skd_finish how) {
  end_steps(reply->session);
  reply->finish = how;
  reply->parsed = finish_reply(&reply->trap, &reply->reader, how != SKD_STOPPED, &reply->text);
  reply->next_call = reply->parsed.tool_calls ? reply->parsed.tool_calls->first : NULL;
}

static void give_token(Reply *reply, skd_event *event) {
  Trap *trap = &reply->trap;
  const skd_model *model = reply->session->model;
  reply->last_token = nanoseconds();
  // The chooser's own go when the request ends, which this token may bring about.
  if (event->alternative_count)
    event->alternatives = memcpy(reply->alternatives, event->alternatives,
                                 event->alternative_count * sizeof(skd_alternative));
  if (!reply->token_ids.count) reply->first_token = reply->last_token;
  append(trap, &reply->token_ids, &event->token, 1, sizeof event->token);

  tokenizer_of(trap, model);
  reply->piece.count = 0;
  if (reply->options.rules.flags & SKD_IGNORE_STOPS || !is_stop(model, event->token))
    add_token(trap, &reply->detokenizer, event->token, &reply->piece);
  if (event->finish) finish_text(trap, &reply->detokenizer, &reply->piece);
  add_to_reply(trap, &reply->reader, bytes_in(&reply->piece), &reply->text);
  event->is_reasoning = reply->reader.is_reasoning;
  if (reply->reader.has_stopped) event->finish = SKD_STOPPED;
  if (event->finish) finish(reply, event->finish);

  event->text = as_string(&reply->trap, &reply->text);
  event->text_size = reply->text.count;
  write_token(reply, event);
}

static const char *string_in(Reply *reply, const Json *call, const char *key) {
  return (const char *)keep_bytes(&reply->trap, &reply->arena, member(call, key)->text).data;
}

static void give_call(Reply *reply, skd_event *event) {
  const Json *call = reply->next_call;
  reply->next_call = call->next;
  event->kind = SKD_TOOL_CALL;
  event->call_id = string_in(reply, call, "id");
  event->call_name = string_in(reply, call, "name");
  write_json(&reply->trap, member(call, "arguments"), &reply->text);
  event->call_arguments = as_string(&reply->trap, &reply->text);
  write_json(&reply->trap, call, &reply->json);
}

static void give_end(Reply *reply, skd_event *event) {
  event->kind = SKD_END;
  event->finish = reply->finish;
  reply->text.count = 0;
  write_bytes(&reply->trap, reply->parsed.text, &reply->text);
  event->text = as_string(&reply->trap, &reply->text);
  event->text_size = reply->text.count;
  write_result(reply);
  reply->has_ended = true;
}

static void describe_step(void *context) {
  const Task *task = context;
  Reply *reply = task->reply;
  skd_event *event = task->event;
  reply->text.count = reply->json.count = 0;
  if (event->kind == SKD_END) {
    finish(reply, event->finish);
    reply->text.count = 0;
  }
  if (event->kind == SKD_TOKEN) {
    give_token(reply, event);
  } else if (reply->finish) {
    *event = (skd_event){.position = reply->last.position,
                         .cached_count = reply->last.cached_count,
                         .step_count = reply->last.step_count};
    (reply->next_call ? give_call : give_end)(reply, event);
  }
  if (reply->json.count) event->result = as_string(&reply->trap, &reply->json);
  event->prompt_count = reply->question.ids.count;
  event->dropped_count = reply->question.dropped_count;
}

static void check_event(void *context) {
  const Task *task = context;
  size_of_struct(&task->reply->trap, task->event, FIRST_SIZE(skd_event, alternative_count));
}

skd_status next_of_reply(skd_session *session, skd_event *given, skd_error *error) {
  Reply *reply = session->reply;
  if (reply->has_ended) return next_step(session, given, error);
  skd_event event = {.size = sizeof event};
  skd_status status = attempt(&reply->trap, check_event, &(Task){reply, .event = given});
  if (!status && !reply->finish) {
    status = next_step(session, &event, error);
    reply->has_ended = status != SKD_OK;
    if (status) return status;
    reply->last = event;
  }
  if (!status) status = attempt(&reply->trap, describe_step, &(Task){reply, .event = &event});
  if (status) {
    reply->has_ended = true;
    end_steps(session);
    return describe_failure(error, status, reply->trap.message);
  }
  write_struct(given, &event, sizeof event);
  return SKD_OK;
}

void free_reply(skd_session *session) {
  Reply *reply = session->reply;
  if (!reply) return;
  session->reply = NULL;
  close_reply_reader(&reply->reader);
  free_detokenizer(&reply->detokenizer);
  free_question(&reply->question);
  Array *arrays[] = {&reply->token_ids, &reply->logprobs, &reply->piece, &reply->text,
                     &reply->json};
  for (size_t i = 0; i < COUNT(arrays); i++) free(arrays[i]->items);
  free_arena(&reply->arena);
  free(reply);
}

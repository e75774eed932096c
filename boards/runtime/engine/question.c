#include "engine/question.h"

#include <stdlib.h>

#include "os/pages.h"
#include "text/json_text.h"

enum {
  WORTH_SHARING = 16,  // Fewer tokens are computed about as soon as their file is read.
  USUAL_REPLY = 512,
};

static bool has_role(const Json *message, const char *role) {
  const Json *own = member(message, "role");
  return own && equals(own->text, role);
}

static Json *new_message(const Question *question, const char *role, Bytes content) {
  JsonBuilder message = build_json(question->trap, question->arena, JSON_OBJECT);
  add_json_string(&message, "role", bytes_of(role));
  add_json_string(&message, "content", content);
  return message.json;
}

// Copies the messages, but not those from `start` up to `end`.
static JsonBuilder without(const Question *question, const Json *messages, size_t start,
                           size_t end) {
  JsonBuilder rest = build_json(question->trap, question->arena, JSON_ARRAY);
  size_t at = 0;
  for (const Json *each = messages->first; each; each = each->next, at++)
    if (at < start || at >= end) add_json_item(&rest, each);
  return rest;
}

static size_t count_system_messages(const Json *messages) {
  size_t count = 0;
  for (const Json *each = messages->first; has_role(each, "system") || has_role(each, "developer");
       each = each->next)
    count++;
  return count;
}

static void render(Question *question, const Json *messages) {
  question->text.count = 0;
  render_conversation(question->trap, template_of(question->trap, question->model), messages,
                      question->options->tools, question->options->arguments, &question->text);
}

// A template writes BOS itself where the model wants one.
static void encode_into(Question *question, bool is_plain, Array *ids) {
  ids->count = 0;
  encode_text(question->trap, tokenizer_of(question->trap, question->model),
              bytes_in(&question->text), is_plain, ids);
}

static void try_probe(void *context) {
  Question *question = context;
  render(question, question->probe);
  encode_into(question, false, &question->probe_ids);
}

static size_t common_length(const Array *first, const Array *second) {
  const int32_t *a = first->items, *b = second->items;
  size_t count = 0;
  while (count < smaller(first->count, second->count) && a[count] == b[count]) count++;
  return count;
}

// Finds the ids that follow from the first `count` messages, whatever the user or a tool says next.
static void find_known_ids(Question *question, const Json *messages, size_t count) {
  // Openings that merge with the template's last token in different ways.
  static const char probes[][4] = {"a", " 1", "\n?"};
  Trap *trap = question->trap;
  Array *known = &question->known_ids;
  bool has_any = false;
  bool awaits_tool =
      is_truthy(member(without(question, messages, count, SIZE_MAX).last, "tool_calls"));
  known->count = 0;
  for (size_t i = 0; i < (1 + awaits_tool) * COUNT(probes); i++) {
    bool is_tool = i >= COUNT(probes);
    const Json *turn =
        new_message(question, is_tool ? "tool" : "user", bytes_of(probes[i % COUNT(probes)]));
    if (is_tool)
      turn = with_member(trap, question->arena, turn, "name",
                         &(Json){JSON_STRING, .text = bytes_of("any")});
    JsonBuilder probe = without(question, messages, count, SIZE_MAX);
    add_json_item(&probe, turn);
    question->probe = probe.json;
    skd_status status = attempt(trap, try_probe, question);
    if (status == SKD_NO_MEMORY) fail(trap, status, "out of memory");
    if (status) continue;  // Some templates allow only a tool's result after a call.
    if (!has_any)
      append(trap, known, question->probe_ids.items, question->probe_ids.count, sizeof(int32_t));
    known->count = common_length(known, &question->probe_ids);
    has_any = true;
  }
}

static size_t length_without(Question *question, const Json *messages, size_t start, size_t end) {
  question->probe = without(question, messages, start, end).json;
  try_probe(question);
  return question->probe_ids.count;
}

// Drops whole turns, and more than it must: what is left has to be computed again.
static const Json *drop_oldest(Question *question, const Json *messages) {
  size_t limit = question->model->max_positions, asked = question->options->rules.max_tokens;
  size_t room = smaller(asked ? asked : USUAL_REPLY, limit / 4);
  size_t kept = count_system_messages(messages), count = 0, at = 0;
  size_t *starts = keep(question->trap, question->arena, messages->count, sizeof *starts);
  for (const Json *each = messages->first; each; each = each->next, at++)
    if (has_role(each, "user")) starts[count++] = at;
  if (!count || length_without(question, messages, 0, 0) + room <= limit) return messages;
  size_t low = 0;
  for (size_t high = count; low < high;) {
    size_t middle = (low + high) / 2;
    if (length_without(question, messages, kept, starts[middle]) + room <= limit * 3 / 4)
      high = middle;
    else
      low = middle + 1;
  }
  size_t start = starts[smaller(low, count - 1)];
  question->dropped_count = start - kept;
  return without(question, messages, kept, start).json;
}

static const Json *whole_conversation(const Question *question) {
  const Options *options = question->options;
  JsonBuilder whole = build_json(question->trap, question->arena, JSON_ARRAY);
  if (options->system)
    add_json_item(&whole, new_message(question, "system", options->system->text));
  if (options->only_warms && !is_truthy(options->messages)) return whole.json;
  if (!options->messages) fail(question->trap, SKD_INVALID, "the request has no messages");
  const Json *given = read_messages(question->trap, question->arena, options->messages);
  for (const Json *each = given->first; each; each = each->next) add_json_item(&whole, each);
  return whole.json;
}

static size_t count_answered_messages(const Json *messages) {
  size_t count = count_system_messages(messages), at = 1;
  for (const Json *each = messages->first; each; each = each->next, at++)
    if (has_role(each, "assistant")) count = at;
  return count;
}

static void plan_reuse(Question *question, const Json *messages) {
  size_t system_count = count_system_messages(messages);
  if (system_count || question->options->tools->count) {
    find_known_ids(question, messages, system_count);
    size_t shared = common_length(&question->known_ids, &question->ids);
    if (shared >= WORTH_SHARING) question->stable_count = shared;
    if (question->options->keeps_prefix) question->shared_count = question->stable_count;
  }
  if (question->model->can_rewind || is_json(question->options->messages, JSON_STRING)) return;
  // A reply that the template writes differently makes the state after it useless. Without one
  // that ends before the reply, every later turn would start from the beginning.
  find_known_ids(question, messages, count_answered_messages(messages));
  size_t stable = common_length(&question->known_ids, &question->ids);
  if (stable) question->stable_count = stable;
}

static bool is_plain_text(const Question *question) {
  const Options *options = question->options;
  bool is_text = is_json(options->messages, JSON_STRING);
  bool needs_template = options->system || options->tools->count || options->only_warms;
  if (options->is_raw && (needs_template || !is_text))
    fail(question->trap, SKD_INVALID,
         "messages, a system prompt and tools go through the chat template, which raw skips");
  return options->is_raw || (is_text && !needs_template &&
                             !has_template(template_of(question->trap, question->model)));
}

// `messages` is NULL for plain text.
static void encode_prompt(Question *question, const Json *messages) {
  if (messages)
    render(question, messages);
  else
    write_bytes(question->trap, question->options->messages->text, &question->text);
  question->prompt = keep_bytes(question->trap, question->arena, bytes_in(&question->text));
  write_bytes(question->trap, question->options->reply.begin, &question->text);
  encode_into(question, !messages, &question->ids);
}

// A conversation needs room for its reply, since the next turn will repeat that.
static void check_length(const Question *question) {
  size_t limit = question->model->max_positions;
  if (question->ids.count >= limit + is_json(question->options->messages, JSON_STRING))
    fail(question->trap, SKD_TOO_LONG,
         "the prompt is too long: it has %zu tokens, but the model's limit is %zu",
         question->ids.count, limit);
}

void ask(Question *question) {
  const Options *options = question->options;
  const Json *messages = is_plain_text(question) ? NULL : whole_conversation(question);
  if (options->only_warms) {
    find_known_ids(question, messages, messages->count);
    append(question->trap, &question->ids, question->known_ids.items, question->known_ids.count,
           sizeof(int32_t));
  } else {
    if (messages && options->drops_oldest) messages = drop_oldest(question, messages);
    encode_prompt(question, messages);
  }
  check_length(question);
  if (messages) plan_reuse(question, messages);
  drop_file_pages(table_in(question->trap, question->model->tables, TOKENIZER_TABLE)->file);
}

void free_question(Question *question) {
  free(question->text.items);
  free(question->ids.items);
  free(question->probe_ids.items);
  free(question->known_ids.items);
}

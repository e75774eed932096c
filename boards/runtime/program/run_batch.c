// `skd run --batch`: a request on each line of a file, and a result on each line of stdout.
#include <ctype.h>

#include "program/run_text.h"
#include "text/calls/scan.h"

enum { LONGEST_LINE = 16 << 20, LONGEST_NEAR_KEY = 32 };

// As in deploy/cli/batch.py. Any other key is the user's own, such as an id or the right answer.
static const char *const KEYS[] = {"prompt",
                                   "messages",
                                   "system",
                                   "tools",
                                   "max_tokens",
                                   "raw",
                                   "ignore_eos",
                                   "temperature",
                                   "top_k",
                                   "top_p",
                                   "min_p",
                                   "seed",
                                   "repetition_penalty",
                                   "presence_penalty",
                                   "frequency_penalty",
                                   "stop",
                                   "logprobs",
                                   "think",
                                   "template_args",
                                   "tool_choice",
                                   "begin",
                                   "schema"};

typedef struct {
  Run *run;
  Bytes line;
  JsonBuilder own;
  skd_event end;
} Request;

// Counts the letters in the longest common run, and in those to its left and right, as difflib
// does.
static size_t count_matches(Bytes a, Bytes b) {
  size_t longest = 0, in_a = 0, in_b = 0;
  for (size_t i = 0; i < a.size; i++)
    for (size_t j = 0; j < b.size; j++) {
      size_t size = 0;
      while (i + size < a.size && j + size < b.size &&
             a.data[i + size] == tolower(b.data[j + size]))
        size++;
      if (size > longest) longest = size, in_a = i, in_b = j;
    }
  if (!longest) return 0;
  size_t end_a = in_a + longest, end_b = in_b + longest;
  return longest + count_matches((Bytes){a.data, in_a}, (Bytes){b.data, in_b}) +
         count_matches((Bytes){a.data + end_a, a.size - end_a},
                       (Bytes){b.data + end_b, b.size - end_b});
}

// Returns the known key that is most like this one, if any is much like it.
static const char *nearest_key(Bytes key) {
  const char *nearest = NULL;
  double best = 0.85;
  for (size_t i = 0; i < COUNT(KEYS) && key.size <= LONGEST_NEAR_KEY; i++) {
    Bytes known = bytes_of(KEYS[i]);
    double likeness = 2.0 * (double)count_matches(known, key) / (double)(known.size + key.size);
    if (likeness >= best) nearest = KEYS[i], best = likeness;
  }
  return nearest;
}

static bool has_role(const Json *message, const char *role) {
  return member(message, "role") && equals(member(message, "role")->text, role);
}

// A line of training data ends with the answer, which the model must not see.
static const Json *without_answer(Request *request, const Json *prompt) {
  if (prompt->kind != JSON_ARRAY) return prompt;
  JsonBuilder rest = build_json(&request->run->trap, &request->run->turn, JSON_ARRAY);
  for (const Json *each = prompt->first; each; each = each->next)
    if (each->next || !has_role(each, "assistant"))
      add_json_item(&rest, each);
    else
      add_json_member(&request->own, bytes_of("expected"), each);
  merge_repeated_keys(&request->run->trap, &request->run->turn, request->own.json);
  return rest.json;
}

// Returns the keys that libskd takes, and moves the rest to `own`.
static const Json *read_keys(Request *request) {
  Trap *trap = &request->run->trap;
  Arena *arena = &request->run->turn;
  const Json *given = read_json_bytes(trap, arena, "the line", request->line);
  JsonBuilder known = build_json(trap, arena, JSON_OBJECT);
  if (given->kind == JSON_STRING) {
    add_json_member(&known, bytes_of("prompt"), given);
    return known.json;
  }
  if (given->kind != JSON_OBJECT)
    fail(trap, SKD_INVALID, "Write a request as {\"prompt\": \"Hello\"} or {\"messages\": [...]}.");
  for (const Json *each = given->first; each; each = each->next) {
    const char *key = nearest_key(each->key);
    if (!key || !equals(each->key, key))
      add_json_member(&request->own, each->key, each);
    else if (each->kind != JSON_NULL)
      add_json_member(&known, each->key, each);
  }
  for (const Json *each = request->own.json->first; each; each = each->next)
    if (nearest_key(each->key) && !equals(each->key, "tool"))  // a likely name for the answer
      fail(trap, SKD_INVALID, "Unknown key '%.*s'. Did you mean '%s'?", TEXT(each->key),
           nearest_key(each->key));
  return known.json;
}

static void answer_line(void *context) {
  Request *request = context;
  Run *run = request->run;
  const Json *known = read_keys(request), *prompt = member(known, "prompt");
  if (!prompt == !member(known, "messages"))
    fail(&run->trap, SKD_INVALID, "A request needs either a prompt or messages.");
  prompt = without_answer(request, prompt ? prompt : member(known, "messages"));

  // The last of a key's values counts. An empty list of tools gives every result the same keys.
  JsonBuilder whole = build_json(&run->trap, &run->turn, JSON_OBJECT);
  add_json_member(&whole, bytes_of("tools"), &(Json){.kind = JSON_ARRAY});
  for (const Json *each = run->request->first; each; each = each->next)
    add_json_member(&whole, each->key, each);
  if (is_truthy(member(known, "raw")) || has_role(prompt->first, "system"))
    add_json_member(&whole, bytes_of("system"), NULL);
  for (const Json *each = known->first; each; each = each->next)
    if (!equals(each->key, "prompt")) add_json_member(&whole, each->key, each);
  add_json_member(&whole, bytes_of("drop_oldest"), NULL);
  add_json_member(&whole, bytes_of("messages"), prompt);
  merge_repeated_keys(&run->trap, &run->turn, whole.json);
  start_request_json(run, NULL, whole.json);
  request->end = await_end(run);
}

static void note_new_warnings(Run *run, const char *result, JsonBuilder *noted) {
  const Json *fields =
      read_json_of_any_size(&run->trap, &run->turn, "the result", bytes_of(result));
  for (const Json *each = member(fields, "warnings")->first; each; each = each->next) {
    if (member_by_bytes(noted->json, each->text)) continue;
    add_json_member(noted, keep_bytes(&run->trap, &run->arena, each->text), NULL);
    note("warning: %.*s", TEXT(each->text));
  }
}

// Returns whether the line was answered.
static bool print_answer(Run *run, size_t number, Bytes line, JsonBuilder *noted) {
  Trap *trap = &run->trap;
  Request request = {run, line, .own = build_json(trap, &run->turn, JSON_OBJECT)};
  skd_status status = attempt(trap, answer_line, &request);
  if (was_interrupted) return false;
  run->output.count = 0;
  write_text(trap, keep_text(trap, &run->turn, "{\"line\": %zu, ", number), &run->output);
  if (status) {
    note("error: %s, line %zu: %s", run->options->batch, number, trap->message);
    // A long message may have been cut inside a character.
    Bytes message = bytes_of(trap->message);
    while (!is_utf8(message)) message.size--;
    write_text(trap, "\"error\": ", &run->output);
    write_json_string(trap, message, &run->output);
  } else {
    Bytes result = bytes_of(request.end.result);
    write_bytes(trap, (Bytes){result.data + 1, result.size - 2}, &run->output);
  }
  write_text(trap, ", \"given\": ", &run->output);
  write_json(trap, request.own.json, &run->output);
  write_text(trap, "}", &run->output);
  print_json(as_string(&run->trap, &run->output));
  if (!status) note_new_warnings(run, request.end.result, noted);
  return !status;
}

void run_batch(Run *run) {
  size_t count = 0, answered = 0;
  JsonBuilder noted = build_json(&run->trap, &run->arena, JSON_OBJECT);
  for (size_t number = 1; read_line(run, run->file, LONGEST_LINE); number++) {
    Bytes line = bytes_in(&run->input);
    if (line.size == LONGEST_LINE || memchr(line.data, 0, line.size))
      fail(&run->trap, SKD_INVALID, "Line %zu of %.300s is not UTF-8 text of under 16 MB.", number,
           run->options->batch);
    if (number == 1) line = without_bom(line);
    if (!without_spaces(line).size) continue;
    count++;
    answered += print_answer(run, number, line, &noted);
    free_arena(&run->turn);
  }
  if (!was_interrupted) note("Answered %zu of %zu requests.", answered, count);
  run->status = !count || answered < count;
}

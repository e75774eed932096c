// A chat on a terminal. `run->history` is the JSON of its messages, without the system prompt.
#include <unistd.h>

#include "program/run_text.h"
#include "text/calls/scan.h"

#define CHAT_HELP "Ctrl-C stops a reply, /reset starts over, and /exit or Ctrl-D leaves."
#define TOOL_HELP "Give a tool's result as: /tool NAME RESULT"

enum { LONGEST_TYPED_LINE = 4095 };  // Linux's terminals drop what follows.

static void note_usage(const Run *run) {
  note(run->options->tools ? CHAT_HELP " " TOOL_HELP : CHAT_HELP);
}

// Returns the conversation so far, without its first `dropped` messages.
static JsonBuilder recall(Run *run, size_t dropped) {
  JsonBuilder messages = build_json(&run->trap, &run->turn, JSON_ARRAY);
  if (!run->history.count) return messages;
  const Json *all =
      read_json_of_any_size(&run->trap, &run->turn, "the chat", bytes_in(&run->history));
  size_t at = 0;
  for (const Json *each = all->first; each; each = each->next)
    if (at++ >= dropped) add_json_item(&messages, each);
  return messages;
}

static void start_with(Run *run, const Json *request, const Json *messages) {
  start_request_json(run, NULL, with_member(&run->trap, &run->turn, request, "messages", messages));
}

static Bytes take_word(Bytes *text) {
  size_t size = 0;
  while (size < text->size && text->data[size] > ' ') size++;
  Bytes word = {text->data, size};
  while (size < text->size && text->data[size] <= ' ') size++;
  *text = (Bytes){text->data + size, text->size - size};
  return word;
}

static const Json *read_turn(Run *run, Bytes line) {
  if (!is_utf8(line)) fail(&run->trap, SKD_INVALID, "The line is not UTF-8 text.");
  if (line.size >= LONGEST_TYPED_LINE)
    fail(&run->trap, SKD_INVALID,
         "The terminal cuts a line at %d bytes. Pipe a longer text to `skd run`.",
         LONGEST_TYPED_LINE);
  JsonBuilder turn = build_json(&run->trap, &run->turn, JSON_OBJECT);
  Bytes rest = line, word = take_word(&rest);
  if (!word.size) word = take_word(&rest);
  bool is_result = equals(word, "/tool");
  add_json_string(&turn, "role", bytes_of(is_result ? "tool" : "user"));
  if (is_result) add_json_string(&turn, "name", take_word(&rest));
  if (is_result && !rest.size) fail(&run->trap, SKD_INVALID, TOOL_HELP);
  add_json_string(&turn, "content", is_result ? rest : line);
  return turn.json;
}

static const Json *as_message(Run *run, const Json *result) {
  const Json *made = member(result, "tool_calls");
  Bytes text = member(result, "text")->text;
  JsonBuilder message = build_json(&run->trap, &run->turn, JSON_OBJECT);
  add_json_string(&message, "role", bytes_of("assistant"));
  // The template writes the break before a call.
  if (is_truthy(made)) text.size = start_of_spaces(text, text.size);
  add_json_string(&message, "content", text);
  if (!is_truthy(made)) return message.json;
  JsonBuilder calls = build_json(&run->trap, &run->turn, JSON_ARRAY);
  for (const Json *each = made->first; each; each = each->next) {
    JsonBuilder call = build_json(&run->trap, &run->turn, JSON_OBJECT);
    JsonBuilder function = build_json(&run->trap, &run->turn, JSON_OBJECT);
    add_json_member(&function, bytes_of("name"), member(each, "name"));
    add_json_member(&function, bytes_of("arguments"), member(each, "arguments"));
    add_json_member(&call, bytes_of("id"), member(each, "id"));
    add_json_string(&call, "type", bytes_of("function"));
    add_json_member(&call, bytes_of("function"), function.json);
    add_json_item(&calls, call.json);
  }
  add_json_member(&message, bytes_of("tool_calls"), calls.json);
  return message.json;
}

// What was made of an interrupted reply is kept.
static void answer_turn(void *context) {
  Run *run = context;
  const Json *turn = read_turn(run, bytes_in(&run->input));
  JsonBuilder messages = recall(run, 0);
  add_json_item(&messages, turn);
  start_with(run, run->request, messages.json);
  skd_event end = await_end(run);
  const Json *result = show_result(run, &end);
  if (end.finish == SKD_CANCELLED) note("\nStopped.");
  if (!member(result, "token_ids")->count) return;
  messages = recall(run, end.dropped_count);
  add_json_item(&messages, turn);
  add_json_item(&messages, as_message(run, result));
  run->output.count = 0;
  write_compact_json(&run->trap, messages.json, &run->output);
  Array earlier = run->history;
  run->history = run->output;
  run->output = earlier;
}

// Does all the work that does not depend on the next turn, while the user types it.
static void warm(void *context) {
  Run *run = context;
  const Json *request =
      with_member(&run->trap, &run->turn, run->request, "warm", &(Json){.kind = JSON_TRUE});
  start_with(run, request, recall(run, 0).json);
  await_end(run);
}

static void try_greeting(void *context) {
  Run *run = context;
  start_with(
      run, run->request,
      read_json(&run->trap, &run->turn, "a turn", "[{\"role\":\"user\",\"content\":\"Hello\"}]"));
}

// Returns false if the user leaves.
static bool prompt(Run *run) {
  for (int interruptions = 0; interruptions < 2; interruptions++) {
    if (interruptions) note("\nCtrl-C again, or Ctrl-D, leaves.");
    was_interrupted = false;
    clearerr(stdin);
    fputs("> ", isatty(STDOUT_FILENO) ? stdout : stderr);
    fflush(stdout);
    attempt(&run->trap, warm, run);  // The next turn will meet any fault, and report it.
    if (!was_interrupted && read_line(run, stdin, LARGEST_JSON)) return true;
    if (!was_interrupted) break;
  }
  note("%s", "");
  return false;
}

static bool is_command(Bytes line) {
  for (size_t i = 1; i < line.size; i++)
    if ((line.data[i] < 'a' || line.data[i] > 'z') && line.data[i] != '?') return false;
  return line.size > 1 && line.data[0] == '/';
}

void run_chat(Run *run) {
  // A template or an option that cannot serve this chat should say so before the user has typed.
  if (attempt(&run->trap, try_greeting, run) && run->trap.status != SKD_TOO_LONG) {
    run->status = note_error(run->trap.message);
    return;
  }
  note_usage(run);
  for (; prompt(run); free_arena(&run->turn)) {
    Bytes line = without_spaces(bytes_in(&run->input));
    if (equals(line, "/exit") || equals(line, "/quit")) return;
    if (equals(line, "/reset"))
      run->history.count = 0;
    else if (is_command(line))
      note_usage(run);
    else if (line.size && attempt(&run->trap, answer_turn, run))
      // The conversation so far is worth keeping.
      note(run->trap.status == SKD_TOO_LONG ? "error: %s. Say less; /reset starts over."
                                            : "error: %s",
           run->trap.message);
  }
}

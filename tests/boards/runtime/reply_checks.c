// Reads replies as the board does. The first line is the settings of calls, and each other line is
// a request in JSON, whose `pieces` are strings or lists of bytes. It prints a line for each.
//
// With `allocations`, the reader's allocations fail after that many.
#include <stdio.h>
#include <stdlib.h>

#include "text/calls/calls.h"
#include "text/json_text.h"

static Trap trap;
static Arena settings_arena, arena;
static const Json *settings;
static ReplyReader reader;
static Array shown, bytes, output;
static char *line;
static int64_t allocations = -1;

void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);

static bool runs_out(void) { return allocations >= 0 && allocations-- == 0; }

void *__wrap_calloc(size_t count, size_t size) {
  return runs_out() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *memory, size_t size) {
  return runs_out() ? NULL : __real_realloc(memory, size);
}

static Bytes text_of(const Json *value) {
  if (!is_json(value, JSON_ARRAY)) return value ? value->text : (Bytes){0};
  bytes.count = 0;
  for (const Json *each = value->first; each; each = each->next)
    append(&trap, &bytes, &(uint8_t){(uint8_t)read_double(each->text)}, 1, 1);
  return bytes_in(&bytes);
}

static void add_words(JsonBuilder *object, const char *key, const char *words) {
  if (words) add_json_string(object, key, bytes_of(words));
}

static void answer(void *unused) {
  (void)unused;
  const Json *given =
      read_json_of_any_size(&trap, settings ? &arena : &settings_arena, "a line", bytes_of(line));
  if (!settings) return (void)(settings = given);
  if (member(given, "allocations")) read_int64(member(given, "allocations")->text, &allocations);
  ReplyRequest request = {
      .settings = member(given, "settings") ? member(given, "settings") : settings,
      .tools = member(given, "tools"),
      .schema = member(given, "schema"),
      .stop = member(given, "stop"),
      .tool_choice = text_of(member(given, "tool_choice")),
      .forbids_parallel_calls = member(given, "forbids_parallel_calls"),
      .prompt = text_of(member(given, "prompt")),
      .begin = text_of(member(given, "begin")),
  };
  open_reply_reader(&trap, &reader, &request);
  JsonBuilder result = build_json(&trap, &arena, JSON_OBJECT);
  JsonBuilder pieces = build_json(&trap, &arena, JSON_ARRAY);
  JsonBuilder kinds = build_json(&trap, &arena, JSON_ARRAY);
  for (const Json *each = member(given, "pieces")->first; each; each = each->next) {
    shown.count = 0;
    add_to_reply(&trap, &reader, text_of(each), &shown);
    add_json_item(&pieces, new_json_string(&trap, &arena, bytes_in(&shown)));
    add_json_item(&kinds, &(Json){.kind = reader.is_reasoning ? JSON_TRUE : JSON_FALSE});
    if (reader.has_stopped) break;
  }
  shown.count = 0;
  ParsedReply reply = finish_reply(&trap, &reader, member(given, "is_cut"), &shown);
  add_json_member(&result, bytes_of("shown"), pieces.json);
  add_json_member(&result, bytes_of("is_reasoning"), kinds.json);
  add_json_string(&result, "rest", bytes_in(&shown));
  add_json_string(&result, "text", reply.text);
  add_json_string(&result, "reasoning", reply.reasoning);
  add_json_string(&result, "answer", reply.answer);
  add_json_member(&result, bytes_of("calls"), reply.tool_calls);
  add_json_member(&result, bytes_of("malformed"), reply.malformed_tool_calls);
  if (reply.parsed) add_json_member(&result, bytes_of("parsed"), reply.parsed);
  add_words(&result, "schema_error", reply.schema_error);
  add_words(&result, "schema", reader.schema);
  add_words(&result, "reply_form", reader.reply_form);
  write_json(&trap, result.json, &output);
}

int main(void) {
  for (size_t size = 0; getline(&line, &size, stdin) > 0; output.count = 0) {
    skd_status status = attempt(&trap, answer, NULL);
    allocations = -1;
    if (status) {
      output.count = 0;
      write_text(&trap, keep_text(&trap, &arena, "{\"status\": %d, \"error\": ", status), &output);
      write_json_string(&trap, bytes_of(trap.message), &output);
      write_text(&trap, "}", &output);
    }
    printf("%.*s\n", TEXT(bytes_in(&output)));
    close_reply_reader(&reader);
    free_arena(&arena);
  }
  return 0;
}

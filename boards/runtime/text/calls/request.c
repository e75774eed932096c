// Opens a reader: checks what the caller asks for, and writes the rules that hold the reply to it,
// as deploy/language/options.py does.
#include <stdlib.h>

#include "text/calls/reading.h"
#include "text/json_text.h"

static Texts read_stops(Trap *trap, Arena *arena, const Json *given) {
  if (!given || given->kind == JSON_NULL) return (Texts){0};
  bool is_list = given->kind == JSON_ARRAY;
  size_t count = is_list ? given->count : 1;
  if (count > MOST_STOPS)
    fail(trap, SKD_TOO_LONG, "there are more stop strings than the limit of %d", MOST_STOPS);
  Bytes *stops = keep(trap, arena, count, sizeof *stops);
  const Json *each = is_list ? given->first : given;
  for (size_t i = 0; i < count; i++, each = each->next) {
    if (each->kind != JSON_STRING || !each->text.size)
      fail(trap, SKD_INVALID, "a stop must be a string that is not empty");
    if (count_characters_in(stops[i] = each->text) > LONGEST_STOP)
      fail(trap, SKD_TOO_LONG, "a stop string is longer than the limit of %d characters",
           LONGEST_STOP);
  }
  return (Texts){stops, count};
}

// Only the prompt's very end counts: a user may write such a tag too.
static Bytes awaited_after(const Forms *forms, Bytes prompt) {
  prompt.size = start_of_spaces(prompt, prompt.size);
  for (size_t i = 0; i < forms->reasoning_closers.count; i++)
    if (has_ending(prompt, forms->markers.items[i])) return forms->reasoning_closers.items[i];
  return bytes_of("");
}

// OpenAI's wrappers have no keyword of a schema, and so would allow any reply.
static const Json *unwrapped(const Json *schema) {
  static const char *const wrappers[] = {"json_schema", "schema"};
  for (size_t i = 0; i < COUNT(wrappers); i++)
    if (is_json(member(schema, wrappers[i]), JSON_OBJECT)) schema = member(schema, wrappers[i]);
  return schema;
}

static const Json *prepare_parameters(Trap *trap, ReplyReader *reader, const Json *tools) {
  Arena *arena = &reader->arena;
  JsonBuilder all = build_json(trap, arena, JSON_OBJECT);
  const Bytes *name = reader->reading->forms.names.items;
  for (const Json *tool = tools ? tools->first : NULL; tool; tool = tool->next, name++) {
    const Json *given = member(member(tool, "function"), "parameters");
    if (!is_truthy(given)) given = read_json(trap, arena, "a schema", "{\"properties\": {}}");
    const char *owner =
        keep_text(trap, arena, "the schema of the tool %.*s", TEXT(excerpt(*name, 100)));
    add_json_member(&all, *name, prepare_schema(&reader->reading->checker, given, owner, true));
  }
  return all.json;
}

static void add_flag(JsonBuilder *form, const char *key, bool is_set) {
  add_json_member(form, bytes_of(key), &(Json){.kind = is_set ? JSON_TRUE : JSON_FALSE});
}

static void add_calls(const Reading *reading, const ReplyRequest *request, JsonBuilder *form) {
  Trap *trap = form->trap;
  Bytes choice = request->tool_choice;
  bool is_required = choice.data && !equals(choice, "auto") && !equals(choice, "none");
  bool is_named = is_required && !equals(choice, "required");
  const Json *tools = reading->parameters, *format = member(request->settings, "format");
  if (is_required && !tools->count)
    fail(trap, SKD_INVALID, "the tool choice '%.*s' needs tools; give them with --tools",
         TEXT(excerpt(choice, 200)));
  if (is_named) {
    const Json *chosen = member_by_bytes(tools, choice);
    if (!chosen)
      fail(trap, SKD_INVALID,
           "the tool choice '%.*s' is not auto, none, required or the name of a tool",
           TEXT(excerpt(choice, 200)));
    JsonBuilder one = build_json(trap, form->arena, JSON_OBJECT);
    add_json_member(&one, chosen->key, chosen);
    tools = one.json;
  }
  if (!tools->count || !(choice.data || reading->schema)) return;
  if (!format) fail(trap, SKD_UNSUPPORTED, "this model's chat template takes no tools");
  // Nothing tells a call without an opener from an answer until it is written.
  if (!is_required && !reading->schema && !is_truthy(member(format, "opener"))) return;
  add_json_member(form, bytes_of("format"), format);
  add_json_member(form, bytes_of("tools"), tools);
  add_flag(form, "required", is_required);
  add_flag(form, "parallel",
           member(format, "between_calls") && !is_named && !request->forbids_parallel_calls);
}

static void add_reasoning(const Reading *reading, JsonBuilder *form) {
  const Forms *forms = &reading->forms;
  Texts closers = forms->reasoning_closers;
  size_t index = 0;
  while (index < closers.count && !same_bytes(closers.items[index], reading->awaited) &&
         !which_equals(forms->markers.items[index], forms->mentioned_openers))
    index++;
  if (index == closers.count) index = 0;
  add_json_string(form, "reasoning_opener", forms->markers.items[index]);
  add_json_string(form, "reasoning_closer",
                  reading->awaited.size ? reading->awaited : closers.items[index]);
  add_flag(form, "is_reasoning", reading->awaited.size);
}

// It borrows the reader's text, which is still empty.
static const char *keep_json(Trap *trap, ReplyReader *reader, const Json *value) {
  write_compact_json(trap, value, &reader->text);
  Bytes kept = keep_bytes(trap, &reader->arena, bytes_in(&reader->text));
  reader->text.count = 0;
  return (const char *)kept.data;
}

void open_reply_reader(Trap *trap, ReplyReader *reader, const ReplyRequest *request) {
  *reader = (ReplyReader){0};
  Reading *reading = reader->reading = keep(trap, &reader->arena, 1, sizeof *reading);
  const Json *tools = equals(request->tool_choice, "none") ? NULL : request->tools;
  read_forms(trap, &reader->arena, request->settings, tools, &reading->forms);
  reading->stops = read_stops(trap, &reader->arena, request->stop);
  reading->awaited = reading->first_awaited = awaited_after(&reading->forms, request->prompt);
  reading->may_be_unmarked = reading->forms.names.count;
  reading->id_seed = request->id_seed;
  reading->checker.grammar.trap = trap;
  reading->parameters = prepare_parameters(trap, reader, tools);
  if (request->schema && request->schema->kind != JSON_NULL) {
    reading->schema =
        prepare_schema(&reading->checker, unwrapped(request->schema), "the schema", false);
    reader->schema = keep_json(trap, reader, reading->schema);
  }
  JsonBuilder form = build_json(trap, &reader->arena, JSON_OBJECT);
  add_calls(reading, request, &form);
  const Json *opener = member(member(form.json, "format"), "opener");
  reading->holds_value = reading->schema && (!opener || opener->text.size);
  if (form.last || reading->schema) {
    add_reasoning(reading, &form);
    reader->reply_form = keep_json(trap, reader, form.json);
  }
  append_to_reply(trap, reader, request->begin);
  reading->passed = reader->text.count;
}

void close_reply_reader(ReplyReader *reader) {
  if (reader->reading) free_checker(&reader->reading->checker);
  free_arena(&reader->arena);
  free(reader->text.items);
  *reader = (ReplyReader){0};
}

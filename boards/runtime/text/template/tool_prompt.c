// Writes tools, their calls and their results as plain turns, for a template that ignores tools.
#include "text/template/turns.h"

typedef struct {
  Trap *trap;
  const Json *words;
  Array *text;
} Writer;

static void write_words(const Writer *writer, const char *key) {
  write_bytes(writer->trap, template_setting(writer->trap, writer->words, key, JSON_STRING)->text,
              writer->text);
}

const Json *new_turn(Trap *trap, Arena *arena, Bytes role, Bytes content) {
  JsonBuilder turn = build_json(trap, arena, JSON_OBJECT);
  add_json_string(&turn, "role", role);
  add_json_string(&turn, "content", content);
  return turn.json;
}

bool has_role(const Json *message, const char *role) {
  const Json *given = member(message, "role");
  return is_json(given, JSON_STRING) && equals(given->text, role);
}

static bool is_in_word(Bytes text, size_t at) {
  uint8_t byte = at < text.size ? text.data[at] : ' ', letter = byte | 0x20;
  return (letter >= 'a' && letter <= 'z') || (byte >= '0' && byte <= '9') || byte == '_';
}

static bool has_word(Bytes text, Bytes word) {
  for (size_t at = 0; at <= text.size; at++) {
    const uint8_t *found = memmem(text.data + at, text.size - at, word.data, word.size);
    if (!found) break;
    at = (size_t)(found - text.data);
    if (!is_in_word(text, at - 1) && !is_in_word(text, at + word.size)) return true;
  }
  return false;
}

bool names_all_tools(const Json *messages, const Json *tools) {
  if (!has_role(messages->first, "system")) return false;
  Bytes system = member(messages->first, "content")->text;
  for (const Json *tool = tools->first; tool; tool = tool->next) {
    Bytes name = member(member(tool, "function"), "name")->text;
    if (!has_word(system, name)) return false;
  }
  return true;
}

static void write_tools(const Writer *writer, const Json *tools) {
  write_words(writer, "before_tools");
  for (const Json *tool = tools->first; tool; tool = tool->next) {
    write_json(writer->trap, member(tool, "function"), writer->text);
    if (tool->next) write_text(writer->trap, "\n", writer->text);
  }
  write_words(writer, "after_tools");
}

static void write_result(const Writer *writer, const Json *content) {
  write_words(writer, "before_result");
  if (is_json(content, JSON_STRING))
    write_bytes(writer->trap, content->text, writer->text);
  else if (is_truthy(content))
    write_json(writer->trap, content, writer->text);
  write_words(writer, "after_result");
}

static void write_call(const Writer *writer, const Json *function) {
  const Json *name = member(function, "name"), *arguments = member(function, "arguments");
  if (!is_json(name, JSON_STRING)) fail(writer->trap, SKD_INVALID, "a tool call has no name");
  if (writer->text->count) write_text(writer->trap, "\n", writer->text);
  write_words(writer, "before_name");
  write_bytes(writer->trap, name->text, writer->text);
  write_words(writer, "before_arguments");
  write_json(writer->trap, arguments ? arguments : &(Json){.kind = JSON_OBJECT}, writer->text);
  write_words(writer, "after_arguments");
}

static void write_turn(const Writer *writer, const Json *message) {
  const Json *calls = member(message, "tool_calls");
  write_bytes(writer->trap, member(message, "content")->text, writer->text);
  for (const Json *call = calls ? calls->first : NULL; call; call = call->next)
    write_call(writer, member(call, "function"));
}

const Json *with_tool_prompt(Trap *trap, Arena *arena, const Json *words, const Json *messages,
                             const Json *tools, Array *scratch) {
  const Writer writer = {trap, words, scratch};
  JsonBuilder turns = build_json(trap, arena, JSON_ARRAY);
  const Json *message = messages->first;
  scratch->count = 0;
  if (has_role(message, "system")) {
    write_turn(&writer, message);
    write_text(trap, "\n\n", scratch);
    message = message->next;
  }
  write_tools(&writer, tools);
  add_json_item(&turns, new_turn(trap, arena, bytes_of("system"), bytes_in(scratch)));
  for (; message; message = message->next) {
    bool is_result = has_role(message, "tool");
    scratch->count = 0;
    if (is_result)
      write_result(&writer, member(message, "content"));
    else
      write_turn(&writer, message);
    Bytes role = is_result ? bytes_of("user") : member(message, "role")->text;
    add_json_item(&turns, new_turn(trap, arena, role, bytes_in(scratch)));
  }
  return turns.json;
}

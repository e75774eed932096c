// Reads messages and tools as the host's read_messages and check_tools do.
#include "text/template/machine.h"
#include "text/template/turns.h"

enum { MOST_TOOLS = 1024 };

#define MESSAGES "a string, or messages like {\"role\": \"user\", \"content\": \"Hello\"}"
#define TOOL                                                                                      \
  "{\"type\": \"function\", \"function\": {\"name\": ..., \"description\": ..., \"parameters\": " \
  "...}}"

typedef struct {
  const Json *id, *name;
} NamedCall;

typedef struct {
  Trap *trap;
  Arena *arena;
  size_t number;     // of the message, from 1
  NamedCall *calls;  // a hash table, by id
  size_t capacity;
} Reading;

static _Noreturn void refuse(const Reading *reading, const char *fault) {
  fail(reading->trap, SKD_INVALID, "message %zu is not valid (%s); give " MESSAGES, reading->number,
       fault);
}

static NamedCall *call_with_id(const Reading *reading, const Json *id) {
  if (id->kind != JSON_STRING && (id->kind != JSON_NUMBER || !is_integer_text(id->text)))
    refuse(reading, "a call's id is not a string");
  for (size_t at = (size_t)add_to_hash(NO_HASH, id->text.data, id->text.size);; at++) {
    NamedCall *call = &reading->calls[at % reading->capacity];
    if (!call->id || (call->id->kind == id->kind && same_bytes(call->id->text, id->text)))
      return call;
  }
}

static bool all_have(const Json *parts, const char *key) {
  for (const Json *part = parts->first; part; part = part->next)
    if (!member(part, key)) return false;
  return true;
}

static const Json *join_parts(const Reading *reading, const Json *parts) {
  size_t size = 0;
  for (const Json *part = parts->first; part; part = part->next) {
    const Json *text = member(part, "text");
    if (!text)
      refuse(reading, keep_text(reading->trap, reading->arena,
                                "its content has a part of type %.*s, and only text is taken",
                                TEXT(excerpt_of(member(part, "type")->text))));
    if (text->kind != JSON_STRING) refuse(reading, "a part's text is not a string");
    size += text->text.size;
  }
  Json *joined = new_json(reading->trap, reading->arena, JSON_STRING);
  uint8_t *copy = keep(reading->trap, reading->arena, size + 1, 1);
  joined->text = (Bytes){copy, size};
  for (const Json *part = parts->first; part; part = part->next) {
    Bytes text = member(part, "text")->text;
    copy = (uint8_t *)memcpy(copy, text.data, text.size) + text.size;
  }
  return joined;
}

static const Json *read_content(const Reading *reading, const Json *message) {
  const Json *content = member(message, "content");
  bool is_result = has_role(message, "tool");  // A result may be an object.
  if (is_json(content, JSON_ARRAY) && all_have(content, "type") &&
      (!is_result || all_have(content, "text")))
    return join_parts(reading, content);
  if ((!content || content->kind == JSON_NULL) && is_truthy(member(message, "tool_calls")))
    return new_json_string(reading->trap, reading->arena, bytes_of(""));
  if (!is_json(content, JSON_STRING) && !is_result) refuse(reading, "its content is not text");
  return content;
}

static const Json *as_function(Trap *trap, Arena *arena, const Json *bare) {
  JsonBuilder wrapped = build_json(trap, arena, JSON_OBJECT);
  add_json_string(&wrapped, "type", bytes_of("function"));
  add_json_member(&wrapped, bytes_of("function"), bare);
  return wrapped.json;
}

static const Json *read_call(const Reading *reading, const Json *call) {
  Trap *trap = reading->trap;
  Arena *arena = reading->arena;
  const Json *function = member(call, "function"), *arguments = member(function, "arguments");
  if (!is_json(function ? function : call, JSON_OBJECT)) refuse(reading, "a call is not an object");
  if (!function) return as_function(trap, arena, call);
  if (!is_json(arguments, JSON_STRING)) return call;
  const char *name = keep_text(trap, arena, "`arguments` in message %zu", reading->number);
  arguments =
      read_json_bytes(trap, arena, name, arguments->text.size ? arguments->text : bytes_of("{}"));
  return with_member(trap, arena, call, "function",
                     with_member(trap, arena, function, "arguments", arguments));
}

static const Json *id_of(const Json *object, const char *key) {
  const Json *id = member(object, key);
  return is_json(id, JSON_NULL) ? NULL : id;
}

static const Json *read_calls(const Reading *reading, const Json *given) {
  if (given->kind != JSON_ARRAY) refuse(reading, "its tool_calls are not a list");
  JsonBuilder calls = build_json(reading->trap, reading->arena, JSON_ARRAY);
  for (const Json *each = given->first; each; each = each->next) {
    add_json_item(&calls, read_call(reading, each));
    const Json *id = id_of(calls.last, "id"),
               *name = member(member(calls.last, "function"), "name");
    if (id && !name) refuse(reading, "a call has no name");
    if (id) *call_with_id(reading, id) = (NamedCall){id, name};
  }
  return calls.json;
}

static const Json *read_message(const Reading *reading, const Json *message) {
  Trap *trap = reading->trap;
  Arena *arena = reading->arena;
  if (!is_json(member(message, "role"), JSON_STRING)) refuse(reading, "it has no role");
  const Json *content = read_content(reading, message), *calls = member(message, "tool_calls");
  const Json *id = id_of(message, "tool_call_id"),
             *name = id ? call_with_id(reading, id)->name : NULL;
  if (content != member(message, "content"))
    message = with_member(trap, arena, message, "content", content);
  if (is_truthy(calls))
    message = with_member(trap, arena, message, "tool_calls", read_calls(reading, calls));
  return name && !member(message, "name") ? with_member(trap, arena, message, "name", name)
                                          : message;
}

const Json *read_messages(Trap *trap, Arena *arena, const Json *given) {
  JsonBuilder messages = build_json(trap, arena, JSON_ARRAY);
  if (is_json(given, JSON_STRING)) {
    add_json_item(&messages, new_turn(trap, arena, bytes_of("user"), given->text));
    return messages.json;
  }
  if (is_json(given, JSON_OBJECT)) {
    add_json_item(&messages, given);
    return read_messages(trap, arena, messages.json);
  }
  if (!is_json(given, JSON_ARRAY) || !given->count)
    fail(trap, SKD_INVALID, "the prompt must be " MESSAGES);
  Reading reading = {trap, arena, .capacity = 1};
  for (const Json *each = given->first; each; each = each->next) {
    const Json *calls = member(each, "tool_calls");
    if (calls) reading.capacity += 2 * calls->count;
  }
  reading.calls = keep(trap, arena, reading.capacity, sizeof *reading.calls);
  for (const Json *each = given->first; each; each = each->next) {
    reading.number++;
    add_json_item(&messages, read_message(&reading, each));
  }
  return messages.json;
}

// MCP servers and Anthropic's API have their own names for `parameters`.
static const Json *wrap_tool(Trap *trap, Arena *arena, const Json *tool) {
  JsonBuilder bare = build_json(trap, arena, JSON_OBJECT);
  for (const Json *each = tool->first; each; each = each->next) {
    bool is_schema = equals(each->key, "inputSchema") || equals(each->key, "input_schema");
    if (!equals(each->key, "type"))
      add_json_member(&bare, is_schema ? bytes_of("parameters") : each->key, each);
  }
  merge_repeated_keys(trap, arena, bare.json);
  return as_function(trap, arena, bare.json);
}

static const Json *read_tool(Trap *trap, Arena *arena, const Json *tool, size_t number) {
  if (tool->kind != JSON_OBJECT)
    fail(trap, SKD_INVALID, "tool %zu is not an object; write it as " TOOL, number);
  if (!member(tool, "function")) tool = wrap_tool(trap, arena, tool);
  const Json *function = member(tool, "function"), *name = member(function, "name");
  if (!is_json(name, JSON_STRING) || !without_outer_space(name->text).size)
    fail(trap, SKD_INVALID, "tool %zu has no name; write it as " TOOL, number);
  const Json *parameters = member(function, "parameters"),
             *properties = member(parameters, "properties");
  if ((is_truthy(parameters) && parameters->kind != JSON_OBJECT) ||
      (properties && properties->kind != JSON_OBJECT))
    fail(trap, SKD_INVALID,
         "tool %zu (%.*s): `parameters` must be a JSON schema like "
         "{\"type\": \"object\", \"properties\": {\"room\": {\"type\": \"string\"}}}",
         number, TEXT(excerpt_of(name->text)));
  return tool;
}

const Json *read_tools(Trap *trap, Arena *arena, const Json *given) {
  JsonBuilder tools = build_json(trap, arena, JSON_ARRAY);
  if (!given || given->kind == JSON_NULL) return tools.json;
  if (given->kind != JSON_ARRAY)
    fail(trap, SKD_INVALID, "the tools must be a list of objects like " TOOL);
  if (given->count > MOST_TOOLS)
    fail(trap, SKD_TOO_LONG, "there are more tools than the limit of %d", MOST_TOOLS);
  Bytes *names = keep(trap, arena, given->count, sizeof *names);
  for (const Json *each = given->first; each; each = each->next) {
    size_t place = tools.json->count;
    add_json_item(&tools, read_tool(trap, arena, each, place + 1));
    names[place] = member(member(tools.last, "function"), "name")->text;
    for (size_t i = 0; i < place; i++)
      if (same_bytes(names[i], names[place]))
        fail(trap, SKD_INVALID, "two tools are called '%.*s'; rename one",
             TEXT(excerpt_of(names[i])));
  }
  return tools.json;
}

#include "text/calls/bodies.h"

#include "text/json_text.h"

// It is empty if there is none.
static Bytes read_name(CallReader *reader) {
  const char *quote = takes(reader, "\"") ? "\"" : takes(reader, "'") ? "'" : "";
  Bytes name = read_bare_word(reader, "\"'<>(){}[],;=\n");
  return takes(reader, quote) ? name : bytes_of("");
}

static const Json *as_arguments(const CallReader *reader, const Json *arguments) {
  if (!arguments) return new_json(reader->trap, reader->arena, JSON_OBJECT);
  if (arguments->kind == JSON_STRING) {  // Models trained on OpenAI's logs encode them twice.
    CallReader inner = {reader->trap, reader->arena, reader->forms, arguments->text, 0};
    arguments = has_read_all(&inner) ? as_arguments(reader, NULL) : read_loose_value(&inner, 0);
    if (!has_read_all(&inner)) fail(reader->trap, SKD_INVALID, "text follows the arguments");
  }
  if (arguments->kind != JSON_OBJECT)
    fail(reader->trap, SKD_INVALID, "the arguments are not an object");
  return arguments;
}

// `kinds` has a bit for each JsonKind that will do.
static const Json *first_member(const Json *object, Texts keys, unsigned kinds) {
  for (size_t i = 0; i < keys.count; i++) {
    const Json *found = member_by_bytes(object, keys.items[i]);
    if (found && kinds >> found->kind & 1) return found;
  }
  return NULL;
}

static void add_calls_in(const CallReader *reader, const Json *value, JsonBuilder *calls) {
  const Forms *forms = reader->forms;
  if (value->kind == JSON_ARRAY) {
    for (const Json *each = value->first; each; each = each->next)
      add_calls_in(reader, each, calls);
    return;
  }
  const Json *name = first_member(value, forms->name_keys, 1 << JSON_STRING);
  if (!name) {
    const Json *held = first_member(value, forms->holding_keys, 1 << JSON_ARRAY | 1 << JSON_OBJECT);
    if (!held) fail(reader->trap, SKD_INVALID, "expected an object with a name");
    add_calls_in(reader, held, calls);
    return;
  }
  const Json *arguments = first_member(value, forms->argument_keys, ~(1u << JSON_NULL));
  for (const Json *each = value->first; each && !arguments; each = each->next)
    if (each != name && !which_equals(each->key, forms->ignored_keys) &&
        !which_equals(each->key, forms->argument_keys))
      fail(reader->trap, SKD_INVALID, "expected `arguments`");
  add_json_member(calls, name->text, as_arguments(reader, arguments));
}

static const Bytes *take_tag(CallReader *reader) {
  Texts tags = reader->forms->tags;
  for (size_t i = 0; i < tags.count; i += TAG_TEXTS)
    if (takes_text(reader, tags.items[i + KEY_OPEN])) return &tags.items[i];
  return NULL;
}

static const Json *read_arguments(CallReader *reader, bool may_lack) {
  if (sees(reader, "{")) return read_loose_value(reader, 0);
  if (takes(reader, "(")) return read_loose_members(reader, "=", ")", 0);
  JsonBuilder arguments = build_json(reader->trap, reader->arena, JSON_OBJECT);
  for (const Bytes *tag; (tag = take_tag(reader));) {
    Bytes key = read_name(reader);
    if (!key.size) fail_for_lack(reader, "a key");
    expect_text(reader, tag[KEY_CLOSE]);
    if (tag[VALUE_OPEN].size) expect_text(reader, tag[VALUE_OPEN]);
    Bytes text = read_up_to(reader, tag[VALUE_CLOSE]);
    text = text_from(text, is_byte_among(text, 0, "\n"));
    text.size -= is_byte_among(text, text.size - 1, "\n");
    add_json_member(&arguments, key, &(Json){JSON_STRING, .text = text});
  }
  if (!arguments.last && !may_lack) fail_for_lack(reader, "arguments");
  merge_repeated_keys(reader->trap, reader->arena, arguments.json);
  return arguments.json;
}

static bool add_wrapped_call(CallReader *reader, Bytes wrapper, JsonBuilder *calls) {
  if (!takes_text(reader, wrapper) || !takes(reader, "(")) return false;
  Bytes name = read_name(reader);
  if (!name.size || !takes(reader, "(")) return false;
  add_json_member(calls, name, read_loose_members(reader, "=", ")", 0));
  expect_text(reader, bytes_of(")"));
  return true;
}

static bool add_framed_call(CallReader *reader, const Bytes *frame, bool is_closed,
                            JsonBuilder *calls) {
  if (!takes_text(reader, frame[BEFORE_NAME])) return false;
  Bytes name = read_name(reader);
  if (!name.size || !takes_text(reader, frame[AFTER_NAME])) return false;
  bool may_lack = frame[AFTER_ARGUMENTS].size || (is_closed && has_read_all(reader));
  add_json_member(calls, name, read_arguments(reader, may_lack));
  expect_text(reader, frame[AFTER_ARGUMENTS]);
  return true;
}

static void add_named_call(CallReader *reader, bool is_closed, JsonBuilder *calls) {
  const Forms *forms = reader->forms;
  size_t start = reader->at;
  for (size_t i = 0; i < forms->wrappers.count; i++, reader->at = start)
    if (add_wrapped_call(reader, forms->wrappers.items[i], calls)) return;
  for (size_t i = 0; i < forms->frames.count; i += FRAME_TEXTS, reader->at = start)
    if (add_framed_call(reader, &forms->frames.items[i], is_closed, calls)) return;
  fail_for_lack(reader, "a call");
}

const Json *read_call_body(CallReader *reader, bool is_closed) {
  JsonBuilder calls = build_json(reader->trap, reader->arena, JSON_OBJECT);
  size_t lists = 0;
  while ((reader->at = place_past(reader->text, reader->at, SPACES ",;")) < reader->text.size) {
    if (takes(reader, "["))
      lists++;
    else if (lists && takes(reader, "]"))
      lists--;
    else if (sees(reader, "{"))
      add_calls_in(reader, read_loose_value(reader, 0), &calls);
    else
      add_named_call(reader, is_closed, &calls);
  }
  if (lists) fail_for_lack(reader, "`]`");
  return calls.json;
}

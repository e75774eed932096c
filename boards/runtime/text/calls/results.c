// From a whole reply to its text, its checked calls and its schema's value.
#include "text/calls/bodies.h"
#include "text/calls/pieces.h"
#include "text/calls/reading.h"
#include "text/json_text.h"

typedef struct {
  Trap *trap;
  Arena *arena;
  Reading *reading;
  const ReplyPiece *piece;
  bool is_alone;  // whether the reply says one thing outside its reasoning
  Bytes text;     // what `read_strictly` reads
  const Json *result;
  const char *reason;  // why there is none
} Task;

// Returns false, with a reason, if the model's text is at fault.
static bool succeeds(void (*work)(void *), Task *task) {
  Trap inner = {0}, *outer = task->trap;
  task->trap = task->reading->checker.grammar.trap = &inner;
  skd_status status = attempt(&inner, work, task);
  task->trap = task->reading->checker.grammar.trap = outer;
  if (status == SKD_OK) return true;
  if (status != SKD_INVALID && status != SKD_TOO_LONG) fail(outer, status, "%s", inner.message);
  task->reason = keep_text(outer, task->arena, "%s", inner.message);
  return false;
}

static void read_strictly(void *context) {
  Task *task = context;
  task->result = read_json_bytes(task->trap, task->arena, "the answer", task->text);
}

// Models write numbers and booleans as strings, and some formats have nothing else.
static const Json *typed(Task *task, const Json *schema, const Json *value) {
  const Forms *forms = &task->reading->forms;
  Checker *checker = &task->reading->checker;
  if (value->kind != JSON_STRING) return value;
  const Json *own = look_up(checker, look_up(checker, schema, bytes_of("properties")), value->key);
  if (satisfies(checker, schema, own, value)) return value;
  Task word = *task;
  word.text = without_spaces(value->text);
  if (which_equals(word.text, forms->null_words)) word.text = bytes_of("null");
  if (which_equals(word.text, forms->false_words)) word.text = bytes_of("false");
  if (which_equals(word.text, forms->true_words)) word.text = bytes_of("true");
  return succeeds(read_strictly, &word) ? word.result : value;
}

static const Json *find_tool(const Task *task, Bytes name) {
  Texts namespaces = task->reading->forms.namespaces;
  const Json *tool = member_by_bytes(task->reading->parameters, name);
  const Bytes *namespace = which_is_at(name, 0, namespaces);
  if (!tool && namespace)
    tool = member_by_bytes(task->reading->parameters, text_from(name, namespace->size));
  if (!tool)
    fail(task->trap, SKD_INVALID, "there is no tool called '%.*s'", TEXT(excerpt(name, 200)));
  return tool;
}

static const Json *checked_call(Task *task, const Json *written) {
  const Json *tool = find_tool(task, written->key);
  JsonBuilder call = build_json(task->trap, task->arena, JSON_OBJECT);
  JsonBuilder arguments = build_json(task->trap, task->arena, JSON_OBJECT);
  for (const Json *each = written->first; each; each = each->next)
    add_json_member(&arguments, each->key, typed(task, tool, each));
  check_against(&task->reading->checker, tool, arguments.json);
  uint64_t seed = task->reading->id_seed++, id = add_to_hash(NO_HASH, &seed, sizeof seed) >> 28;
  add_json_string(&call, "name", tool->key);
  add_json_member(&call, bytes_of("arguments"), arguments.json);
  // Mistral's templates take ids of no other length.
  add_json_string(&call, "id", bytes_of(keep_text(task->trap, task->arena, "%09" PRIx64, id)));
  return call.json;
}

static Bytes marked_body(const Task *task, bool *is_closed) {
  const Forms *forms = &task->reading->forms;
  Bytes call = task->piece->text;
  const Bytes *opener = which_is_at(call, 0, forms->markers);
  Bytes closer = closer_of_marker(forms, opener), body = text_from(call, opener->size);
  if (!has_ending(body, closer))
    fail(task->trap, SKD_INVALID, "the call does not end with %.*s", TEXT(excerpt(closer, 64)));
  *is_closed = closer.size;
  for (size_t i = 0; i < forms->frames.count; i += FRAME_TEXTS)
    if (same_bytes(forms->frames.items[i + BEFORE_NAME], *opener)) return call;
  return text_within(body, 0, body.size - closer.size);
}

static Bytes without_fence(const Forms *forms, Bytes body) {
  const Bytes *fence = which_is_at(body, 0, forms->fences), closer = bytes_of("```");
  if (!fence || !has_ending(text_from(body, fence->size), closer)) return body;
  return text_within(body, fence->size, body.size - closer.size);
}

static void read_calls(void *context) {
  Task *task = context;
  const Forms *forms = &task->reading->forms;
  bool is_marked = task->piece->kind == PIECE_CALL, is_closed = false;
  Bytes body = without_spaces(is_marked ? marked_body(task, &is_closed) : task->piece->text);
  if (!is_marked && !(task->is_alone && which_is_at(body, 0, forms->heads)))
    fail(task->trap, SKD_INVALID, "the text names a tool as a call would, but is not a call alone");
  CallReader reader = {task->trap, task->arena, forms, without_fence(forms, body), 0};
  JsonBuilder calls = build_json(task->trap, task->arena, JSON_ARRAY);
  for (const Json *each = read_call_body(&reader, is_closed)->first; each; each = each->next)
    add_json_item(&calls, checked_call(task, each));
  if (!calls.last) fail(task->trap, SKD_INVALID, "the call is empty");
  task->result = calls.json;
}

// Returns whether the piece is valid calls, and so no part of the text.
static bool takes_calls(Task *task, JsonBuilder *calls, JsonBuilder *malformed) {
  const ReplyPiece *piece = task->piece;
  if (piece->kind == PIECE_REASONING ||
      (piece->kind == PIECE_TEXT && !is_call_attempt(&task->reading->forms, piece->text)))
    return false;
  if (succeeds(read_calls, task)) {
    for (const Json *each = task->result->first; each; each = each->next)
      add_json_item(calls, each);
    return true;
  }
  JsonBuilder fault = build_json(task->trap, task->arena, JSON_OBJECT);
  add_json_string(&fault, "text", piece->text);
  add_json_string(&fault, "reason", bytes_of(task->reason));
  add_json_item(malformed, fault.json);
  return false;
}

static bool says_one_thing(const ReplyPiece *pieces) {
  size_t count = 0;
  for (const ReplyPiece *each = pieces; each; each = each->next)
    count += each->kind != PIECE_REASONING && without_spaces(each->text).size;
  return count == 1;
}

// Room for a part of the reply.
typedef struct {
  uint8_t *data;
  size_t size;
} Copy;

static void copy_to(Copy *copy, Bytes text) {
  memcpy(copy->data + copy->size, text.data, text.size);
  copy->size += text.size;
}

static Bytes without_tags(const Forms *forms, Copy reasoning) {
  Texts tags = {forms->markers.items, 2 * forms->reasoning_closers.count};
  Bytes text = {reasoning.data, reasoning.size};
  size_t size = 0;
  for (size_t at = 0; at < text.size;) {
    const Bytes *tag = which_is_at(text, at, tags);
    if (tag)
      at += tag->size;
    else
      reasoning.data[size++] = text.data[at++];
  }
  return without_spaces(text_within(text, 0, size));
}

ParsedReply parse_reply(Trap *trap, ReplyReader *reader) {
  Reading *reading = reader->reading;
  Arena *arena = &reader->arena;
  Bytes reply = bytes_in(&reader->text);
  Bytes awaited = reading->first_awaited;
  size_t end = awaited.size ? smaller(place_of(reply, 0, awaited) + awaited.size, reply.size) : 0;
  bool is_value = reading->holds_value && !which_is_at(reply, place_past(reply, end, SPACES),
                                                       openers_of_calls(&reading->forms));
  ReplyPiece value = {PIECE_TEXT, text_from(reply, end), NULL};
  ReplyPiece thought = {PIECE_REASONING, text_within(reply, 0, end), &value};
  const ReplyPiece *pieces =
      is_value ? &thought : split_reply(trap, arena, &reading->forms, reply, awaited);
  Task task = {trap, arena, reading, pieces, .is_alone = says_one_thing(pieces)};
  JsonBuilder calls = build_json(trap, arena, JSON_ARRAY);
  JsonBuilder malformed = build_json(trap, arena, JSON_ARRAY);
  uint8_t *room = keep(trap, arena, 3, reply.size + 1);
  Copy text = {room, 0}, reasoning = {room + reply.size + 1, 0};
  Copy answer = {reasoning.data + reply.size + 1, 0};
  for (; task.piece; task.piece = task.piece->next) {
    if (!is_value && takes_calls(&task, &calls, &malformed)) continue;
    // The line breaks between calls are markup too.
    if (calls.last && !without_spaces(task.piece->text).size) continue;
    copy_to(&text, task.piece->text);
    copy_to(task.piece->kind == PIECE_REASONING ? &reasoning : &answer, task.piece->text);
  }
  Bytes said = {answer.data, answer.size};
  return (ParsedReply){
      .text = {text.data, text.size},
      .reasoning = without_tags(&reading->forms, reasoning),
      .answer = text_from(said, reasoning.size ? place_past(said, 0, SPACES) : 0),
      .tool_calls = calls.json,
      .malformed_tool_calls = malformed.json,
  };
}

static void read_and_check(void *context) {
  Task *task = context;
  read_strictly(task);
  check_against(&task->reading->checker, task->reading->schema, task->result);
}

void read_answer(Trap *trap, ReplyReader *reader, ParsedReply *reply) {
  Task task = {trap, &reader->arena, reader->reading, .text = reply->answer};
  if (succeeds(read_and_check, &task))
    reply->parsed = task.result;
  else
    reply->schema_error = task.reason;
}

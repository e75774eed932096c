// Checks the tokenizer and the template against answers.table, which has a line of JSON for each
// answer of the host's. deploy/bundles/text_answers.py writes it.
#include <stdlib.h>

#include "engine/tables.h"
#include "text/json_text.h"

enum { MOST_QUOTED = 60 };

typedef struct {
  Trap *trap;
  const Tables *tables;
  TableName name;
  size_t count;
  const Json *answer;
  Arena arena;
  Array ids, text;
  Detokenizer detokenizer;
} Checking;

static const Json *field(const Checking *checking, const char *key, JsonKind kind) {
  const Json *value = member(checking->answer, key);
  if (!is_json(value, kind)) {
    table_in(checking->trap, checking->tables, ANSWERS_TABLE);
    damaged(checking->trap, "an answer is incomplete");
  }
  return value;
}

// Quotes the host's text from about `at`, in whole characters.
static _Noreturn void differs(Checking *checking, const char *what, Bytes expected, size_t at) {
  size_t start = at - smaller(at, MOST_QUOTED / 2);
  size_t end = smaller(start + MOST_QUOTED, expected.size);
  while (start < end && expected.data[start] >> 6 == 2) start++;
  while (start < end && end < expected.size && expected.data[end] >> 6 == 2) end--;
  checking->text.count = 0;
  write_json_string(checking->trap, (Bytes){expected.data + start, end - start}, &checking->text);
  fail(checking->trap, SKD_DEVICE_FAILED, "the board's %s differ from the host's, near %.*s", what,
       TEXT(bytes_in(&checking->text)));
}

static void compare_text(Checking *checking, const char *what, const char *key) {
  Bytes expected = field(checking, key, JSON_STRING)->text, made = bytes_in(&checking->text);
  size_t at = 0;
  while (at < smaller(expected.size, made.size) && expected.data[at] == made.data[at]) at++;
  if (at < expected.size || at < made.size) differs(checking, what, expected, at);
  checking->text.count = 0;
}

static void check_tokenizer(Checking *checking) {
  Trap *trap = checking->trap;
  const Tokenizer *tokenizer = &checking->tables->tokenizer;
  Bytes text = field(checking, "text", JSON_STRING)->text;
  const Json *expected = field(checking, "ids", JSON_ARRAY);
  checking->ids.count = 0;
  encode_text(trap, tokenizer, text, is_truthy(member(checking->answer, "special")),
              &checking->ids);
  if (checking->ids.count != expected->count) differs(checking, "ids", text, 0);
  const int32_t *ids = checking->ids.items;
  size_t count = 0;
  for (const Json *each = expected->first; each; each = each->next) {
    uint32_t id;
    if (!parse_uint32(each->text, &id) || id != (uint32_t)ids[count++])
      differs(checking, "ids", text, 0);
  }
  decode_ids(trap, tokenizer, ids, count, &checking->text);
  compare_text(checking, "decoded texts", "decoded");

  checking->detokenizer.tokenizer = tokenizer;
  for (size_t i = 0; i < count; i++)
    add_token(trap, &checking->detokenizer, ids[i], &checking->text);
  finish_text(trap, &checking->detokenizer, &checking->text);
  free_detokenizer(&checking->detokenizer);
  compare_text(checking, "streamed texts", "streamed");
}

static void render(void *context) {
  Checking *checking = context;
  Trap *trap = checking->trap;
  const Json *answer = checking->answer;
  const Json *messages = read_messages(trap, &checking->arena, member(answer, "messages"));
  const Json *tools = read_tools(trap, &checking->arena, member(answer, "tools"));
  Template template = checking->tables->template;
  parse_uint32(field(checking, "time", JSON_NUMBER)->text, (uint32_t *)&template.fixed_time);
  render_conversation(trap, &template, messages, tools, member(answer, "arguments"),
                      &checking->text);
}

static void check_template(Checking *checking) {
  Trap *trap = checking->trap;
  skd_status status = attempt(trap, render, checking);
  bool host_fails = is_json(member(checking->answer, "prompt"), JSON_NULL);
  if (status == SKD_OK && host_fails)
    fail(trap, SKD_DEVICE_FAILED, "the board renders a conversation that the host refuses");
  if (status == SKD_OK) compare_text(checking, "prompts", "prompt");
  checking->text.count = 0;
  // To refuse an odd conversation is not to be wrong. The first is the plainest.
  bool may_refuse = host_fails || (status == SKD_UNSUPPORTED && checking->count);
  if (status == SKD_NO_MEMORY || status == SKD_DAMAGED || (status && !may_refuse))
    fail(trap, status, "%s", keep_text(trap, &checking->arena, "%s", trap->message));
}

static void check_each(void *context) {
  Checking *checking = context;
  Trap *trap = checking->trap;
  const TableFile *answers = table_in(trap, checking->tables, ANSWERS_TABLE);
  for (Bytes rest = answers->file; rest.size; free_arena(&checking->arena)) {
    Bytes line = take_until(&rest, '\n');
    checking->answer = read_json_bytes(trap, &checking->arena, answers->path, line);
    if (!member(checking->answer, checking->name == TOKENIZER_TABLE ? "ids" : "messages")) continue;
    table_in(trap, checking->tables, checking->name);
    (checking->name == TOKENIZER_TABLE ? check_tokenizer : check_template)(checking);
    checking->count++;
  }
}

size_t check_table_answers(Trap *trap, const Tables *tables, TableName name) {
  if (!tables || !tables->all[ANSWERS_TABLE].path) return 0;
  Checking checking = {trap, tables, .name = name};
  skd_status status = attempt(trap, check_each, &checking);
  free_arena(&checking.arena);
  free(checking.ids.items);
  free(checking.text.items);
  free_detokenizer(&checking.detokenizer);
  if (status) longjmp(*trap->handler, 1);
  return checking.count;
}

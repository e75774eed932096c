#include "text/reply.h"

#include "text/schema.h"

enum { MOST_TOOLS = 512, MOST_CALLS = 16 };

static NodeId add_document(Grammar *grammar, const Json *root, Spelling spelling, unsigned types,
                           NodeId next) {
  Schema value = {root, spelling, .types = types};
  add_part(grammar, &value, root);
  return add_value(grammar, &value, next);
}

// From just after the format's opener. `starts` gets where each tool's own nodes begin.
static NodeId add_call(Grammar *grammar, const Json *tools, const Json *format, NodeId *starts,
                       NodeId next) {
  const Syntax *arguments = read_syntax(grammar, member(format, "arguments"));
  Spelling spelling = {arguments, arguments, read_syntax(grammar, member(format, "values"))};
  NodeId any = NOWHERE, end = add_text(grammar, text_in(grammar, format, "closer", ""), next);
  end = add_text(grammar, text_in(grammar, format, "after_arguments", ""), end);
  for (const Json *tool = tools->first; tool; tool = tool->next) {
    NodeId rest = add_document(grammar, tool, spelling, TYPE_OBJECT, end);
    rest = add_text(grammar, text_in(grammar, format, "after_name", ""), rest);
    any = add_split(grammar, any, *starts++ = add_text(grammar, tool->key, rest));
  }
  return add_text(grammar, text_in(grammar, format, "before_name", ""), any);
}

static NodeId add_required_calls(Grammar *grammar, const Json *form, NodeId *starts, NodeId end) {
  const Json *format = member(form, "format"),
             *parallel = keyword(grammar, form, "parallel", JSON_TRUE);
  NodeId after = add_hole(grammar),
         call = add_call(grammar, member(form, "tools"), format, starts, after);
  call = add_text(grammar, text_in(grammar, format, "opener", ""), call);
  NodeId another = add_text(grammar, text_in(grammar, format, "between_calls", ""), call);
  bool is_parallel = parallel && parallel->kind == JSON_TRUE;
  fill_hole(grammar, after, end,
            is_parallel ? add_test(grammar, NODE_COUNT, MOST_CALLS - 1, another) : NOWHERE);
  return call;
}

static NodeId add_free(Grammar *grammar, FreeText text, NodeId first, NodeId second) {
  return add_node(grammar, (Node){NODE_FREE, .next = first, .other = second,
                                  .free_text = keep_copy(grammar, &text, sizeof text)});
}

static NodeId add_reasoning(Grammar *grammar, const Json *form, bool can_end, NodeId next) {
  FreeText text = {{text_in(grammar, form, "reasoning_closer", "")}, can_end};
  return add_free(grammar, text, next, NOWHERE);
}

static NodeId add_text_with_calls(Grammar *grammar, const Json *form, NodeId *starts) {
  const Json *format = member(form, "format");
  NodeId text = add_hole(grammar),
         call = add_call(grammar, member(form, "tools"), format, starts, text);
  FreeText free = {
      {text_in(grammar, format, "opener", ""), text_in(grammar, form, "reasoning_opener", "")},
      true};
  return fill_hole(grammar, text,
                   add_free(grammar, free, call, add_reasoning(grammar, form, true, text)),
                   NOWHERE);
}

static bool is_set(Grammar *grammar, const Json *form, const char *name) {
  const Json *flag = keyword(grammar, form, name, JSON_TRUE);
  return flag && flag->kind == JSON_TRUE;
}

static void check_live(Grammar *grammar, const Json *tools, const NodeId *starts) {
  for (const Json *tool = tools ? tools->first : NULL; tool; tool = tool->next) {
    Bytes name = {tool->key.data, smaller(tool->key.size, 200)};
    if (!node_at(grammar, *starts++)->is_live)
      fail(grammar->trap, SKD_INVALID, "no arguments can satisfy the schema of the tool %.*s",
           TEXT(name));
  }
}

void compile_reply(Grammar *grammar, const char *schema_text, const char *form_text) {
  Trap *trap = grammar->trap;
  const Json *schema =
      schema_text ? read_json(trap, &grammar->arena, "the schema", schema_text) : NULL;
  const Json *form =
      form_text ? read_json(trap, &grammar->arena, "the tool list", form_text) : NULL;
  const Json *tools = keyword(grammar, form, "tools", JSON_OBJECT);
  if (tools ? !tools->count : !schema)
    fail(trap, SKD_INVALID, "the reply's form has neither a schema nor a tool");
  if (tools && tools->count > MOST_TOOLS)
    fail(trap, SKD_TOO_LONG, "there are more tools than the limit of %d", MOST_TOOLS);
  NodeId starts[MOST_TOOLS], end = add_node(grammar, (Node){.kind = NODE_END}), answer = NOWHERE,
                             value = NOWHERE;
  bool is_required = is_set(grammar, form, "required"), is_free = tools && !schema && !is_required;
  if (tools)
    answer = is_free ? add_text_with_calls(grammar, form, starts)
                     : add_required_calls(grammar, form, starts, end);
  if (schema && !(tools && is_required)) {
    const Syntax *json = read_syntax(grammar, NULL);
    value = add_document(grammar, schema, (Spelling){json, json, json}, ALL_TYPES, end);
  }
  answer = add_split(grammar, answer, value);
  if (is_set(grammar, form, "is_reasoning")) {
    if (!is_free) answer = add_optional(grammar, "\n", add_optional(grammar, "\n", answer));
    answer = add_reasoning(grammar, form, is_free, answer);
  }
  grammar->start = answer;
  finish_values(grammar);
  find_live_nodes(grammar);
  check_live(grammar, tools, starts);
  if (value && !node_at(grammar, value)->is_live)
    fail(trap, SKD_INVALID, "no value can satisfy the schema");
}

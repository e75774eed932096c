#include "text/schema.h"

#include <stdlib.h>

enum { MOST_RULES = 4096 };

// Each distinct value is compiled once, and called.
typedef struct {
  Schema value;
  NodeId start;
} Rule;

static bool is_same(const Schema *a, const Schema *b) {
  return a->count == b->count && a->types == b->types && a->root == b->root &&
         a->spelling.container == b->spelling.container &&
         a->spelling.scalar == b->spelling.scalar &&
         memcmp(a->parts, b->parts, a->count * sizeof *a->parts) == 0;
}

NodeId add_value(Grammar *grammar, const Schema *value, NodeId next) {
  size_t index = 0, count = grammar->rules.count;
  while (index < count && !is_same(&((Rule *)grammar->rules.items)[index].value, value)) index++;
  spend(grammar, index);
  if (index == MOST_RULES)
    fail(grammar->trap, SKD_TOO_LONG, "the schema is too complex: it describes over %d values",
         MOST_RULES);
  if (index == count)
    append(grammar->trap, &grammar->rules, &(Rule){*value, add_hole(grammar)}, 1, sizeof(Rule));
  return add_node(grammar, (Node){NODE_CALL, .next = next,
                                  .other = ((Rule *)grammar->rules.items)[index].start});
}

static Range range_of(Grammar *grammar, const Schema *value) {
  static const char *const bounds[] = {"minimum", "maximum", "exclusiveMinimum",
                                       "exclusiveMaximum"};
  Range range = all_numbers(!(value->types & TYPE_FRACTION));
  for (size_t i = 0; i < COUNT(bounds); i++) {
    size_t index = 0;
    for (const Json *each; (each = next_keyword(grammar, value, &index, bounds[i], JSON_NUMBER));) {
      spend(grammar, each->text.size);
      bound_range(&range, each->text, i % 2, i / 2);
    }
  }
  return range;
}

static bool suits(const Json *listed, unsigned types, const Range *range, size_t shortest,
                  size_t longest) {
  if (listed->kind == JSON_NUMBER) return types & TYPE_INTEGER && range_holds(range, listed->text);
  size_t length = 0;
  for (Bytes rest = listed->text; rest.size; length++) take_character(&rest);
  return types >> listed->kind & 1 &&
         (listed->kind != JSON_STRING || (length >= shortest && length <= longest));
}

static int compare_texts(const void *left, const void *right) {
  const Bytes *a = left, *b = right;
  int order = memcmp(a->data, b->data, smaller(a->size, b->size));
  return order ? order : (a->size > b->size) - (a->size < b->size);
}

// Of `count` values from `first`, keeps those that the other keywords allow, and an earlier list.
static void narrow_list(Grammar *grammar, const Schema *value, const Json *first, size_t count,
                        Bytes **texts, size_t *kept) {
  Range range = range_of(grammar, value);
  size_t shortest = least_count(grammar, value, "minLength"),
         longest = most_count(grammar, value, "maxLength"), found = 0;
  spend(grammar, count * 64);
  Bytes *listed = keep(grammar->trap, &grammar->arena, count + 1, sizeof *listed);
  for (const Json *each = first; count--; each = each->next) {
    Bytes text = spell_value(grammar, each, value->spelling);
    if (!text.data || !suits(each, value->types, &range, shortest, longest)) continue;
    if (each->kind >= JSON_ARRAY) cannot_enforce(grammar, "enum of arrays or objects");
    if (!*texts || bsearch(&text, *texts, *kept, sizeof text, compare_texts))
      listed[found++] = text;
  }
  qsort(listed, found, sizeof *listed, compare_texts);
  *texts = listed;
  *kept = 0;
  for (size_t i = 0; i < found; i++)
    if (!*kept || !same_bytes(listed[*kept - 1], listed[i])) listed[(*kept)++] = listed[i];
}

bool list_values(Grammar *grammar, const Schema *value, Bytes **texts, size_t *count) {
  *texts = NULL;
  for (size_t i = 0; i < value->count; i++) {
    const Json *one = find_member(grammar, value->parts[i], bytes_of("const"));
    const Json *several = keyword(grammar, value->parts[i], "enum", JSON_ARRAY);
    if (one) narrow_list(grammar, value, one, 1, texts, count);
    if (several) narrow_list(grammar, value, several->first, several->count, texts, count);
  }
  if (*texts && has_keyword(grammar, value, "pattern")) cannot_enforce(grammar, "pattern");
  return *texts;
}

// A pattern comes before a length, and both before a format, which is only a hint.
static NodeId add_string(Grammar *grammar, const Schema *value, NodeId next) {
  const Syntax *syntax = value->spelling.scalar;
  size_t least = least_count(grammar, value, "minLength"),
         most = most_count(grammar, value, "maxLength"), index = 0;
  bool has_length = least || most < SIZE_MAX, is_matched = false;
  NodeId body = NOWHERE, close = add_text(grammar, syntax->string_close, next);
  for (const Json *each; (each = next_keyword(grammar, value, &index, "pattern", JSON_STRING));) {
    if (is_matched || !add_pattern(grammar, each->text, &syntax->strings, close, &body))
      cannot_enforce(grammar, "pattern");
    is_matched = body != NOWHERE;
  }
  if (is_matched && has_length) cannot_enforce(grammar, "length beside a pattern");
  index = 0;
  const Json *format = next_keyword(grammar, value, &index, "format", JSON_STRING);
  Bytes hint = format && !is_matched && !has_length ? pattern_of_format(format->text) : (Bytes){0};
  if (hint.data) is_matched = add_pattern(grammar, hint, &syntax->strings, close, &body);
  if (!is_matched) body = add_characters(grammar, &syntax->strings, least, most, close);
  return add_text(grammar, syntax->string_open, body);
}

static NodeId add_number(Grammar *grammar, const Schema *value, NodeId next) {
  Range range = range_of(grammar, value);
  if (is_empty_range(&range)) return NOWHERE;
  return add_node(grammar, (Node){NODE_NUMBER, .next = next,
                                  .range = keep_copy(grammar, &range, sizeof range)});
}

static NodeId add_types(Grammar *grammar, const Schema *value, NodeId next) {
  static const char *const loose[] = {"not",
                                      "if",
                                      "oneOf",
                                      "multipleOf",
                                      "contains",
                                      "minProperties",
                                      "maxProperties",
                                      "propertyNames",
                                      "patternProperties",
                                      "dependentRequired",
                                      "dependentSchemas",
                                      "dependencies",
                                      "unevaluatedItems",
                                      "unevaluatedProperties",
                                      "$dynamicRef",
                                      "$recursiveRef"};
  for (size_t i = 0; i < COUNT(loose) && !grammar->may_be_loose; i++)
    if (has_keyword(grammar, value, loose[i])) cannot_enforce(grammar, loose[i]);
  Bytes *texts;
  size_t count;
  if (list_values(grammar, value, &texts, &count)) return add_choice(grammar, texts, count, next);
  NodeId any = NOWHERE;
  for (int kind = JSON_NULL; kind <= JSON_TRUE; kind++)
    if (value->types >> kind & 1)
      any = add_split(grammar, any, add_text(grammar, value->spelling.scalar->words[kind], next));
  if (value->types & TYPE_INTEGER) any = add_split(grammar, any, add_number(grammar, value, next));
  if (value->types & TYPE_STRING) any = add_split(grammar, any, add_string(grammar, value, next));
  if (value->types & TYPE_ARRAY) any = add_split(grammar, any, add_array(grammar, value, next));
  if (value->types & TYPE_OBJECT) any = add_split(grammar, any, add_object(grammar, value, next));
  return any;
}

// Each part has two places that may branch, and those before `place` have done so.
static NodeId add_branches(Grammar *grammar, const Schema *value, size_t place, NodeId next) {
  for (; value->types && place < 2 * value->count; place++) {
    const Json *branches =
        keyword(grammar, value->parts[place / 2], place % 2 ? "oneOf" : "anyOf", JSON_ARRAY);
    if (!branches) continue;
    NodeId any = NOWHERE;
    for (const Json *each = branches->first; each; each = each->next) {
      Schema branch = *value;
      add_part(grammar, &branch, each);
      any = add_split(grammar, any, add_branches(grammar, &branch, place + 1, next));
    }
    return any;
  }
  return add_types(grammar, value, next);
}

void finish_values(Grammar *grammar) {
  NodeId end = add_node(grammar, (Node){.kind = NODE_RETURN});
  for (size_t i = 0; i < grammar->rules.count; i++) {
    Rule rule = ((Rule *)grammar->rules.items)[i];
    fill_hole(grammar, rule.start, add_branches(grammar, &rule.value, 0, end), NOWHERE);
  }
}

#include "text/calls/checker.h"

#include <stdlib.h>

#include "text/json_text.h"

enum { MOST_STEPS = 20000000, DEEPEST_CHECK = 256 };

void count_steps(Checker *checker, size_t steps) {
  if ((checker->steps += steps) <= MOST_STEPS) return;
  checker->steps = MOST_STEPS;
  fail(checker->grammar.trap, SKD_INVALID,
       "checking the schema takes more steps than the limit of %d", MOST_STEPS);
}

const Json *look_up(Checker *checker, const Json *object, Bytes key) {
  if (object) count_steps(checker, (1 + object->count) * (1 + key.size / 64));
  return member_by_bytes(object, key);
}

static bool is_valid(Checker *checker, const Json *schema, const Json *value);

static bool has_type(const Json *value, const Json *type) {
  static const char *const names[] = {"null",   "boolean", "boolean", "number",
                                      "string", "array",   "object"};
  for (const Json *each = type->first; each; each = each->next)
    if (has_type(value, each)) return true;
  return equals(type->text, names[value->kind]) ||
         (equals(type->text, "integer") && is_whole_number(value));
}

static bool is_among(Checker *checker, const Json *value, const Json *list) {
  for (const Json *each = list->first; each; each = each->next)
    if (are_equal(checker, value, each)) return true;
  return false;
}

// Counts those of the schemas that the value satisfies, or fails, as far as `enough`.
static size_t count_branches(Checker *checker, const Json *schemas, const Json *value, bool wanted,
                             size_t enough) {
  size_t count = 0;
  for (const Json *each = schemas->first; each && count < enough; each = each->next)
    count += is_valid(checker, each, value) == wanted;
  return count;
}

// Each `passes` function tests one keyword of the schema, which is `rule`.
static bool passes_for_any(Checker *checker, const Json *schema, const Json *rule,
                           const Json *value) {
  Bytes name = rule->key;
  if (equals(name, "type")) return has_type(value, rule);
  if (equals(name, "const")) return are_equal(checker, value, rule);
  if (equals(name, "enum")) return is_among(checker, value, rule);
  if (equals(name, "allOf")) return count_branches(checker, rule, value, false, 1) == 0;
  if (equals(name, "anyOf")) return count_branches(checker, rule, value, true, 1) == 1;
  if (equals(name, "oneOf")) return count_branches(checker, rule, value, true, 2) == 1;
  if (equals(name, "not")) return !is_valid(checker, rule, value);
  if (equals(name, "if"))
    return is_valid(checker, member(schema, is_valid(checker, rule, value) ? "then" : "else"),
                    value);
  if (equals(name, "$ref"))
    return is_valid(checker, follow_reference(checker, checker->root, rule->text), value);
  return true;
}

static bool passes_for_number(Checker *checker, const Json *rule, Bytes number) {
  Bytes name = rule->key;
  if (equals(name, "minimum")) return compare_numbers(number, rule->text) >= 0;
  if (equals(name, "maximum")) return compare_numbers(number, rule->text) <= 0;
  if (equals(name, "exclusiveMinimum")) return compare_numbers(number, rule->text) > 0;
  if (equals(name, "exclusiveMaximum")) return compare_numbers(number, rule->text) < 0;
  return !equals(name, "multipleOf") || is_multiple(checker, number, rule->text);
}

static bool is_at_least(size_t count, const Json *bound) {
  return (double)count >= read_double(bound->text);
}

static bool is_at_most(size_t count, const Json *bound) {
  return (double)count <= read_double(bound->text);
}

static bool passes_for_string(Checker *checker, const Json *rule, Bytes string) {
  Bytes name = rule->key;
  if (equals(name, "minLength")) return is_at_least(count_characters_in(string), rule);
  if (equals(name, "maxLength")) return is_at_most(count_characters_in(string), rule);
  return !equals(name, "pattern") || search_finds(checker, rule->text, string);
}

static bool contains_enough(Checker *checker, const Json *schema, const Json *wanted,
                            const Json *array) {
  const Json *least = member(schema, "minContains"), *most = member(schema, "maxContains");
  size_t count = 0;
  for (const Json *each = array->first; each; each = each->next)
    count += is_valid(checker, wanted, each);
  return (least ? is_at_least(count, least) : count > 0) && (!most || is_at_most(count, most));
}

static bool passes_for_array(Checker *checker, const Json *schema, const Json *rule,
                             const Json *array) {
  Bytes name = rule->key;
  if (equals(name, "minItems")) return is_at_least(array->count, rule);
  if (equals(name, "maxItems")) return is_at_most(array->count, rule);
  if (equals(name, "uniqueItems")) return rule->kind == JSON_FALSE || !has_repeats(checker, array);
  if (equals(name, "contains")) return contains_enough(checker, schema, rule, array);
  if (!equals(name, "items") && !equals(name, "prefixItems")) return true;
  const Json *prefix = member(schema, "prefixItems"), *own = prefix ? prefix->first : NULL;
  for (const Json *each = array->first; each; each = each->next, own = own ? own->next : NULL)
    if (!is_valid(checker, rule == prefix ? own : own ? NULL : rule, each)) return false;
  return true;
}

static bool has_all(Checker *checker, const Json *object, const Json *names) {
  for (const Json *each = names->first; each; each = each->next)
    if (!look_up(checker, object, each->text)) return false;
  return true;
}

static bool is_additional(Checker *checker, const Json *schema, Bytes key) {
  const Json *patterns = look_up(checker, schema, bytes_of("patternProperties"));
  if (look_up(checker, member(schema, "properties"), key)) return false;
  for (const Json *each = patterns ? patterns->first : NULL; each; each = each->next)
    if (search_finds(checker, each->key, key)) return false;
  return true;
}

static bool passes_for_member(Checker *checker, const Json *schema, const Json *rule,
                              const Json *object, const Json *value) {
  Bytes name = rule->key, key = value->key;
  if (equals(name, "properties")) return is_valid(checker, look_up(checker, rule, key), value);
  if (equals(name, "additionalProperties"))
    return !is_additional(checker, schema, key) || is_valid(checker, rule, value);
  if (equals(name, "propertyNames"))
    return is_valid(checker, rule, &(Json){JSON_STRING, .key = key, .text = key});
  if (equals(name, "dependentSchemas"))
    return is_valid(checker, look_up(checker, rule, key), object);
  if (equals(name, "dependentRequired")) {
    const Json *names = look_up(checker, rule, key);
    return !names || has_all(checker, object, names);
  }
  if (equals(name, "patternProperties"))
    for (const Json *each = rule->first; each; each = each->next)
      if (search_finds(checker, each->key, key) && !is_valid(checker, each, value)) return false;
  return true;
}

static bool passes_for_object(Checker *checker, const Json *schema, const Json *rule,
                              const Json *object) {
  if (equals(rule->key, "minProperties")) return is_at_least(object->count, rule);
  if (equals(rule->key, "maxProperties")) return is_at_most(object->count, rule);
  if (equals(rule->key, "required")) return has_all(checker, object, rule);
  for (const Json *each = object->first; each; each = each->next)
    if (!passes_for_member(checker, schema, rule, object, each)) return false;
  return true;
}

static bool passes(Checker *checker, const Json *schema, const Json *rule, const Json *value) {
  size_t bound_size = rule->kind == JSON_NUMBER ? rule->text.size : 0;
  count_steps(checker, 8 + bound_size + value->count + value->text.size);
  if (!passes_for_any(checker, schema, rule, value)) return false;
  switch (value->kind) {
    case JSON_NUMBER: return passes_for_number(checker, rule, value->text);
    case JSON_STRING: return passes_for_string(checker, rule, value->text);
    case JSON_ARRAY: return passes_for_array(checker, schema, rule, value);
    case JSON_OBJECT: return passes_for_object(checker, schema, rule, value);
    default: return true;
  }
}

// A failure is blamed on the innermost keyword that led to it. A schema that is NULL allows all.
static bool is_valid(Checker *checker, const Json *schema, const Json *value) {
  count_steps(checker, 1);
  if (!schema) return true;
  if (++checker->depth > DEEPEST_CHECK)
    fail(checker->grammar.trap, SKD_INVALID,
         "the schema's references nest deeper than the limit of %d", DEEPEST_CHECK);
  const Json *rule = schema->first;
  for (; rule; rule = rule->next) {
    checker->failed_rule = NULL;
    if (!passes(checker, schema, rule, value)) break;
  }
  checker->depth--;
  if (!rule || !checker->failed_rule) {
    checker->failed_rule = rule;
    checker->failed_key = value->key;
  }
  return !rule && schema->kind != JSON_FALSE;
}

bool satisfies(Checker *checker, const Json *root, const Json *schema, const Json *value) {
  checker->root = root;
  checker->depth = 0;
  return is_valid(checker, schema, value);
}

void check_against(Checker *checker, const Json *schema, const Json *value) {
  Trap *trap = checker->grammar.trap;
  if (!is_finite_json(value)) fail(trap, SKD_INVALID, "a number is too large");
  if (satisfies(checker, schema, schema, value)) return;
  Bytes key = checker->failed_key.size ? excerpt(checker->failed_key, 200) : bytes_of("");
  fail(trap, SKD_INVALID, "%.*s%sthe value does not satisfy the schema's `%.*s`", TEXT(key),
       key.size ? ": " : "", TEXT(checker->failed_rule->key));
}

void free_checker(Checker *checker) {
  free_grammar(&checker->grammar);
  free(checker->patterns.items);
  free(checker->hashes.items);
  free(checker->visits.items);
  free(checker->pending.items);
  *checker = (Checker){0};
}

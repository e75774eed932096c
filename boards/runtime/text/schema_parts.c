// Gathers the schemas that apply to one value, and reads their keywords.
#include "text/schema.h"

const Json *find_member(Grammar *grammar, const Json *object, Bytes key) {
  spend(grammar, object ? object->count * (1 + key.size / 64) : 0);
  return member_by_bytes(object, key);
}

const Json *keyword(Grammar *grammar, const Json *part, const char *name, JsonKind kind) {
  static const char *const kinds[] = {"",         "",         "a boolean", "a number",
                                      "a string", "an array", "an object"};
  const Json *found = find_member(grammar, part, bytes_of(name));
  if (found && found->kind != kind && !(kind == JSON_TRUE && found->kind == JSON_FALSE))
    fail(grammar->trap, SKD_INVALID, "the schema's %s must be %s", name, kinds[kind]);
  return found;
}

const Json *next_keyword(Grammar *grammar, const Schema *value, size_t *index, const char *name,
                         JsonKind kind) {
  const Json *found = NULL;
  while (!found && *index < value->count)
    found = keyword(grammar, value->parts[(*index)++], name, kind);
  return found;
}

bool has_keyword(Grammar *grammar, const Schema *value, const char *name) {
  for (size_t i = 0; i < value->count; i++)
    if (find_member(grammar, value->parts[i], bytes_of(name))) return true;
  return false;
}

static size_t count_in(Grammar *grammar, const Json *number) {
  spend(grammar, number->text.size);
  return whole_part(number->text);
}

size_t least_count(Grammar *grammar, const Schema *value, const char *name) {
  size_t least = 0, index = 0;
  for (const Json *each; (each = next_keyword(grammar, value, &index, name, JSON_NUMBER));)
    if (count_in(grammar, each) > least) least = count_in(grammar, each);
  return least;
}

size_t most_count(Grammar *grammar, const Schema *value, const char *name) {
  size_t most = SIZE_MAX, index = 0;
  for (const Json *each; (each = next_keyword(grammar, value, &index, name, JSON_NUMBER));)
    most = smaller(most, count_in(grammar, each));
  return most;
}

static unsigned type_named(Grammar *grammar, const Json *name) {
  static const struct {
    const char *name;
    unsigned types;
  } known[] = {{"null", TYPE_NULL},       {"boolean", TYPE_BOOLEAN},
               {"integer", TYPE_INTEGER}, {"number", TYPE_INTEGER | TYPE_FRACTION},
               {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
               {"object", TYPE_OBJECT}};
  spend(grammar, COUNT(known));
  for (size_t i = 0; i < COUNT(known); i++)
    if (equals(name->text, known[i].name)) return known[i].types;
  fail(grammar->trap, SKD_INVALID, "the schema has a type that JSON Schema lacks");
}

static unsigned types_of(Grammar *grammar, const Json *type) {
  if (!type) return ALL_TYPES;
  if (type->kind != JSON_ARRAY) return type_named(grammar, type);
  unsigned types = 0;
  for (const Json *each = type->first; each; each = each->next) types |= type_named(grammar, each);
  return types;
}

// A step of a pointer has escapes of its own, and a URI's.
static Bytes unescaped(Grammar *grammar, Bytes step) {
  uint8_t *text = keep_copy(grammar, step.data, step.size);
  size_t size = 0;
  for (size_t i = 0; i < step.size; i++) {
    const uint8_t *at = step.data + i;
    if (*at == '~' && i + 1 < step.size) {
      text[size++] = step.data[++i] == '1' ? '/' : '~';
    } else if (*at == '%' && i + 2 < step.size && hex_digit(at[1]) >= 0 && hex_digit(at[2]) >= 0) {
      text[size++] = (uint8_t)(16 * hex_digit(at[1]) + hex_digit(at[2]));
      i += 2;
    } else {
      text[size++] = *at;
    }
  }
  return (Bytes){text, size};
}

static const Json *child(Grammar *grammar, const Json *parent, Bytes step) {
  spend(grammar, 64);
  uint32_t index;
  if (parent->kind != JSON_ARRAY) return find_member(grammar, parent, unescaped(grammar, step));
  spend(grammar, parent->count + step.size);
  const Json *item = parse_uint32(step, &index) ? parent->first : NULL;
  while (item && index--) item = item->next;
  return item;
}

static const Json *referred(Grammar *grammar, const Json *root, Bytes reference) {
  Bytes rest = reference;
  const Json *found = equals(take_until(&rest, '/'), "#") ? root : NULL;
  while (found && rest.size) found = child(grammar, found, take_until(&rest, '/'));
  if (found) return found;
  reference.size = smaller(reference.size, 200);
  fail(grammar->trap, SKD_INVALID, "the schema's $ref %.*s does not point into the schema itself",
       TEXT(reference));
}

void add_part(Grammar *grammar, Schema *value, const Json *schema) {
  spend(grammar, value->count);
  if (!schema || schema->kind == JSON_TRUE) return;
  if (schema->kind == JSON_FALSE) {
    value->types = 0;
    return;
  }
  if (schema->kind != JSON_OBJECT)
    fail(grammar->trap, SKD_INVALID, "a schema must be an object or a boolean");
  for (size_t i = 0; i < value->count; i++)
    if (value->parts[i] == schema) return;
  if (value->count == MOST_PARTS)
    fail(grammar->trap, SKD_TOO_LONG,
         "the schema is too complex: over %d of its parts apply to one value", MOST_PARTS);
  value->parts[value->count++] = schema;
  value->types &= types_of(grammar, find_member(grammar, schema, bytes_of("type")));
  const Json *reference = keyword(grammar, schema, "$ref", JSON_STRING);
  if (reference) add_part(grammar, value, referred(grammar, value->root, reference->text));
  const Json *all = keyword(grammar, schema, "allOf", JSON_ARRAY);
  for (const Json *each = all ? all->first : NULL; each; each = each->next)
    add_part(grammar, value, each);
}

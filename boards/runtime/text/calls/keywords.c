// Which keywords a schema may have, and the mending of deploy/text/schemas.py.
#include <math.h>

#include "text/calls/checker.h"
#include "text/json_text.h"

typedef enum {
  ANNOTATION,
  UNCHECKABLE,
  ONLY_AT_ROOT,
  A_BOOLEAN,
  A_NUMBER,
  A_POSITIVE,
  A_COUNT,
  A_STRING,
  A_PATTERN,
  A_REFERENCE,
  A_LIST,
  TYPES,
  NAMES,
  NAMES_BY_KEY,
  A_SCHEMA,
  SCHEMAS,
  SCHEMAS_BY_KEY,
} Shape;

static const char *const keywords[] = {
    [UNCHECKABLE] = "unevaluatedItems unevaluatedProperties $dynamicRef $recursiveRef dependencies",
    [ONLY_AT_ROOT] = "$id $schema",
    [A_BOOLEAN] = "uniqueItems",
    [A_NUMBER] = "minimum maximum exclusiveMinimum exclusiveMaximum",
    [A_POSITIVE] = "multipleOf",
    [A_COUNT] =
        "minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties",
    [A_STRING] = "format title description",
    [A_PATTERN] = "pattern",
    [A_REFERENCE] = "$ref",
    [A_LIST] = "enum",
    [TYPES] = "type",
    [NAMES] = "required",
    [NAMES_BY_KEY] = "dependentRequired",
    [A_SCHEMA] = "items additionalProperties contains propertyNames not if then else",
    [SCHEMAS] = "allOf anyOf oneOf prefixItems",
    [SCHEMAS_BY_KEY] = "properties patternProperties dependentSchemas $defs definitions",
};
// Under these, as in a tool's own schema, a type may be spelt as in Python or OpenAPI.
static const char respelt_keywords[] =
    "items additionalProperties allOf anyOf oneOf prefixItems properties $defs definitions";
static const char types[] = "object array array string integer number boolean null";
static const char python_types[] = "dict list tuple str int float bool";

typedef struct {
  Checker *checker;
  Trap *trap;
  Arena *arena;
  const char *owner;
  bool mends;
  const Json *root;
  JsonBuilder references;
} Preparer;

static bool is_listed(Bytes word, const char *words) {
  for (Bytes rest = bytes_of(words); rest.size;)
    if (same_bytes(take_until(&rest, ' '), word)) return true;
  return false;
}

static Shape shape_of(Bytes keyword) {
  for (Shape shape = UNCHECKABLE; shape < COUNT(keywords); shape++)
    if (is_listed(keyword, keywords[shape])) return shape;
  return ANNOTATION;
}

static _Noreturn void refuse_keyword(const Preparer *preparer, Bytes keyword, Bytes detail) {
  fail(preparer->trap, SKD_UNSUPPORTED, "%s has `%.*s`%s%.*s, which cannot be checked on the board",
       preparer->owner, TEXT(keyword), detail.size ? " " : "", TEXT(excerpt(detail, 120)));
}

static _Noreturn void refuse_shape(const Preparer *preparer, Bytes keyword) {
  fail(preparer->trap, SKD_INVALID, "%s is not valid JSON Schema 2020-12: see its `%.*s`",
       preparer->owner, TEXT(excerpt(keyword, 120)));
}

static bool is_schema(const Json *value) {
  return value->kind == JSON_OBJECT || value->kind == JSON_TRUE || value->kind == JSON_FALSE;
}

static bool is_type(const Json *name) {
  return name->kind == JSON_STRING && is_listed(name->text, types);
}

static bool has_shape(const Preparer *preparer, const Json *value, Shape shape) {
  bool is_number = value->kind == JSON_NUMBER, is_list = value->kind == JSON_ARRAY;
  double number = is_number ? read_double(value->text) : NAN;
  for (const Json *each = is_list ? value->first : NULL; each; each = each->next) {
    if (shape == TYPES && !is_type(each)) return false;
    // No one mending of such a list is plainly right.
    if ((shape == NAMES && each->kind != JSON_STRING) || (shape == SCHEMAS && !is_schema(each)))
      refuse_shape(preparer, value->key);
  }
  switch (shape) {
    case A_BOOLEAN: return value->kind == JSON_TRUE || value->kind == JSON_FALSE;
    case A_NUMBER: return is_number;
    case A_POSITIVE: return number > 0;
    case A_COUNT: return number >= 0 && is_whole_number(value);
    case ONLY_AT_ROOT:
    case A_STRING:
    case A_PATTERN:
    case A_REFERENCE: return value->kind == JSON_STRING;
    case A_LIST: return is_list;
    case TYPES:
      return is_list ? value->count && !has_repeats(preparer->checker, value) : is_type(value);
    case NAMES: return is_list && !has_repeats(preparer->checker, value);
    case A_SCHEMA: return is_schema(value);
    case SCHEMAS: return is_list && value->count;
    case NAMES_BY_KEY:
    case SCHEMAS_BY_KEY: return value->kind == JSON_OBJECT;
    default: return true;
  }
}

static const Json *respelt_type(const Preparer *preparer, const Json *schema, const Json *type) {
  Json *name = new_json_string(preparer->trap, preparer->arena, type->text);
  uint8_t *letters = (uint8_t *)name->text.data;
  for (size_t i = 0; i < name->text.size; i++)
    if (letters[i] >= 'A' && letters[i] <= 'Z') letters[i] |= 0x20;
  for (Bytes theirs = bytes_of(python_types), ours = bytes_of(types); theirs.size;) {
    Bytes own = take_until(&ours, ' ');
    if (same_bytes(take_until(&theirs, ' '), name->text)) name->text = own;
  }
  if (!is_json(member(schema, "nullable"), JSON_TRUE) || equals(name->text, "null")) return name;
  JsonBuilder both = build_json(preparer->trap, preparer->arena, JSON_ARRAY);
  add_json_item(&both, name);
  add_json_item(&both, &(Json){JSON_STRING, .text = bytes_of("null")});
  return both.json;
}

static void prepare_pattern(const Preparer *preparer, Bytes keyword, Bytes pattern) {
  if (!compile_search(preparer->checker, pattern)) refuse_keyword(preparer, keyword, pattern);
}

static const Json *prepare(Preparer *preparer, const Json *schema, bool respells);

static const Json *prepare_each(Preparer *preparer, const Json *holder, Shape shape,
                                bool respells) {
  JsonBuilder copy = build_json(preparer->trap, preparer->arena, holder->kind);
  for (const Json *each = holder->first; each; each = each->next) {
    if (equals(holder->key, "patternProperties")) prepare_pattern(preparer, holder->key, each->key);
    if (shape == NAMES_BY_KEY ? has_shape(preparer, each, NAMES) : is_schema(each))
      add_json_member(&copy, each->key, prepare(preparer, each, respells));
    else if (!preparer->mends)
      refuse_shape(preparer, holder->key);
    else if (equals(holder->key, "properties"))
      add_json_member(&copy, each->key, &(Json){.kind = JSON_OBJECT});
  }
  return copy.json;
}

static const Json *prepare(Preparer *preparer, const Json *schema, bool respells) {
  if (schema->kind != JSON_OBJECT) return schema;
  JsonBuilder copy = build_json(preparer->trap, preparer->arena, JSON_OBJECT);
  for (const Json *each = schema->first; each; each = each->next) {
    Shape shape = shape_of(each->key);
    const Json *value = each;
    if (shape == TYPES && respells && each->kind == JSON_STRING)
      value = respelt_type(preparer, schema, each);
    if (!has_shape(preparer, value, shape)) {
      if (preparer->mends) continue;
      refuse_shape(preparer, each->key);
    }
    if (shape == UNCHECKABLE) refuse_keyword(preparer, each->key, bytes_of(""));
    if (shape == ONLY_AT_ROOT && schema != preparer->root)
      refuse_keyword(preparer, each->key, bytes_of("below its root"));
    if (shape == A_PATTERN) prepare_pattern(preparer, each->key, each->text);
    if (shape == A_REFERENCE) add_json_item(&preparer->references, each);
    bool respells_inside = respells && is_listed(each->key, respelt_keywords);
    if (shape == A_SCHEMA)
      value = prepare(preparer, each, respells_inside);
    else if (shape >= NAMES_BY_KEY)
      value = prepare_each(preparer, each, shape, respells_inside);
    add_json_member(&copy, each->key, value);
  }
  return copy.json;
}

const Json *prepare_schema(Checker *checker, const Json *schema, const char *owner, bool mends) {
  Trap *trap = checker->grammar.trap;
  Arena *arena = &checker->grammar.arena;
  Preparer preparer = {
      checker, trap, arena, owner, mends, schema, build_json(trap, arena, JSON_ARRAY)};
  if (schema->kind != JSON_OBJECT) fail(trap, SKD_INVALID, "%s is not a JSON object", owner);
  if (!is_finite_json(schema)) fail(trap, SKD_INVALID, "%s has a number that is too large", owner);
  const Json *prepared = prepare(&preparer, schema, mends);
  for (const Json *each = preparer.references.json->first; each; each = each->next)
    if (!follow_reference(checker, prepared, each->text))
      refuse_keyword(&preparer, bytes_of("$ref"), each->text);
  return prepared;
}

// Takes a pointer's next part off it, and returns what that names in `holder`.
static const Json *follow_part(Checker *checker, const Json *holder, Bytes *pointer) {
  uint8_t name[256];
  size_t size = 0;
  Bytes part = take_until(pointer, '/');
  count_steps(checker, part.size);
  if (part.size > sizeof name) return NULL;
  for (size_t at = 0; at < part.size; at++) {
    uint8_t byte = part.data[at];
    if (byte == '~' && is_byte_among(part, at + 1, "01")) {
      byte = part.data[++at] == '0' ? '~' : '/';
    } else if (byte == '%' && part.size - at > 2 &&
               (hex_digit(part.data[at + 1]) | hex_digit(part.data[at + 2])) >= 0) {
      byte = (uint8_t)(hex_digit(part.data[at + 1]) << 4 | hex_digit(part.data[at + 2]));
      if (byte == '/' || byte == '~') return NULL;  // They would be the pointer's own syntax.
      at += 2;
    }
    name[size++] = byte;
  }
  if (holder->kind != JSON_ARRAY) return look_up(checker, holder, (Bytes){name, size});
  uint32_t index;
  if (!parse_uint32((Bytes){name, size}, &index) || index >= holder->count) return NULL;
  count_steps(checker, index);
  const Json *item = holder->first;
  while (index--) item = item->next;
  return item;
}

// It follows only keywords that hold schemas, because nothing else has been prepared.
const Json *follow_reference(Checker *checker, const Json *root, Bytes reference) {
  if (has_ending(reference, bytes_of("/")) || !equals(take_until(&reference, '/'), "#"))
    return NULL;
  const Json *schema = root;
  while (schema && reference.size) {
    const Json *held = follow_part(checker, schema, &reference);
    Shape shape = held ? shape_of(held->key) : ANNOTATION;
    if (shape < A_SCHEMA || (shape > A_SCHEMA && !reference.size)) return NULL;
    schema = shape == A_SCHEMA ? held : follow_part(checker, held, &reference);
  }
  return schema;
}

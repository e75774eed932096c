// The arrays and objects of a schema.
#include "text/schema.h"

enum { MOST_KEYS = 512, MOST_UNIQUE_ITEMS = 64 };

static NodeId add_spaced(Grammar *grammar, const Syntax *syntax, Bytes text, NodeId next) {
  return add_text(grammar, text, syntax->has_spaces ? add_optional(grammar, " ", next) : next);
}

static Schema item_at(Grammar *grammar, const Schema *array, size_t position) {
  Schema item = schema_within(array);
  for (size_t i = 0; i < array->count; i++) {
    const Json *prefix = keyword(grammar, array->parts[i], "prefixItems", JSON_ARRAY);
    const Json *schema = prefix ? prefix->first : NULL;
    spend(grammar, position);
    for (size_t skipped = 0; schema && skipped < position; skipped++) schema = schema->next;
    add_part(grammar, &item,
             schema ? schema : find_member(grammar, array->parts[i], bytes_of("items")));
  }
  return item;
}

// Returns how many values the items may have if they must be unique and are few, or else SIZE_MAX.
static size_t list_unique_items(Grammar *grammar, const Schema *array, size_t prefix,
                                Bytes **texts) {
  size_t index = 0, count;
  for (const Json *each; (each = next_keyword(grammar, array, &index, "uniqueItems", JSON_TRUE));) {
    if (each->kind == JSON_FALSE) continue;
    Schema item = item_at(grammar, array, 0);
    bool branches = has_keyword(grammar, &item, "anyOf") || has_keyword(grammar, &item, "oneOf");
    if (!prefix && !branches && list_values(grammar, &item, texts, &count) &&
        count <= MOST_UNIQUE_ITEMS) {
      add_value(grammar, &item, NOWHERE);  // so that what it cannot enforce is noticed
      return count;
    }
    cannot_enforce(grammar, "uniqueItems");
  }
  return SIZE_MAX;
}

// The first item after the prefix has nodes of its own, so that the loop is entered only if such
// items exist.
NodeId add_array(Grammar *grammar, const Schema *value, NodeId next) {
  const Syntax *syntax = value->spelling.container;
  size_t prefix = 0, index = 0;
  for (const Json *each; (each = next_keyword(grammar, value, &index, "prefixItems", JSON_ARRAY));)
    if (each->count > prefix) prefix = each->count;
  Bytes *texts;
  size_t unique = list_unique_items(grammar, value, prefix, &texts);
  size_t least = least_count(grammar, value, "minItems"),
         most = smaller(unique, most_count(grammar, value, "maxItems"));
  if (least > most || least == SIZE_MAX) return NOWHERE;

  NodeId close = add_text(grammar, bytes_of("]"), next), loop = add_hole(grammar), after = loop;
  for (size_t position = prefix + 1; position-- > 0;) {
    Schema schema = item_at(grammar, value, position);
    NodeId item = unique == SIZE_MAX ? add_value(grammar, &schema, after) : NOWHERE;
    for (size_t i = 0; unique < SIZE_MAX && i < unique; i++)
      item = add_split(grammar, item,
                       add_test(grammar, NODE_ONCE, i, add_text(grammar, texts[i], after)));
    NodeId later =
        add_test(grammar, NODE_COUNT, most, add_spaced(grammar, syntax, syntax->comma, item));
    if (position == prefix)
      fill_hole(grammar, loop, later, add_test(grammar, NODE_AT_LEAST, least, close));
    NodeId more = position ? later : add_test(grammar, NODE_COUNT, most, item);
    after = add_split(grammar, more, position >= least ? close : NOWHERE);
  }
  return add_text(grammar, bytes_of("["), after);
}

typedef struct {
  size_t count;
  struct {
    Bytes name;
    bool is_required;
  } items[MOST_KEYS];
} Keys;

// As Jinja's dictsort compares them.
static bool sorts_before(Bytes a, Bytes b) {
  for (size_t i = 0; i < a.size && i < b.size; i++) {
    int x = a.data[i], y = b.data[i];
    x += x >= 'A' && x <= 'Z' ? 'a' - 'A' : 0;
    y += y >= 'A' && y <= 'Z' ? 'a' - 'A' : 0;
    if (x != y) return x < y;
  }
  return a.size < b.size;
}

static void note_key(Grammar *grammar, Keys *keys, Bytes name, bool is_required, bool sorts) {
  spend(grammar, keys->count * (1 + name.size / 16));
  size_t at = 0;
  while (at < keys->count && !same_bytes(keys->items[at].name, name)) at++;
  if (at == MOST_KEYS)
    fail(grammar->trap, SKD_TOO_LONG, "the schema is too complex: an object has over %d keys",
         MOST_KEYS);
  if (at == keys->count) {
    for (keys->count++; sorts && at && sorts_before(name, keys->items[at - 1].name); at--)
      keys->items[at] = keys->items[at - 1];
    keys->items[at].name = name;
    keys->items[at].is_required = false;
  }
  keys->items[at].is_required |= is_required;
}

static void find_keys(Grammar *grammar, const Schema *object, Keys *keys) {
  bool sorts = object->spelling.container->sorts_keys;
  size_t index = keys->count = 0;
  for (const Json *list; (list = next_keyword(grammar, object, &index, "properties", JSON_OBJECT));)
    for (const Json *each = list->first; each; each = each->next)
      note_key(grammar, keys, each->key, false, sorts);
  index = 0;
  for (const Json *list; (list = next_keyword(grammar, object, &index, "required", JSON_ARRAY));)
    for (const Json *each = list->first; each; each = each->next) {
      if (each->kind != JSON_STRING)
        fail(grammar->trap, SKD_INVALID, "the schema's required must list strings");
      note_key(grammar, keys, each->text, true, sorts);
    }
  // pydantic needs a union's tag even where the tag has a default, and so is not required.
  index = 0;
  for (const Json *rule;
       (rule = next_keyword(grammar, object, &index, "discriminator", JSON_OBJECT));)
    if (is_json(member(rule, "propertyName"), JSON_STRING))
      note_key(grammar, keys, member(rule, "propertyName")->text, true, sorts);
}

// Without `name`, for a key that no part lists.
static NodeId add_member(Grammar *grammar, const Schema *object, const Bytes *name, NodeId next) {
  Schema value = schema_within(object);
  for (size_t i = 0; i < object->count; i++) {
    const Json *part = object->parts[i],
               *properties = keyword(grammar, part, "properties", JSON_OBJECT);
    const Json *schema = name ? find_member(grammar, properties, *name) : NULL;
    if (!schema && !keyword(grammar, part, "patternProperties", JSON_OBJECT))
      schema = find_member(grammar, part, bytes_of("additionalProperties"));
    add_part(grammar, &value, schema);
  }
  return add_value(grammar, &value,
                   add_text(grammar, object->spelling.container->value_close, next));
}

// A listed key must not come again, with a value that its own schema forbids.
static NodeId add_other_key(Grammar *grammar, const Syntax *syntax, const Keys *keys, NodeId next) {
  NodeId end = add_node(grammar, (Node){.kind = NODE_RETURN});
  for (size_t i = 0; i < keys->count; i++) {
    uint64_t hash = 0;
    for (Bytes rest = keys->items[i].name; rest.size;)
      hash = hash_character(hash, take_character(&rest));
    end = add_test(grammar, NODE_NOT_KEY, hash, end);
  }
  NodeId key = add_characters(grammar, &syntax->keys, syntax->keys.is_raw, SIZE_MAX, end);
  NodeId close = add_spaced(grammar, syntax, syntax->key_close, next);
  return add_text(grammar, syntax->key_open,
                  add_node(grammar, (Node){NODE_CALL, .next = close, .other = key}));
}

// Keys come in the schema's order. Others follow only if it lists none or asks for them, since a
// small model would go on inventing more.
NodeId add_object(Grammar *grammar, const Schema *value, NodeId next) {
  const Syntax *syntax = value->spelling.container;
  Keys keys;
  find_keys(grammar, value, &keys);
  NodeId close = add_text(grammar, syntax->object_close, next), after = close, entries = NOWHERE;
  if (!has_keyword(grammar, value, "properties") ||
      has_keyword(grammar, value, "additionalProperties") ||
      has_keyword(grammar, value, "patternProperties")) {
    after = add_hole(grammar);
    entries = add_other_key(grammar, syntax, &keys, add_member(grammar, value, NULL, after));
    fill_hole(grammar, after, add_spaced(grammar, syntax, syntax->comma, entries), close);
  }
  for (size_t i = keys.count; i-- > 0;) {
    NodeId entry = add_member(grammar, value, &keys.items[i].name, after);
    entry = add_spaced(grammar, syntax, spell_key(grammar, keys.items[i].name, syntax), entry);
    if (keys.items[i].is_required) close = entries = NOWHERE;
    entries = add_split(grammar, entry, entries);
    after = add_split(grammar, add_spaced(grammar, syntax, syntax->comma, entries), close);
  }
  return add_text(grammar, syntax->object_open, add_split(grammar, entries, close));
}

// Makes lists and dicts, from JSON too.
#include "text/template/machine.h"

Value new_container(Machine *machine, ValueKind kind, size_t count) {
  size_t width = kind == DICT ? 2 : 1;
  return (Value){kind, .items = take_memory(machine, count, width * sizeof(Value))};
}

// The list is full whenever its count is a power of two.
void grow_list(Machine *machine, Value *list, Value item) {
  if (!(list->count & (list->count - 1))) {
    Value *items = take_memory(machine, list->count ? 2 * list->count : 1, sizeof item);
    if (list->count) memcpy(items, list->items, list->count * sizeof item);
    list->items = items;
  }
  list->items[list->count++] = item;
}

static Value number_from_json(Bytes text) {
  int64_t integer;
  if (!is_integer_text(text)) return (Value){REAL, .real = read_double(text)};
  return read_int64(text, &integer) ? integer_value(integer) : (Value){HUGE_INTEGER, .text = text};
}

Value value_from_json(Machine *machine, const Json *json) {
  if (json->kind == JSON_NULL) return none_value();
  if (json->kind == JSON_STRING) return string_value(json->text);
  if (json->kind == JSON_NUMBER) return number_from_json(json->text);
  if (json->kind <= JSON_TRUE) return boolean_value(json->kind == JSON_TRUE);
  Value made = new_container(machine, json->kind == JSON_ARRAY ? LIST : DICT, json->count);
  Value *item = made.items;
  go_deeper(machine);
  for (const Json *each = json->first; each; each = each->next, made.count++) {
    if (made.kind == DICT) *item++ = string_value(each->key);
    *item++ = value_from_json(machine, each);
  }
  machine->depth--;
  return made;
}

bool is_true_value(Value value) {
  if (is_among(value, 1 << UNDEFINED | 1 << NONE)) return false;
  if (is_among(value, INTEGERS)) return value.integer != 0;
  if (value.kind == REAL) return value.real != 0;
  if (is_among(value, STRINGS)) return value.text.size > 0;
  return !is_among(value, SIZED) || value.count > 0;
}

bool is_hashable(Machine *machine, Value value) {
  bool hashable = !is_among(value, 1 << LIST | 1 << DICT | 1 << DICT_KEYS | 1 << DICT_ITEMS);
  if (value.kind != TUPLE) return hashable;
  go_deeper(machine);
  for (size_t i = 0; i < value.count && hashable; i++)
    hashable = is_hashable(machine, value.items[i]);
  machine->depth--;
  spend_steps(machine, value.count);
  return hashable;
}

Value *find_in_dict(Machine *machine, Value dict, Value key) {
  if (!is_hashable(machine, key)) raise_misuse(machine, key, "a key");
  for (size_t i = 0; i < dict.count; i++)
    if (are_equal_values(machine, dict.items[2 * i], key)) return &dict.items[2 * i + 1];
  return NULL;
}

void put_in_dict(Machine *machine, Value *dict, Value key, Value value) {
  Value *place = find_in_dict(machine, *dict, key);
  if (!place) {
    place = &dict->items[2 * dict->count++ + 1];
    place[-1] = key;
  }
  *place = value;
}

Value copy_dict(Machine *machine, Value dict, size_t spare_pairs) {
  Value copy = new_container(machine, DICT, dict.count + spare_pairs);
  memcpy(copy.items, dict.items, 2 * dict.count * sizeof(Value));
  copy.count = dict.count;
  return copy;
}

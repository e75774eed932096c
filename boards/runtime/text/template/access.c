// Subscripts, attributes, slices and a dict's methods, as Jinja's sandbox allows them.
#include "text/template/machine.h"

static bool starts_character(uint8_t byte) { return (byte & 0xc0) != 0x80; }

size_t count_characters(Machine *machine, Bytes text) {
  size_t count = 0;
  spend_on_bytes(machine, text.size);
  for (size_t i = 0; i < text.size; i++) count += starts_character(text.data[i]);
  return count;
}

// Returns the offset of the character that is `distance` characters from the one at `offset`.
static size_t move_in_text(Bytes text, size_t offset, int64_t distance) {
  while (distance > 0 && offset < text.size)
    distance -= ++offset == text.size || starts_character(text.data[offset]);
  while (distance < 0 && offset) distance += starts_character(text.data[--offset]);
  return offset;
}

static Bytes characters_at(Bytes text, size_t offset, int64_t count) {
  return (Bytes){text.data + offset, move_in_text(text, offset, count) - offset};
}

static size_t length_of(Machine *machine, Value value) {
  expect_kind(machine, value, SIZED, "measured");
  return is_among(value, STRINGS) ? count_characters(machine, value.text) : value.count;
}

// The table lists the public attributes of Python's types, each between spaces.
static bool has_attribute(Machine *machine, const char *type, Bytes name) {
  const Json *types = template_setting(machine->trap, machine->settings, "attributes", JSON_OBJECT);
  Bytes names = template_setting(machine->trap, types, type, JSON_STRING)->text;
  spend_on_bytes(machine, names.size);
  while (names.size)
    if (same_bytes(take_until(&names, ' '), name)) return true;
  return false;
}

static Value get_attribute(Machine *machine, Value object, Bytes name) {
  static const char types[LAMBDA + 1][10] = {
      [BOOLEAN] = "int", [INTEGER] = "int",        [HUGE_INTEGER] = "int", [REAL] = "float",
      [STRING] = "str",  [MARKUP] = "Markup",      [LIST] = "list",        [TUPLE] = "tuple",
      [DICT] = "dict",   [GENERATOR] = "generator"};
  if (object.kind == NAMESPACE) {
    const Value *field = find_in_dict(machine, *object.fields, string_value(name));
    return field && (!name.size || *name.data != '_') ? *field : undefined_value(name);
  }
  if (is_among(object, 1 << NONE | 1 << METHOD)) return undefined_value(name);
  if (!*types[object.kind]) raise_unsupported(machine, "an attribute of a view or macro");
  if (!has_attribute(machine, types[object.kind], name)) return undefined_value(name);
  if (is_among(object, NUMBERS | 1 << GENERATOR))
    raise_unsupported(machine, "an attribute of a number or a generator");
  return (Value){.kind = METHOD};
}

Value get_item(Machine *machine, Value object, Value key) {
  expect_kind(machine, object, ~(1 << UNDEFINED | 1 << FUNCTION), "subscripted");
  if (object.kind == DICT && is_hashable(machine, key)) {
    const Value *found = find_in_dict(machine, object, key);
    if (found) return *found;
  }
  if (is_among(key, STRINGS)) return get_attribute(machine, object, key.text);
  Value absent = undefined_value(bytes_of("an item"));
  if (!is_among(key, INTEGERS) || !is_among(object, STRINGS | ROWS | 1 << RANGE)) return absent;
  int64_t length = (int64_t)length_of(machine, object);
  int64_t place = key.integer < 0 ? key.integer + length : key.integer;
  if (place < 0 || place >= length) return absent;
  if (object.kind == RANGE) return integer_value(object.start + place * object.step);
  if (is_among(object, ROWS)) return object.items[place];
  return (Value){object.kind,
                 .text = characters_at(object.text, move_in_text(object.text, 0, place), 1)};
}

static Value subscript(Machine *machine, const Value *given, UNUSED int variant) {
  return get_item(machine, given[0], given[1]);
}

// After a dot, a name such as `items` means the dict's method even if the dict has that key.
static Value dict_attribute(Machine *machine, const Value *given, UNUSED int variant) {
  expect_kind(machine, given[1], STRINGS, "a name");
  if (given->kind == DICT) return get_attribute(machine, *given, given[1].text);
  return get_item(machine, given[0], given[1]);
}

static int64_t slice_bound(Machine *machine, Value bound, int64_t length, int64_t step,
                           bool is_end) {
  int64_t least = step < 0 ? -1 : 0, most = least + length;
  if (bound.kind == NONE) return (step < 0) == is_end ? least : most;
  int64_t place = expect_kind(machine, bound, INTEGERS, "a slice's bound").integer;
  if (place < 0) place += length;
  return place < least ? least : place > most ? most : place;
}

static Value slice_text(Machine *machine, Value string, int64_t start, int64_t step, size_t count) {
  size_t offset = move_in_text(string.text, 0, start), mark = machine->output.count;
  if (step == 1)
    return (Value){string.kind, .text = characters_at(string.text, offset, (int64_t)count)};
  for (size_t i = 0; i < count; i++, offset = move_in_text(string.text, offset, step))
    emit_bytes(machine, characters_at(string.text, offset, 1));
  return (Value){string.kind, .text = take_emitted(machine, mark).text};
}

static Value take_slice(Machine *machine, const Value *given, UNUSED int variant) {
  if (given->kind == RANGE) raise_unsupported(machine, "a slice of a range");
  Value whole = expect_kind(machine, given[0], STRINGS | ROWS, "sliced");
  int64_t step =
      given[3].kind == NONE ? 1 : expect_kind(machine, given[3], INTEGERS, "a step").integer;
  if (!step) raise_error(machine, "a slice's step cannot be zero");
  int64_t length = (int64_t)length_of(machine, whole);
  int64_t start = slice_bound(machine, given[1], length, step, false);
  int64_t span = slice_bound(machine, given[2], length, step, true) - start;
  size_t count =
      span && (span < 0) == (step < 0) ? (size_t)((span + (span < 0 ? 1 : -1)) / step + 1) : 0;
  if (is_among(whole, STRINGS)) return slice_text(machine, whole, start, step, count);
  if (step == 1 && count)
    return (Value){whole.kind, {(uint32_t)count}, .items = whole.items + start};
  Value part = new_container(machine, whole.kind, count);
  for (; part.count < count; part.count++)
    part.items[part.count] = whole.items[start + part.count * step];
  return part;
}

static Value measure(Machine *machine, const Value *given, UNUSED int variant) {
  return integer_value((int64_t)length_of(machine, *given));
}

static Value dict_get(Machine *machine, const Value *given, UNUSED int variant) {
  const Value *found =
      find_in_dict(machine, expect_kind(machine, *given, 1 << DICT, "used as a dict"), given[1]);
  return found ? *found : given[2];
}

static Value dict_view(Machine *machine, const Value *given, int kind) {
  Value dict = expect_kind(machine, *given, 1 << DICT, "used as a dict");
  Value view = new_container(machine, (ValueKind)kind, dict.count);
  for (; view.count < dict.count; view.count++) {
    Value *pair = dict.items + 2 * view.count;
    view.items[view.count] =
        kind == DICT_ITEMS ? (Value){TUPLE, {2}, .items = pair} : pair[kind == DICT_VALUES];
  }
  return view;
}

// The filter, unlike the method, gives a generator and takes an undefined value.
static Value generate_items(Machine *machine, const Value *given, UNUSED int variant) {
  Value pairs = given->kind == UNDEFINED ? *given : dict_view(machine, given, DICT_ITEMS);
  return new_generator(machine, pairs, YIELD_ALL, none_value());
}

static Value set_field(Machine *machine, const Value *given, UNUSED int variant) {
  Value *fields = expect_kind(machine, *given, 1 << NAMESPACE, "given an attribute").fields;
  if (!find_in_dict(machine, *fields, given[1])) *fields = copy_dict(machine, *fields, 1);
  put_in_dict(machine, fields, given[1], given[2]);
  return none_value();
}

const Builtin access_builtins[] = {
    {"[]", subscript, 2, 0},
    {"dict attribute", dict_attribute, 2, 0},
    {"slice", take_slice, 4, 0},
    {"length", measure, 1, 0},
    {"get", dict_get, 3, 0},
    {"keys", dict_view, 1, DICT_KEYS},
    {"values", dict_view, 1, DICT_VALUES},
    {"items", dict_view, 1, DICT_ITEMS},
    {"generate items", generate_items, 1, 0},
    {"set field", set_field, 3, 0},
    {0},
};

// Equality, order, `in`, and the tests of a value's kind.
#include "text/template/machine.h"

enum { LESS = 1, SAME = 2, GREATER = 4 };

static bool are_both(Value a, Value b, int kinds) {
  return is_among(a, kinds) && is_among(b, kinds);
}

static int order_numbers(Machine *machine, Value a, Value b) {
  if (are_both(a, b, INTEGERS)) return (a.integer > b.integer) - (a.integer < b.integer);
  double left = real_of(machine, a), right = real_of(machine, b);
  return (left > right) - (left < right);
}

// Returns how many items two lists or tuples start with in common.
static size_t count_common(Machine *machine, Value a, Value b) {
  size_t count = 0;
  go_deeper(machine);
  while (count < smaller(a.count, b.count) &&
         are_equal_values(machine, a.items[count], b.items[count]))
    count++;
  machine->depth--;
  return count;
}

static bool are_equal_dicts(Machine *machine, Value a, Value b) {
  bool are_equal = a.count == b.count;
  go_deeper(machine);
  for (size_t i = 0; i < a.count && are_equal; i++) {
    const Value *other = find_in_dict(machine, b, a.items[2 * i]);
    are_equal = other && are_equal_values(machine, a.items[2 * i + 1], *other);
  }
  machine->depth--;
  return are_equal;
}

bool are_equal_values(Machine *machine, Value a, Value b) {
  bool are_strings = are_both(a, b, STRINGS) || are_both(a, b, 1 << HUGE_INTEGER);
  spend_on_bytes(machine, are_strings && a.text.size == b.text.size ? a.text.size : 0);
  if (are_strings) return same_bytes(a.text, b.text);
  if (are_both(a, b, NUMBERS)) return order_numbers(machine, a, b) == 0;
  if (are_both(a, b, VIEWS)) raise_unsupported(machine, "a comparison of dict views");
  if (a.kind != b.kind) return false;
  switch (a.kind) {
    case UNDEFINED:
    case NONE: return true;
    case LIST:
    case TUPLE: return a.count == b.count && count_common(machine, a, b) == a.count;
    case DICT: return are_equal_dicts(machine, a, b);
    case NAMESPACE: return a.fields == b.fields;
    case GENERATOR: return a.generator == b.generator;
    default: raise_unsupported(machine, "a comparison of ranges or functions");
  }
}

int order_values(Machine *machine, Value a, Value b) {
  if (are_both(a, b, STRINGS)) {
    spend_on_bytes(machine, smaller(a.text.size, b.text.size));
    return compare_bytes(a.text, b.text);
  }
  spend_steps(machine, 1);
  if (are_both(a, b, NUMBERS)) return order_numbers(machine, a, b);
  if (a.kind != b.kind || !is_among(a, ROWS))
    raise_misuse(machine, is_among(a, NUMBERS | STRINGS | ROWS) ? b : a, "put in order here");
  size_t common = count_common(machine, a, b);
  if (common == smaller(a.count, b.count)) return (a.count > b.count) - (a.count < b.count);
  go_deeper(machine);
  int order = order_values(machine, a.items[common], b.items[common]);
  machine->depth--;
  return order;
}

size_t find_in_text(Machine *machine, Bytes text, Bytes word) {
  const uint8_t *found = word.size ? memmem(text.data, text.size, word.data, word.size) : text.data;
  size_t place = found ? (size_t)(found - text.data) : SIZE_MAX;
  spend_on_bytes(machine, found ? place + word.size : text.size);
  return place;
}

static Value test_equal(Machine *machine, const Value *given, int wanted) {
  return boolean_value(are_equal_values(machine, given[0], given[1]) == wanted);
}

static Value test_order(Machine *machine, const Value *given, int wanted) {
  int order = order_values(machine, given[0], given[1]);
  return boolean_value(wanted & (order < 0 ? LESS : order ? GREATER : SAME));
}

static Value test_in(Machine *machine, const Value *given, UNUSED int variant) {
  Value sought = given[0], whole = given[1], item;
  if (is_among(whole, STRINGS)) {
    expect_kind(machine, sought, STRINGS, "sought in a string");
    return boolean_value(find_in_text(machine, whole.text, sought.text) != SIZE_MAX);
  }
  if (whole.kind == DICT) return boolean_value(find_in_dict(machine, whole, sought));
  if (is_among(whole, 1 << DICT_KEYS | 1 << DICT_ITEMS) && !is_hashable(machine, sought))
    raise_misuse(machine, sought, "a key");
  for (Iterator items = {.source = whole}; next_item(machine, &items, &item);)
    if (are_equal_values(machine, item, sought)) return boolean_value(true);
  return boolean_value(false);
}

static Value test_kind(UNUSED Machine *machine, const Value *given, int kinds) {
  return boolean_value(is_among(*given, kinds));
}

static Value test_boolean(UNUSED Machine *machine, const Value *given, int wanted) {
  return boolean_value(given->kind == BOOLEAN && given->integer == wanted);
}

static Value test_not(UNUSED Machine *machine, const Value *given, UNUSED int variant) {
  return boolean_value(!is_true_value(*given));
}

static Value choose_default(UNUSED Machine *machine, const Value *given, UNUSED int variant) {
  return given[given->kind == UNDEFINED || (is_true_value(given[2]) && !is_true_value(*given))];
}

const Builtin comparison_builtins[] = {
    {"==", test_equal, 2, true},
    {"!=", test_equal, 2, false},
    {"<", test_order, 2, LESS},
    {"<=", test_order, 2, LESS | SAME},
    {">", test_order, 2, GREATER},
    {">=", test_order, 2, GREATER | SAME},
    {"in", test_in, 2, 0},
    {"not", test_not, 1, 0},
    {"default", choose_default, 3, 0},
    {"is true", test_boolean, 1, true},
    {"is false", test_boolean, 1, false},
    {"is defined", test_kind, 1, ~(1 << UNDEFINED)},
    {"is undefined", test_kind, 1, 1 << UNDEFINED},
    {"is none", test_kind, 1, 1 << NONE},
    {"is boolean", test_kind, 1, 1 << BOOLEAN},
    {"is integer", test_kind, 1, 1 << INTEGER | 1 << HUGE_INTEGER},
    {"is float", test_kind, 1, 1 << REAL},
    {"is number", test_kind, 1, NUMBERS},
    {"is string", test_kind, 1, STRINGS},
    {"is mapping", test_kind, 1, 1 << DICT},
    {"is sequence", test_kind, 1, SEQUENCES},
    {"is iterable", test_kind, 1, ITERABLES},
    {"is callable", test_kind, 1, CALLABLES},
    {0},
};

// The methods of Python's strings, and the filters that are made of them.
#include "text/template/machine.h"

enum { LEFT = 1, RIGHT = 2 };

static Bytes text_of(Machine *machine, Value value) {
  return expect_kind(machine, value, 1 << STRING, "used as a string").text;
}

// A negative count means that there is no limit.
static uint64_t limit_of(Machine *machine, Value count) {
  int64_t integer = expect_kind(machine, count, INTEGERS, "a count").integer;
  return integer < 0 ? UINT64_MAX : (uint64_t)integer;
}

static bool is_stripped(Machine *machine, Bytes character, Value set) {
  if (set.kind != NONE) return find_in_text(machine, set.text, character) != SIZE_MAX;
  uint32_t point;
  spend_steps(machine, 1);
  next_character(&character, &point);
  return is_python_space(point);
}

static Bytes strip_text(Machine *machine, Bytes text, Value set, int sides) {
  for (Bytes rest = text; sides & LEFT && text.size; text = rest)
    if (!is_stripped(machine, next_character(&rest, &(uint32_t){0}), set)) break;
  while (sides & RIGHT && text.size) {
    size_t last = text.size - 1;
    while (last && (text.data[last] & 0xc0) == 0x80) last--;
    if (!is_stripped(machine, slice_from(machine->trap, text, last), set)) break;
    text.size = last;
  }
  return text;
}

static Value strip(Machine *machine, const Value *given, int sides) {
  expect_kind(machine, given[0], given[1].kind == NONE ? STRINGS : 1 << STRING, "stripped");
  expect_kind(machine, given[1], STRINGS | 1 << NONE, "what is stripped");
  return (Value){given->kind, .text = strip_text(machine, given->text, given[1], sides)};
}

static size_t find_space(Machine *machine, Bytes text) {
  for (Bytes rest = text; rest.size;) {
    Bytes character = next_character(&rest, &(uint32_t){0});
    if (is_stripped(machine, character, none_value())) return (size_t)(character.data - text.data);
  }
  return SIZE_MAX;
}

static Value split(Machine *machine, const Value *given, UNUSED int variant) {
  bool at_spaces = given[1].kind == NONE;
  Bytes rest = text_of(machine, given[0]),
        separator = at_spaces ? bytes_of("") : text_of(machine, given[1]);
  if (!at_spaces && !separator.size) raise_error(machine, "the separator is empty");
  Value parts = {.kind = LIST};
  for (uint64_t left = limit_of(machine, given[2]);; left--) {
    if (at_spaces) rest = strip_text(machine, rest, none_value(), LEFT);
    if (at_spaces && !rest.size) return parts;
    size_t end = !left       ? SIZE_MAX
                 : at_spaces ? find_space(machine, rest)
                             : find_in_text(machine, rest, separator);
    grow_list(machine, &parts, string_value((Bytes){rest.data, smaller(end, rest.size)}));
    if (end == SIZE_MAX) return parts;
    rest = slice_from(machine->trap, rest, end + separator.size);
  }
}

static Value replace(Machine *machine, const Value *given, UNUSED int variant) {
  Bytes rest = text_of(machine, given[0]), old = text_of(machine, given[1]),
        new = text_of(machine, given[2]);
  size_t start = machine->output.count;
  for (uint64_t left = limit_of(machine, given[3]); left; left--) {
    size_t place = find_in_text(machine, rest, old);
    if (place == SIZE_MAX) break;
    emit_bytes(machine, (Bytes){rest.data, place});
    emit_bytes(machine, new);
    rest = slice_from(machine->trap, rest, place + old.size);
    if (!rest.size) break;
    if (!old.size) emit_bytes(machine, next_character(&rest, &(uint32_t){0}));
  }
  emit_bytes(machine, rest);
  return take_emitted(machine, start);
}

static Value has_affix(Machine *machine, const Value *given, int side) {
  Bytes text = expect_kind(machine, given[0], STRINGS, "used as a string").text;
  bool is_tuple = given[1].kind == TUPLE;
  for (size_t i = 0; i < (is_tuple ? given[1].count : 1); i++) {
    Bytes affix = expect_kind(machine, is_tuple ? given[1].items[i] : given[1], STRINGS,
                              "a string's start or end")
                      .text;
    spend_on_bytes(machine, affix.size);
    if (affix.size > text.size) continue;
    size_t offset = side == LEFT ? 0 : text.size - affix.size;
    if (same_bytes((Bytes){text.data + offset, affix.size}, affix)) return boolean_value(true);
  }
  return boolean_value(false);
}

static Value find(Machine *machine, const Value *given, UNUSED int variant) {
  Bytes text = text_of(machine, given[0]);
  text.size = find_in_text(machine, text, text_of(machine, given[1]));
  return integer_value(text.size == SIZE_MAX ? -1 : (int64_t)count_characters(machine, text));
}

// It takes the separator, the items, and a lambda that makes each a string.
static Value join(Machine *machine, const Value *given, UNUSED int variant) {
  Bytes separator = text_of(machine, given[0]);
  size_t start = machine->output.count;
  Iterator items = {.source = given[1]};
  Value item;
  for (bool is_first = true; next_item(machine, &items, &item); is_first = false) {
    if (!is_first) emit_bytes(machine, separator);
    item = apply_lambda(machine, given[2], item);
    emit_bytes(machine, expect_kind(machine, item, STRINGS, "joined").text);
  }
  return take_emitted(machine, start);
}

static bool ends_line(uint32_t point) {
  return (point >= '\n' && point <= '\r') || (point >= 0x1c && point <= 0x1e) || point == 0x85 ||
         point == 0x2028 || point == 0x2029;
}

static Value lines_of(Machine *machine, Bytes rest) {
  Value lines = {.kind = LIST};
  spend_steps(machine, rest.size);
  while (rest.size) {
    Bytes line = {rest.data, 0};
    uint32_t point = 0;
    while (rest.size && !ends_line(point)) {
      size_t size = next_character(&rest, &point).size;
      if (!ends_line(point)) line.size += size;
    }
    if (point == '\r' && rest.size && *rest.data == '\n') rest = slice_from(machine->trap, rest, 1);
    grow_list(machine, &lines, string_value(line));
  }
  return lines;
}

static Value split_lines(Machine *machine, const Value *given, UNUSED int variant) {
  return lines_of(machine, text_of(machine, *given));
}

Bytes indentation_of(Machine *machine, Value width) {
  if (width.kind == STRING) return width.text;
  size_t start = machine->output.count;
  for (int64_t i = expect_kind(machine, width, INTEGERS, "an indent").integer; i > 0; i--)
    emit_text(machine, " ");
  return take_emitted(machine, start).text;
}

// It takes the text, the width, and whether the first line and blank lines are indented.
static Value indent(Machine *machine, const Value *given, UNUSED int variant) {
  Bytes indentation = indentation_of(machine, given[1]);
  Value text =
      add_values(machine, string_value(text_of(machine, *given)), string_value(bytes_of("\n")));
  Value lines = lines_of(machine, text.text);
  size_t start = machine->output.count;
  for (size_t i = 0; i < lines.count; i++) {
    Bytes line = lines.items[i].text;
    if (i) emit_text(machine, "\n");
    if (i ? line.size || is_true_value(given[3]) : is_true_value(given[2]))
      emit_bytes(machine, indentation);
    emit_bytes(machine, line);
  }
  return take_emitted(machine, start);
}

const Builtin string_builtins[] = {
    {"strip", strip, 2, LEFT | RIGHT},
    {"lstrip", strip, 2, LEFT},
    {"rstrip", strip, 2, RIGHT},
    {"split", split, 3, 0},
    {"splitlines", split_lines, 1, 0},
    {"replace", replace, 4, 0},
    {"startswith", has_affix, 2, LEFT},
    {"endswith", has_affix, 2, RIGHT},
    {"find", find, 2, 0},
    {"join", join, 3, 0},
    {"indent", indent, 4, 0},
    {0},
};

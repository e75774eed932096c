// The filter `tojson`, which is Python's json.dumps.
#include <math.h>
#include <stdio.h>

#include "text/template/machine.h"

typedef struct {
  bool is_ascii, sorts_keys, has_lines;
  Bytes indent, comma, colon;
} Style;

static void emit_plain_run(Machine *machine, Bytes run) {
  size_t start = machine->output.count;
  spend_steps(machine, run.size);
  write_json_string(machine->trap, run, &machine->output);
  uint8_t *quoted = (uint8_t *)machine->output.items + start;
  machine->output.count -= 2;
  memmove(quoted, quoted + 1, machine->output.count - start);
}

static void emit_unit(Machine *machine, uint32_t unit) {
  char escape[16];
  snprintf(escape, sizeof escape, "\\u%04x", unit);
  emit_text(machine, escape);
}

static void emit_json_string(Machine *machine, const Style *style, Bytes text) {
  emit_text(machine, "\"");
  while (text.size) {
    size_t plain = 0;
    while (plain < text.size && (!style->is_ascii || text.data[plain] < 0x7f)) plain++;
    emit_plain_run(machine, (Bytes){text.data, plain});
    text = slice_from(machine->trap, text, plain);
    if (!text.size) break;
    uint32_t point;
    next_character(&text, &point);
    if (point >= 0x10000) emit_unit(machine, 0xd800 | (point - 0x10000) >> 10);
    emit_unit(machine, point >= 0x10000 ? 0xdc00 | (point & 0x3ff) : point);
  }
  emit_text(machine, "\"");
}

static void emit_scalar(Machine *machine, Value value) {
  expect_kind(machine, value, NUMBERS | 1 << NONE, "written as JSON");
  if (value.kind == REAL && isinf(value.real))
    write_json_float(machine->trap, value.real, &machine->output);
  else if (is_among(value, 1 << NONE | 1 << BOOLEAN))
    emit_text(machine, value.kind == NONE ? "null" : value.integer ? "true" : "false");
  else
    emit_str(machine, value);
}

static void emit_key(Machine *machine, const Style *style, Value key) {
  if (is_among(key, STRINGS)) {
    emit_json_string(machine, style, key.text);
  } else {
    emit_text(machine, "\"");
    emit_scalar(machine, key);
    emit_text(machine, "\"");
  }
  emit_bytes(machine, style->colon);
}

static void start_line(Machine *machine, const Style *style, size_t level) {
  if (!style->has_lines) return;
  emit_text(machine, "\n");
  while (level--) emit_bytes(machine, style->indent);
}

static void emit_json(Machine *machine, const Style *style, Value value, size_t level);

static void emit_container(Machine *machine, const Style *style, Value value, size_t level) {
  bool is_dict = value.kind == DICT;
  if (is_dict && style->sorts_keys) {
    value = copy_dict(machine, value, 0);
    sort_pairs(machine, value, false);
  }
  go_deeper(machine);
  emit_text(machine, is_dict ? "{" : "[");
  for (size_t i = 0; i < value.count; i++) {
    if (i) emit_bytes(machine, style->comma);
    start_line(machine, style, level + 1);
    if (is_dict) emit_key(machine, style, value.items[2 * i]);
    emit_json(machine, style, value.items[is_dict ? 2 * i + 1 : i], level + 1);
  }
  if (value.count) start_line(machine, style, level);
  emit_text(machine, is_dict ? "}" : "]");
  machine->depth--;
}

static void emit_json(Machine *machine, const Style *style, Value value, size_t level) {
  if (is_among(value, STRINGS))
    emit_json_string(machine, style, value.text);
  else if (is_among(value, ROWS | 1 << DICT))
    emit_container(machine, style, value, level);
  else
    emit_scalar(machine, value);
}

// It takes the value, ensure_ascii, indent, separators and sort_keys.
static Value to_json(Machine *machine, const Value *given, UNUSED int variant) {
  Value separators = given[3];
  Style style = {is_true_value(given[1]), is_true_value(given[4]), given[2].kind != NONE,
                 .comma = bytes_of(given[2].kind == NONE ? ", " : ","), bytes_of(": ")};
  if (style.has_lines) style.indent = indentation_of(machine, given[2]);
  if (separators.kind != NONE) {
    if (expect_kind(machine, separators, ROWS, "separators").count != 2)
      raise_error(machine, "tojson takes two separators");
    style.comma = expect_kind(machine, separators.items[0], 1 << STRING, "a separator").text;
    style.colon = expect_kind(machine, separators.items[1], 1 << STRING, "a separator").text;
  }
  size_t start = machine->output.count;
  emit_json(machine, &style, *given, 0);
  return take_emitted(machine, start);
}

const Builtin json_builtins[] = {{"tojson", to_json, 5, 0}, {0}};

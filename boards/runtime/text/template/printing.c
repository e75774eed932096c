// Python's str() and repr().
#include <stdio.h>

#include "text/template/machine.h"

enum { STEPS_PER_FLOAT = 200 };

static void emit_quoted(Machine *machine, Bytes text) {
  static const char escapes[] = "\\nrt", meanings[] = "\\\n\r\t";
  bool prefers_double = memchr(text.data, '\'', text.size) && !memchr(text.data, '"', text.size);
  const char *quote = prefers_double ? "\"" : "'";
  emit_text(machine, quote);
  while (text.size) {
    uint32_t point;
    Bytes character = next_character(&text, &point);
    const char *found = point < 0x80 ? memchr(meanings, (int)point, sizeof meanings - 1) : NULL;
    char escape[16] = "";
    if (found || point == (uint32_t)*quote)
      snprintf(escape, sizeof escape, "\\%c", found ? escapes[found - meanings] : *quote);
    else if (!is_printable(machine, point))
      snprintf(escape, sizeof escape,
               point < 0x100     ? "\\x%02x"
               : point < 0x10000 ? "\\u%04x"
                                 : "\\U%08x",
               point);
    emit_bytes(machine, *escape ? bytes_of(escape) : character);
  }
  emit_text(machine, quote);
}

static void emit_repr(Machine *machine, Value value);

static void emit_items(Machine *machine, Value value, const char *opener, const char *closer) {
  go_deeper(machine);
  emit_text(machine, opener);
  for (size_t i = 0; i < (value.kind == DICT ? 2 * value.count : value.count); i++) {
    if (i) emit_text(machine, value.kind == DICT && i % 2 ? ": " : ", ");
    emit_repr(machine, value.items[i]);
  }
  emit_text(machine, closer);
  machine->depth--;
}

static void emit_integer(Machine *machine, int64_t integer) {
  char digits[24];
  snprintf(digits, sizeof digits, "%" PRId64, integer);
  emit_text(machine, digits);
}

static void emit_repr(Machine *machine, Value value) {
  switch (value.kind) {
    case UNDEFINED: emit_text(machine, "Undefined"); break;
    case NONE: emit_text(machine, "None"); break;
    case BOOLEAN: emit_text(machine, value.integer ? "True" : "False"); break;
    case INTEGER: emit_integer(machine, value.integer); break;
    case HUGE_INTEGER: emit_bytes(machine, value.text); break;
    case REAL:
      spend_steps(machine, STEPS_PER_FLOAT);
      write_float(machine->trap, value.real, &machine->output);
      break;
    case STRING: emit_quoted(machine, value.text); break;
    case MARKUP:
      emit_text(machine, "Markup(");
      emit_quoted(machine, value.text);
      emit_text(machine, ")");
      break;
    case LIST: emit_items(machine, value, "[", "]"); break;
    case TUPLE: emit_items(machine, value, "(", value.count == 1 ? ",)" : ")"); break;
    case DICT: emit_items(machine, value, "{", "}"); break;
    case DICT_KEYS: emit_items(machine, value, "dict_keys([", "])"); break;
    case DICT_VALUES: emit_items(machine, value, "dict_values([", "])"); break;
    case DICT_ITEMS: emit_items(machine, value, "dict_items([", "])"); break;
    default: raise_unsupported(machine, "the text of a method, generator, range or namespace");
  }
}

void emit_str(Machine *machine, Value value) {
  if (is_among(value, STRINGS))
    emit_bytes(machine, value.text);
  else if (value.kind != UNDEFINED)
    emit_repr(machine, value);
}

Value str_of(Machine *machine, Value value) {
  if (!is_among(value, STRINGS)) {
    size_t start = machine->output.count;
    emit_str(machine, value);
    return take_emitted(machine, start);
  }
  value.kind = STRING;
  return value;
}

// A `kind` of 0 leaves either kind of string as it is.
static Value to_string(Machine *machine, const Value *given, int kind) {
  Value string = str_of(machine, *given);
  if (kind == MARKUP || (!kind && given->kind == MARKUP)) string.kind = MARKUP;
  return string;
}

const Builtin printing_builtins[] = {
    {"str", to_string, 1, STRING},
    {"string", to_string, 1, 0},
    {"safe", to_string, 1, MARKUP},
    {0},
};

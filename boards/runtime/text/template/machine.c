// The errors and limits of a template's run.
#include "text/template/machine.h"

#include <stdarg.h>
#include <stdio.h>

enum { LONGEST_EXCERPT = 240, ALLOCATION_OVERHEAD = 32 };

Bytes excerpt_of(Bytes text) {
  size_t size = smaller(text.size, LONGEST_EXCERPT);
  while (size && size < text.size && (text.data[size] & 0xc0) == 0x80) size--;
  return (Bytes){text.data, size};
}

void raise_error(Machine *machine, const char *format, ...) {
  char cause[SKD_MESSAGE_SIZE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);
  fail(machine->trap, SKD_INVALID, "the chat template failed on this conversation: %s", cause);
}

void raise_unsupported(Machine *machine, const char *what) {
  fail(machine->trap, SKD_UNSUPPORTED,
       "on this conversation the chat template needs %s, which skd lacks; use skdeploy run", what);
}

void raise_misuse(Machine *machine, Value value, const char *use) {
  static const char names[][16] = {[NONE] = "none",
                                   [BOOLEAN] = "a boolean",
                                   [INTEGER] = "an integer",
                                   [REAL] = "a float",
                                   [STRING] = "a string",
                                   [LIST] = "a list",
                                   [TUPLE] = "a tuple",
                                   [DICT_KEYS] = "a dict's keys",
                                   [DICT_VALUES] = "a dict's values",
                                   [DICT_ITEMS] = "a dict's items",
                                   [RANGE] = "a range",
                                   [DICT] = "a dict",
                                   [NAMESPACE] = "a namespace",
                                   [GENERATOR] = "a generator",
                                   [METHOD] = "a method",
                                   [FUNCTION] = "a function",
                                   [MACRO] = "a macro",
                                   [LAMBDA] = "a filter"};
  if (value.kind == UNDEFINED)
    raise_error(machine, "'%.*s' is undefined", TEXT(excerpt_of(value.text)));
  if (value.kind == HUGE_INTEGER) raise_unsupported(machine, "integers of over 64 bits");
  if (value.kind == MARKUP) raise_unsupported(machine, "that use of a text marked as safe");
  raise_error(machine, "%s cannot be %s", names[value.kind], use);
}

Value expect_kind(Machine *machine, Value value, int kinds, const char *use) {
  if (!is_among(value, kinds)) raise_misuse(machine, value, use);
  return value;
}

static _Noreturn void exceed(Machine *machine, int limit, const char *unit) {
  fail(machine->trap, SKD_TOO_LONG,
       "on this conversation the chat template passes the limit of %d %s; shorten the conversation",
       limit, unit);
}

void spend_steps(Machine *machine, size_t steps) {
  if (steps > MOST_TEMPLATE_STEPS - machine->steps)
    exceed(machine, MOST_TEMPLATE_STEPS / 1000000, "million steps");
  machine->steps += steps;
}

void go_deeper(Machine *machine) {
  spend_steps(machine, 1);
  if (++machine->depth > DEEPEST_TEMPLATE) exceed(machine, DEEPEST_TEMPLATE, "levels of nesting");
}

void *take_memory(Machine *machine, size_t count, size_t size) {
  uint64_t total =
      machine->memory + (uint64_t)smaller(count, UINT32_MAX) * size + ALLOCATION_OVERHEAD;
  if (total > MOST_TEMPLATE_MEMORY) exceed(machine, MOST_TEMPLATE_MEMORY >> 20, "MiB of memory");
  machine->memory = (size_t)total;
  return keep(machine->trap, &machine->arena, count, size);
}

void check_text_size(Machine *machine, uint64_t size) {
  if (size > LONGEST_TEMPLATE_TEXT) exceed(machine, LONGEST_TEMPLATE_TEXT >> 20, "MiB of text");
}

void emit_bytes(Machine *machine, Bytes text) {
  check_text_size(machine, (uint64_t)machine->output.count + text.size);
  spend_on_bytes(machine, text.size);
  write_bytes(machine->trap, text, &machine->output);
}

Value take_emitted(Machine *machine, size_t start) {
  Bytes emitted = slice_from(machine->trap, bytes_in(&machine->output), start);
  machine->output.count = start;
  if (!emitted.size) return string_value(bytes_of(""));
  void *copy = memcpy(take_memory(machine, emitted.size, 1), emitted.data, emitted.size);
  return string_value((Bytes){copy, emitted.size});
}

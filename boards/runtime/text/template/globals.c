// The functions that every template can call. Each takes a tuple and a dict of arguments.
#include <stdio.h>
#include <time.h>

#include "text/template/machine.h"

enum { LONGEST_RANGE = 100000 };  // as in Jinja's sandbox

static const Value *positional(Machine *machine, const Value *given, size_t least, size_t most) {
  size_t count = expect_kind(machine, given[0], 1 << TUPLE, "arguments").count;
  if (count < least || count > most)
    raise_error(machine, "a function has the wrong number of arguments");
  return given->items;
}

static const Value *only_positional(Machine *machine, const Value *given, size_t least,
                                    size_t most) {
  if (is_true_value(given[1])) raise_unsupported(machine, "a keyword argument of that function");
  return positional(machine, given, least, most);
}

static Value make_dict(Machine *machine, const Value *given, UNUSED int variant) {
  const Value *start = positional(machine, given, 0, 1);
  Value named = expect_kind(machine, given[1], 1 << DICT, "arguments"), dict;
  if (given->count && start->kind == DICT) {
    dict = copy_dict(machine, *start, named.count);
  } else {
    Value pairs = {.kind = LIST};
    if (given->count) pairs = expect_kind(machine, *start, ~(1 << UNDEFINED), "made a dict");
    pairs = remaining_items(machine, (Iterator){.source = pairs});
    dict = new_container(machine, DICT, pairs.count + named.count);
    for (size_t i = 0; i < pairs.count; i++) {
      Value pair = remaining_items(machine, (Iterator){.source = pairs.items[i]});
      if (pair.count != 2) raise_error(machine, "a dict is made of pairs");
      put_in_dict(machine, &dict, pair.items[0], pair.items[1]);
    }
  }
  for (size_t i = 0; i < named.count; i++)
    put_in_dict(machine, &dict, named.items[2 * i], named.items[2 * i + 1]);
  return dict;
}

static Value make_namespace(Machine *machine, const Value *given, UNUSED int variant) {
  Value *fields = take_memory(machine, 1, sizeof *fields);
  *fields = make_dict(machine, given, 0);
  return (Value){NAMESPACE, .fields = fields};
}

static Value make_range(Machine *machine, const Value *given, UNUSED int variant) {
  const Value *arguments = only_positional(machine, given, 1, 3);
  int64_t bounds[] = {0, 0, 1};
  for (size_t i = 0; i < given->count; i++) {
    int64_t bound = expect_kind(machine, arguments[i], INTEGERS, "a range's bound").integer;
    if (bound > INT64_MAX / 4 || bound < INT64_MIN / 4)
      raise_unsupported(machine, "so wide a range");
    bounds[given->count == 1 ? 1 : i] = bound;
  }
  int64_t step = bounds[2];
  if (!step) raise_error(machine, "a range's step cannot be zero");
  int64_t count = (bounds[1] - bounds[0] + step - (step < 0 ? -1 : 1)) / step;
  if (count > LONGEST_RANGE) raise_error(machine, "a range has over %d items", LONGEST_RANGE);
  return (Value){RANGE, {count < 0 ? 0 : (uint32_t)count}, .start = bounds[0], .step = step};
}

static Value raise_exception(Machine *machine, const Value *given, UNUSED int variant) {
  Bytes message = str_of(machine, *only_positional(machine, given, 1, 1)).text;
  raise_error(machine, "%.*s", TEXT(excerpt_of(message)));
}

// Names are always English, as on the host. The C library's would follow the program's locale.
static void emit_time_field(Machine *machine, const struct tm *time, char letter, bool is_padded) {
  static const char months[][10] = {"January",   "February", "March",    "April",
                                    "May",       "June",     "July",     "August",
                                    "September", "October",  "November", "December"};
  static const char days[][10] = {"Sunday",   "Monday", "Tuesday", "Wednesday",
                                  "Thursday", "Friday", "Saturday"};
  char field[32];
  if (letter && strchr("aAbB", letter))
    snprintf(field, sizeof field, "%.*s", letter >= 'a' ? 3 : 9,
             (letter | 0x20) == 'a' ? days[time->tm_wday] : months[time->tm_mon]);
  else if (letter == 'p')
    strcpy(field, time->tm_hour < 12 ? "AM" : "PM");
  else if (!letter || !strchr(is_padded ? "YymdejHIMSFT%" : "mdjHIMS", letter) ||
           !strftime(field, sizeof field, (char[]){'%', letter, '\0'}, time))
    raise_unsupported(machine, "that format of the time");
  const char *start = field;
  while (!is_padded && start[0] == '0' && start[1]) start++;
  emit_text(machine, start);
}

static Value format_now(Machine *machine, const Value *given, UNUSED int variant) {
  Bytes format =
      expect_kind(machine, *only_positional(machine, given, 1, 1), STRINGS, "a format").text;
  if (memchr(format.data, '\0', format.size)) raise_unsupported(machine, "that format of the time");
  time_t now = (time_t)machine->now;
  struct tm time;
  if (!(machine->template->fixed_time ? gmtime_r : localtime_r)(&now, &time))
    raise_error(machine, "the clock is out of range");
  size_t start = machine->output.count;
  for (size_t i = 0; i < format.size; i++) {
    if (format.data[i] != '%') {
      emit_bytes(machine, (Bytes){format.data + i, 1});
      continue;
    }
    bool is_padded = i + 1 == format.size || format.data[i + 1] != '-';
    i += is_padded ? 1 : 2;
    emit_time_field(machine, &time, i < format.size ? (char)format.data[i] : '\0', is_padded);
  }
  return take_emitted(machine, start);
}

const Builtin global_builtins[] = {
    {"dict", make_dict, 2, 0},          {"namespace", make_namespace, 2, 0},
    {"range", make_range, 2, 0},        {"raise_exception", raise_exception, 2, 0},
    {"strftime_now", format_now, 2, 0}, {0},
};

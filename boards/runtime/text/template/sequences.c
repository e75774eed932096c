// The filters that go through a sequence. Python has made a lambda of what they do with each item.
#include "text/template/machine.h"

static Value to_list(Machine *machine, const Value *given, UNUSED int variant) {
  return given->kind == LIST ? *given : remaining_items(machine, (Iterator){.source = *given});
}

static Value unpack(Machine *machine, const Value *given, UNUSED int variant) {
  Value items = is_among(*given, ROWS) ? *given : to_list(machine, given, 0);
  if (items.count != expect_kind(machine, given[1], INTEGERS, "a count").integer)
    raise_error(machine, "%" PRIu32 " values cannot be unpacked into %" PRId64, items.count,
                given[1].integer);
  return items;
}

static Value generate(Machine *machine, const Value *given, int yield) {
  bool is_skipped = yield != YIELD_UNIQUE && !is_true_value(*given);  // Even none is taken so.
  return new_generator(machine, is_skipped ? (Value){.kind = LIST} : *given, (Yield)yield,
                       given[1]);
}

static Value first(Machine *machine, const Value *given, UNUSED int variant) {
  Value item = undefined_value(bytes_of("the first item"));
  next_item(machine, &(Iterator){.source = *given}, &item);
  return item;
}

static Value last(Machine *machine, const Value *given, UNUSED int variant) {
  Value whole = expect_kind(machine, *given, SIZED, "asked for its last item");
  if (!is_among(whole, STRINGS)) whole = to_list(machine, given, 0);
  return get_item(machine, whole, integer_value(-1));
}

static Value reverse(Machine *machine, const Value *given, UNUSED int variant) {
  Value items = remaining_items(machine, (Iterator){.source = *given});
  for (size_t i = 0; i < items.count / 2; i++) {
    Value item = items.items[i];
    items.items[i] = items.items[items.count - 1 - i];
    items.items[items.count - 1 - i] = item;
  }
  if (given->kind == GENERATOR) return items;
  if (!is_among(*given, STRINGS)) return new_generator(machine, items, YIELD_ALL, none_value());
  size_t start = machine->output.count;
  for (size_t i = 0; i < items.count; i++) emit_bytes(machine, items.items[i].text);
  return (Value){given->kind, .text = take_emitted(machine, start).text};
}

static void merge_sort(Machine *machine, Value *pairs, Value *spare, size_t count, bool descends) {
  if (count < 2) return;
  size_t half = count / 2, left = 0, right = half;
  merge_sort(machine, pairs, spare, half, descends);
  merge_sort(machine, pairs + 2 * half, spare, count - half, descends);
  memcpy(spare, pairs, 2 * half * sizeof *pairs);
  for (Value *to = pairs; left < half; to += 2) {
    int order = right < count ? order_values(machine, pairs[2 * right], spare[2 * left]) : 0;
    bool takes_right = descends ? order > 0 : order < 0;
    memcpy(to, takes_right ? pairs + 2 * right++ : spare + 2 * left++, 2 * sizeof *to);
  }
}

void sort_pairs(Machine *machine, Value pairs, bool descends) {
  merge_sort(machine, pairs.items, take_memory(machine, pairs.count, sizeof(Value)), pairs.count,
             descends);
}

static Value sort(Machine *machine, const Value *given, UNUSED int variant) {
  Value items = remaining_items(machine, (Iterator){.source = *given});
  Value pairs = new_container(machine, DICT, items.count);
  for (; pairs.count < items.count; pairs.count++) {
    pairs.items[2 * pairs.count] = apply_lambda(machine, given[1], items.items[pairs.count]);
    pairs.items[2 * pairs.count + 1] = items.items[pairs.count];
  }
  sort_pairs(machine, pairs, expect_kind(machine, given[2], INTEGERS, "a direction").integer);
  for (size_t i = 0; i < items.count; i++) items.items[i] = pairs.items[2 * i + 1];
  return items;
}

static Value extreme(Machine *machine, const Value *given, int wants_most) {
  Value best = undefined_value(bytes_of("the least or greatest item")), best_key = {0}, item;
  for (Iterator items = {.source = *given}; next_item(machine, &items, &item);) {
    Value key = apply_lambda(machine, given[1], item);
    if (best_key.kind != MISSING) {
      int order = order_values(machine, key, best_key);
      if (wants_most ? order <= 0 : order >= 0) continue;
    }
    best = item;
    best_key = key;
  }
  return best;
}

static Value sum(Machine *machine, const Value *given, UNUSED int variant) {
  Value total = expect_kind(machine, given[2], ~STRINGS, "summed"), item;
  for (Iterator items = {.source = *given}; next_item(machine, &items, &item);) {
    total = add_values(machine, total, apply_lambda(machine, given[1], item));
    // Versions of Python round such a sum differently.
    if (total.kind == REAL) raise_unsupported(machine, "a sum of floats");
  }
  return total;
}

const Builtin sequence_builtins[] = {
    {"list", to_list, 1, 0},
    {"unpack", unpack, 2, 0},
    {"map", generate, 2, YIELD_MAPPED},
    {"select", generate, 2, YIELD_SELECTED},
    {"unique", generate, 2, YIELD_UNIQUE},
    {"first", first, 1, 0},
    {"last", last, 1, 0},
    {"reverse", reverse, 1, 0},
    {"sort", sort, 3, 0},
    {"min", extreme, 2, false},
    {"max", extreme, 2, true},
    {"sum", sum, 3, 0},
    {0},
};

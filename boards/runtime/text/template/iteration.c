// Iterators and generators. A generator is lazy and runs once, as Python's are: templates see both.
#include "text/template/machine.h"

typedef struct Generator {
  Iterator items;
  Yield yield;
  Value lambda;
  Value seen;  // the keys so far, for YIELD_UNIQUE
  bool is_running;
} Generator;

Value new_generator(Machine *machine, Value source, Yield yield, Value lambda) {
  Generator *generator = take_memory(machine, 1, sizeof *generator);
  *generator = (Generator){{.source = source}, yield, lambda, .seen = {.kind = LIST}};
  return (Value){GENERATOR, .generator = generator};
}

static bool is_new_key(Machine *machine, Generator *generator, Value key) {
  if (!is_hashable(machine, key)) raise_misuse(machine, key, "a key");
  for (size_t i = 0; i < generator->seen.count; i++)
    if (are_equal_values(machine, generator->seen.items[i], key)) return false;
  grow_list(machine, &generator->seen, key);
  return true;
}

static bool lets_through(Machine *machine, Generator *generator, Value *item) {
  if (generator->yield == YIELD_ALL) return true;
  Value result = apply_lambda(machine, generator->lambda, *item);
  if (generator->yield == YIELD_SELECTED) return is_true_value(result);
  if (generator->yield == YIELD_UNIQUE) return is_new_key(machine, generator, result);
  *item = result;
  return true;
}

static bool resume(Machine *machine, Generator *generator, Value *item) {
  if (generator->is_running) raise_error(machine, "a generator uses itself");
  generator->is_running = true;
  go_deeper(machine);
  bool has_item = next_item(machine, &generator->items, item);
  while (has_item && !lets_through(machine, generator, item))
    has_item = next_item(machine, &generator->items, item);
  machine->depth--;
  generator->is_running = false;
  return has_item;
}

bool next_item(Machine *machine, Iterator *iterator, Value *item) {
  const Value *source = &iterator->source;
  expect_kind(machine, *source, ITERABLES, "looped over");
  spend_steps(machine, 1);
  if (source->kind == GENERATOR) return resume(machine, source->generator, item);
  if (source->kind == UNDEFINED) return false;
  if (is_among(*source, STRINGS)) {
    Bytes rest = slice_from(machine->trap, source->text, iterator->at);
    if (!rest.size) return false;
    *item = string_value(next_character(&rest, &(uint32_t){0}));
    iterator->at += item->text.size;
    return true;
  }
  if (iterator->at == source->count) return false;
  size_t at = iterator->at++;
  if (source->kind == RANGE)
    *item = integer_value(source->start + (int64_t)at * source->step);
  else
    *item = source->items[source->kind == DICT ? 2 * at : at];
  return true;
}

Value remaining_items(Machine *machine, Iterator iterator) {
  Value list = {.kind = LIST}, item;
  while (next_item(machine, &iterator, &item)) grow_list(machine, &list, item);
  return list;
}

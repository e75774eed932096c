// `for`, and the fields of `loop`. Items are read no sooner than Jinja reads them, because the
// loop's condition may look at a namespace that its body changes.
#include "text/template/nodes.h"

typedef struct Loop {
  struct Loop *outer;
  Iterator items;
  uint32_t slot, condition;
  Value previous, current, next;  // Each is MISSING while there is none.
  int64_t index0, length;         // The length is 0 until it is asked for.
} Loop;

static bool meets_condition(Machine *machine, const Loop *loop, Value item) {
  if (!loop->condition) return true;
  Loop *running = machine->loop;
  machine->loop = loop->outer;
  *slot_at(machine, loop->slot) = item;
  bool is_met = is_true_value(evaluate_node(machine, loop->condition));
  machine->loop = running;
  return is_met;
}

static bool read_item(Machine *machine, Loop *loop, Value *found) {
  for (Value item; next_item(machine, &loop->items, &item);) {
    if (!meets_condition(machine, loop, item)) continue;
    *found = item;
    return true;
  }
  return false;
}

static bool has_next(Machine *machine, Loop *loop) {
  return loop->next.kind != MISSING || read_item(machine, loop, &loop->next);
}

static int64_t count_items(Machine *machine, Loop *loop) {
  Value rest = {.kind = LIST}, item;
  while (read_item(machine, loop, &item)) grow_list(machine, &rest, item);
  loop->items = (Iterator){.source = rest};
  loop->condition = 0;
  return loop->index0 + 1 + (loop->next.kind != MISSING) + rest.count;
}

Value loop_field(Machine *machine, uint32_t field) {
  Loop *loop = machine->loop;
  if (!loop) damaged(machine->trap, "a loop's field is outside a loop");
  switch (field) {
    case LOOP_INDEX0: return integer_value(loop->index0);
    case LOOP_LENGTH:
      if (!loop->length) loop->length = count_items(machine, loop);
      return integer_value(loop->length);
    case LOOP_LAST: return boolean_value(!has_next(machine, loop));
    case LOOP_PREVIOUS:
      return loop->index0 ? loop->previous : undefined_value(bytes_of("loop.previtem"));
    case LOOP_NEXT:
      return has_next(machine, loop) ? loop->next : undefined_value(bytes_of("loop.nextitem"));
    default: damaged(machine->trap, "a loop's field is unknown");
  }
}

void run_for_loop(Machine *machine, TemplateNode node) {
  Loop loop = {machine->loop,
               {.source = evaluate_operand(machine, node, 1)},
               .slot = operand(machine, node, 0),
               .condition = operand(machine, node, 2)};
  bool has_finished_body = false, is_broken = false;
  machine->loop = &loop;
  for (; !is_broken && has_next(machine, &loop); loop.index0++) {
    loop.previous = loop.current;
    *slot_at(machine, loop.slot) = loop.current = loop.next;
    loop.next.kind = MISSING;
    evaluate_operand(machine, node, 3);
    has_finished_body |= machine->flow == GOING_ON;
    is_broken = machine->flow == BREAKING;
    machine->flow = GOING_ON;
  }
  machine->loop = loop.outer;
  // Jinja also runs `else` if every pass ended in `break` or `continue`.
  if (!has_finished_body) evaluate_operand(machine, node, 4);
}

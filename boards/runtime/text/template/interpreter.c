// Walks a compiled template's nodes.
#include "text/template/nodes.h"

// These are kept out of evaluate_node, whose frame is on the stack once for each level of nesting.
#define APART __attribute__((noinline)) static

static Bytes text_operand(Machine *machine, TemplateNode node) {
  return slice(machine->trap, machine->texts, operand(machine, node, 0), operand(machine, node, 1));
}

APART Value make_number(Machine *machine, TemplateNode node) {
  uint64_t bits = (uint64_t)operand(machine, node, 1) << 32 | operand(machine, node, 0);
  return (Value){node.operation == OP_REAL ? REAL : INTEGER, .integer = (int64_t)bits};
}

APART Value make_row(Machine *machine, TemplateNode node) {
  Value row = new_container(machine, node.operation == OP_LIST ? LIST : TUPLE, node.count);
  for (; row.count < node.count; row.count++)
    row.items[row.count] = evaluate_operand(machine, node, row.count);
  return row;
}

APART Value make_dict(Machine *machine, TemplateNode node) {
  Value dict = new_container(machine, DICT, node.count / 2);
  for (uint32_t i = 0; i + 1 < node.count; i += 2) {
    Value key = evaluate_operand(machine, node, i);
    put_in_dict(machine, &dict, key, evaluate_operand(machine, node, i + 1));
  }
  return dict;
}

static const Builtin *builtin_at(Machine *machine, uint32_t index, uint32_t arity) {
  const Builtin *builtin =
      machine->builtins[checked_index(machine->trap, index, machine->builtin_count)];
  if (builtin->arity != arity) damaged(machine->trap, "a builtin has the wrong arguments");
  return builtin;
}

APART Value call_builtin(Machine *machine, TemplateNode node) {
  const Builtin *builtin = builtin_at(machine, operand(machine, node, 0), node.count - 1);
  Value given[MOST_BUILTIN_ARGUMENTS];
  for (uint32_t i = 0; i < builtin->arity; i++) given[i] = evaluate_operand(machine, node, i + 1);
  return builtin->run(machine, given, builtin->variant);
}

APART Value make_lambda(Machine *machine, TemplateNode node) {
  Value *captured = take_memory(machine, 1, sizeof *captured);
  *captured = evaluate_operand(machine, node, 1);
  return (Value){LAMBDA, {operand(machine, node, 0)}, .items = captured};
}

Value apply_lambda(Machine *machine, Value lambda, Value argument) {
  expect_kind(machine, lambda, 1 << LAMBDA, "a filter");
  Value saved[LAMBDA_SLOTS];
  memcpy(saved, machine->slots, sizeof saved);
  machine->slots[ARGUMENT_SLOT] = argument;
  machine->slots[CAPTURED_SLOT] = *lambda.items;
  go_deeper(machine);
  Value result = evaluate_node(machine, lambda.index);
  machine->depth--;
  memcpy(machine->slots, saved, sizeof saved);
  return result;
}

// A macro's parameters have its first slots. Those that are not given stay MISSING.
APART void bind_arguments(Machine *machine, TemplateNode macro, Value listed, Value named) {
  enum { FIRST_NAME = 3 };
  uint32_t count = macro.count - FIRST_NAME, matched = 0;
  if (listed.count > count) raise_error(machine, "a macro has too many arguments");
  for (uint32_t i = 0; i < count; i++) {
    const Value *given = i < listed.count ? &listed.items[i] : NULL;
    if (!given &&
        (given = find_in_dict(machine, named, evaluate_operand(machine, macro, FIRST_NAME + i))))
      matched++;
    if (given) *slot_at(machine, operand(machine, macro, 0) + i) = *given;
  }
  if (matched < named.count) raise_error(machine, "a macro has an unexpected keyword argument");
}

// Each macro has slots of its own. They are saved around a call, in case it calls itself.
static Value run_macro(Machine *machine, TemplateNode macro, const Value *arguments) {
  uint32_t first = operand(machine, macro, 0), count = operand(machine, macro, 1);
  Value *slots = slot_at(machine, first);
  checked_index(machine->trap, count, machine->slot_count - first + 1);
  spend_steps(machine, count);
  append(machine->trap, &machine->saved_slots, slots, count, sizeof *slots);
  memset(slots, 0, count * sizeof *slots);
  bind_arguments(machine, macro, arguments[0], arguments[1]);
  size_t start = machine->output.count;
  evaluate_operand(machine, macro, 2);
  machine->saved_slots.count -= count;
  if (count)
    memcpy(slots, (Value *)machine->saved_slots.items + machine->saved_slots.count,
           count * sizeof *slots);
  return take_emitted(machine, start);
}

APART Value call(Machine *machine, TemplateNode node) {
  Value callee = evaluate_operand(machine, node, 0), arguments[2];
  arguments[0] = expect_kind(machine, evaluate_operand(machine, node, 1), 1 << TUPLE, "arguments");
  arguments[1] = expect_kind(machine, evaluate_operand(machine, node, 2), 1 << DICT, "arguments");
  if (callee.kind == METHOD) raise_unsupported(machine, "a method that was stored before its call");
  expect_kind(machine, callee, 1 << MACRO | 1 << FUNCTION, "called");
  if (callee.kind == MACRO)
    return run_macro(machine, template_node(machine, callee.index), arguments);
  const Builtin *function = builtin_at(machine, callee.index, COUNT(arguments));
  return function->run(machine, arguments, function->variant);
}

APART void capture(Machine *machine, TemplateNode node) {
  size_t start = machine->output.count;
  evaluate_operand(machine, node, 1);
  *slot_at(machine, operand(machine, node, 0)) = take_emitted(machine, start);
}

static uint32_t choose_branch(Machine *machine, TemplateNode node) {
  uint32_t place = 0;
  for (; place + 1 < node.count; place += 2)
    if (is_true_value(evaluate_operand(machine, node, place))) return place + 1;
  return place;
}

static Value run_node(Machine *machine, TemplateNode node) {
  Value value;
  const Value *found;
  switch (node.operation) {
    case OP_NONE: break;
    case OP_BOOLEAN: return boolean_value(operand(machine, node, 0));
    case OP_INTEGER:
    case OP_REAL: return make_number(machine, node);
    case OP_STRING: return string_value(text_operand(machine, node));
    case OP_UNDEFINED: return undefined_value(text_operand(machine, node));
    case OP_FUNCTION: return (Value){.kind = FUNCTION, .index = operand(machine, node, 0)};
    case OP_LIST:
    case OP_TUPLE: return make_row(machine, node);
    case OP_DICT: return make_dict(machine, node);
    case OP_GLOBAL:
      found = find_in_dict(machine, machine->globals, evaluate_operand(machine, node, 0));
      return found ? *found : evaluate_operand(machine, node, 1);
    case OP_LOAD:
      found = slot_at(machine, operand(machine, node, 0));
      return found->kind != MISSING ? *found : evaluate_operand(machine, node, 1);
    case OP_STORE:
      value = evaluate_operand(machine, node, 1);
      return *slot_at(machine, operand(machine, node, 0)) = value;
    case OP_AND:
    case OP_OR:
      value = evaluate_operand(machine, node, 0);
      return is_true_value(value) == (node.operation == OP_OR) ? value
                                                               : evaluate_operand(machine, node, 1);
    case OP_IF: return evaluate_operand(machine, node, choose_branch(machine, node));
    case OP_BUILTIN: return call_builtin(machine, node);
    case OP_LAMBDA: return make_lambda(machine, node);
    case OP_MACRO: return (Value){.kind = MACRO, .index = node.index};
    case OP_CALL: return call(machine, node);
    case OP_BLOCK:
      for (uint32_t i = 0; i < node.count && machine->flow == GOING_ON; i++)
        evaluate_operand(machine, node, i);
      break;
    case OP_WRITE: emit_str(machine, evaluate_operand(machine, node, 0)); break;
    case OP_CAPTURE: capture(machine, node); break;
    case OP_FOR: run_for_loop(machine, node); break;
    case OP_LOOP: return loop_field(machine, operand(machine, node, 0));
    case OP_BREAK: machine->flow = BREAKING; break;
    case OP_CONTINUE: machine->flow = CONTINUING; break;
    default: damaged(machine->trap, "an operation is unknown");
  }
  return none_value();
}

Value evaluate_node(Machine *machine, uint32_t index) {
  go_deeper(machine);
  Value value = run_node(machine, template_node(machine, index));
  machine->depth--;
  return value;
}

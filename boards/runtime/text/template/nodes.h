// A compiled template is a tree of nodes. deploy/text/tables/template_nodes.py has the same list.
//
// A node is a word that holds its operation and, above the low byte, how many words follow. Each
// of those is another node's index in words, unless it is named otherwise below. A text takes two
// words, an offset and a size. Python has resolved Jinja's scopes, so a variable is a slot's
// number.
#pragma once

#include "text/template/machine.h"

typedef enum {
  OP_NONE,
  OP_BOOLEAN,    // 0 or 1
  OP_INTEGER,    // its low and high words
  OP_REAL,       // a double's low and high words
  OP_STRING,     // text
  OP_UNDEFINED,  // text: the name that errors give
  OP_FUNCTION,   // a builtin's number
  OP_LIST,       // items
  OP_TUPLE,      // items
  OP_DICT,       // keys and values, in turn
  OP_GLOBAL,     // name, and the value if the caller gave none
  OP_LOAD,       // slot, and the value if it is missing
  OP_STORE,      // slot, value; gives that value
  OP_AND,        // left, right
  OP_OR,         // left, right
  OP_IF,         // conditions and results in turn, then the result if none holds
  OP_BUILTIN,    // a builtin's number, arguments
  OP_LAMBDA,     // body, captured value
  OP_MACRO,      // first slot, number of slots, body, the names of the parameters
  OP_CALL,       // macro or function, tuple of arguments, dict of arguments
  OP_BLOCK,      // statements
  OP_WRITE,      // value
  OP_CAPTURE,    // slot, and the statement whose output is stored there
  OP_FOR,        // slot, items, condition or 0, body, else
  OP_LOOP,       // a LoopField
  OP_BREAK,
  OP_CONTINUE,
} Operation;

typedef enum { LOOP_INDEX0, LOOP_LENGTH, LOOP_LAST, LOOP_PREVIOUS, LOOP_NEXT } LoopField;

// A lambda's body finds its argument and its captured value in these slots.
enum { ARGUMENT_SLOT, CAPTURED_SLOT, LAMBDA_SLOTS };

typedef struct {
  Operation operation;
  uint32_t index, count;
} TemplateNode;

static inline uint32_t node_word(Machine *machine, uint64_t index) {
  return (uint32_t)read_uint(machine->trap, machine->nodes, 4 * index, 4);
}

static inline TemplateNode template_node(Machine *machine, uint32_t index) {
  uint32_t head = node_word(machine, index);
  return (TemplateNode){head & 0xff, index, head >> 8};
}

static inline uint32_t operand(Machine *machine, TemplateNode node, uint32_t place) {
  return node_word(machine,
                   node.index + UINT64_C(1) + checked_index(machine->trap, place, node.count));
}

static inline Value *slot_at(Machine *machine, uint32_t slot) {
  return machine->slots + checked_index(machine->trap, slot, machine->slot_count);
}

// A statement gives None.
Value evaluate_node(Machine *machine, uint32_t index);

static inline Value evaluate_operand(Machine *machine, TemplateNode node, uint32_t place) {
  return evaluate_node(machine, operand(machine, node, place));
}

void run_for_loop(Machine *machine, TemplateNode node);
Value loop_field(Machine *machine, uint32_t field);

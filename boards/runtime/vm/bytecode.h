// The VM's instruction set: what each opcode does, and how its operands are laid out.
#pragma once

#include "base.h"

// Most opcodes come in several widths that share one action; the layout tells them apart.
// clang-format off
typedef enum {
  // Numbers in, a number out: scalar.c.
  MOVE, SELECT, ADD, SUBTRACT, MULTIPLY, MULTIPLY_ADD, DIVIDE_S, DIVIDE_U, REMAINDER_S, REMAINDER_U,
  MIN_S, MIN_U, MAX_S, MAX_U, ABS, NOT, AND, OR, XOR, SHIFT_LEFT, SHIFT_RIGHT_S, SHIFT_RIGHT_U,
  LEADING_ZEROS, EXTEND_S, EXTEND_U, EQUAL, NOT_EQUAL, LESS_S, LESS_U, NOT_ZERO,
  FLOAT_UNARY, FLOAT_BINARY, FLOAT_MULTIPLY_ADD, FLOAT_COMPARE, FLOAT_IS_NAN, FLOAT_FROM_S,
  FLOAT_FROM_U, FLOAT_TO_INTEGER,
  // Those that need the frame or the module: vm.c.
  NOTHING, SWITCH, LOAD_GLOBAL, STORE_GLOBAL, LOAD_GLOBAL_REF, STORE_GLOBAL_REF,
  CONSTANT_REF, COPY_REF, SELECT_REF, SWITCH_REF, SAME_REF, OTHER_REF, SOME_REF, DISCARD_REFS,
  LIST_SIZE, LIST_ITEM, BUFFER_ALLOCATE, BUFFER_SIZE, BUFFER_LOAD_S, BUFFER_LOAD_U, BUFFER_STORE,
  BRANCH, BRANCH_IF, BRANCH_TABLE, CALL, RETURN, FAIL, IMPORT_RESOLVED,
} Action;
// clang-format on

// FLOAT_COMPARE is true for the outcomes in its mask.
enum { WHEN_LESS = 1, WHEN_EQUAL = 2, WHEN_GREATER = 4, WHEN_UNORDERED = 8 };

// A layout has a letter for each field that follows the opcode. Registers are u16.
//   i s I  a register read as 32 bits zero-extended, 32 bits sign-extended, or 64 bits
//   r      a reference register            >  the next register takes the result
//   4 8    a constant of that many bytes   t  a type's index, which we skip
//   l      a list of registers             g  a list of sizes, one for each parameter of a call
//   p      a place in the code             b  a place, then pairs of registers to copy on the way
//   m      a message                       T  a u16 count, then that many `b`
typedef struct {
  const char *layout;
  Action action;
  unsigned detail;  // a width in bytes, or a comparison's mask
  float (*unary)(float);
  float (*binary)(float, float);
} Opcode;

// The flags on a reference register's number.
enum { REGISTER_IS_REFERENCE = 0x8000, REGISTER_MOVES = 0x4000, REGISTER_INDEX = 0x3fff };

typedef struct {
  uint64_t place;
  Bytes copies;
} Branch;

typedef struct {
  const Opcode *opcode;
  size_t operand_count;
  struct {
    char type;
    uint64_t field;  // a register's number, or a constant
  } operands[3], result;
  Bytes lists[2], segments, message;
  Branch branches[2];
  bool resumes_elsewhere;  // a call that continues at branches[0]
  uint64_t case_count, first_case;
} Instruction;

// Each reads at `*place` and advances it.
void decode(Trap *trap, Bytes code, uint64_t *place, Instruction *instruction);
Branch decode_branch(Trap *trap, Bytes code, uint64_t *place);

// Names any opcode that we lack, before anything runs.
void check_instructions(Trap *trap, Bytes code);

// opcodes.c; an entry without a layout is an opcode that we lack.
enum { FLOAT_PREFIX = 0xe0 };
extern const Opcode core_opcodes[256], float_opcodes[256];

// scalar.c
uint64_t compute(Trap *trap, const Opcode *opcode, const uint64_t operands[3]);
uint64_t sign_extend(uint64_t value, unsigned width);

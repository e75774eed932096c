// Arithmetic for the VM. Operands arrive extended to 64 bits, and a 32-bit result is cut later.
#include <math.h>

#include "vm/bytecode.h"

uint64_t sign_extend(uint64_t value, unsigned width) {
  unsigned unused = 64 - 8 * width;
  return (uint64_t)((int64_t)(value << unused) >> unused);
}

static uint64_t divide(Trap *trap, Action action, uint64_t a, uint64_t b) {
  if (b == 0) fail(trap, SKD_DAMAGED, "the module divided an integer by zero");
  if (action == DIVIDE_U) return a / b;
  if (action == REMAINDER_U) return a % b;
  // The most negative number over -1 would trap.
  if ((int64_t)b == -1) return action == DIVIDE_S ? -a : 0;
  return (uint64_t)(action == DIVIDE_S ? (int64_t)a / (int64_t)b : (int64_t)a % (int64_t)b);
}

static unsigned compare(float a, float b) {
  return a < b ? WHEN_LESS : a == b ? WHEN_EQUAL : a > b ? WHEN_GREATER : WHEN_UNORDERED;
}

static uint64_t compute_float(const Opcode *opcode, const uint64_t operands[3]) {
  float a = float_from_bits(operands[0]), b = float_from_bits(operands[1]);
  switch (opcode->action) {
    case FLOAT_UNARY: return bits_of_float(opcode->unary(a));
    case FLOAT_BINARY: return bits_of_float(opcode->binary(a, b));
    case FLOAT_MULTIPLY_ADD: return bits_of_float(a * b + float_from_bits(operands[2]));
    case FLOAT_COMPARE: return (compare(a, b) & opcode->detail) != 0;
    case FLOAT_IS_NAN: return a != a;
    case FLOAT_FROM_S: return bits_of_float((float)(int64_t)operands[0]);
    case FLOAT_FROM_U: return bits_of_float((float)operands[0]);
    default: return (uint64_t)llroundf(a);  // The VM's casts round; they do not truncate.
  }
}

uint64_t compute(Trap *trap, const Opcode *opcode, const uint64_t operands[3]) {
  uint64_t a = operands[0], b = operands[1], c = operands[2];
  int64_t signed_a = (int64_t)a, signed_b = (int64_t)b;
  unsigned bits = 8 * opcode->detail;
  switch (opcode->action) {
    case MOVE: return a;
    case SELECT: return a ? b : c;
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case MULTIPLY_ADD: return a * b + c;
    case DIVIDE_S:
    case DIVIDE_U:
    case REMAINDER_S:
    case REMAINDER_U: return divide(trap, opcode->action, a, b);
    case MIN_S: return signed_a < signed_b ? a : b;
    case MIN_U: return a < b ? a : b;
    case MAX_S: return signed_a > signed_b ? a : b;
    case MAX_U: return a > b ? a : b;
    case ABS: return signed_a < 0 ? -a : a;
    case NOT: return ~a;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    case SHIFT_LEFT: return a << (b & (bits - 1));
    case SHIFT_RIGHT_S: return (uint64_t)(signed_a >> (b & (bits - 1)));
    case SHIFT_RIGHT_U: return a >> (b & (bits - 1));
    case LEADING_ZEROS: return a ? (unsigned)__builtin_clzll(a) - (64 - bits) : bits;
    case EXTEND_S: return sign_extend(a, opcode->detail);
    case EXTEND_U: return a & ((UINT64_C(1) << bits) - 1);
    case EQUAL: return a == b;
    case NOT_EQUAL: return a != b;
    case LESS_S: return signed_a < signed_b;
    case LESS_U: return a < b;
    case NOT_ZERO: return a != 0;
    default: return compute_float(opcode, operands);
  }
}

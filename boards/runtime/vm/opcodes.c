// The opcodes of bytecode version 17 that we execute. bytecode.h explains the layouts.
#include <math.h>

#include "vm/bytecode.h"

#define OP(layout_, action_) {.layout = layout_, .action = action_}
#define WITH(layout_, action_, detail_) {.layout = layout_, .action = action_, .detail = detail_}
#define UNARY(function) {.layout = "i>i", .action = FLOAT_UNARY, .unary = function}
#define BINARY(function) {.layout = "ii>i", .action = FLOAT_BINARY, .binary = function}
#define COMPARE(mask) WITH("ii>i", FLOAT_COMPARE, mask)

// clang-format off
const Opcode core_opcodes[256] = {
    // Globals, at a constant offset or at one in a register.
    [0x00] = WITH("4>i", LOAD_GLOBAL, 4),  [0x01] = WITH("4i", STORE_GLOBAL, 4),
    [0x02] = WITH("i>i", LOAD_GLOBAL, 4),  [0x03] = WITH("ii", STORE_GLOBAL, 4),
    [0x04] = WITH("4>I", LOAD_GLOBAL, 8),  [0x05] = WITH("4I", STORE_GLOBAL, 8),
    [0x06] = WITH("i>I", LOAD_GLOBAL, 8),  [0x07] = WITH("iI", STORE_GLOBAL, 8),
    [0x08] = OP("4t>r", LOAD_GLOBAL_REF),  [0x09] = OP("4tr", STORE_GLOBAL_REF),
    [0x0a] = OP("it>r", LOAD_GLOBAL_REF),  [0x0b] = OP("itr", STORE_GLOBAL_REF),

    // Constants. An operand that is absent reads as zero or null.
    [0x0c] = OP(">i", MOVE),               [0x0d] = OP("4>i", MOVE),
    [0x0e] = OP(">I", MOVE),               [0x0f] = OP("8>I", MOVE),
    [0x10] = OP(">r", COPY_REF),           [0x11] = OP("4>r", CONSTANT_REF),

    // Integers: i32 on the left, i64 on the right.
    [0x1c] = OP("iii>i", SELECT),          [0x1d] = OP("iII>I", SELECT),
    [0x1f] = OP("iil>i", SWITCH),          [0x20] = OP("iIl>I", SWITCH),
    [0x22] = OP("ii>i", ADD),              [0x2a] = OP("II>I", ADD),
    [0x23] = OP("ii>i", SUBTRACT),         [0x2b] = OP("II>I", SUBTRACT),
    [0x24] = OP("ii>i", MULTIPLY),         [0x2c] = OP("II>I", MULTIPLY),
    [0x25] = OP("ss>i", DIVIDE_S),         [0x2d] = OP("II>I", DIVIDE_S),
    [0x26] = OP("ii>i", DIVIDE_U),         [0x2e] = OP("II>I", DIVIDE_U),
    [0x27] = OP("ss>i", REMAINDER_S),      [0x2f] = OP("II>I", REMAINDER_S),
    [0x28] = OP("ii>i", REMAINDER_U),      [0x30] = OP("II>I", REMAINDER_U),
    [0x29] = OP("iii>i", MULTIPLY_ADD),    [0x31] = OP("III>I", MULTIPLY_ADD),
    [0x32] = OP("i>i", NOT),               [0x36] = OP("I>I", NOT),
    [0x33] = OP("ii>i", AND),              [0x37] = OP("II>I", AND),
    [0x34] = OP("ii>i", OR),               [0x38] = OP("II>I", OR),
    [0x35] = OP("ii>i", XOR),              [0x39] = OP("II>I", XOR),
    [0x3a] = WITH("ii>i", SHIFT_LEFT, 4),     [0x3d] = WITH("Ii>I", SHIFT_LEFT, 8),
    [0x3b] = WITH("si>i", SHIFT_RIGHT_S, 4),  [0x3e] = WITH("Ii>I", SHIFT_RIGHT_S, 8),
    [0x3c] = WITH("ii>i", SHIFT_RIGHT_U, 4),  [0x3f] = WITH("Ii>I", SHIFT_RIGHT_U, 8),
    [0x75] = WITH("i>i", LEADING_ZEROS, 4),   [0x76] = WITH("I>I", LEADING_ZEROS, 8),
    [0x77] = OP("s>i", ABS),               [0x78] = OP("I>I", ABS),
    [0x7a] = OP("ss>i", MIN_S),            [0x7e] = OP("II>I", MIN_S),
    [0x7b] = OP("ii>i", MIN_U),            [0x7f] = OP("II>I", MIN_U),
    [0x7c] = OP("ss>i", MAX_S),            [0x80] = OP("II>I", MAX_S),
    [0x7d] = OP("ii>i", MAX_U),            [0x81] = OP("II>I", MAX_U),
    [0x49] = OP("ii>i", EQUAL),            [0x4e] = OP("II>i", EQUAL),
    [0x4a] = OP("ii>i", NOT_EQUAL),        [0x4f] = OP("II>i", NOT_EQUAL),
    [0x4b] = OP("ss>i", LESS_S),           [0x50] = OP("II>i", LESS_S),
    [0x4c] = OP("ii>i", LESS_U),           [0x51] = OP("II>i", LESS_U),
    [0x4d] = OP("i>i", NOT_ZERO),          [0x52] = OP("I>i", NOT_ZERO),

    // Truncations, then extensions.
    [0x40] = WITH("i>i", EXTEND_U, 1),     [0x41] = WITH("i>i", EXTEND_U, 2),
    [0x42] = OP("I>i", MOVE),
    [0x43] = WITH("i>i", EXTEND_S, 1),     [0x44] = WITH("i>i", EXTEND_U, 1),
    [0x45] = WITH("i>i", EXTEND_S, 2),     [0x46] = WITH("i>i", EXTEND_U, 2),
    [0x47] = OP("s>I", MOVE),              [0x48] = OP("i>I", MOVE),

    // References.
    [0x1e] = OP("itrr>r", SELECT_REF),     [0x21] = OP("itrl>r", SWITCH_REF),
    [0x53] = OP("rr>i", SAME_REF),         [0x54] = OP("rr>i", OTHER_REF),
    [0x55] = OP("r>i", SOME_REF),          [0x85] = OP("l", DISCARD_REFS),
    [0x82] = OP("rt>r", COPY_REF),         [0x86] = OP("r>r", COPY_REF),
    [0x14] = OP("r>i", LIST_SIZE),         [0x1a] = OP("rit>r", LIST_ITEM),

    // Byte buffers.
    [0x62] = WITH("rI>i", BUFFER_LOAD_U, 1),  [0x63] = WITH("rI>i", BUFFER_LOAD_S, 1),
    [0x64] = WITH("rI>i", BUFFER_LOAD_U, 2),  [0x65] = WITH("rI>i", BUFFER_LOAD_S, 2),
    [0x66] = WITH("rI>i", BUFFER_LOAD_U, 4),  [0x67] = WITH("rI>I", BUFFER_LOAD_U, 8),
    [0x68] = WITH("rIi", BUFFER_STORE, 1),    [0x69] = WITH("rIi", BUFFER_STORE, 2),
    [0x6a] = WITH("rIi", BUFFER_STORE, 4),    [0x6b] = WITH("rII", BUFFER_STORE, 8),
    [0x6c] = OP("Ii>r", BUFFER_ALLOCATE),     [0x6e] = OP("r>I", BUFFER_SIZE),

    // Control. Nothing is asynchronous here, so a yield is a branch and a yieldable call a call.
    [0x79] = OP("", NOTHING),  // opens each block
    [0x56] = OP("b", BRANCH),              [0x5d] = OP("b", BRANCH),
    [0x57] = OP("ibb", BRANCH_IF),         [0x83] = OP("ibT", BRANCH_TABLE),
    [0x58] = OP("4ll", CALL),              [0x59] = OP("4gll", CALL),
    [0x87] = OP("4lpl", CALL),             [0x88] = OP("4glpl", CALL),
    [0x5a] = OP("l", RETURN),              [0x5b] = OP("im", FAIL),
    [0x5c] = OP("4>i", IMPORT_RESOLVED),
};
// clang-format on

static float add(float a, float b) { return a + b; }
static float subtract(float a, float b) { return a - b; }
static float multiply(float a, float b) { return a * b; }
static float divide(float a, float b) { return a / b; }
static float minimum(float a, float b) { return b < a ? b : a; }
static float maximum(float a, float b) { return b > a ? b : a; }
static float negate(float a) { return -a; }
static float inverse_root(float a) { return 1 / sqrtf(a); }

// The compiler leaves arithmetic on scalars, and on some rank-0 tensors, to the VM.
// clang-format off
const Opcode float_opcodes[256] = {
    [0x00] = WITH("4>i", LOAD_GLOBAL, 4),  [0x01] = WITH("4i", STORE_GLOBAL, 4),
    [0x04] = OP(">i", MOVE),               [0x05] = OP("4>i", MOVE),
    [0x08] = OP("iii>i", SELECT),          [0x09] = OP("iil>i", SWITCH),
    [0x18] = OP("i>i", MOVE),              [0x19] = OP("i>i", MOVE),  // bit casts

    [0x0a] = BINARY(add),                  [0x0b] = BINARY(subtract),
    [0x0c] = BINARY(multiply),             [0x0d] = BINARY(divide),
    [0x0e] = BINARY(remainderf),           [0x0f] = OP("iii>i", FLOAT_MULTIPLY_ADD),
    [0x37] = BINARY(minimum),              [0x38] = BINARY(maximum),
    [0x10] = UNARY(fabsf),                 [0x11] = UNARY(negate),
    [0x12] = UNARY(ceilf),                 [0x13] = UNARY(floorf),
    [0x36] = UNARY(roundf),                [0x39] = UNARY(rintf),
    [0x1c] = UNARY(cosf),                  [0x1d] = UNARY(sinf),
    [0x1e] = UNARY(expf),                  [0x20] = UNARY(expm1f),
    [0x21] = UNARY(logf),                  [0x23] = UNARY(log1pf),
    [0x26] = UNARY(inverse_root),          [0x27] = UNARY(sqrtf),
    [0x28] = UNARY(tanhf),                 [0x29] = UNARY(erff),
    [0x25] = BINARY(powf),

    [0x14] = OP("s>i", FLOAT_FROM_S),      [0x3c] = OP("I>i", FLOAT_FROM_S),
    [0x15] = OP("i>i", FLOAT_FROM_U),      [0x3d] = OP("I>i", FLOAT_FROM_U),
    [0x16] = OP("i>i", FLOAT_TO_INTEGER),  [0x17] = OP("i>i", FLOAT_TO_INTEGER),
    [0x3a] = OP("i>I", FLOAT_TO_INTEGER),

    [0x2a] = COMPARE(WHEN_EQUAL),
    [0x2b] = COMPARE(WHEN_EQUAL | WHEN_UNORDERED),
    [0x2c] = COMPARE(WHEN_LESS | WHEN_GREATER),
    [0x2d] = COMPARE(WHEN_LESS | WHEN_GREATER | WHEN_UNORDERED),
    [0x2e] = COMPARE(WHEN_LESS),
    [0x2f] = COMPARE(WHEN_LESS | WHEN_UNORDERED),
    [0x30] = COMPARE(WHEN_LESS | WHEN_EQUAL),
    [0x31] = COMPARE(WHEN_LESS | WHEN_EQUAL | WHEN_UNORDERED),
    [0x32] = OP("i>i", FLOAT_IS_NAN),
};
// clang-format on

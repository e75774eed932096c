#include "vm/bytecode.h"

static inline uint64_t take(Trap *trap, Bytes code, uint64_t *place, size_t width) {
  *place += width;
  return read_uint(trap, code, *place - width, width);
}

static Bytes take_counted(Trap *trap, Bytes code, uint64_t *place, size_t item_size) {
  uint64_t size = take(trap, code, place, 2) * item_size;
  *place += size;
  return slice(trap, code, *place - size, size);
}

static Bytes take_list(Trap *trap, Bytes code, uint64_t *place, size_t item_size) {
  *place += *place & 1;
  return take_counted(trap, code, place, item_size);
}

Branch decode_branch(Trap *trap, Bytes code, uint64_t *place) {
  uint64_t target = take(trap, code, place, 4);
  return (Branch){target, take_list(trap, code, place, 4)};
}

static const Opcode *take_opcode(Trap *trap, Bytes code, uint64_t *place) {
  unsigned number = (unsigned)take(trap, code, place, 1);
  const Opcode *opcode = &core_opcodes[number];
  if (number == FLOAT_PREFIX) {
    number = number << 8 | (unsigned)take(trap, code, place, 1);
    opcode = &float_opcodes[number & 0xff];
  }
  if (!opcode->layout)
    fail(trap, SKD_UNSUPPORTED, "the module uses VM opcode 0x%02x, which this runner lacks",
         number);
  return opcode;
}

static void add_operand(Instruction *instruction, char type, uint64_t field) {
  instruction->operands[instruction->operand_count].type = type;
  instruction->operands[instruction->operand_count++].field = field;
}

void decode(Trap *trap, Bytes code, uint64_t *place, Instruction *instruction) {
  Bytes *list = instruction->lists;
  Branch *branch = instruction->branches;
  instruction->opcode = take_opcode(trap, code, place);
  instruction->operand_count = 0;
  instruction->result.type = 0;
  instruction->segments.size = 0;
  instruction->resumes_elsewhere = false;
  for (const char *field = instruction->opcode->layout; *field; field++) {
    switch (*field) {
      case '4': add_operand(instruction, *field, take(trap, code, place, 4)); break;
      case '8': add_operand(instruction, *field, take(trap, code, place, 8)); break;
      case 't': take(trap, code, place, 4); break;
      case 'l': *list++ = take_list(trap, code, place, 2); break;
      case 'g': instruction->segments = take_list(trap, code, place, 2); break;
      case 'b': *branch++ = decode_branch(trap, code, place); break;
      case 'm': instruction->message = take_counted(trap, code, place, 1); break;
      case 'p':
        branch->place = take(trap, code, place, 4);
        instruction->resumes_elsewhere = true;
        break;
      case 'T':
        instruction->case_count = take(trap, code, place, 2);
        instruction->first_case = *place;
        for (uint64_t i = 0; i < instruction->case_count; i++) decode_branch(trap, code, place);
        break;
      case '>':
        instruction->result.type = *++field;
        instruction->result.field = take(trap, code, place, 2);
        break;
      default: add_operand(instruction, *field, take(trap, code, place, 2));
    }
  }
}

void check_instructions(Trap *trap, Bytes code) {
  Instruction instruction;
  for (uint64_t place = 0; place < code.size;) decode(trap, code, &place, &instruction);
}

// The bytecode interpreter.
#include "vm/bytecode.h"
#include "vm/vm.h"

enum { DEEPEST_CALL = 256, MOST_ARGUMENTS = 65536 + 8, MOST_IMPORT_RESULTS = 2 };
#define IMPORT_BIT 0x80000000u

// An object, so that a failure releases what its registers hold.
typedef struct {
  Object object;
  Vm *vm;
  Trap *trap;
  const Function *function;
  unsigned depth;
  uint64_t place;
  uint32_t *words;  // They follow the references.
  Object *references[];
} Frame;

static void run_frame(Frame *frame, Value *results);

static size_t list_length(Bytes list) { return list.size / 2; }

static uint64_t list_item(const Frame *frame, Bytes list, size_t index) {
  return read_uint(frame->trap, list, 2 * index, 2);
}

// Registers

static uint32_t *word(Frame *frame, uint64_t number) {
  return &frame->words[checked_index(frame->trap, number, frame->function->word_count)];
}

static Object **reference(Frame *frame, uint64_t number) {
  size_t count = frame->function->reference_count;
  return &frame->references[checked_index(frame->trap, number & REGISTER_INDEX, count)];
}

static Value read_register(Frame *frame, int type, uint64_t field) {
  switch (type) {
    case 'r': return (Value){.object = *reference(frame, field)};
    case 'i':
    case 'f': return (Value){*word(frame, field)};
    case 's': return (Value){sign_extend(*word(frame, field), 4)};
    case 'I': return (Value){*word(frame, field) | (uint64_t)*word(frame, field + 1) << 32};
    default:
      fail(frame->trap, SKD_UNSUPPORTED,
           "the module passes a value of type '%c', which this runner lacks", type);
  }
}

static void write_register(Frame *frame, int type, uint64_t field, Value value) {
  if (type == 'r') {
    replace(frame->vm, reference(frame, field), value.object);
    return;
  }
  *word(frame, field) = (uint32_t)value.number;
  if (type == 'I') *word(frame, field + 1) = (uint32_t)(value.number >> 32);
}

// The compiler flags a reference's last use, which is when its memory can be reused.
static void drop_if_moved(Frame *frame, uint64_t field) {
  if (field & REGISTER_IS_REFERENCE && field & REGISTER_MOVES)
    replace(frame->vm, reference(frame, field), NULL);
}

// Spares `written`, a register that the instruction has just given a new reference.
static void drop_unless_written(Frame *frame, uint64_t field, uint64_t written) {
  if ((field ^ written) & (REGISTER_IS_REFERENCE | REGISTER_INDEX)) drop_if_moved(frame, field);
}

static void drop_moved(Frame *frame, Bytes list, uint64_t written) {
  for (size_t i = 0; i < list_length(list); i++)
    drop_unless_written(frame, list_item(frame, list, i), written);
}

enum { NOTHING_WRITTEN = 0 };

static void read_values(Frame *frame, Bytes types, Bytes list, Value *values) {
  if (list_length(list) != types.size) damaged(frame->trap, "a call does not match its signature");
  for (size_t i = 0; i < types.size; i++)
    values[i] = read_register(frame, types.data[i], list_item(frame, list, i));
}

static void write_values(Frame *frame, Bytes types, Bytes list, const Value *values) {
  for (size_t i = 0; i < types.size; i++)
    write_register(frame, types.data[i], list_item(frame, list, i), values[i]);
}

static void destroy_frame(Vm *vm, Object *object) {
  Frame *frame = (Frame *)object;
  for (size_t i = 0; i < frame->function->reference_count; i++) release(vm, frame->references[i]);
}

// Parameters fill each bank of registers from 0, and an i64 starts at an even word.
static Frame *new_frame(Vm *vm, const Function *function, const Value *arguments, unsigned depth) {
  if (depth > DEEPEST_CALL)
    fail(vm->trap, SKD_UNSUPPORTED, "the module's calls nest more than %d deep", DEEPEST_CALL);
  size_t size = sizeof(Frame) + function->reference_count * sizeof(Object *) +
                function->word_count * sizeof(uint32_t);
  Frame *frame = new_object(vm, KIND_PLAIN, size, destroy_frame);
  frame->vm = vm;
  frame->trap = vm->trap;
  frame->function = function;
  frame->depth = depth;
  frame->words = (uint32_t *)(frame->references + function->reference_count);
  Bytes types = function->signature.parameters;
  uint64_t words = 0, references = 0;
  for (size_t i = 0; i < types.size; i++) {
    int type = types.data[i];
    if (type == 'I') words += words & 1;
    write_register(frame, type, type == 'r' ? references++ : words, arguments[i]);
    if (type != 'r') words += type == 'I' ? 2 : 1;
  }
  return frame;
}

// Control

static void jump(Frame *frame, Branch branch) {
  for (size_t i = 0; i < list_length(branch.copies); i += 2) {
    uint64_t from = list_item(frame, branch.copies, i), to = list_item(frame, branch.copies, i + 1);
    if (from & REGISTER_IS_REFERENCE) {
      replace(frame->vm, reference(frame, to), *reference(frame, from));
      drop_unless_written(frame, from, to | REGISTER_IS_REFERENCE);
    } else {
      *word(frame, to) = *word(frame, from);
    }
  }
  frame->place = branch.place;
}

static Branch table_case(Frame *frame, const Instruction *instruction, uint64_t index) {
  Branch branch = instruction->branches[0];
  uint64_t place = instruction->first_case;
  if (index < instruction->case_count)
    for (uint64_t i = 0; i <= index; i++)
      branch = decode_branch(frame->trap, frame->function->code, &place);
  return branch;
}

// Flattens a native's arguments: each repeated group becomes its count, then its values.
static void gather_arguments(Frame *frame, Bytes types, const Instruction *call, Value *values) {
  const uint8_t *end = types.data + types.size;
  size_t parameter = 0, next = 0;
  for (const uint8_t *type = types.data; type < end; type++, parameter++) {
    if (*type != 'C') {
      *values++ = read_register(frame, *type, list_item(frame, call->lists[0], next++));
      continue;
    }
    const uint8_t *group = ++type;
    while (*type != 'D') type++;
    uint64_t repeats = list_item(frame, call->segments, parameter);
    *values++ = (Value){repeats};
    for (; repeats > 0; repeats--)
      for (const uint8_t *member = group; member < type; member++)
        *values++ = read_register(frame, *member, list_item(frame, call->lists[0], next++));
  }
}

static const Import *import_at(const Frame *frame, uint64_t ordinal) {
  const Module *module = &frame->vm->module;
  return &module->imports[checked_index(frame->trap, ordinal & ~IMPORT_BIT, module->import_count)];
}

static void call_import(Frame *frame, const Import *import, const Instruction *call) {
  Vm *vm = frame->vm;
  Value results[MOST_IMPORT_RESULTS] = {0};
  if (!import->native)
    fail(vm->trap, SKD_UNSUPPORTED, "the module calls an optional import that this runner lacks");
  gather_arguments(frame, import->signature.parameters, call, vm->import_arguments);
  if (import->native->call) import->native->call(vm, vm->import_arguments, results);
  // A result may belong to an argument, so it is stored before that is dropped.
  write_values(frame, import->signature.results, call->lists[1], results);
  bool gives_reference = equals(import->signature.results, "r");
  drop_moved(frame, call->lists[0],
             gives_reference ? list_item(frame, call->lists[1], 0) | REGISTER_IS_REFERENCE
                             : NOTHING_WRITTEN);
}

static void call_function(Frame *frame, const Function *callee, const Instruction *call) {
  Signature signature = callee->signature;
  Value *arguments =
      scratch(frame->vm, signature.parameters.size + signature.results.size, sizeof(Value));
  Value *results = arguments + signature.parameters.size;
  read_values(frame, signature.parameters, call->lists[0], arguments);
  Frame *inner = new_frame(frame->vm, callee, arguments, frame->depth + 1);
  drop_moved(frame, call->lists[0], NOTHING_WRITTEN);
  run_frame(inner, results);
  write_values(frame, signature.results, call->lists[1], results);
}

static void call(Frame *frame, const Instruction *instruction, uint64_t ordinal) {
  const Module *module = &frame->vm->module;
  if (ordinal & IMPORT_BIT) {
    call_import(frame, import_at(frame, ordinal), instruction);
  } else {
    size_t index = checked_index(frame->trap, ordinal, module->function_count);
    call_function(frame, &module->functions[index], instruction);
  }
  if (instruction->resumes_elsewhere) frame->place = instruction->branches[0].place;
}

// Instructions

static Object **item(Trap *trap, List *list, Value index) {
  return &list->items[checked_index(trap, index.number, list->count)];
}

static Value switch_case(Frame *frame, const Instruction *instruction, const Value *operands) {
  Bytes cases = instruction->lists[0];
  if (operands[0].number >= list_length(cases)) return operands[1];
  uint64_t chosen = list_item(frame, cases, (size_t)operands[0].number);
  return read_register(frame, instruction->result.type, chosen);
}

static uint64_t element_offset(Vm *vm, Value index, unsigned width) {
  if (index.number > UINT64_MAX / 8) damaged(vm->trap, "an index is out of range");
  return index.number * width;
}

static Value load(Vm *vm, Object *buffer, uint64_t offset, unsigned width) {
  return (Value){read_uint(vm->trap, contents(vm, buffer), offset, width)};
}

static Value load_element(Vm *vm, const Value *operands, unsigned width) {
  return load(vm, operands[0].object, element_offset(vm, operands[1], width), width);
}

static void store(Vm *vm, Object *buffer, uint64_t offset, Value value, unsigned width) {
  memcpy(writable_span(vm, buffer, offset, width).data, &value.number, width);
}

// Returns the instruction's result, if it has one.
static Value perform(Frame *frame, const Instruction *instruction, const Value *operands) {
  Vm *vm = frame->vm;
  Trap *trap = frame->trap;
  Module *module = &vm->module;
  const Opcode *opcode = instruction->opcode;
  Value a = operands[0], b = operands[1], c = operands[2];
  unsigned width = opcode->detail;
  switch (opcode->action) {
    case SWITCH:
    case SWITCH_REF: return switch_case(frame, instruction, operands);
    case LOAD_GLOBAL: return load(vm, module->global_bytes, a.number, width);
    case STORE_GLOBAL: store(vm, module->global_bytes, a.number, b, width); break;

    case LOAD_GLOBAL_REF: return (Value){.object = *item(trap, module->global_references, a)};
    case STORE_GLOBAL_REF: replace(vm, item(trap, module->global_references, a), b.object); break;
    case CONSTANT_REF: return (Value){.object = *item(trap, module->constants, a)};
    case COPY_REF: return a;
    case SELECT_REF: return a.number ? b : c;
    case SAME_REF: return (Value){a.object == b.object};
    case OTHER_REF: return (Value){a.object != b.object};
    case SOME_REF: return (Value){a.object != NULL};
    case DISCARD_REFS:
      for (size_t i = 0; i < list_length(instruction->lists[0]); i++)
        replace(vm, reference(frame, list_item(frame, instruction->lists[0], i)), NULL);
      break;

    case LIST_SIZE: return (Value){((List *)expect(vm, a.object, KIND_LIST))->count};
    case LIST_ITEM: return (Value){.object = *item(trap, expect(vm, a.object, KIND_LIST), b)};
    case BUFFER_ALLOCATE: return (Value){.object = &new_host_buffer(vm, a.number)->object};
    case BUFFER_SIZE: return (Value){contents(vm, a.object).size};
    case BUFFER_LOAD_U: return load_element(vm, operands, width);
    case BUFFER_LOAD_S:
      return (Value){sign_extend(load_element(vm, operands, width).number, width)};
    case BUFFER_STORE: store(vm, a.object, element_offset(vm, b, width), c, width); break;

    case BRANCH: jump(frame, instruction->branches[0]); break;
    case BRANCH_IF: jump(frame, instruction->branches[a.number ? 0 : 1]); break;
    case BRANCH_TABLE: jump(frame, table_case(frame, instruction, a.number)); break;
    case CALL: call(frame, instruction, a.number); break;
    case IMPORT_RESOLVED: return (Value){import_at(frame, a.number)->native != NULL};
    case FAIL:
      if (a.number)
        fail(trap, SKD_UNSUPPORTED, "the module failed: %.*s", TEXT(instruction->message));
      break;
    case NOTHING: break;
    default: return (Value){compute(trap, opcode, (uint64_t[]){a.number, b.number, c.number})};
  }
  return (Value){0};
}

static void execute(Frame *frame, const Instruction *instruction) {
  Value operands[3] = {0};
  for (size_t i = 0; i < instruction->operand_count; i++) {
    char type = instruction->operands[i].type;
    uint64_t field = instruction->operands[i].field;
    operands[i] = type == '4' || type == '8' ? (Value){field} : read_register(frame, type, field);
  }
  Value result = perform(frame, instruction, operands);
  uint64_t written = NOTHING_WRITTEN;
  if (instruction->result.type) {
    write_register(frame, instruction->result.type, instruction->result.field, result);
    if (instruction->result.type == 'r')
      written = instruction->result.field | REGISTER_IS_REFERENCE;
  }
  for (size_t i = 0; i < instruction->operand_count; i++)
    if (instruction->operands[i].type == 'r')
      drop_unless_written(frame, instruction->operands[i].field, written);
  if (instruction->opcode->action == SWITCH_REF) drop_moved(frame, instruction->lists[0], written);
}

// The results stay in the frame's registers, which keeps them alive.
static void run_frame(Frame *frame, Value *results) {
  Vm *vm = frame->vm;
  const Object *mark = vm->fresh;
  Instruction instruction;
  for (;;) {
    decode(frame->trap, frame->function->code, &frame->place, &instruction);
    if (instruction.opcode->action == RETURN) break;
    execute(frame, &instruction);
    if (vm->fresh != mark) release_fresh(vm, mark);
  }
  read_values(frame, frame->function->signature.results, instruction.lists[0], results);
}

void run_function(Vm *vm, const Function *function, const Value *arguments, Value *results) {
  // Natives never call back, so one array serves them all.
  if (!vm->import_arguments)
    vm->import_arguments = keep(vm->trap, &vm->arena, MOST_ARGUMENTS, sizeof(Value));
  run_frame(new_frame(vm, function, arguments, 1), results);
}

#include "vm.h"

#include <stdlib.h>

#include "bytecode.h"

enum { DEEPEST_CALL = 256, MOST_ARGUMENTS = 65536 + 8, MOST_IMPORT_RESULTS = 2 };
#define IMPORT_BIT 0x80000000u

typedef struct {
  Module *module;
  const Function *function;
  uint32_t *words;
  Object **references;
  uint64_t place;
} Frame;

static size_t checked_index(uint64_t index, size_t count) {
  if (index >= count) damaged("an index is out of range");
  return (size_t)index;
}

static size_t list_length(Bytes list) { return list.size / 2; }

static uint64_t list_item(Bytes list, size_t index) { return read_uint(list, 2 * index, 2); }

// Registers

static uint32_t *word(Frame *frame, uint64_t number) {
  return &frame->words[checked_index(number, frame->function->word_count)];
}

static Object **reference(Frame *frame, uint64_t number) {
  size_t count = frame->function->reference_count;
  return &frame->references[checked_index(number & REGISTER_INDEX, count)];
}

static void replace(Object **slot, Object *owned) {
  release(*slot);
  *slot = owned;
}

// A reference is borrowed.
static Value read_register(Frame *frame, int type, uint64_t field) {
  switch (type) {
    case 'r': return (Value){.object = *reference(frame, field)};
    case 'i':
    case 'f': return (Value){*word(frame, field)};
    case 's': return (Value){sign_extend(*word(frame, field), 4)};
    case 'I': return (Value){*word(frame, field) | (uint64_t)*word(frame, field + 1) << 32};
    default: fail("the module passes a value of type '%c', which this runner lacks", type);
  }
}

// A reference is taken over.
static void write_register(Frame *frame, int type, uint64_t field, Value value) {
  if (type == 'r') {
    replace(reference(frame, field), value.object);
    return;
  }
  *word(frame, field) = (uint32_t)value.number;
  if (type == 'I') *word(frame, field + 1) = (uint32_t)(value.number >> 32);
}

// The compiler flags a reference's last use, which is when its memory can be reused.
static void drop_if_moved(Frame *frame, uint64_t field) {
  if (field & REGISTER_IS_REFERENCE && field & REGISTER_MOVES) replace(reference(frame, field), NULL);
}

static void drop_moved(Frame *frame, Bytes list) {
  for (size_t i = 0; i < list_length(list); i++) drop_if_moved(frame, list_item(list, i));
}

// Reads owned values out of the listed registers.
static void take_values(Frame *frame, Bytes types, Bytes list, Value *values) {
  if (list_length(list) != types.size) damaged("a call does not match its signature");
  for (size_t i = 0; i < types.size; i++) {
    values[i] = read_register(frame, types.data[i], list_item(list, i));
    if (types.data[i] == 'r') retain(values[i].object);
  }
  drop_moved(frame, list);
}

static void put_values(Frame *frame, Bytes types, Bytes list, const Value *values) {
  for (size_t i = 0; i < types.size; i++)
    write_register(frame, types.data[i], list_item(list, i), values[i]);
}

// Control

static void jump(Frame *frame, Branch branch) {
  for (size_t i = 0; i < list_length(branch.copies); i += 2) {
    uint64_t from = list_item(branch.copies, i), to = list_item(branch.copies, i + 1);
    if (from & REGISTER_IS_REFERENCE) {
      Object *object = retain(*reference(frame, from));
      drop_if_moved(frame, from);
      replace(reference(frame, to), object);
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
    for (uint64_t i = 0; i <= index; i++) branch = decode_branch(frame->function->code, &place);
  return branch;
}

// Flattens a native's arguments: each repeated group becomes its count, then its values.
static void gather_arguments(Frame *frame, Bytes types, const Instruction *call, Value *values) {
  const uint8_t *end = types.data + types.size;
  size_t parameter = 0, next = 0;
  for (const uint8_t *type = types.data; type < end; type++, parameter++) {
    if (*type != 'C') {
      *values++ = read_register(frame, *type, list_item(call->lists[0], next++));
      continue;
    }
    const uint8_t *group = ++type;
    while (*type != 'D') type++;
    uint64_t repeats = list_item(call->segments, parameter);
    *values++ = (Value){repeats};
    for (; repeats > 0; repeats--)
      for (const uint8_t *member = group; member < type; member++)
        *values++ = read_register(frame, *member, list_item(call->lists[0], next++));
  }
}

static const Import *import_at(const Module *module, uint64_t ordinal) {
  return &module->imports[checked_index(ordinal & ~IMPORT_BIT, module->import_count)];
}

static void call_import(Frame *frame, const Import *import, const Instruction *call) {
  static Value arguments[MOST_ARGUMENTS];  // Natives never call back.
  Value results[MOST_IMPORT_RESULTS] = {0};
  if (!import->native) fail("the module calls an optional import that this runner lacks");
  gather_arguments(frame, import->signature.parameters, call, arguments);
  if (import->native->call) import->native->call(arguments, results);
  drop_moved(frame, call->lists[0]);
  put_values(frame, import->signature.results, call->lists[1], results);
}

static void call_function(Frame *frame, const Function *callee, const Instruction *call) {
  Signature signature = callee->signature;
  Value *arguments = allocate(signature.parameters.size + signature.results.size, sizeof(Value));
  Value *results = arguments + signature.parameters.size;
  take_values(frame, signature.parameters, call->lists[0], arguments);
  run_function(frame->module, callee, arguments, results);
  put_values(frame, signature.results, call->lists[1], results);
  free(arguments);
}

static void call(Frame *frame, const Instruction *instruction, uint64_t ordinal) {
  Module *module = frame->module;
  if (ordinal & IMPORT_BIT)
    call_import(frame, import_at(module, ordinal), instruction);
  else
    call_function(frame, &module->functions[checked_index(ordinal, module->function_count)],
                  instruction);
  if (instruction->resumes_elsewhere) frame->place = instruction->branches[0].place;
}

// Instructions

static Value shared(Object *object) { return (Value){.object = retain(object)}; }

static Object **global_reference(Module *module, uint64_t index) {
  return &module->global_references[checked_index(index, module->global_reference_count)];
}

static Value switch_case(Frame *frame, const Instruction *instruction, const Value *operands) {
  Bytes cases = instruction->lists[0];
  if (operands[0].number >= list_length(cases)) return operands[1];
  return read_register(frame, instruction->result.type, list_item(cases, operands[0].number));
}

static uint64_t element_offset(Value index, unsigned width) {
  if (index.number > UINT64_MAX / 8) damaged("an index is out of range");
  return index.number * width;
}

static Value load_element(const Value *operands, unsigned width) {
  Bytes buffer = contents(operands[0].object);
  return (Value){read_uint(buffer, element_offset(operands[1], width), width)};
}

static void store(Object *buffer, uint64_t offset, Value value, unsigned width) {
  memcpy(writable_range(buffer, offset, width), &value.number, width);
}

static Value zeroed_buffer(uint64_t size) {
  Buffer *buffer = new_buffer(size);
  memset(buffer->data, 0, buffer->size);
  return (Value){.object = &buffer->object};
}

// Returns the instruction's result, if it has one.
static Value perform(Frame *frame, const Instruction *instruction, const Value *operands) {
  Module *module = frame->module;
  const Opcode *opcode = instruction->opcode;
  Value a = operands[0], b = operands[1], c = operands[2];
  unsigned width = opcode->detail;
  switch (opcode->action) {
    case SWITCH: return switch_case(frame, instruction, operands);
    case LOAD_GLOBAL: return (Value){read_uint(contents(module->global_bytes), a.number, width)};
    case STORE_GLOBAL: store(module->global_bytes, a.number, b, width); break;

    case LOAD_GLOBAL_REF: return shared(*global_reference(module, a.number));
    case STORE_GLOBAL_REF: replace(global_reference(module, a.number), retain(b.object)); break;
    case CONSTANT_REF:
      return shared(module->constants[checked_index(a.number, module->constant_count)]);
    case COPY_REF: return shared(a.object);
    case SELECT_REF: return shared(a.number ? b.object : c.object);
    case SWITCH_REF: {
      Value chosen = shared(switch_case(frame, instruction, operands).object);
      drop_moved(frame, instruction->lists[0]);
      return chosen;
    }
    case SAME_REF: return (Value){a.object == b.object};
    case OTHER_REF: return (Value){a.object != b.object};
    case SOME_REF: return (Value){a.object != NULL};
    case DISCARD_REFS:
      for (size_t i = 0; i < list_length(instruction->lists[0]); i++)
        replace(reference(frame, list_item(instruction->lists[0], i)), NULL);
      break;

    case LIST_SIZE: return (Value){((List *)expect(a.object, KIND_LIST))->count};
    case LIST_ITEM: {
      List *list = expect(a.object, KIND_LIST);
      return shared(list->items[checked_index(b.number, list->count)]);
    }
    case BUFFER_ALLOCATE: return zeroed_buffer(a.number);
    case BUFFER_SIZE: return (Value){contents(a.object).size};
    case BUFFER_LOAD_U: return load_element(operands, width);
    case BUFFER_LOAD_S: return (Value){sign_extend(load_element(operands, width).number, width)};
    case BUFFER_STORE: store(a.object, element_offset(b, width), c, width); break;

    case BRANCH: jump(frame, instruction->branches[0]); break;
    case BRANCH_IF: jump(frame, instruction->branches[a.number ? 0 : 1]); break;
    case BRANCH_TABLE: jump(frame, table_case(frame, instruction, a.number)); break;
    case CALL: call(frame, instruction, a.number); break;
    case IMPORT_RESOLVED: return (Value){import_at(module, a.number)->native != NULL};
    case FAIL:
      if (a.number) fail("the module failed: %.*s", TEXT(instruction->message));
      break;
    case NOTHING: break;
    default: return (Value){compute(opcode, (uint64_t[]){a.number, b.number, c.number})};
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
  for (size_t i = 0; i < instruction->operand_count; i++)
    if (instruction->operands[i].type == 'r') drop_if_moved(frame, instruction->operands[i].field);
  if (instruction->result.type)
    write_register(frame, instruction->result.type, instruction->result.field, result);
}

// Parameters fill each bank of registers from 0, and an i64 starts at an even word.
static void place_arguments(Frame *frame, const Value *arguments) {
  Bytes types = frame->function->signature.parameters;
  uint64_t words = 0, references = 0;
  for (size_t i = 0; i < types.size; i++) {
    int type = types.data[i];
    if (type == 'I') words += words & 1;
    write_register(frame, type, type == 'r' ? references++ : words, arguments[i]);
    if (type != 'r') words += type == 'I' ? 2 : 1;
  }
}

void run_function(Module *module, const Function *function, const Value *arguments,
                  Value *results) {
  static int depth;
  if (++depth > DEEPEST_CALL) fail("the module's calls nest more than %d deep", DEEPEST_CALL);
  Frame frame = {
      .module = module,
      .function = function,
      .words = allocate(function->word_count, sizeof(uint32_t)),
      .references = allocate(function->reference_count, sizeof(Object *)),
  };
  place_arguments(&frame, arguments);
  Instruction instruction;
  for (;;) {
    decode(function->code, &frame.place, &instruction);
    if (instruction.opcode->action == RETURN) break;
    execute(&frame, &instruction);
  }
  take_values(&frame, function->signature.results, instruction.lists[0], results);
  for (size_t i = 0; i < function->reference_count; i++) release(frame.references[i]);
  free(frame.references);
  free(frame.words);
  depth--;
}

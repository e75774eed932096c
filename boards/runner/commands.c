#include "commands.h"

#include <stdlib.h>

#include "machine.h"

#define WHOLE_BUFFER UINT64_MAX

typedef enum { FILL, COPY, DISPATCH } Operation;

// Its ranges and words are the next ones in the command buffer's arrays.
typedef struct {
  Operation operation;
  size_t range_count, word_count;
  union {
    struct {
      uint64_t pattern, pattern_size;
    };
    struct {
      Object *executable;
      uint64_t kernel;
      uint32_t workgroups[3];
    };
  };
} Command;

typedef struct {
  void *items;
  size_t count, capacity;
} Array;

typedef struct {
  Object object;
  Array commands, ranges, words;
} Commands;

static void append(Array *array, const void *item, size_t item_size) {
  if (array->count == array->capacity) {
    array->capacity = 2 * array->capacity + 32;
    array->items = reallocate(array->items, array->capacity, item_size);
  }
  memcpy((char *)array->items + array->count++ * item_size, item, item_size);
}

static void destroy_commands(Object *object) {
  Commands *recorded = (Commands *)object;
  Command *commands = recorded->commands.items;
  Range *ranges = recorded->ranges.items;
  for (size_t i = 0; i < recorded->commands.count; i++)
    if (commands[i].operation == DISPATCH) release(commands[i].executable);
  for (size_t i = 0; i < recorded->ranges.count; i++) release(ranges[i].buffer);
  free(commands);
  free(ranges);
  free(recorded->words.items);
}

Object *new_commands(void) { return new_object(KIND_COMMANDS, sizeof(Commands), destroy_commands); }

static Commands *record(Object *object, Command command, const Range *ranges) {
  Commands *recorded = expect(object, KIND_COMMANDS);
  append(&recorded->commands, &command, sizeof command);
  for (size_t i = 0; i < command.range_count; i++) {
    if (ranges[i].buffer) retain(expect(ranges[i].buffer, KIND_BUFFER));
    append(&recorded->ranges, &ranges[i], sizeof(Range));
  }
  return recorded;
}

void record_fill(Object *commands, Range target, uint64_t pattern, uint64_t pattern_size) {
  Command fill = {.operation = FILL, .range_count = 1, .pattern = pattern, .pattern_size = pattern_size};
  record(commands, fill, &target);
}

void record_copy(Object *commands, Range source, Range target) {
  record(commands, (Command){.operation = COPY, .range_count = 2}, (Range[]){source, target});
}

void record_dispatch(Object *commands, Object *executable, uint64_t kernel,
                     const Value *workgroups, const Value *constants, size_t constant_count,
                     const Range *bindings, size_t binding_count) {
  Command dispatch = {
      .operation = DISPATCH,
      .range_count = binding_count,
      .word_count = constant_count,
      .executable = retain(expect(executable, KIND_EXECUTABLE)),
      .kernel = kernel,
  };
  for (int axis = 0; axis < 3; axis++) dispatch.workgroups[axis] = (uint32_t)workgroups[axis].number;
  Commands *recorded = record(commands, dispatch, bindings);
  for (size_t i = 0; i < constant_count; i++)
    append(&recorded->words, &(uint32_t){(uint32_t)constants[i].number}, sizeof(uint32_t));
}

static Bytes part_of(Bytes whole, Range range) {
  if (range.size == WHOLE_BUFFER) return slice_from(whole, range.offset);
  return slice(whole, range.offset, range.size);
}

static Bytes bytes_in(Range range) { return part_of(contents(range.buffer), range); }

static Range resolve(Range range, const Range *table, size_t table_size) {
  if (range.buffer) return range;
  if (range.slot >= table_size) damaged("a binding is missing");
  Range entry = table[range.slot];
  size_t size = part_of(bytes_in(entry), range).size;
  return (Range){.buffer = entry.buffer, .offset = entry.offset + range.offset, .size = size};
}

void fill_range(Range target, uint64_t pattern, uint64_t pattern_size) {
  size_t size = bytes_in(target).size;
  Bytes repeated = slice((Bytes){(const uint8_t *)&pattern, sizeof pattern}, 0, pattern_size);
  fill_with(writable_range(target.buffer, target.offset, size), size, repeated);
}

void copy_range(Range source, Range target) {
  Bytes bytes = bytes_in(source);
  memmove(writable_range(target.buffer, target.offset, bytes.size), bytes.data, bytes.size);
}

static void dispatch(const Command *command, const Range *bindings, const uint32_t *constants) {
  KernelArguments arguments;
  memcpy(arguments.workgroups, command->workgroups, sizeof arguments.workgroups);
  arguments.constants = constants;
  arguments.constant_count = command->word_count;
  arguments.binding_count = command->range_count;
  for (size_t i = 0; i < command->range_count; i++) {
    Bytes bytes = bytes_in(bindings[i]);
    arguments.bindings[i] = (void *)bytes.data;
    arguments.binding_sizes[i] = bytes.size;
  }
  run_kernel(command->executable, command->kernel, &arguments);
}

// Each command ends before the next begins, which satisfies every barrier.
void run_commands(Object *object, const Range *table, size_t table_size) {
  const Commands *recorded = expect(object, KIND_COMMANDS);
  const Range *all_ranges = recorded->ranges.items;
  const uint32_t *all_words = recorded->words.items;
  size_t next_range = 0, next_word = 0;
  uintptr_t float_mode = flush_denormals();
  for (size_t i = 0; i < recorded->commands.count; i++) {
    const Command *command = (const Command *)recorded->commands.items + i;
    Range ranges[MOST_BINDINGS];
    for (size_t j = 0; j < command->range_count; j++)
      ranges[j] = resolve(all_ranges[next_range++], table, table_size);
    switch (command->operation) {
      case FILL: fill_range(ranges[0], command->pattern, command->pattern_size); break;
      case COPY: copy_range(ranges[0], ranges[1]); break;
      case DISPATCH: dispatch(command, ranges, all_words ? all_words + next_word : NULL); break;
    }
    next_word += command->word_count;
  }
  set_float_mode(float_mode);
}

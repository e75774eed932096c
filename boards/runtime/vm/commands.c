#include "vm/commands.h"

#include <stdlib.h>

#include "vm/vm.h"

#define WHOLE_BUFFER UINT64_MAX

typedef struct {
  Object object;
  Kernels kernels;  // sorted by name: modules look one up for every dispatch
} Executable;

// A command's ranges and constants are the next ones in the two other arrays.
typedef struct {
  Object object;
  Array commands, ranges, constants;
} Commands;

static int compare_names(const void *left, const void *right) {
  Bytes a = ((const Kernel *)left)->name, b = ((const Kernel *)right)->name;
  return a.size == b.size ? memcmp(a.data, b.data, a.size) : a.size < b.size ? -1 : 1;
}

Object *new_executable(Vm *vm, Bytes code, Object *constants) {
  Executable *executable = new_object(vm, KIND_EXECUTABLE, sizeof *executable, NULL);
  uint32_t *words = NULL;
  if (constants) {
    Bytes given = contents(vm, constants);
    words = memcpy(keep(vm->trap, &vm->arena, given.size, 1), given.data, given.size);
  }
  Kernels kernels = executable->kernels = vm->device->backend->load(vm->device, code, words);
  qsort(kernels.kernels, kernels.count, sizeof(Kernel), compare_names);
  return &executable->object;
}

static Kernels kernels_of(Vm *vm, Object *executable) {
  return ((Executable *)expect(vm, executable, KIND_EXECUTABLE))->kernels;
}

uint64_t find_kernel(Vm *vm, Object *executable, Bytes name) {
  Kernels all = kernels_of(vm, executable);
  Kernel *found =
      bsearch(&(Kernel){.name = name}, all.kernels, all.count, sizeof(Kernel), compare_names);
  if (!found) damaged(vm->trap, "a kernel is missing");
  return (uint64_t)(found - all.kernels);
}

static void destroy_commands(Vm *vm, Object *object) {
  Commands *recorded = (Commands *)object;
  Range *ranges = recorded->ranges.items;
  for (size_t i = 0; i < recorded->ranges.count; i++) release(vm, ranges[i].buffer);
  free(ranges);
  free(recorded->commands.items);
  free(recorded->constants.items);
}

Object *new_commands(Vm *vm) {
  return new_object(vm, KIND_COMMANDS, sizeof(Commands), destroy_commands);
}

static void record(Vm *vm, Object *object, Command command, const Range *ranges,
                   const Value *constants) {
  Commands *recorded = expect(vm, object, KIND_COMMANDS);
  for (size_t i = 0; i < command.span_count; i++)
    if (ranges[i].buffer) expect(vm, ranges[i].buffer, KIND_BUFFER);
  append(vm->trap, &recorded->ranges, ranges, command.span_count, sizeof(Range));
  for (size_t i = 0; i < command.span_count; i++) retain(ranges[i].buffer);
  for (size_t i = 0; i < command.constant_count; i++) {
    uint32_t word = (uint32_t)constants[i].number;
    append(vm->trap, &recorded->constants, &word, 1, sizeof word);
  }
  append(vm->trap, &recorded->commands, &command, 1, sizeof command);
}

static Command fill_command(Vm *vm, uint64_t pattern, uint64_t size) {
  if (size == 0 || size > sizeof pattern) damaged(vm->trap, "a fill pattern does not fit");
  return (Command){
      .operation = FILL, .span_count = 1, .pattern = pattern, .pattern_size = (size_t)size};
}

void record_fill(Vm *vm, Object *commands, Range target, uint64_t pattern, uint64_t pattern_size) {
  record(vm, commands, fill_command(vm, pattern, pattern_size), &target, NULL);
}

void record_copy(Vm *vm, Object *commands, Range source, Range target) {
  record(vm, commands, (Command){.operation = COPY, .span_count = 2}, (Range[]){source, target},
         NULL);
}

void record_barrier(Vm *vm, Object *commands) {
  record(vm, commands, (Command){.operation = BARRIER}, NULL, NULL);
}

void record_dispatch(Vm *vm, Object *commands, const Dispatch *dispatch) {
  Kernels all = kernels_of(vm, dispatch->executable);
  Command command = {
      .operation = DISPATCH,
      .span_count = dispatch->binding_count,
      .constant_count = dispatch->constant_count,
      .kernel = &all.kernels[checked_index(vm->trap, dispatch->kernel, all.count)],
  };
  if (command.span_count != command.kernel->binding_count)
    damaged(vm->trap, "a dispatch does not match its kernel");
  for (int axis = 0; axis < 3; axis++)
    command.workgroups[axis] = (uint32_t)dispatch->workgroups[axis].number;
  record(vm, commands, command, dispatch->bindings, dispatch->constants);
}

static Bytes part_of(Vm *vm, Bytes whole, Range range) {
  if (range.size == WHOLE_BUFFER) return slice_from(vm->trap, whole, range.offset);
  return slice(vm->trap, whole, range.offset, range.size);
}

static Bytes bytes_in(Vm *vm, Range range) {
  return part_of(vm, contents(vm, range.buffer), range);
}

static Range resolve(Vm *vm, Range range, const Range *table, size_t table_size) {
  if (range.buffer) return range;
  if (range.slot >= table_size) damaged(vm->trap, "a binding is missing");
  Range entry = table[range.slot];
  size_t size = part_of(vm, bytes_in(vm, entry), range).size;
  return (Range){.buffer = entry.buffer, .offset = entry.offset + range.offset, .size = size};
}

static Span read_span(Vm *vm, Range range) {
  return span_of(vm, range.buffer, range.offset, bytes_in(vm, range).size);
}

static Span fill_span(Vm *vm, Range target, const Command *fill) {
  size_t size = bytes_in(vm, target).size;
  if (size % fill->pattern_size) damaged(vm->trap, "a fill pattern does not fit");
  return writable_span(vm, target.buffer, target.offset, size);
}

void fill_range(Vm *vm, Range target, uint64_t pattern, uint64_t pattern_size) {
  Command fill = fill_command(vm, pattern, pattern_size);
  Span span = fill_span(vm, target, &fill);
  fill_with(span.data, span.size, (Bytes){(const uint8_t *)&pattern, fill.pattern_size});
}

void copy_range(Vm *vm, Range source, Range target) {
  Span from = read_span(vm, source);
  copy_span(vm, from, writable_span(vm, target.buffer, target.offset, from.size));
}

void run_commands(Vm *vm, Object *object, const Range *table, size_t table_size) {
  const Commands *recorded = expect(vm, object, KIND_COMMANDS);
  const Range *ranges = recorded->ranges.items;
  const uint32_t *constants = recorded->constants.items;
  const Backend *backend = vm->device->backend;
  backend->begin(vm->device, recorded->commands.count, recorded->ranges.count);
  for (size_t i = 0; i < recorded->commands.count; i++) {
    Command command = ((const Command *)recorded->commands.items)[i];
    Span spans[MOST_BINDINGS];
    for (size_t j = 0; j < command.span_count; j++) {
      Range range = resolve(vm, *ranges++, table, table_size);
      if (command.operation == FILL)
        spans[j] = fill_span(vm, range, &command);
      else if (command.operation == COPY && j == 1)
        spans[j] = writable_span(vm, range.buffer, range.offset, spans[0].size);
      else
        spans[j] = read_span(vm, range);
    }
    command.spans = spans;
    command.constants = constants;
    if (command.constant_count) constants += command.constant_count;
    backend->add(vm->device, &command);
  }
  backend->finish(vm->device);
}

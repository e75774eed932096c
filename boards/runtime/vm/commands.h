// Executables, and the command buffers that use them: recorded once, then run on the device,
// perhaps many times over different buffers.
#pragma once

#include "vm/object.h"

// Part of a buffer. Without one, it is part of entry `slot` in the table given to run_commands().
typedef struct {
  Object *buffer;
  uint64_t slot, offset, size;
} Range;

Object *new_executable(Vm *vm, Bytes code, Object *constants);
uint64_t find_kernel(Vm *vm, Object *executable, Bytes name);

Object *new_commands(Vm *vm);
void record_fill(Vm *vm, Object *commands, Range target, uint64_t pattern, uint64_t pattern_size);
void record_copy(Vm *vm, Object *commands, Range source, Range target);
void record_barrier(Vm *vm, Object *commands);

typedef struct {
  Object *executable;
  uint64_t kernel;
  const Value *workgroups, *constants;
  size_t constant_count;
  const Range *bindings;
  size_t binding_count;
} Dispatch;
void record_dispatch(Vm *vm, Object *commands, const Dispatch *dispatch);
void run_commands(Vm *vm, Object *commands, const Range *table, size_t table_size);

// The same transfers, at once.
void fill_range(Vm *vm, Range target, uint64_t pattern, uint64_t pattern_size);
void copy_range(Vm *vm, Range source, Range target);

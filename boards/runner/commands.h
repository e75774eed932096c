// Command buffers: recorded once, then run in order, perhaps many times over different buffers.
#pragma once

#include "executable.h"

// Part of a buffer. Without one, it is part of entry `slot` in the table given to run_commands().
typedef struct {
  Object *buffer;
  uint64_t slot, offset, size;
} Range;

Object *new_commands(void);
void record_fill(Object *commands, Range target, uint64_t pattern, uint64_t pattern_size);
void record_copy(Object *commands, Range source, Range target);
void record_dispatch(Object *commands, Object *executable, uint64_t kernel,
                     const Value *workgroups, const Value *constants, size_t constant_count,
                     const Range *bindings, size_t binding_count);
void run_commands(Object *commands, const Range *table, size_t table_size);

// The same transfers, at once.
void fill_range(Range target, uint64_t pattern, uint64_t pattern_size);
void copy_range(Range source, Range target);

// A library of compiled kernels, and running one of them over its grid of workgroups.
#pragma once

#include "object.h"

enum { MOST_BINDINGS = 64 };

typedef struct {
  uint32_t workgroups[3];
  size_t constant_count, binding_count;
  const uint32_t *constants;
  void *bindings[MOST_BINDINGS];
  size_t binding_sizes[MOST_BINDINGS];
} KernelArguments;

Object *new_executable(Bytes elf, Object *constants);
uint64_t find_kernel(Object *executable, Bytes name);
void run_kernel(Object *executable, uint64_t kernel, const KernelArguments *arguments);

// The part of iree-run-module's command line that skdeploy uses.
#pragma once

#include "machine.h"

typedef struct {
  const char **items;
  size_t count;
} Repeated;

typedef struct {
  const char *module, *function;
  Repeated parameters, inputs, outputs;
  bool one_thread;
  cpu_set_t cpus;
  CoreKind core_kind;
  unsigned threads, most_threads;  // 0 leaves it to the cores
  unsigned stack_size, spin_microseconds, most_printed;
} Flags;

void parse_flags(Flags *flags, int count, char **arguments);

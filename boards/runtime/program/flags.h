// The part of iree-run-module's command line that skdeploy uses.
#pragma once

#include "os/threads.h"

typedef struct {
  const char **items;
  size_t count;
} Repeated;

typedef enum { ANY_CORES, BIG_CORES, LITTLE_CORES } CoreKind;

typedef struct {
  const char *module, *function;
  Repeated parameters, inputs, outputs;
  bool one_thread;
  cpu_set_t cpus;
  CoreKind core_kind;
  unsigned threads, most_threads;  // 0 leaves it to the cores
  unsigned stack_size, most_printed;
  int spin_microseconds;
} Flags;

void parse_flags(Trap *trap, Arena *arena, Flags *flags, int count, char **arguments);

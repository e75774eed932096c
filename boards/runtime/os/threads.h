// The CPUs to compute on, and the threads that share a dispatch's work.
#pragma once

#include <sched.h>

#include "base.h"

enum { MOST_THREADS = 64 };

// cores.c
cpu_set_t allowed_cpus(void);  // those of the calling thread
// Leaves out the little cores of a chip that also has big ones. `cpuinfo` is /proc/cpuinfo.
cpu_set_t big_cpus(cpu_set_t cpus, const char *cpuinfo);
unsigned count_cores(const cpu_set_t *cpus);  // Hardware threads of one core count once.

// pool.c
typedef struct Pool Pool;
typedef struct {
  unsigned threads;  // with the caller
  cpu_set_t cpus;    // for the others
  size_t stack_size;
  unsigned spin_microseconds;
} PoolOptions;
typedef void (*Work)(void *context, uint32_t first, uint32_t count, unsigned thread);

int64_t nanoseconds(void);  // of a clock that never jumps
Pool *start_pool(Trap *trap, const PoolOptions *options);
void stop_pool(Pool *pool);
unsigned pool_size(const Pool *pool);
void parallel_for(Pool *pool, uint32_t count, Work work, void *context);  // The caller is thread 0.

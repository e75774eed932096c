// What the runner needs from the CPU and the operating system.
#pragma once

#include <sched.h>

#include "base.h"

#if defined(__x86_64__)
#define ARCHITECTURE "x86_64"
#elif defined(__aarch64__)
#define ARCHITECTURE "arm_64"
#elif defined(__arm__)
#define ARCHITECTURE "arm_32"
#else
#error "The runner supports x86-64, AArch64 and ARMv7."
#endif
#define EXECUTABLE_FORMAT "embedded-elf-" ARCHITECTURE

// cpu.c
void check_target(Bytes bytecode);  // refuses another architecture, and features the CPU lacks
uintptr_t flush_denormals(void);    // on this thread, as IREE does; returns the previous mode
void set_float_mode(uintptr_t mode);

// faults.c
void report_faults(void);
extern _Thread_local const char *running_kernel;  // its name, while the module's code runs

// cores.c
typedef enum { ANY_CORES, FAST_CORES, SLOW_CORES } CoreKind;
// Keeps this thread, and those it starts, on the given CPUs or else on those of that kind.
// Returns how many threads they are worth.
unsigned claim_cores(const cpu_set_t *given, CoreKind kind);

// pool.c
enum { MOST_THREADS = 64 };
typedef void (*Work)(void *context, uint32_t first, uint32_t count, unsigned thread);
void start_pool(unsigned threads, size_t stack_size, unsigned spin_microseconds);
unsigned pool_size(void);
void parallel_for(uint32_t count, Work work, void *context);  // the caller works too, as thread 0

// elf.c
typedef struct {
  Bytes memory;
  const void *entry;
} Image;
Image load_elf(Bytes file, const char *entry_name);  // stays for the life of the process

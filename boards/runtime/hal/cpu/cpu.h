// The parts of the CPU back end.
#pragma once

#include "hal/hal.h"
#include "os/threads.h"

#if defined(__x86_64__)
#define ARCHITECTURE "x86_64"
#elif defined(__i386__)
#define ARCHITECTURE "x86_32"  // only to test the Vulkan back end at 32 bits
#elif defined(__aarch64__)
#define ARCHITECTURE "arm_64"
#elif defined(__arm__)
#define ARCHITECTURE "arm_32"
#else
#error "The runtime supports x86, AArch64 and ARMv7."
#endif

typedef struct Image {
  struct Image *previous;
  Bytes memory;
  const void *entry;
} Image;

typedef struct {
  Device device;
  Pool *pool;
  PoolOptions pool_options;
  cpu_set_t allowed, big;
  unsigned default_threads;
  Image *last_image;
} Cpu;

// features.c
void check_target(Trap *trap, Bytes target);  // refuses another architecture, and missing features
uintptr_t set_kernel_float_mode(void);        // on this thread; returns the previous mode
void set_float_mode(uintptr_t mode);

// elf.c. `image->memory` is for the caller to unmap, even after a failure.
void load_elf(Trap *trap, Image *image, Bytes file, const char *entry_name);

// executable.c
Kernels load_library(Device *device, Bytes elf, const uint32_t *constants);
void run_kernel(Cpu *cpu, const Command *dispatch);

// What the VM needs of a device. The CPU and Vulkan back ends each fill in a Backend.
//
// All of a device's memory is mapped and coherent, and its work is done when `finish` returns. So
// the host reads and writes buffers directly, and nothing needs a fence.
#pragma once

#include <stdatomic.h>

#include "base.h"

enum {
  BUFFER_ALIGNMENT = 64,  // Kernels assume it of every binding.
  MOST_BINDINGS = 64,
  MOST_IDLE_BLOCKS = 64,
};

// The status that a step fails with once its `cancelled` flag is set. It never leaves the library.
#define INTERRUPTED ((skd_status)1)

typedef struct {
  uint8_t *data;
  size_t capacity;
  uint64_t handles[2];  // the back end's
  bool is_lasting;      // It is freed when given back, and not kept for reuse.
} Block;

typedef struct {
  const Block *block;  // NULL for memory that is not the device's
  uint8_t *data;
  size_t size;
} Span;

typedef struct {
  Bytes name;  // followed by a NUL
  size_t binding_count;
  const void *code;  // the back end's
} Kernel;

typedef struct {
  Kernel *kernels;
  size_t count;
} Kernels;

typedef enum { FILL, COPY, DISPATCH, BARRIER } Operation;

// A fill has one span, a copy its source and then its target, and a dispatch its bindings.
typedef struct {
  Operation operation;
  const Span *spans;
  size_t span_count;
  const uint32_t *constants;
  size_t constant_count;
  uint64_t pattern;
  size_t pattern_size;
  const Kernel *kernel;
  uint32_t workgroups[3];
} Command;

typedef struct Device Device;

typedef struct {
  const char *id, *executable_format;  // as modules ask for them
  bool reads_host_memory;              // Kernels can use a mapped file in place.

  // These two return false if memory has run out. `grow` may be NULL.
  bool (*allocate)(Device *, Block *block);
  bool (*grow)(Device *, Block *block, size_t capacity);
  void (*free)(Device *, Block block);

  // The kernels last as long as the device. `constants` may be NULL.
  Kernels (*load)(Device *, Bytes executable, const uint32_t *constants);

  // Commands may overlap unless a barrier parts them. A failure abandons those since `begin`.
  void (*begin)(Device *, size_t command_count, size_t span_count);
  void (*add)(Device *, const Command *command);
  void (*finish)(Device *);

  // These may be NULL.
  void (*loaded_all)(Device *);
  void (*use_threads)(Device *, unsigned threads);  // 0 for the default

  void (*close)(Device *);
} Backend;

// A back end's own structure begins with this one.
struct Device {
  const Backend *backend;
  Trap *trap;
  Arena arena;
  unsigned concurrency;
  const atomic_bool *cancelled;         // or NULL
  const char *volatile running_kernel;  // for a program's handler of faults

  struct {
    Block block;
    uint64_t since;
  } idle[MOST_IDLE_BLOCKS];
  size_t idle_count;
  uint64_t block_requests;
};

typedef struct {
  Bytes target;              // the compiler's description of the device that the module is for
  uint64_t code_hash;        // tells the module's kernels from another's
  const char *cache_folder;  // where compiled shaders may be kept, or NULL
  unsigned threads;          // 0 for one on each big core
  size_t stack_size;         // of each thread; 0 for the default
  int spin_microseconds;     // before an idle thread sleeps; negative for the default
} DeviceOptions;

// device.c. `*device` is set as soon as there is something to close, even if opening then fails.
void open_device(Trap *trap, Device **device, const DeviceOptions *options);
void close_device(Device *device);
void *new_device(Trap *trap, Device **device, size_t size, const Backend *backend);
void stop_if_cancelled(Device *device);
void open_cpu(Trap *trap, Device **device, const DeviceOptions *options);
void open_vulkan(Trap *trap, Device **device, const DeviceOptions *options);

// blocks.c. A block holds garbage.
Block take_block(Device *device, uint64_t size);
Block take_lasting_block(Device *device, uint64_t size);       // for weights and caches
bool grow_block(Device *device, Block *block, uint64_t size);  // false if it must be copied instead
void give_back_block(Device *device, Block block);
void free_idle_blocks(Device *device);

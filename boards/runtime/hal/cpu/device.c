// The CPU as a device. Each command ends before the next begins, which satisfies every barrier.
#include "hal/cpu/cpu.h"
#include "os/pages.h"

enum {
  // Generous, because kernels keep up to 256 KiB there and unused stack costs nothing.
  LEAST_STACK_SIZE = 1 << 20,
  SPIN_MICROSECONDS = 500,
  MOST_DEFAULT_THREADS = 8,  // More would only wait for the memory.
};

static bool allocate_pages(Device *device, Block *block) {
  (void)device;
  return (block->data = map_pages(block->capacity)) != NULL;
}

static bool grow(Device *device, Block *block, size_t capacity) {
  (void)device;
  uint8_t *data = grow_pages(block->data, block->capacity, capacity);
  if (!data) return false;
  block->data = data;
  block->capacity = capacity;
  return true;
}

static void free_pages(Device *device, Block block) {
  (void)device;
  unmap((Bytes){block.data, block.capacity});
}

static void begin(Device *device, size_t command_count, size_t span_count) {
  (void)device, (void)command_count, (void)span_count;
}

static void run(Device *device, const Command *command) {
  const Span *spans = command->spans;
  Bytes pattern = {(const uint8_t *)&command->pattern, command->pattern_size};
  switch (command->operation) {
    case FILL: fill_with(spans[0].data, spans[0].size, pattern); break;
    case COPY: memmove(spans[1].data, spans[0].data, spans[0].size); break;
    case DISPATCH:
      stop_if_cancelled(device);
      run_kernel((Cpu *)device, command);
      break;
    case BARRIER: break;
  }
}

static void finish(Device *device) { (void)device; }

static void use_threads(Device *device, unsigned threads) {
  Cpu *cpu = (Cpu *)device;
  if (!threads) threads = cpu->default_threads;
  if (threads > MOST_THREADS) threads = MOST_THREADS;
  if (cpu->pool && pool_size(cpu->pool) == threads) return;
  cpu->pool_options.threads = threads;
  cpu->pool_options.cpus = threads <= (unsigned)CPU_COUNT(&cpu->big) ? cpu->big : cpu->allowed;
  Pool *pool = start_pool(device->trap, &cpu->pool_options);
  stop_pool(cpu->pool);
  cpu->pool = pool;
  device->concurrency = threads;
}

static void close_cpu(Device *device) {
  Cpu *cpu = (Cpu *)device;
  stop_pool(cpu->pool);
  for (const Image *image = cpu->last_image; image; image = image->previous) unmap(image->memory);
}

static const Backend backend = {
    .id = "local-task",
    .executable_format = "embedded-elf-" ARCHITECTURE,
    .reads_host_memory = true,
    .allocate = allocate_pages,
    .grow = grow,
    .free = free_pages,
    .load = load_library,
    .begin = begin,
    .add = run,
    .finish = finish,
    .use_threads = use_threads,
    .close = close_cpu,
};

void open_cpu(Trap *trap, Device **device, const DeviceOptions *options) {
  check_target(trap, options->target);
  Cpu *cpu = new_device(trap, device, sizeof *cpu, &backend);
  cpu->allowed = allowed_cpus();
  cpu->big = big_cpus(cpu->allowed, "/proc/cpuinfo");
  cpu->default_threads = options->threads;
  if (!options->threads)
    cpu->default_threads = (unsigned)smaller(count_cores(&cpu->big), MOST_DEFAULT_THREADS);
  cpu->pool_options.stack_size =
      options->stack_size > LEAST_STACK_SIZE ? options->stack_size : LEAST_STACK_SIZE;
  cpu->pool_options.spin_microseconds =
      options->spin_microseconds < 0 ? SPIN_MICROSECONDS : (unsigned)options->spin_microseconds;
  use_threads(*device, 0);
}

// A library of compiled kernels, and running one of them over its grid of workgroups.
#include "hal/cpu/cpu.h"

// Version 6 of the interface that IREE's compiler gives its libraries, as far as we use it.
enum { LIBRARY_VERSION = 6, LOCAL_MEMORY_PAGE = 4096 };
#define LIBRARY_ENTRY "iree_hal_executable_library_query"

typedef struct {
  const uint32_t *constants;
  const void *imports[3];
  uint64_t processor[8];  // Zero: the code already assumes the features that it was built for.
} Environment;

typedef struct {
  uint32_t size_x, size_y;
  uint16_t size_z, constant_count;
  uint32_t count_x, count_y;
  uint16_t count_z;
  uint8_t concurrency, binding_count;
  const uint32_t *constants;
  void *const *bindings;
  const size_t *binding_sizes;
} Grid;

typedef struct {
  uint32_t x, y;
  uint16_t z, reserved;
  uint32_t processor;
  void *local_memory;
  uint32_t local_memory_size;
} Workgroup;

typedef int (*KernelCode)(const Environment *, const Grid *, const Workgroup *);

typedef struct {
  uint64_t flags;
  uint16_t local_memory_pages;
  uint8_t constant_count, binding_count;
  uint8_t unused[52];
} KernelNeeds;

typedef struct {
  const void *header;
  uint32_t import_count;
  const void *import_names;
  uint32_t kernel_count;
  const KernelCode *code;
  const KernelNeeds *needs;
  const void *parameters, *occupancy;
  const char *const *names;
} Library;

typedef struct {
  KernelCode code;
  KernelNeeds needs;
  const Environment *environment;
} CpuKernel;

static Bytes image_from(Trap *trap, const Image *image, const void *pointer) {
  return slice_from(trap, image->memory, (uintptr_t)pointer - (uintptr_t)image->memory.data);
}

// Copies `array[index]`, which must lie inside the image.
#define READ_FROM_IMAGE(item, array, index)                                                      \
  memcpy(&(item),                                                                                \
         slice(trap, image_from(trap, image, array), (index) * sizeof(item), sizeof(item)).data, \
         sizeof(item))

static Kernel read_kernel(Trap *trap, const Image *image, const Library *library, uint64_t index,
                          CpuKernel *kernel) {
  const char *name;
  READ_FROM_IMAGE(kernel->code, library->code, index);
  READ_FROM_IMAGE(kernel->needs, library->needs, index);
  READ_FROM_IMAGE(name, library->names, index);
  Bytes rest = image_from(trap, image, name);
  Bytes terminated = slice(trap, rest, 0, strnlen(name, rest.size) + 1);
  return (Kernel){{terminated.data, terminated.size - 1}, kernel->needs.binding_count, kernel};
}

static Library query_library(Device *device, const Image *image, const Environment *environment) {
  Trap *trap = device->trap;
  const void *(*query)(uint32_t, const Environment *) = image->entry;
  device->running_kernel = LIBRARY_ENTRY;
  const void *found = query(LIBRARY_VERSION, environment);
  device->running_kernel = NULL;
  if (!found)
    fail(trap, SKD_UNSUPPORTED, "version mismatch: the module's kernels are not of version %d",
         LIBRARY_VERSION);
  Library library;
  READ_FROM_IMAGE(library, found, 0);
  if (library.import_count)
    fail(trap, SKD_UNSUPPORTED, "the module's kernels import functions, which this runner lacks");
  if (library.kernel_count > image->memory.size / sizeof(KernelNeeds))
    damaged(trap, "it has too many kernels");
  return library;
}

Kernels load_library(Device *device, Bytes elf, const uint32_t *constants) {
  Cpu *cpu = (Cpu *)device;
  Trap *trap = device->trap;
  Image *image = keep(trap, &device->arena, 1, sizeof *image);
  image->previous = cpu->last_image;
  cpu->last_image = image;
  load_elf(trap, image, elf, LIBRARY_ENTRY);
  Environment *environment = keep(trap, &device->arena, 1, sizeof *environment);
  environment->constants = constants;
  Library library = query_library(device, image, environment);
  Kernel *kernels = keep(trap, &device->arena, library.kernel_count, sizeof *kernels);
  CpuKernel *code = keep(trap, &device->arena, library.kernel_count, sizeof *code);
  for (size_t i = 0; i < library.kernel_count; i++) {
    code[i].environment = environment;
    kernels[i] = read_kernel(trap, image, &library, i, &code[i]);
  }
  return (Kernels){kernels, library.kernel_count};
}

typedef struct {
  const CpuKernel *kernel;
  Grid grid;
  Block local_memory;  // `local_size` bytes for each thread
  uint32_t local_size;
  atomic_bool has_failed;
} Launch;

static void run_workgroups(void *context, uint32_t first, uint32_t count, unsigned thread) {
  Launch *launch = context;
  const Grid *grid = &launch->grid;
  uint32_t row = first / grid->count_x;
  Workgroup group = {
      .x = first % grid->count_x,
      .y = row % grid->count_y,
      .z = (uint16_t)(row / grid->count_y),
      .local_memory_size = launch->local_size,
  };
  if (launch->local_size)
    group.local_memory = launch->local_memory.data + thread * launch->local_size;
  uintptr_t float_mode = set_kernel_float_mode();
  for (; count > 0; count--) {
    if (launch->kernel->code(launch->kernel->environment, grid, &group) != 0)
      launch->has_failed = true;
    if (++group.x < grid->count_x) continue;
    group.x = 0;
    if (++group.y < grid->count_y) continue;
    group.y = 0;
    group.z++;
  }
  set_float_mode(float_mode);
}

static uint32_t count_workgroups(Trap *trap, const uint32_t counts[3]) {
  uint64_t plane = (uint64_t)counts[0] * counts[1];
  if (counts[2] > UINT16_MAX || plane > UINT32_MAX || plane * counts[2] > UINT32_MAX)
    fail(trap, SKD_UNSUPPORTED, "a dispatch has too many workgroups");
  return (uint32_t)(plane * counts[2]);
}

void run_kernel(Cpu *cpu, const Command *dispatch) {
  Device *device = &cpu->device;
  const CpuKernel *kernel = dispatch->kernel->code;
  if (dispatch->constant_count != kernel->needs.constant_count)
    damaged(device->trap, "a dispatch does not match its kernel");
  uint32_t count = count_workgroups(device->trap, dispatch->workgroups);
  void *bindings[MOST_BINDINGS];
  size_t binding_sizes[MOST_BINDINGS];
  for (size_t i = 0; i < dispatch->span_count; i++) {
    bindings[i] = dispatch->spans[i].data;
    binding_sizes[i] = dispatch->spans[i].size;
  }
  Launch launch = {
      .kernel = kernel,
      .grid = {.size_x = 1,
               .size_y = 1,
               .size_z = 1,
               .count_x = dispatch->workgroups[0],
               .count_y = dispatch->workgroups[1],
               .count_z = (uint16_t)dispatch->workgroups[2],
               .concurrency = (uint8_t)device->concurrency,
               .constant_count = kernel->needs.constant_count,
               .binding_count = kernel->needs.binding_count,
               .constants = dispatch->constants,
               .bindings = bindings,
               .binding_sizes = binding_sizes},
      .local_size = kernel->needs.local_memory_pages * LOCAL_MEMORY_PAGE,
  };
  if (launch.local_size)
    launch.local_memory = take_block(device, (uint64_t)launch.local_size * device->concurrency);
  device->running_kernel = (const char *)dispatch->kernel->name.data;
  parallel_for(cpu->pool, count, run_workgroups, &launch);
  device->running_kernel = NULL;
  if (launch.local_size) give_back_block(device, launch.local_memory);
  if (launch.has_failed)
    fail(device->trap, SKD_DEVICE_FAILED, "the kernel %.*s failed", TEXT(dispatch->kernel->name));
}

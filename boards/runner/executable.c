#include "executable.h"

#include <stdlib.h>

#include "machine.h"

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
  Bytes name;  // followed by a NUL
  KernelCode code;
  KernelNeeds needs;
} Kernel;

typedef struct {
  Object object;
  Environment environment;
  Object *constants;
  size_t kernel_count;
  Kernel *kernels;  // sorted by name: modules look one up for every dispatch
} Executable;

static Bytes image_from(Image image, const void *pointer) {
  return slice_from(image.memory, (uintptr_t)pointer - (uintptr_t)image.memory.data);
}

// Copies `array[index]`, which must lie inside the image.
#define READ_FROM_IMAGE(item, image, array, index)                                              \
  memcpy(&(item), slice(image_from(image, array), (index) * sizeof(item), sizeof(item)).data, \
         sizeof(item))

static Kernel read_kernel(Image image, const Library *library, uint64_t index) {
  Kernel kernel;
  const char *name;
  READ_FROM_IMAGE(kernel.code, image, library->code, index);
  READ_FROM_IMAGE(kernel.needs, image, library->needs, index);
  READ_FROM_IMAGE(name, image, library->names, index);
  Bytes rest = image_from(image, name);
  kernel.name = slice(rest, 0, strnlen(name, rest.size) + 1);
  kernel.name.size--;
  return kernel;
}

static int compare_names(const void *left, const void *right) {
  Bytes a = ((const Kernel *)left)->name, b = ((const Kernel *)right)->name;
  return a.size == b.size ? memcmp(a.data, b.data, a.size) : a.size < b.size ? -1 : 1;
}

static Library query_library(Image image, const Environment *environment) {
  const void *(*query)(uint32_t, const Environment *) = image.entry;
  running_kernel = LIBRARY_ENTRY;
  const void *found = query(LIBRARY_VERSION, environment);
  running_kernel = NULL;
  if (!found) fail("version mismatch: the module's kernels are not of version %d", LIBRARY_VERSION);
  Library library;
  READ_FROM_IMAGE(library, image, found, 0);
  if (library.import_count) fail("the module's kernels import functions, which this runner lacks");
  if (library.kernel_count > image.memory.size / sizeof(KernelNeeds))
    damaged("it has too many kernels");
  return library;
}

static void destroy_executable(Object *object) {
  Executable *executable = (Executable *)object;
  release(executable->constants);
  free(executable->kernels);
}

Object *new_executable(Bytes elf, Object *constants) {
  Executable *executable = new_object(KIND_EXECUTABLE, sizeof *executable, destroy_executable);
  executable->constants = retain(constants);
  if (constants) executable->environment.constants = (const void *)contents(constants).data;
  Image image = load_elf(elf, LIBRARY_ENTRY);
  Library library = query_library(image, &executable->environment);
  executable->kernel_count = library.kernel_count;
  executable->kernels = allocate(library.kernel_count, sizeof(Kernel));
  for (size_t i = 0; i < library.kernel_count; i++)
    executable->kernels[i] = read_kernel(image, &library, i);
  qsort(executable->kernels, library.kernel_count, sizeof(Kernel), compare_names);
  return &executable->object;
}

uint64_t find_kernel(Object *object, Bytes name) {
  Executable *executable = expect(object, KIND_EXECUTABLE);
  Kernel *found = bsearch(&(Kernel){.name = name}, executable->kernels, executable->kernel_count,
                          sizeof(Kernel), compare_names);
  if (!found) damaged("a kernel is missing");
  return (uint64_t)(found - executable->kernels);
}

typedef struct {
  const Kernel *kernel;
  const Environment *environment;
  Grid grid;
  Block local_memory;  // `local_size` bytes for each thread
  uint32_t local_size;
} Launch;

static void run_workgroups(void *context, uint32_t first, uint32_t count, unsigned thread) {
  const Launch *launch = context;
  const Grid *grid = &launch->grid;
  uint32_t row = first / grid->count_x;
  Workgroup group = {
      .x = first % grid->count_x,
      .y = row % grid->count_y,
      .z = (uint16_t)(row / grid->count_y),
      .local_memory_size = launch->local_size,
  };
  if (launch->local_size) group.local_memory = launch->local_memory.data + thread * launch->local_size;
  running_kernel = (const char *)launch->kernel->name.data;
  for (; count > 0; count--) {
    if (launch->kernel->code(launch->environment, grid, &group) != 0)
      fail("the kernel %s failed", running_kernel);
    if (++group.x < grid->count_x) continue;
    group.x = 0;
    if (++group.y < grid->count_y) continue;
    group.y = 0;
    group.z++;
  }
  running_kernel = NULL;
}

static uint32_t count_workgroups(const uint32_t counts[3]) {
  uint64_t plane = (uint64_t)counts[0] * counts[1];
  if (counts[2] > UINT16_MAX || plane > UINT32_MAX || plane * counts[2] > UINT32_MAX)
    fail("a dispatch has too many workgroups");
  return (uint32_t)(plane * counts[2]);
}

void run_kernel(Object *object, uint64_t index, const KernelArguments *arguments) {
  Executable *executable = expect(object, KIND_EXECUTABLE);
  if (index >= executable->kernel_count) damaged("a kernel is missing");
  const Kernel *kernel = &executable->kernels[index];
  if (arguments->constant_count != kernel->needs.constant_count ||
      arguments->binding_count != kernel->needs.binding_count)
    damaged("a dispatch does not match its kernel");
  Launch launch = {
      .kernel = kernel,
      .environment = &executable->environment,
      .grid = {.size_x = 1, .size_y = 1, .size_z = 1,
               .count_x = arguments->workgroups[0],
               .count_y = arguments->workgroups[1],
               .count_z = (uint16_t)arguments->workgroups[2],
               .concurrency = (uint8_t)pool_size(),
               .constant_count = kernel->needs.constant_count,
               .binding_count = kernel->needs.binding_count,
               .constants = arguments->constants,
               .bindings = arguments->bindings,
               .binding_sizes = arguments->binding_sizes},
      .local_size = kernel->needs.local_memory_pages * LOCAL_MEMORY_PAGE,
  };
  if (launch.local_size) launch.local_memory = take_block((uint64_t)launch.local_size * pool_size());
  parallel_for(count_workgroups(arguments->workgroups), run_workgroups, &launch);
  if (launch.local_size) give_back_block(launch.local_memory);
}

// Describes each Vulkan device, with the field names of `iree-run-module --dump_devices=vulkan`.
#include <stdio.h>

#include "hal/vulkan/driver.h"
#include "program/program.h"

static const char *yes_or_no(bool answer) { return answer ? "yes" : "no"; }

static void print_gpu(const Gpu *gpu, uint32_t index) {
  const VkPhysicalDeviceProperties *properties = &gpu->properties;
  uint32_t api = properties->apiVersion, size = gpu->subgroup.subgroupSize;
  bool has_choice = can_require_subgroup_size(gpu);
  printf("# --device=vulkan://%u\nrunner: skd\nname: %s\n", index, properties->deviceName);
  printf("api: %u.%u.%u\n", api >> 22, api >> 12 & 0x3ff, api & 0xfff);
  printf("type: %s\n", is_software(gpu) ? "cpu" : "gpu");
  printf("driver: %s\ndriver_info: %s\n", gpu->driver.driverName, gpu->driver.driverInfo);
  printf("driver_version: %u\n", properties->driverVersion);
  printf("features: computeQueue=%s spirv14=%s", yes_or_no(gpu->has_compute_queue),
         yes_or_no(gpu->has_spirv_1_4));
  for (const Feature *feature = known_features; feature->name; feature++)
    printf(" %s=%s", feature->name, yes_or_no(has_feature(gpu, feature)));
  printf("\nsubgroup: size=%u minSubgroupSize=%u maxSubgroupSize=%u\n", size,
         has_choice ? gpu->subgroup_sizes.minSubgroupSize : size,
         has_choice ? gpu->subgroup_sizes.maxSubgroupSize : size);
  printf("limits: maxStorageBufferRange=%u minStorageBufferOffsetAlignment=%" PRIu64 "\n",
         properties->limits.maxStorageBufferRange,
         properties->limits.minStorageBufferOffsetAlignment);
  printf("memory_types: %u\n", gpu->memory.memoryTypeCount);
  for (uint32_t i = 0; i < gpu->memory.memoryTypeCount; i++)
    printf("  [%u] heap=%u flags=0x%08x\n", i, gpu->memory.memoryTypes[i].heapIndex,
           gpu->memory.memoryTypes[i].propertyFlags);
}

typedef struct {
  Trap trap;
  Driver driver;
} Listing;

static void list(void *context) {
  Listing *listing = context;
  open_driver(&listing->trap, &listing->driver);
  for (uint32_t i = 0; i < listing->driver.gpu_count; i++) print_gpu(&listing->driver.gpus[i], i);
}

int dump_devices(void) {
  Listing listing = {0};
  skd_status status = attempt(&listing.trap, list, &listing);
  close_driver(&listing.driver);
  return status == SKD_OK ? 0 : report(listing.trap.message);
}

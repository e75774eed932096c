// Chooses a GPU, refuses one that would compute wrongly, and opens it.
#include <stdlib.h>

#include "hal/vulkan/vulkan.h"

static bool is_usable(const Gpu *gpu) { return gpu->has_compute_queue && gpu->has_spirv_1_4; }

// A GPU that cannot serve is reported, and not silently replaced by software a hundred times
// slower. boards/drivers.py makes the same choice.
static int rank(const Gpu *gpu, uint32_t subgroup_size) {
  return 4 * !is_software(gpu) + 2 * is_usable(gpu) + offers_subgroup_size(gpu, subgroup_size);
}

static const Gpu *choose_gpu(const Driver *vk, uint32_t subgroup_size) {
  const Gpu *best = vk->gpus;
  for (const Gpu *gpu = best + 1; gpu < vk->gpus + vk->gpu_count; gpu++)
    if (rank(gpu, subgroup_size) > rank(best, subgroup_size)) best = gpu;
  return best;
}

static void check_gpu(Trap *trap, const Gpu *gpu) {
  const VkPhysicalDeviceProperties *properties = &gpu->properties;
  if (!is_usable(gpu))
    fail(trap, SKD_UNSUPPORTED,
         "there is no usable Vulkan device: %s offers Vulkan %u.%u, and modules need a compute "
         "queue and 1.2, or 1.1 with VK_KHR_spirv_1_4",
         properties->deviceName, properties->apiVersion >> 22,
         properties->apiVersion >> 12 & 0x3ff);
  if (properties->limits.minStorageBufferOffsetAlignment > BUFFER_ALIGNMENT)
    fail(trap, SKD_UNSUPPORTED,
         "%s cannot run the module: its minStorageBufferOffsetAlignment is %" PRIu64 ", over %d",
         properties->deviceName, properties->limits.minStorageBufferOffsetAlignment,
         BUFFER_ALIGNMENT);
}

static void create_device(Vulkan *vulkan) {
  const Gpu *gpu = vulkan->gpu;
  VkDeviceQueueCreateInfo queue = {
      .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
      .queueFamilyIndex = gpu->queue_family,
      .queueCount = 1,
      .pQueuePriorities = &(float){1},
  };
  VkDeviceCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
      .pNext = &gpu->features.core,
      .queueCreateInfoCount = 1,
      .pQueueCreateInfos = &queue,
      .enabledExtensionCount = gpu->extension_count,
      .ppEnabledExtensionNames = gpu->extensions,
  };
  VkDevice handle;
  check_result(vulkan->device.trap, vulkan->driver.CreateDevice(gpu->handle, &info, NULL, &handle),
               "opening the GPU");
  vulkan->handle = handle;
  vulkan->driver.GetDeviceQueue(handle, gpu->queue_family, 0, &vulkan->queue);
}

// A GPU that hangs may still be using its objects, and destroying them would wait for it.
static void close_vulkan(Device *device) {
  Vulkan *vulkan = (Vulkan *)device;
  if (vulkan->health == HUNG) {
    vulkan->driver.instance = NULL;
  } else if (vulkan->handle) {
    close_queue(vulkan);
    destroy_pipelines(vulkan);
    vulkan->driver.DestroyDevice(vulkan->handle, NULL);
  }
  close_driver(&vulkan->driver);
  free(vulkan->words.items);
  free(vulkan->staging.items);
}

static const Backend backend = {
    .id = "vulkan",
    .executable_format = "vulkan-spirv-fb",
    .allocate = allocate_mapped,
    .free = free_mapped,
    .load = load_pipelines,
    .begin = begin_commands,
    .add = add_command,
    .finish = submit_commands,
    .loaded_all = store_pipeline_cache,
    .close = close_vulkan,
};

void open_vulkan(Trap *trap, Device **device, const DeviceOptions *options) {
  Vulkan *vulkan = new_device(trap, device, sizeof *vulkan, &backend);
  // IREE's own shaders count on the target's subgroup size without asking the driver for it.
  parse_uint32(text_between(options->target, "subgroup_size_choices = [", ']'),
               &vulkan->subgroup_size);
  open_driver(trap, &vulkan->driver);
  vulkan->gpu = choose_gpu(&vulkan->driver, vulkan->subgroup_size);
  check_gpu(trap, vulkan->gpu);
  create_device(vulkan);
  open_queue(vulkan);
  open_pipeline_cache(vulkan, options);
}

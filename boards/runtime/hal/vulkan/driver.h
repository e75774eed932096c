// The Vulkan loader, and what each GPU offers.
#pragma once

#include "base.h"
#include "hal/vulkan/functions.h"
#include "hal/vulkan/types.h"

enum { MOST_EXTENSIONS = 16 };

// As the driver reports them, and as they are then enabled.
typedef struct {
  VkPhysicalDeviceFeatures2 core;
  VkPhysicalDevice16BitStorageFeatures storage16;
  VkPhysicalDevice8BitStorageFeatures storage8;
  VkPhysicalDeviceShaderFloat16Int8Features narrow;
  VkPhysicalDeviceShaderSubgroupExtendedTypesFeatures subgroup_types;
  VkPhysicalDeviceSubgroupSizeControlFeatures size_control;
  VkPhysicalDeviceShaderIntegerDotProductFeatures dot_product;
} Features;

typedef struct {
  VkPhysicalDevice handle;
  VkPhysicalDeviceProperties properties;
  VkPhysicalDeviceDriverProperties driver;
  VkPhysicalDeviceSubgroupProperties subgroup;
  VkPhysicalDeviceSubgroupSizeControlProperties subgroup_sizes;
  VkPhysicalDeviceMemoryProperties memory;
  Features features;
  const char *extensions[MOST_EXTENSIONS];  // those to enable
  uint32_t extension_count;
  uint32_t queue_family;
  bool has_compute_queue, has_spirv_1_4;
} Gpu;

typedef struct {
  VkInstance instance;
  Gpu *gpus;
  uint32_t gpu_count;
  Arena arena;
#define X(result, name, parameters) result(*name) parameters;
  VK_FUNCTIONS(X)
#undef X
} Driver;

// Start from zeros. It must be closed even if opening fails.
void open_driver(Trap *trap, Driver *driver);
void close_driver(Driver *driver);

// Fails unless `result` is a success. `doing` follows "while".
void check_result(Trap *trap, VkResult result, const char *doing);

// The features that a shader may need, by Vulkan's names. The list ends with an empty entry.
typedef struct {
  const char *name;
  size_t offset;                               // in Features
  uint32_t first_capability, last_capability;  // SPIR-V's numbers for what it allows
} Feature;
extern const Feature known_features[];
bool has_feature(const Gpu *gpu, const Feature *feature);

static inline bool is_software(const Gpu *gpu) {
  return gpu->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
}
bool can_require_subgroup_size(const Gpu *gpu);
bool offers_subgroup_size(const Gpu *gpu, uint32_t size);

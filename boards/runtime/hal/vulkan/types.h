// The few of Vulkan's types and constants that we use, so that building needs no Vulkan headers.
// tests/boards/runtime/test_vulkan_types.py compares each with the real ones, at 32 and 64 bits.
#pragma once

#include <stddef.h>
#include <stdint.h>

// clang-format off
typedef struct VkInstance_T *VkInstance;
typedef struct VkPhysicalDevice_T *VkPhysicalDevice;
typedef struct VkDevice_T *VkDevice;
typedef struct VkQueue_T *VkQueue;
typedef struct VkCommandBuffer_T *VkCommandBuffer;
typedef uint64_t VkBuffer, VkCommandPool, VkDescriptorPool, VkDescriptorSet, VkDescriptorSetLayout,
    VkDeviceMemory, VkDeviceSize, VkFence, VkPipeline, VkPipelineCache, VkPipelineLayout,
    VkShaderModule;
typedef uint32_t VkBool32, VkFlags, VkPipelineBindPoint, VkStructureType;
typedef int32_t VkResult;
typedef void (*PFN_vkVoidFunction)(void);
typedef void VkAllocationCallbacks, VkBufferMemoryBarrier, VkCopyDescriptorSet, VkImageMemoryBarrier;

enum {
  VK_SUCCESS = 0,
  VK_TIMEOUT = 2,
  VK_ERROR_OUT_OF_HOST_MEMORY = -1,
  VK_ERROR_OUT_OF_DEVICE_MEMORY = -2,
  VK_ERROR_DEVICE_LOST = -4,
  VK_ERROR_INCOMPATIBLE_DRIVER = -9,

  VK_API_VERSION_1_1 = 1 << 22 | 1 << 12,
  VK_API_VERSION_1_2 = 1 << 22 | 2 << 12,
  VK_API_VERSION_1_3 = 1 << 22 | 3 << 12,

  VK_STRUCTURE_TYPE_APPLICATION_INFO = 0,
  VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO = 1,
  VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO = 2,
  VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO = 3,
  VK_STRUCTURE_TYPE_SUBMIT_INFO = 4,
  VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO = 5,
  VK_STRUCTURE_TYPE_FENCE_CREATE_INFO = 8,
  VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO = 12,
  VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO = 16,
  VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO = 17,
  VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO = 18,
  VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO = 29,
  VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO = 30,
  VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO = 32,
  VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO = 33,
  VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO = 34,
  VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET = 35,
  VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO = 39,
  VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO = 40,
  VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO = 42,
  VK_STRUCTURE_TYPE_MEMORY_BARRIER = 46,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2 = 1000059000,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2 = 1000059001,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES = 1000082000,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES = 1000083000,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES = 1000094000,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES = 1000175000,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_8BIT_STORAGE_FEATURES = 1000177000,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES = 1000196000,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES = 1000225000,
  VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO = 1000225001,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES = 1000225002,
  VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES = 1000280000,

  VK_PHYSICAL_DEVICE_TYPE_CPU = 4,
  VK_QUEUE_COMPUTE_BIT = 0x2,
  VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT = 0x1,
  VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT = 0x2,
  VK_MEMORY_PROPERTY_HOST_COHERENT_BIT = 0x4,
  VK_MEMORY_PROPERTY_HOST_CACHED_BIT = 0x8,
  VK_BUFFER_USAGE_TRANSFER_SRC_BIT = 0x1,
  VK_BUFFER_USAGE_TRANSFER_DST_BIT = 0x2,
  VK_BUFFER_USAGE_STORAGE_BUFFER_BIT = 0x20,
  VK_SHADER_STAGE_COMPUTE_BIT = 0x20,
  VK_DESCRIPTOR_TYPE_STORAGE_BUFFER = 7,
  VK_PIPELINE_BIND_POINT_COMPUTE = 1,
  VK_COMMAND_POOL_CREATE_TRANSIENT_BIT = 0x1,
  VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT = 0x1,
  VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT = 0x800,
  VK_PIPELINE_STAGE_TRANSFER_BIT = 0x1000,
  VK_PIPELINE_STAGE_HOST_BIT = 0x4000,
  VK_ACCESS_SHADER_READ_BIT = 0x20,
  VK_ACCESS_SHADER_WRITE_BIT = 0x40,
  VK_ACCESS_TRANSFER_READ_BIT = 0x800,
  VK_ACCESS_TRANSFER_WRITE_BIT = 0x1000,
  VK_ACCESS_HOST_READ_BIT = 0x2000,
  VK_ACCESS_HOST_WRITE_BIT = 0x4000,
};

// How most structures begin. Fields called `skipped` stand for those that we never use.
#define VK_HEAD VkStructureType sType; const void *pNext;

// Instances and devices

typedef struct {
  VK_HEAD const char *pApplicationName; uint32_t applicationVersion;
  const char *pEngineName; uint32_t engineVersion, apiVersion;
} VkApplicationInfo;
typedef struct {
  VK_HEAD VkFlags flags; const VkApplicationInfo *pApplicationInfo;
  uint32_t enabledLayerCount; const char *const *ppEnabledLayerNames;
  uint32_t enabledExtensionCount; const char *const *ppEnabledExtensionNames;
} VkInstanceCreateInfo;
typedef struct {
  uint32_t skipped1[7], maxStorageBufferRange, maxPushConstantsSize, maxMemoryAllocationCount;
  uint32_t skipped2; VkDeviceSize skipped3[2];
  uint32_t skipped4[3], maxPerStageDescriptorStorageBuffers, skipped5[34];
  uint32_t maxComputeSharedMemorySize, maxComputeWorkGroupCount[3];
  uint32_t maxComputeWorkGroupInvocations, maxComputeWorkGroupSize[3], skipped6[13];
  size_t skipped7; VkDeviceSize skipped8[2], minStorageBufferOffsetAlignment;
  uint32_t skipped9[35]; VkDeviceSize skipped10[3];
} VkPhysicalDeviceLimits;
typedef struct {
  uint32_t apiVersion, driverVersion, vendorID, deviceID, deviceType;
  char deviceName[256]; uint8_t pipelineCacheUUID[16];
  VkPhysicalDeviceLimits limits; VkBool32 skipped[5];
} VkPhysicalDeviceProperties;
typedef struct { VK_HEAD VkPhysicalDeviceProperties properties; } VkPhysicalDeviceProperties2;
typedef struct {
  VK_HEAD uint32_t subgroupSize; VkFlags supportedStages, supportedOperations; VkBool32 skipped;
} VkPhysicalDeviceSubgroupProperties;
typedef struct {
  VK_HEAD uint32_t minSubgroupSize, maxSubgroupSize, maxComputeWorkgroupSubgroups;
  VkFlags requiredSubgroupSizeStages;
} VkPhysicalDeviceSubgroupSizeControlProperties;
typedef struct {
  VK_HEAD uint32_t driverID; char driverName[256], driverInfo[256]; uint8_t skipped[4];
} VkPhysicalDeviceDriverProperties;
typedef struct {
  VkBool32 skipped1[39], shaderFloat64, shaderInt64, shaderInt16, skipped2[13];
} VkPhysicalDeviceFeatures;
typedef struct { VK_HEAD VkPhysicalDeviceFeatures features; } VkPhysicalDeviceFeatures2;
typedef struct {
  VK_HEAD VkBool32 storageBuffer16BitAccess, skipped[3];
} VkPhysicalDevice16BitStorageFeatures;
typedef struct {
  VK_HEAD VkBool32 storageBuffer8BitAccess, skipped[2];
} VkPhysicalDevice8BitStorageFeatures;
typedef struct {
  VK_HEAD VkBool32 shaderFloat16, shaderInt8;
} VkPhysicalDeviceShaderFloat16Int8Features;
typedef struct {
  VK_HEAD VkBool32 shaderSubgroupExtendedTypes;
} VkPhysicalDeviceShaderSubgroupExtendedTypesFeatures;
typedef struct {
  VK_HEAD VkBool32 subgroupSizeControl, skipped;
} VkPhysicalDeviceSubgroupSizeControlFeatures;
typedef struct {
  VK_HEAD VkBool32 shaderIntegerDotProduct;
} VkPhysicalDeviceShaderIntegerDotProductFeatures;
typedef struct { char extensionName[256]; uint32_t specVersion; } VkExtensionProperties;
typedef struct { VkFlags queueFlags; uint32_t queueCount, skipped[4]; } VkQueueFamilyProperties;
typedef struct {
  VK_HEAD VkFlags flags; uint32_t queueFamilyIndex, queueCount; const float *pQueuePriorities;
} VkDeviceQueueCreateInfo;
typedef struct {
  VK_HEAD VkFlags flags;
  uint32_t queueCreateInfoCount; const VkDeviceQueueCreateInfo *pQueueCreateInfos;
  uint32_t enabledLayerCount; const char *const *ppEnabledLayerNames;
  uint32_t enabledExtensionCount; const char *const *ppEnabledExtensionNames;
  const VkPhysicalDeviceFeatures *pEnabledFeatures;
} VkDeviceCreateInfo;

// Memory

typedef struct { VkFlags propertyFlags; uint32_t heapIndex; } VkMemoryType;
typedef struct { VkDeviceSize size; VkFlags flags; } VkMemoryHeap;
typedef struct {
  uint32_t memoryTypeCount; VkMemoryType memoryTypes[32];
  uint32_t memoryHeapCount; VkMemoryHeap memoryHeaps[16];
} VkPhysicalDeviceMemoryProperties;
typedef struct {
  VK_HEAD VkFlags flags; VkDeviceSize size; VkFlags usage;
  uint32_t sharingMode, queueFamilyIndexCount; const uint32_t *pQueueFamilyIndices;
} VkBufferCreateInfo;
typedef struct { VkDeviceSize size, alignment; uint32_t memoryTypeBits; } VkMemoryRequirements;
typedef struct {
  VK_HEAD VkDeviceSize allocationSize; uint32_t memoryTypeIndex;
} VkMemoryAllocateInfo;

// Pipelines

typedef struct {
  VK_HEAD VkFlags flags; size_t codeSize; const uint32_t *pCode;
} VkShaderModuleCreateInfo;
typedef struct {
  VK_HEAD VkFlags flags; size_t initialDataSize; const void *pInitialData;
} VkPipelineCacheCreateInfo;
typedef struct {
  uint32_t binding, descriptorType, descriptorCount; VkFlags stageFlags; const void *skipped;
} VkDescriptorSetLayoutBinding;
typedef struct {
  VK_HEAD VkFlags flags; uint32_t bindingCount; const VkDescriptorSetLayoutBinding *pBindings;
} VkDescriptorSetLayoutCreateInfo;
typedef struct { VkFlags stageFlags; uint32_t offset, size; } VkPushConstantRange;
typedef struct {
  VK_HEAD VkFlags flags; uint32_t setLayoutCount; const VkDescriptorSetLayout *pSetLayouts;
  uint32_t pushConstantRangeCount; const VkPushConstantRange *pPushConstantRanges;
} VkPipelineLayoutCreateInfo;
typedef struct {
  VK_HEAD uint32_t requiredSubgroupSize;
} VkPipelineShaderStageRequiredSubgroupSizeCreateInfo;
typedef struct {
  VK_HEAD VkFlags flags, stage; VkShaderModule module; const char *pName; const void *skipped;
} VkPipelineShaderStageCreateInfo;
typedef struct {
  VK_HEAD VkFlags flags; VkPipelineShaderStageCreateInfo stage; VkPipelineLayout layout;
  VkPipeline basePipelineHandle; int32_t basePipelineIndex;
} VkComputePipelineCreateInfo;

// Commands

typedef struct { uint32_t type, descriptorCount; } VkDescriptorPoolSize;
typedef struct {
  VK_HEAD VkFlags flags; uint32_t maxSets, poolSizeCount; const VkDescriptorPoolSize *pPoolSizes;
} VkDescriptorPoolCreateInfo;
typedef struct {
  VK_HEAD VkDescriptorPool descriptorPool;
  uint32_t descriptorSetCount; const VkDescriptorSetLayout *pSetLayouts;
} VkDescriptorSetAllocateInfo;
typedef struct { VkBuffer buffer; VkDeviceSize offset, range; } VkDescriptorBufferInfo;
typedef struct {
  VK_HEAD VkDescriptorSet dstSet;
  uint32_t dstBinding, dstArrayElement, descriptorCount, descriptorType;
  const void *skipped1; const VkDescriptorBufferInfo *pBufferInfo; const void *skipped2;
} VkWriteDescriptorSet;
typedef struct { VK_HEAD VkFlags flags; uint32_t queueFamilyIndex; } VkCommandPoolCreateInfo;
typedef struct {
  VK_HEAD VkCommandPool commandPool; uint32_t level, commandBufferCount;
} VkCommandBufferAllocateInfo;
typedef struct { VK_HEAD VkFlags flags; const void *skipped; } VkCommandBufferBeginInfo;
typedef struct { VK_HEAD VkFlags srcAccessMask, dstAccessMask; } VkMemoryBarrier;
typedef struct { VkDeviceSize srcOffset, dstOffset, size; } VkBufferCopy;
typedef struct { VK_HEAD VkFlags flags; } VkFenceCreateInfo;
typedef struct {
  VK_HEAD uint32_t skipped1; const void *skipped2[2];
  uint32_t commandBufferCount; const VkCommandBuffer *pCommandBuffers;
  uint32_t skipped3; const void *skipped4;
} VkSubmitInfo;
// clang-format on

// The Vulkan functions that we look up in an instance, as X(result, name, parameters).
#pragma once

// clang-format off
#define VK_CREATE(X, thing) \
  X(VkResult, Create##thing, \
    (VkDevice, const Vk##thing##CreateInfo *, const VkAllocationCallbacks *, Vk##thing *)) \
  X(void, Destroy##thing, (VkDevice, Vk##thing, const VkAllocationCallbacks *))

#define VK_FUNCTIONS(X) \
  X(void, DestroyInstance, (VkInstance, const VkAllocationCallbacks *)) \
  X(VkResult, EnumeratePhysicalDevices, (VkInstance, uint32_t *, VkPhysicalDevice *)) \
  X(VkResult, EnumerateDeviceExtensionProperties, \
    (VkPhysicalDevice, const char *, uint32_t *, VkExtensionProperties *)) \
  X(void, GetPhysicalDeviceProperties, (VkPhysicalDevice, VkPhysicalDeviceProperties *)) \
  X(void, GetPhysicalDeviceProperties2, (VkPhysicalDevice, VkPhysicalDeviceProperties2 *)) \
  X(void, GetPhysicalDeviceFeatures2, (VkPhysicalDevice, VkPhysicalDeviceFeatures2 *)) \
  X(void, GetPhysicalDeviceMemoryProperties, \
    (VkPhysicalDevice, VkPhysicalDeviceMemoryProperties *)) \
  X(void, GetPhysicalDeviceQueueFamilyProperties, \
    (VkPhysicalDevice, uint32_t *, VkQueueFamilyProperties *)) \
  X(VkResult, CreateDevice, \
    (VkPhysicalDevice, const VkDeviceCreateInfo *, const VkAllocationCallbacks *, VkDevice *)) \
  X(void, DestroyDevice, (VkDevice, const VkAllocationCallbacks *)) \
  X(void, GetDeviceQueue, (VkDevice, uint32_t, uint32_t, VkQueue *)) \
  \
  VK_CREATE(X, Buffer) \
  X(void, GetBufferMemoryRequirements, (VkDevice, VkBuffer, VkMemoryRequirements *)) \
  X(VkResult, AllocateMemory, \
    (VkDevice, const VkMemoryAllocateInfo *, const VkAllocationCallbacks *, VkDeviceMemory *)) \
  X(void, FreeMemory, (VkDevice, VkDeviceMemory, const VkAllocationCallbacks *)) \
  X(VkResult, BindBufferMemory, (VkDevice, VkBuffer, VkDeviceMemory, VkDeviceSize)) \
  X(VkResult, MapMemory, (VkDevice, VkDeviceMemory, VkDeviceSize, VkDeviceSize, VkFlags, void **)) \
  \
  VK_CREATE(X, ShaderModule) \
  VK_CREATE(X, DescriptorSetLayout) \
  VK_CREATE(X, PipelineLayout) \
  VK_CREATE(X, PipelineCache) \
  X(VkResult, GetPipelineCacheData, (VkDevice, VkPipelineCache, size_t *, void *)) \
  X(VkResult, CreateComputePipelines, (VkDevice, VkPipelineCache, uint32_t, \
    const VkComputePipelineCreateInfo *, const VkAllocationCallbacks *, VkPipeline *)) \
  X(void, DestroyPipeline, (VkDevice, VkPipeline, const VkAllocationCallbacks *)) \
  \
  VK_CREATE(X, DescriptorPool) \
  X(VkResult, ResetDescriptorPool, (VkDevice, VkDescriptorPool, VkFlags)) \
  X(VkResult, AllocateDescriptorSets, \
    (VkDevice, const VkDescriptorSetAllocateInfo *, VkDescriptorSet *)) \
  X(void, UpdateDescriptorSets, \
    (VkDevice, uint32_t, const VkWriteDescriptorSet *, uint32_t, const VkCopyDescriptorSet *)) \
  VK_CREATE(X, CommandPool) \
  X(VkResult, ResetCommandPool, (VkDevice, VkCommandPool, VkFlags)) \
  X(VkResult, AllocateCommandBuffers, \
    (VkDevice, const VkCommandBufferAllocateInfo *, VkCommandBuffer *)) \
  X(VkResult, BeginCommandBuffer, (VkCommandBuffer, const VkCommandBufferBeginInfo *)) \
  X(VkResult, EndCommandBuffer, (VkCommandBuffer)) \
  X(void, CmdBindPipeline, (VkCommandBuffer, VkPipelineBindPoint, VkPipeline)) \
  X(void, CmdBindDescriptorSets, (VkCommandBuffer, VkPipelineBindPoint, VkPipelineLayout, \
    uint32_t, uint32_t, const VkDescriptorSet *, uint32_t, const uint32_t *)) \
  X(void, CmdPushConstants, \
    (VkCommandBuffer, VkPipelineLayout, VkFlags, uint32_t, uint32_t, const void *)) \
  X(void, CmdDispatch, (VkCommandBuffer, uint32_t, uint32_t, uint32_t)) \
  X(void, CmdFillBuffer, (VkCommandBuffer, VkBuffer, VkDeviceSize, VkDeviceSize, uint32_t)) \
  X(void, CmdCopyBuffer, (VkCommandBuffer, VkBuffer, VkBuffer, uint32_t, const VkBufferCopy *)) \
  X(void, CmdPipelineBarrier, (VkCommandBuffer, VkFlags, VkFlags, VkFlags, \
    uint32_t, const VkMemoryBarrier *, uint32_t, const VkBufferMemoryBarrier *, \
    uint32_t, const VkImageMemoryBarrier *)) \
  VK_CREATE(X, Fence) \
  X(VkResult, ResetFences, (VkDevice, uint32_t, const VkFence *)) \
  X(VkResult, WaitForFences, (VkDevice, uint32_t, const VkFence *, VkBool32, uint64_t)) \
  X(VkResult, QueueSubmit, (VkQueue, uint32_t, const VkSubmitInfo *, VkFence))
// clang-format on

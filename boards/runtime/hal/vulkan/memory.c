// Each block is one VkBuffer in memory of its own, mapped for as long as it lives.
//
// Only coherent memory is used, which Vulkan guarantees for buffers. Mali drivers also offer
// memory that is cached but not coherent, where the GPU and the CPU miss each other's writes.
#include "hal/vulkan/vulkan.h"

enum {
  COHERENT = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
  LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
  CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
};

// Best first. A graphics card may let the CPU map only a little of its own memory.
static const VkFlags preferred[] = {COHERENT | LOCAL | CACHED, COHERENT | LOCAL, COHERENT | CACHED,
                                    COHERENT};

static bool allocate_memory(Vulkan *vulkan, VkMemoryRequirements needs, VkDeviceMemory *memory) {
  const VkPhysicalDeviceMemoryProperties *offered = &vulkan->gpu->memory;
  for (size_t i = 0; i < COUNT(preferred); i++) {
    for (uint32_t type = 0; type < offered->memoryTypeCount; type++) {
      if (!(needs.memoryTypeBits >> type & 1)) continue;
      if (offered->memoryTypes[type].propertyFlags != preferred[i]) continue;
      if (needs.size > offered->memoryHeaps[offered->memoryTypes[type].heapIndex].size) continue;
      VkMemoryAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                   .allocationSize = needs.size,
                                   .memoryTypeIndex = type};
      if (vulkan->driver.AllocateMemory(vulkan->handle, &info, NULL, memory) == VK_SUCCESS)
        return true;
    }
  }
  *memory = 0;
  return false;
}

bool allocate_mapped(Device *device, Block *block) {
  Vulkan *vulkan = (Vulkan *)device;
  const Driver *vk = &vulkan->driver;
  if (vulkan->allocation_count == vulkan->gpu->properties.limits.maxMemoryAllocationCount)
    return false;
  VkBufferCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .size = block->capacity,
      .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
               VK_BUFFER_USAGE_TRANSFER_DST_BIT,
  };
  VkBuffer *buffer = &block->handles[BLOCK_BUFFER];
  VkDeviceMemory *memory = &block->handles[BLOCK_MEMORY];
  if (vk->CreateBuffer(vulkan->handle, &info, NULL, buffer) != VK_SUCCESS) return false;
  vulkan->allocation_count++;
  VkMemoryRequirements needs;
  vk->GetBufferMemoryRequirements(vulkan->handle, *buffer, &needs);
  void *data;
  if (allocate_memory(vulkan, needs, memory) &&
      vk->BindBufferMemory(vulkan->handle, *buffer, *memory, 0) == VK_SUCCESS &&
      vk->MapMemory(vulkan->handle, *memory, 0, block->capacity, 0, &data) == VK_SUCCESS) {
    block->data = data;
    return true;
  }
  free_mapped(device, *block);
  return false;
}

void free_mapped(Device *device, Block block) {
  Vulkan *vulkan = (Vulkan *)device;
  if (vulkan->health == HUNG) return;
  vulkan->driver.DestroyBuffer(vulkan->handle, block.handles[BLOCK_BUFFER], NULL);
  vulkan->driver.FreeMemory(vulkan->handle, block.handles[BLOCK_MEMORY], NULL);
  vulkan->allocation_count--;
}

// The parts of the Vulkan back end.
#pragma once

#include "hal/hal.h"
#include "hal/vulkan/driver.h"
#include "os/store.h"

typedef struct Pipeline {
  struct Pipeline *previous;
  VkShaderModule shader;  // only while it is compiled
  VkDescriptorSetLayout set_layout;
  VkPipelineLayout layout;
  VkPipeline handle;
  uint32_t constant_count;
  uint32_t binding_numbers[MOST_BINDINGS];
  uint64_t written;  // a bit for each binding number
} Pipeline;

typedef struct {
  Device device;
  Driver driver;
  const Gpu *gpu;
  uint32_t subgroup_size;  // what the module was built for; 0 if its target has several
  VkDevice handle;
  VkQueue queue;
  uint32_t allocation_count;

  Pipeline *last_pipeline;
  VkPipelineCache cache;
  StoreEntry cache_file;
  bool cache_was_stored;
  Array words;  // scratch

  VkCommandPool command_pool;
  VkCommandBuffer commands;
  VkDescriptorPool descriptor_pool;
  size_t most_sets, most_descriptors;
  VkFence fence;
  Array staging;  // blocks that the commands being recorded use
  enum { WORKING, LOST, HUNG } health;
} Vulkan;

// memory.c
enum { BLOCK_BUFFER, BLOCK_MEMORY };  // a block's handles
bool allocate_mapped(Device *device, Block *block);
void free_mapped(Device *device, Block block);

// spirv.c. Fails unless the GPU has all that the shader needs. `sizes` has room for `count` words.
// Returns a bit for the number of each binding that the shader may write.
uint64_t check_shader(Trap *trap, const Gpu *gpu, uint32_t subgroup_size, const uint32_t *words,
                      size_t count, uint32_t *sizes);

// pipelines.c
void open_pipeline_cache(Vulkan *vulkan, const DeviceOptions *options);
Kernels load_pipelines(Device *device, Bytes executable, const uint32_t *constants);
void store_pipeline_cache(Device *device);
void destroy_pipelines(Vulkan *vulkan);

// submit.c
void open_queue(Vulkan *vulkan);
void begin_commands(Device *device, size_t command_count, size_t span_count);
void add_command(Device *device, const Command *command);
void submit_commands(Device *device);
void close_queue(Vulkan *vulkan);

// Records commands into one VkCommandBuffer, submits it, and sleeps until it is done.
#include "hal/vulkan/vulkan.h"

enum {
  WORK_STAGES = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT,
  WORK_WRITES = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT,
  WORK_ACCESS = WORK_WRITES | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT,
  // Far beyond what a kernel's watchdog allows a job. A software driver gets as long as it takes.
  HANG_SECONDS = 60,
};

#define RECORDING "recording commands"

void open_queue(Vulkan *vulkan) {
  const Driver *vk = &vulkan->driver;
  Trap *trap = vulkan->device.trap;
  VkCommandPoolCreateInfo pool_info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                       .flags = VK_COMMAND_POOL_CREATE_TRANSIENT_BIT,
                                       .queueFamilyIndex = vulkan->gpu->queue_family};
  VkCommandPool pool;
  check_result(trap, vk->CreateCommandPool(vulkan->handle, &pool_info, NULL, &pool), "starting");
  vulkan->command_pool = pool;
  VkCommandBufferAllocateInfo commands = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                          .commandPool = pool,
                                          .commandBufferCount = 1};
  check_result(trap, vk->AllocateCommandBuffers(vulkan->handle, &commands, &vulkan->commands),
               "starting");
  VkFenceCreateInfo fence_info = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  VkFence fence;
  check_result(trap, vk->CreateFence(vulkan->handle, &fence_info, NULL, &fence), "starting");
  vulkan->fence = fence;
}

static void free_staging(Vulkan *vulkan) {
  const Block *blocks = vulkan->staging.items;
  while (vulkan->staging.count) give_back_block(&vulkan->device, blocks[--vulkan->staging.count]);
}

void close_queue(Vulkan *vulkan) {
  const Driver *vk = &vulkan->driver;
  free_staging(vulkan);
  free_idle_blocks(&vulkan->device);
  vk->DestroyFence(vulkan->handle, vulkan->fence, NULL);
  vk->DestroyCommandPool(vulkan->handle, vulkan->command_pool, NULL);
  vk->DestroyDescriptorPool(vulkan->handle, vulkan->descriptor_pool, NULL);
}

static void reset_descriptors(Vulkan *vulkan, size_t sets, size_t descriptors) {
  const Driver *vk = &vulkan->driver;
  if (vulkan->descriptor_pool && sets <= vulkan->most_sets &&
      descriptors <= vulkan->most_descriptors) {
    check_result(vulkan->device.trap,
                 vk->ResetDescriptorPool(vulkan->handle, vulkan->descriptor_pool, 0), RECORDING);
    return;
  }
  vk->DestroyDescriptorPool(vulkan->handle, vulkan->descriptor_pool, NULL);
  vulkan->descriptor_pool = 0;
  if (sets >= vulkan->most_sets) vulkan->most_sets = sets + 1;
  if (descriptors >= vulkan->most_descriptors) vulkan->most_descriptors = descriptors + 1;
  VkDescriptorPoolCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
      .maxSets = (uint32_t)vulkan->most_sets,
      .poolSizeCount = 1,
      .pPoolSizes = &(VkDescriptorPoolSize){VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                            (uint32_t)vulkan->most_descriptors},
  };
  VkDescriptorPool pool;
  check_result(vulkan->device.trap, vk->CreateDescriptorPool(vulkan->handle, &info, NULL, &pool),
               RECORDING);
  vulkan->descriptor_pool = pool;
}

// All work so far comes before what these stages then read or write.
static void add_barrier(Vulkan *vulkan, VkFlags stages, VkFlags access) {
  VkMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                             .srcAccessMask = WORK_WRITES,
                             .dstAccessMask = access};
  vulkan->driver.CmdPipelineBarrier(vulkan->commands, WORK_STAGES, stages, 0, 1, &barrier, 0, NULL,
                                    0, NULL);
}

void begin_commands(Device *device, size_t command_count, size_t span_count) {
  Vulkan *vulkan = (Vulkan *)device;
  const Driver *vk = &vulkan->driver;
  if (vulkan->health != WORKING) fail(device->trap, SKD_DEVICE_FAILED, "the GPU was lost earlier");
  stop_if_cancelled(device);
  check_result(device->trap, vk->ResetCommandPool(vulkan->handle, vulkan->command_pool, 0),
               RECORDING);
  free_staging(vulkan);
  reset_descriptors(vulkan, command_count, span_count);
  VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                   .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  check_result(device->trap, vk->BeginCommandBuffer(vulkan->commands, &info), RECORDING);
  add_barrier(vulkan, WORK_STAGES, WORK_ACCESS);
}

static VkDescriptorBufferInfo locate(Vulkan *vulkan, Span span) {
  if (!span.block) damaged(vulkan->device.trap, "a command uses memory that is not the GPU's");
  return (VkDescriptorBufferInfo){span.block->handles[BLOCK_BUFFER],
                                  (VkDeviceSize)(span.data - span.block->data), span.size};
}

// Memory that lasts until the commands being recorded have run. The next call may move its Block.
static Span stage(Vulkan *vulkan, size_t size) {
  Array *staging = &vulkan->staging;
  Block *blocks = reserve(vulkan->device.trap, staging, staging->count + 1, sizeof(Block));
  blocks[staging->count] = take_block(&vulkan->device, size);
  const Block *block = &blocks[staging->count++];
  return (Span){block, block->data, size};
}

// Copies as many bytes as the target has.
static void copy_between(Vulkan *vulkan, VkDescriptorBufferInfo from, VkDescriptorBufferInfo to) {
  if (!to.range) return;
  vulkan->driver.CmdCopyBuffer(vulkan->commands, from.buffer, to.buffer, 1,
                               &(VkBufferCopy){from.offset, to.offset, to.range});
}

static void add_copy(Vulkan *vulkan, Span source, Span target) {
  if (!source.size) return;
  if (!source.block) {
    Span staged = stage(vulkan, source.size);
    memcpy(staged.data, source.data, source.size);
    source = staged;
  }
  copy_between(vulkan, locate(vulkan, source), locate(vulkan, target));
}

static void add_fill(Vulkan *vulkan, const Command *fill) {
  Span target = fill->spans[0];
  if (!target.size) return;
  Bytes pattern = {(const uint8_t *)&fill->pattern, fill->pattern_size};
  VkDescriptorBufferInfo to = locate(vulkan, target);
  uint32_t word;
  // Vulkan fills only whole words.
  if (sizeof word % pattern.size || to.offset % sizeof word || to.range % sizeof word) {
    Span staged = stage(vulkan, target.size);
    fill_with(staged.data, staged.size, pattern);
    add_copy(vulkan, staged, target);
    return;
  }
  fill_with((uint8_t *)&word, sizeof word, pattern);
  vulkan->driver.CmdFillBuffer(vulkan->commands, to.buffer, to.offset, to.range, word);
}

// A module may bind a slice that starts at any element, which Vulkan forbids. The shader then gets
// an aligned copy. Fills in where each binding is, and returns a bit for each that was moved.
static uint64_t place_bindings(Vulkan *vulkan, const Command *dispatch,
                               VkDescriptorBufferInfo *places) {
  const VkPhysicalDeviceProperties *properties = &vulkan->gpu->properties;
  uint64_t moved = 0;
  for (size_t i = 0; i < dispatch->span_count; i++) {
    Span span = dispatch->spans[i];
    // Shaders may read narrow elements as whole words, and no range may be empty. Blocks have room.
    VkDeviceSize range = span.size ? align_up(span.size, 4) : 4;
    if (range > properties->limits.maxStorageBufferRange)
      fail(vulkan->device.trap, SKD_UNSUPPORTED,
           "the module binds %" PRIu64 " bytes, and the maxStorageBufferRange of %s is %" PRIu32,
           range, properties->deviceName, properties->limits.maxStorageBufferRange);
    places[i] = locate(vulkan, span);
    if (places[i].offset & (properties->limits.minStorageBufferOffsetAlignment - 1)) {
      places[i] = locate(vulkan, stage(vulkan, span.size));
      copy_between(vulkan, locate(vulkan, span), places[i]);
      moved |= UINT64_C(1) << i;
    }
    places[i].range = range;
  }
  if (moved) add_barrier(vulkan, WORK_STAGES, WORK_ACCESS);
  return moved;
}

// Only what the shader may have written: an input can overlap an output, and would undo it.
static void move_back(Vulkan *vulkan, const Command *dispatch, const VkDescriptorBufferInfo *places,
                      uint64_t moved) {
  const Pipeline *pipeline = dispatch->kernel->code;
  for (size_t i = 0; i < dispatch->span_count; i++) {
    if (!(moved >> i & pipeline->written >> pipeline->binding_numbers[i] & 1)) continue;
    add_barrier(vulkan, WORK_STAGES, WORK_ACCESS);
    copy_between(vulkan, places[i], locate(vulkan, dispatch->spans[i]));
  }
}

static VkDescriptorSet describe_bindings(Vulkan *vulkan, const Command *dispatch,
                                         const VkDescriptorBufferInfo *places) {
  const Pipeline *pipeline = dispatch->kernel->code;
  VkDescriptorSetAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                      .descriptorPool = vulkan->descriptor_pool,
                                      .descriptorSetCount = 1,
                                      .pSetLayouts = &pipeline->set_layout};
  VkDescriptorSet set;
  check_result(vulkan->device.trap,
               vulkan->driver.AllocateDescriptorSets(vulkan->handle, &info, &set), RECORDING);
  VkWriteDescriptorSet writes[MOST_BINDINGS];
  for (size_t i = 0; i < dispatch->span_count; i++) {
    writes[i] = (VkWriteDescriptorSet){
        .sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
        .dstSet = set,
        .dstBinding = pipeline->binding_numbers[i],
        .descriptorCount = 1,
        .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
        .pBufferInfo = &places[i],
    };
  }
  vulkan->driver.UpdateDescriptorSets(vulkan->handle, (uint32_t)dispatch->span_count, writes, 0,
                                      NULL);
  return set;
}

static void add_dispatch(Vulkan *vulkan, const Command *dispatch) {
  const Driver *vk = &vulkan->driver;
  const Pipeline *pipeline = dispatch->kernel->code;
  const uint32_t *counts = dispatch->workgroups;
  const VkPhysicalDeviceProperties *properties = &vulkan->gpu->properties;
  if (dispatch->constant_count != pipeline->constant_count)
    damaged(vulkan->device.trap, "a dispatch does not match its kernel");
  // IREE ignores this limit, and lavapipe has none in truth.
  for (int axis = 0; axis < 3 && !is_software(vulkan->gpu); axis++)
    if (counts[axis] > properties->limits.maxComputeWorkGroupCount[axis])
      fail(vulkan->device.trap, SKD_UNSUPPORTED,
           "%s cannot run the module: its maxComputeWorkGroupCount is under %" PRIu32,
           properties->deviceName, counts[axis]);
  VkDescriptorBufferInfo places[MOST_BINDINGS];
  uint64_t moved = place_bindings(vulkan, dispatch, places);
  VkDescriptorSet set = describe_bindings(vulkan, dispatch, places);
  vk->CmdBindPipeline(vulkan->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->handle);
  vk->CmdBindDescriptorSets(vulkan->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline->layout, 0,
                            1, &set, 0, NULL);
  if (pipeline->constant_count)
    vk->CmdPushConstants(vulkan->commands, pipeline->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                         4 * pipeline->constant_count, dispatch->constants);
  vk->CmdDispatch(vulkan->commands, counts[0], counts[1], counts[2]);
  move_back(vulkan, dispatch, places, moved);
}

void add_command(Device *device, const Command *command) {
  Vulkan *vulkan = (Vulkan *)device;
  switch (command->operation) {
    case FILL: add_fill(vulkan, command); break;
    case COPY: add_copy(vulkan, command->spans[0], command->spans[1]); break;
    case DISPATCH: add_dispatch(vulkan, command); break;
    case BARRIER: add_barrier(vulkan, WORK_STAGES, WORK_ACCESS); break;
  }
}

void submit_commands(Device *device) {
  Vulkan *vulkan = (Vulkan *)device;
  const Driver *vk = &vulkan->driver;
  add_barrier(vulkan, VK_PIPELINE_STAGE_HOST_BIT,
              VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
  check_result(device->trap, vk->EndCommandBuffer(vulkan->commands), RECORDING);
  check_result(device->trap, vk->ResetFences(vulkan->handle, 1, &vulkan->fence), RECORDING);
  VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                       .commandBufferCount = 1,
                       .pCommandBuffers = &vulkan->commands};
  VkResult result = vk->QueueSubmit(vulkan->queue, 1, &info, vulkan->fence);
  if (result == VK_SUCCESS) {
    uint64_t patience = is_software(vulkan->gpu) ? UINT64_MAX : HANG_SECONDS * UINT64_C(1000000000);
    result = vk->WaitForFences(vulkan->handle, 1, &vulkan->fence, true, patience);
    if (result != VK_SUCCESS) vulkan->health = HUNG;
  }
  if (result == VK_ERROR_DEVICE_LOST) vulkan->health = LOST;
  if (result == VK_TIMEOUT)
    fail(device->trap, SKD_DEVICE_FAILED, "the GPU hangs: it has not finished a step in %d s",
         HANG_SECONDS);
  check_result(device->trap, result, "running a step");
}

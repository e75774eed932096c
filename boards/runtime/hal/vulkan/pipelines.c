// Compiles a module's shaders, and keeps the result on the board for the next start.
//
// An executable is a 64-byte header, then a FlatBuffer.
#include "flatbuffer.h"
#include "hal/vulkan/vulkan.h"
#include "os/pages.h"

enum { HEADER_SIZE = 64, HEADER_CONTENT_SIZE = 8 };
enum { ROOT_PIPELINES, ROOT_SET_LAYOUTS, ROOT_LAYOUTS, ROOT_SHADERS };
enum { PIPELINE_SHADER, PIPELINE_NAME, PIPELINE_LAYOUT, PIPELINE_SUBGROUP_SIZE, PIPELINE_ABI = 5 };
enum { SET_BINDINGS };
enum { BINDING_NUMBER, BINDING_TYPE, BINDING_COUNT };
enum { LAYOUT_SETS, LAYOUT_PUSH_RANGES };
enum { SHADER_WORDS };

enum { SPIRV_VERSION_WORD = 1, SPIRV_1_4 = 0x10400, CACHE_BUDGET = 32 << 20 };

#define COMPILING "compiling a shader"

static Table item_of(Table root, int field, uint64_t index) {
  return vector_item(table_vector(root, field), index);
}

static _Noreturn void refuse_layout(Trap *trap) {
  fail(trap, SKD_UNSUPPORTED, "a shader takes its arguments in a way which this runner lacks");
}

// Returns how many bindings the set has.
static size_t create_set_layout(Vulkan *vulkan, Pipeline *pipeline, TableVector listed) {
  Trap *trap = vulkan->device.trap;
  const VkPhysicalDeviceProperties *properties = &vulkan->gpu->properties;
  if (listed.count > MOST_BINDINGS) refuse_layout(trap);
  if (listed.count > properties->limits.maxPerStageDescriptorStorageBuffers)
    fail(trap, SKD_UNSUPPORTED,
         "%s cannot run the module: its maxPerStageDescriptorStorageBuffers is under %zu",
         properties->deviceName, listed.count);
  VkDescriptorSetLayoutBinding bindings[MOST_BINDINGS];
  for (size_t i = 0; i < listed.count; i++) {
    Table binding = vector_item(listed, i);
    uint32_t number = pipeline->binding_numbers[i] =
        (uint32_t)table_uint(binding, BINDING_NUMBER, 4);
    if (number >= MOST_BINDINGS || table_uint(binding, BINDING_COUNT, 4) != 1 ||
        table_uint(binding, BINDING_TYPE, 4) != VK_DESCRIPTOR_TYPE_STORAGE_BUFFER)
      refuse_layout(trap);
    bindings[i] =
        (VkDescriptorSetLayoutBinding){.binding = number,
                                       .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                       .descriptorCount = 1,
                                       .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT};
  }
  VkDescriptorSetLayoutCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
      .bindingCount = (uint32_t)listed.count,
      .pBindings = bindings};
  VkDescriptorSetLayout made;
  check_result(trap, vulkan->driver.CreateDescriptorSetLayout(vulkan->handle, &info, NULL, &made),
               COMPILING);
  pipeline->set_layout = made;
  return listed.count;
}

static void create_layout(Vulkan *vulkan, Pipeline *pipeline, Bytes push_ranges) {
  Trap *trap = vulkan->device.trap;
  VkPushConstantRange range = {0};
  if (push_ranges.size > sizeof range) refuse_layout(trap);
  memcpy(&range, push_ranges.data, push_ranges.size);
  range.stageFlags = VK_SHADER_STAGE_COMPUTE_BIT;
  if (range.offset || range.size % 4) refuse_layout(trap);
  if (range.size > vulkan->gpu->properties.limits.maxPushConstantsSize)
    fail(trap, SKD_UNSUPPORTED,
         "%s cannot run the module: its maxPushConstantsSize is under %" PRIu32,
         vulkan->gpu->properties.deviceName, range.size);
  pipeline->constant_count = range.size / 4;
  VkPipelineLayoutCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
      .setLayoutCount = 1,
      .pSetLayouts = &pipeline->set_layout,
      .pushConstantRangeCount = range.size > 0,
      .pPushConstantRanges = &range,
  };
  VkPipelineLayout made;
  check_result(trap, vulkan->driver.CreatePipelineLayout(vulkan->handle, &info, NULL, &made),
               COMPILING);
  pipeline->layout = made;
}

static void create_shader(Vulkan *vulkan, Pipeline *pipeline, Bytes code, uint32_t subgroup_size) {
  Trap *trap = vulkan->device.trap;
  size_t count = code.size / 4;
  uint32_t *words = reserve(trap, &vulkan->words, 2 * count, sizeof *words);
  memcpy(words, code.data, code.size);
  pipeline->written = check_shader(trap, vulkan->gpu, subgroup_size, words, count, words + count);
  // Whatever IREE labels a shader, it follows the rules of 1.4, which Vulkan 1.1 can take. With
  // 1.6 a driver could also vary the subgroup size.
  words[SPIRV_VERSION_WORD] = SPIRV_1_4;
  VkShaderModuleCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = code.size, .pCode = words};
  VkShaderModule made;
  check_result(trap, vulkan->driver.CreateShaderModule(vulkan->handle, &info, NULL, &made),
               COMPILING);
  pipeline->shader = made;
}

static void compile(Vulkan *vulkan, Pipeline *pipeline, const char *name, uint32_t subgroup_size) {
  const Driver *vk = &vulkan->driver;
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo required = {
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = subgroup_size,
  };
  VkComputePipelineCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .pNext = subgroup_size && can_require_subgroup_size(vulkan->gpu) ? &required : NULL,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = pipeline->shader,
                .pName = name},
      .layout = pipeline->layout,
  };
  VkResult result =
      vk->CreateComputePipelines(vulkan->handle, vulkan->cache, 1, &info, NULL, &pipeline->handle);
  vk->DestroyShaderModule(vulkan->handle, pipeline->shader, NULL);
  pipeline->shader = 0;
  check_result(vulkan->device.trap, result, COMPILING);
}

static Kernel load_pipeline(Vulkan *vulkan, Table root, Table described) {
  Trap *trap = vulkan->device.trap;
  Pipeline *pipeline = keep(trap, &vulkan->device.arena, 1, sizeof *pipeline);
  pipeline->previous = vulkan->last_pipeline;
  vulkan->last_pipeline = pipeline;

  Table layout = item_of(root, ROOT_LAYOUTS, table_uint(described, PIPELINE_LAYOUT, 4));
  Bytes sets = table_array(layout, LAYOUT_SETS, 4);
  if (sets.size > 4 || table_uint(described, PIPELINE_ABI, 4) != 0) refuse_layout(trap);
  TableVector bindings = {0};
  if (sets.size)
    bindings =
        table_vector(item_of(root, ROOT_SET_LAYOUTS, read_uint(trap, sets, 0, 4)), SET_BINDINGS);
  size_t binding_count = create_set_layout(vulkan, pipeline, bindings);
  create_layout(vulkan, pipeline,
                table_array(layout, LAYOUT_PUSH_RANGES, sizeof(VkPushConstantRange)));

  uint32_t subgroup_size = (uint32_t)table_uint(described, PIPELINE_SUBGROUP_SIZE, 4);
  if (!subgroup_size) subgroup_size = vulkan->subgroup_size;
  Table shader = item_of(root, ROOT_SHADERS, table_uint(described, PIPELINE_SHADER, 4));
  create_shader(vulkan, pipeline, table_array(shader, SHADER_WORDS, 4), subgroup_size);
  const char *name = keep_text(trap, &vulkan->device.arena, "%.*s",
                               TEXT(table_array(described, PIPELINE_NAME, 1)));
  compile(vulkan, pipeline, name, subgroup_size);
  return (Kernel){bytes_of(name), binding_count, pipeline};
}

Kernels load_pipelines(Device *device, Bytes executable, const uint32_t *constants) {
  Trap *trap = device->trap;
  if (constants)
    fail(trap, SKD_UNSUPPORTED, "a shader has specialization constants, which this runner lacks");
  if (!equals(slice(trap, executable, 0, 4), "VKE1")) damaged(trap, "its shaders are unreadable");
  uint64_t size = read_uint(trap, executable, HEADER_CONTENT_SIZE, 8);
  Table root = root_table(trap, slice(trap, executable, HEADER_SIZE, size));
  TableVector listed = table_vector(root, ROOT_PIPELINES);
  Kernel *kernels = keep(trap, &device->arena, listed.count, sizeof *kernels);
  for (size_t i = 0; i < listed.count; i++)
    kernels[i] = load_pipeline((Vulkan *)device, root, vector_item(listed, i));
  return (Kernels){kernels, listed.count};
}

static uint64_t hash_driver(const Gpu *gpu) {
  const VkPhysicalDeviceProperties *properties = &gpu->properties;
  // A driver's two word sizes may claim the same UUID.
  uint32_t ids[] = {properties->vendorID, properties->deviceID, properties->driverVersion,
                    gpu->subgroup.subgroupSize, sizeof(void *)};
  uint64_t hash = add_to_hash(NO_HASH, ids, sizeof ids);
  hash = add_to_hash(hash, properties->pipelineCacheUUID, sizeof properties->pipelineCacheUUID);
  return add_to_hash(hash, gpu->driver.driverInfo, strlen(gpu->driver.driverInfo));
}

static VkResult create_cache(Vulkan *vulkan, Bytes data) {
  VkPipelineCacheCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                    .initialDataSize = data.size,
                                    .pInitialData = data.data};
  VkPipelineCache made;
  VkResult result = vulkan->driver.CreatePipelineCache(vulkan->handle, &info, NULL, &made);
  if (result == VK_SUCCESS) vulkan->cache = made;
  return result;
}

// A driver that notices another's data ignores it in silence, and it would never be replaced.
static bool is_from(const Gpu *gpu, Bytes cache) {
  enum { IDS = 8, UUID = 16, HEADER_END = 32 };  // VkPipelineCacheHeaderVersionOne
  const VkPhysicalDeviceProperties *properties = &gpu->properties;
  uint32_t ids[] = {properties->vendorID, properties->deviceID};
  return cache.size >= HEADER_END && !memcmp(cache.data + IDS, ids, sizeof ids) &&
         !memcmp(cache.data + UUID, properties->pipelineCacheUUID, HEADER_END - UUID);
}

// Drivers trust what they are given, so a file that fails its checksum never reaches one.
void open_pipeline_cache(Vulkan *vulkan, const DeviceOptions *options) {
  Trap *trap = vulkan->device.trap;
  if (!options->cache_folder || !*options->cache_folder) return;
  const char *folder =
      keep_text(trap, &vulkan->device.arena, "%s/pipelines", options->cache_folder);
  vulkan->cache_file = (StoreEntry){folder, {hash_driver(vulkan->gpu), options->code_hash}};
  Stored stored = load_stored(vulkan->cache_file);
  vulkan->cache_was_stored =
      is_from(vulkan->gpu, stored.contents) && create_cache(vulkan, stored.contents) == VK_SUCCESS;
  unmap(stored.mapped);
  if (!vulkan->cache_was_stored) check_result(trap, create_cache(vulkan, (Bytes){0}), COMPILING);
}

void store_pipeline_cache(Device *device) {
  Vulkan *vulkan = (Vulkan *)device;
  const Driver *vk = &vulkan->driver;
  size_t size;
  if (!vulkan->cache || vulkan->cache_was_stored ||
      vk->GetPipelineCacheData(vulkan->handle, vulkan->cache, &size, NULL) != VK_SUCCESS)
    return;
  void *data = reserve(device->trap, &vulkan->words, size / 4 + 1, sizeof(uint32_t));
  if (vk->GetPipelineCacheData(vulkan->handle, vulkan->cache, &size, data) == VK_SUCCESS)
    store_parts(vulkan->cache_file, &(Bytes){data, size}, 1, CACHE_BUDGET);
}

void destroy_pipelines(Vulkan *vulkan) {
  const Driver *vk = &vulkan->driver;
  for (const Pipeline *each = vulkan->last_pipeline; each; each = each->previous) {
    vk->DestroyPipeline(vulkan->handle, each->handle, NULL);
    vk->DestroyShaderModule(vulkan->handle, each->shader, NULL);
    vk->DestroyPipelineLayout(vulkan->handle, each->layout, NULL);
    vk->DestroyDescriptorSetLayout(vulkan->handle, each->set_layout, NULL);
  }
  vk->DestroyPipelineCache(vulkan->handle, vulkan->cache, NULL);
}

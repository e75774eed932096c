// A Vulkan layer that makes lavapipe look like a Mali, and misbehave on request.
//
// It offers the three memory types of Arm's driver. All are lavapipe's one type underneath, but a
// mapping of the cached type is a copy, which only a flush or an invalidation brings up to date.
//
//   MALI_NAME      The last device poses as a hardware GPU of this name.
//   MALI_MINOR     It offers Vulkan 1.MINOR.
//   MALI_LACKS     It lacks these features and extensions.
//   MALI_<limit>   It has this value for a limit, such as MALI_maxStorageBufferRange.
//   MALI_FAIL      "CALL FIRST LAST RESULT": those calls, counted from 1, return that VkResult.
//   MALI_STALL     A wait for a fence never ends.
//   MALI_UNSAFE    Barriers are dropped.
//   MALI_LOG       A file that gets a line for each call.
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vulkan/vk_layer.h>

enum { COHERENT = 0x7, CACHED = 0xb, LAZY = 0x11, CACHED_TYPE = 1, BUFFER_TYPES = 0x3 };

static PFN_vkGetInstanceProcAddr next_in_instance;
static PFN_vkGetDeviceProcAddr next_in_device;
static VkDevice opened;
static VkPhysicalDevice mali;
static VkPhysicalDeviceProperties opened_properties;

// These are looked up while the instance is created. Later the loader would answer with our own.
// clang-format off
#define INSTANCE_CALLS(X) \
  X(CreateDevice) X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) \
  X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) \
  X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceMemoryProperties2)
// clang-format on
#define DECLARE(name) static PFN_vk##name next_##name;
INSTANCE_CALLS(DECLARE)

#define INSTANCE(name) next_##name
#define DEVICE(name) ((PFN_vk##name)next_in_device(opened, "vk" #name))
#define EACH_IN_CHAIN(each, head) for (VkBaseOutStructure *each = (head); each; each = each->pNext)
#define IS(each, type) ((each)->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##type)

static void note(const char *format, ...) {
  FILE *file = getenv("MALI_LOG") ? fopen(getenv("MALI_LOG"), "a") : NULL;
  if (!file) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file, format, arguments);
  va_end(arguments);
  fputc('\n', file);
  fclose(file);
}

static VkResult fault(const char *call) {
  static long count;
  char chosen[64];
  long first, last;
  int result;
  const char *plan = getenv("MALI_FAIL");
  if (!plan || sscanf(plan, "%63s %ld %ld %d", chosen, &first, &last, &result) != 4 ||
      strcmp(chosen, call) != 0)
    return VK_SUCCESS;
  count++;
  return first <= count && count <= last ? result : VK_SUCCESS;
}

// Logs the call, and ends it if it is to fail.
#define ENTER(format, ...)                    \
  note("%s" format, __func__, ##__VA_ARGS__); \
  VkResult planned = fault(__func__);         \
  if (planned != VK_SUCCESS) return planned

// What the device says of itself

static bool lacks(const char *name) {
  return getenv("MALI_LACKS") && strstr(getenv("MALI_LACKS"), name);
}

#define HIDE(type, from, name) \
  if (lacks(#name)) ((VkPhysicalDevice##type *)(from))->name = VK_FALSE
#define SET(from, name, index) \
  if (getenv("MALI_" #name)) (from)->name index = strtoul(getenv("MALI_" #name), NULL, 0)

static VkResult EnumeratePhysicalDevices(VkInstance from, uint32_t *count, VkPhysicalDevice *all) {
  VkResult result = INSTANCE(EnumeratePhysicalDevices)(from, count, all);
  if (all && result == VK_SUCCESS && *count) mali = all[*count - 1];
  return result;
}

static void GetPhysicalDeviceProperties(VkPhysicalDevice gpu, VkPhysicalDeviceProperties *out) {
  INSTANCE(GetPhysicalDeviceProperties)(gpu, out);
  if (gpu != mali) return;
  if (getenv("MALI_NAME")) {
    snprintf(out->deviceName, sizeof out->deviceName, "%s", getenv("MALI_NAME"));
    out->deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  }
  if (getenv("MALI_MINOR"))
    out->apiVersion = VK_MAKE_API_VERSION(0, 1, atoi(getenv("MALI_MINOR")), 0);
  out->limits.minStorageBufferOffsetAlignment = out->limits.nonCoherentAtomSize = 64;
  SET(out, driverVersion, );
  SET(&out->limits, maxStorageBufferRange, );
  SET(&out->limits, minStorageBufferOffsetAlignment, );
  SET(&out->limits, maxPushConstantsSize, );
  SET(&out->limits, maxMemoryAllocationCount, );
  SET(&out->limits, maxPerStageDescriptorStorageBuffers, );
  SET(&out->limits, maxComputeSharedMemorySize, );
  SET(&out->limits, maxComputeWorkGroupInvocations, );
  SET(&out->limits, maxComputeWorkGroupSize, [0]);
  SET(&out->limits, maxComputeWorkGroupCount, [0]);
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2 *out) {
  INSTANCE(GetPhysicalDeviceProperties2)(gpu, out);
  GetPhysicalDeviceProperties(gpu, &out->properties);
  EACH_IN_CHAIN(each, gpu == mali ? out->pNext : NULL) {
    if (IS(each, SUBGROUP_PROPERTIES))
      SET((VkPhysicalDeviceSubgroupProperties *)each, supportedOperations, );
    if (IS(each, SUBGROUP_SIZE_CONTROL_PROPERTIES))
      SET((VkPhysicalDeviceSubgroupSizeControlProperties *)each, maxComputeWorkgroupSubgroups, );
  }
}

static void GetPhysicalDeviceFeatures2(VkPhysicalDevice gpu, VkPhysicalDeviceFeatures2 *out) {
  INSTANCE(GetPhysicalDeviceFeatures2)(gpu, out);
  EACH_IN_CHAIN(each, gpu == mali ? out->pNext : NULL) {
    if (IS(each, SHADER_INTEGER_DOT_PRODUCT_FEATURES))
      HIDE(ShaderIntegerDotProductFeatures, each, shaderIntegerDotProduct);
    if (IS(each, SUBGROUP_SIZE_CONTROL_FEATURES))
      HIDE(SubgroupSizeControlFeatures, each, subgroupSizeControl);
    if (IS(each, 16BIT_STORAGE_FEATURES))
      HIDE(16BitStorageFeatures, each, storageBuffer16BitAccess);
    if (IS(each, SHADER_FLOAT16_INT8_FEATURES))
      HIDE(ShaderFloat16Int8Features, each, shaderFloat16);
  }
}

static VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice gpu, const char *layer,
                                                   uint32_t *count, VkExtensionProperties *all) {
  VkResult result = INSTANCE(EnumerateDeviceExtensionProperties)(gpu, layer, count, all);
  for (uint32_t i = 0; all && gpu == mali && result >= VK_SUCCESS && i < *count; i++)
    if (lacks(all[i].extensionName)) strcpy(all[i].extensionName, "VK_MALI_hidden");
  return result;
}

// Memory

static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice gpu,
                                              VkPhysicalDeviceMemoryProperties *out) {
  INSTANCE(GetPhysicalDeviceMemoryProperties)(gpu, out);
  const VkMemoryType types[] = {{COHERENT, 0}, {CACHED, 0}, {LAZY, 0}};
  memcpy(out->memoryTypes, types, sizeof types);
  out->memoryTypeCount = sizeof types / sizeof *types;
}

static void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice gpu,
                                               VkPhysicalDeviceMemoryProperties2 *out) {
  INSTANCE(GetPhysicalDeviceMemoryProperties2)(gpu, out);
  GetPhysicalDeviceMemoryProperties(gpu, &out->memoryProperties);
}

static void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer,
                                        VkMemoryRequirements *out) {
  DEVICE(GetBufferMemoryRequirements)(device, buffer, out);
  out->memoryTypeBits = BUFFER_TYPES;
}

static void GetBufferMemoryRequirements2(VkDevice device,
                                         const VkBufferMemoryRequirementsInfo2 *info,
                                         VkMemoryRequirements2 *out) {
  DEVICE(GetBufferMemoryRequirements2)(device, info, out);
  out->memoryRequirements.memoryTypeBits = BUFFER_TYPES;
}

// An allocation of the cached type, as the GPU sees it and as the CPU does.
typedef struct Cached {
  struct Cached *next;
  VkDeviceMemory memory;
  VkDeviceSize size;
  char *gpu_view, cpu_view[];
} Cached;
static Cached *all_cached;
static pthread_mutex_t cached_lock = PTHREAD_MUTEX_INITIALIZER;

static Cached *find_cached(VkDeviceMemory memory, bool forget) {
  pthread_mutex_lock(&cached_lock);
  Cached **link = &all_cached;
  while (*link && (*link)->memory != memory) link = &(*link)->next;
  Cached *found = *link;
  if (found && forget) *link = found->next;
  pthread_mutex_unlock(&cached_lock);
  return found;
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info,
                               const VkAllocationCallbacks *callbacks, VkDeviceMemory *out) {
  ENTER(" %u", info->memoryTypeIndex);
  VkMemoryAllocateInfo real = *info;
  real.memoryTypeIndex = 0;
  VkResult result = DEVICE(AllocateMemory)(device, &real, callbacks, out);
  if (result != VK_SUCCESS || info->memoryTypeIndex != CACHED_TYPE) return result;
  // Pages come zeroed from a kernel, but not from every lavapipe, and a stale read would vary.
  void *pages;
  if (DEVICE(MapMemory)(device, *out, 0, VK_WHOLE_SIZE, 0, &pages) != VK_SUCCESS) abort();
  memset(pages, 0, info->allocationSize);
  DEVICE(UnmapMemory)(device, *out);
  Cached *cached = calloc(1, sizeof *cached + info->allocationSize);
  pthread_mutex_lock(&cached_lock);
  *cached = (Cached){.next = all_cached, .memory = *out, .size = info->allocationSize};
  all_cached = cached;
  pthread_mutex_unlock(&cached_lock);
  return result;
}

static void FreeMemory(VkDevice device, VkDeviceMemory memory,
                       const VkAllocationCallbacks *callbacks) {
  note("%s", __func__);
  free(find_cached(memory, true));
  DEVICE(FreeMemory)(device, memory, callbacks);
}

static VkResult MapMemory(VkDevice device, VkDeviceMemory memory, VkDeviceSize offset,
                          VkDeviceSize size, VkMemoryMapFlags flags, void **out) {
  ENTER("");
  Cached *cached = find_cached(memory, false);
  if (!cached) return DEVICE(MapMemory)(device, memory, offset, size, flags, out);
  *out = cached->cpu_view + offset;
  return DEVICE(MapMemory)(device, memory, 0, VK_WHOLE_SIZE, flags, (void **)&cached->gpu_view);
}

static VkResult synchronise(uint32_t count, const VkMappedMemoryRange *ranges, bool to_gpu) {
  for (const VkMappedMemoryRange *range = ranges; range < ranges + count; range++) {
    Cached *cached = find_cached(range->memory, false);
    if (!cached) continue;
    char *cpu = cached->cpu_view + range->offset, *gpu = cached->gpu_view + range->offset;
    VkDeviceSize rest = cached->size - range->offset;
    memcpy(to_gpu ? gpu : cpu, to_gpu ? cpu : gpu, range->size < rest ? range->size : rest);
  }
  return VK_SUCCESS;
}

static VkResult FlushMappedMemoryRanges(VkDevice device, uint32_t count,
                                        const VkMappedMemoryRange *ranges) {
  return synchronise(count, ranges, true);
}

static VkResult InvalidateMappedMemoryRanges(VkDevice device, uint32_t count,
                                             const VkMappedMemoryRange *ranges) {
  return synchronise(count, ranges, false);
}

// The pipeline cache. lavapipe's is only a header, so this one also holds a line of text.

typedef struct {
  VkPipelineCacheHeaderVersionOne header;
  char text[32];
} CacheData;

static VkResult GetPipelineCacheData(VkDevice device, VkPipelineCache cache, size_t *size,
                                     void *out) {
  ENTER("");
  const VkPhysicalDeviceProperties *gpu = &opened_properties;
  CacheData data = {
      {sizeof data.header, VK_PIPELINE_CACHE_HEADER_VERSION_ONE, gpu->vendorID, gpu->deviceID}};
  memcpy(data.header.pipelineCacheUUID, gpu->pipelineCacheUUID, VK_UUID_SIZE);
  snprintf(data.text, sizeof data.text, "shaders of driver %u", gpu->driverVersion);
  if (out && *size < sizeof data) return VK_INCOMPLETE;
  if (out) memcpy(out, &data, sizeof data);
  *size = sizeof data;
  return VK_SUCCESS;
}

static VkResult CreatePipelineCache(VkDevice device, const VkPipelineCacheCreateInfo *info,
                                    const VkAllocationCallbacks *callbacks, VkPipelineCache *out) {
  const CacheData *data = info->pInitialData;
  const char *other = info->initialDataSize ? "garbage" : "nothing";
  ENTER(" %.32s", info->initialDataSize == sizeof *data ? data->text : other);
  VkPipelineCacheCreateInfo empty = {.sType = info->sType};
  return DEVICE(CreatePipelineCache)(device, &empty, callbacks, out);
}

// Work

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *infos,
                            VkFence fence) {
  ENTER("");
  return DEVICE(QueueSubmit)(queue, count, infos, fence);
}

// The work ends even if the wait is to fail, so that lavapipe is idle when the program exits.
static VkResult WaitForFences(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all,
                              uint64_t nanoseconds) {
  VkResult result = DEVICE(WaitForFences)(device, count, fences, all, nanoseconds);
  ENTER(" %llu", (unsigned long long)nanoseconds);
  while (getenv("MALI_STALL")) pause();
  return result;
}

static VkResult GetFenceStatus(VkDevice device, VkFence fence) {
  ENTER("");
  return DEVICE(GetFenceStatus)(device, fence);
}

static void drop_barrier(void) {}

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *infos,
                                       const VkAllocationCallbacks *callbacks, VkPipeline *out) {
  memset(out, 0, count * sizeof *out);
  ENTER(" %s", cache ? "cached" : "uncached");
  return DEVICE(CreateComputePipelines)(device, cache, count, infos, callbacks, out);
}

#define CREATOR(thing)                                                                    \
  static VkResult Create##thing(VkDevice device, const Vk##thing##CreateInfo *info,       \
                                const VkAllocationCallbacks *callbacks, Vk##thing *out) { \
    ENTER("");                                                                            \
    return DEVICE(Create##thing)(device, info, callbacks, out);                           \
  }
CREATOR(Buffer)
CREATOR(CommandPool)
CREATOR(DescriptorPool)
CREATOR(DescriptorSetLayout)
CREATOR(Fence)
CREATOR(PipelineLayout)
CREATOR(ShaderModule)

// The loader's protocol: each layer takes its link off a list, and calls the next layer.

static void *find_link(const void *chain, VkStructureType type) {
  const VkLayerInstanceCreateInfo *each = chain;
  while (each->sType != type || each->function != VK_LAYER_LINK_INFO) each = each->pNext;
  return (void *)each;
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info,
                               const VkAllocationCallbacks *callbacks, VkInstance *out) {
  VkLayerInstanceCreateInfo *link =
      find_link(info->pNext, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO);
  next_in_instance = link->u.pLayerInfo->pfnNextGetInstanceProcAddr;
  link->u.pLayerInfo = link->u.pLayerInfo->pNext;
  if (getenv("MALI_BANNER")) puts(getenv("MALI_BANNER")), fflush(stdout);
  PFN_vkCreateInstance create = (PFN_vkCreateInstance)next_in_instance(NULL, "vkCreateInstance");
  VkResult result = create(info, callbacks, out);
  if (result != VK_SUCCESS) return result;
#define LOOK_UP(name) next_##name = (PFN_vk##name)next_in_instance(*out, "vk" #name);
  INSTANCE_CALLS(LOOK_UP)
  return result;
}

static VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *callbacks, VkDevice *out) {
  GetPhysicalDeviceProperties(gpu, &opened_properties);
  ENTER(" %s", opened_properties.deviceName);
  VkLayerDeviceCreateInfo *link =
      find_link(info->pNext, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);
  next_in_device = link->u.pLayerInfo->pfnNextGetDeviceProcAddr;
  link->u.pLayerInfo = link->u.pLayerInfo->pNext;
  VkResult result = INSTANCE(CreateDevice)(gpu, info, callbacks, out);
  if (result == VK_SUCCESS) opened = *out;
  return result;
}

static void DestroyDevice(VkDevice device, const VkAllocationCallbacks *callbacks) {
  note("%s", __func__);
  DEVICE(DestroyDevice)(device, callbacks);
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name);

static PFN_vkVoidFunction find_hook(const char *name) {
  // clang-format off
#define HOOK(function) if (strcmp(name, "vk" #function) == 0) return (PFN_vkVoidFunction)function;
  INSTANCE_CALLS(HOOK) HOOK(CreateInstance) HOOK(DestroyDevice) HOOK(GetDeviceProcAddr)
  HOOK(GetBufferMemoryRequirements) HOOK(GetBufferMemoryRequirements2)
  HOOK(AllocateMemory) HOOK(FreeMemory) HOOK(MapMemory)
  HOOK(FlushMappedMemoryRanges) HOOK(InvalidateMappedMemoryRanges)
  HOOK(CreatePipelineCache) HOOK(GetPipelineCacheData) HOOK(CreateComputePipelines)
  HOOK(QueueSubmit) HOOK(WaitForFences) HOOK(GetFenceStatus)
  HOOK(CreateBuffer) HOOK(CreateCommandPool) HOOK(CreateDescriptorPool) HOOK(CreateFence)
  HOOK(CreateDescriptorSetLayout) HOOK(CreatePipelineLayout) HOOK(CreateShaderModule)
          // clang-format on
          return getenv("MALI_UNSAFE") &&
          strcmp(name, "vkCmdPipelineBarrier") == 0
      ? drop_barrier
      : NULL;
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
  return find_hook(name) ? find_hook(name) : next_in_device(device, name);
}

static PFN_vkVoidFunction GetInstanceProcAddr(VkInstance from, const char *name) {
  if (strcmp(name, "vkGetInstanceProcAddr") == 0) return (PFN_vkVoidFunction)GetInstanceProcAddr;
  return find_hook(name) ? find_hook(name) : next_in_instance(from, name);
}

VkResult vkNegotiateLoaderLayerInterfaceVersion(VkNegotiateLayerInterface *interface) {
  interface->pfnGetInstanceProcAddr = GetInstanceProcAddr;
  interface->pfnGetDeviceProcAddr = GetDeviceProcAddr;
  return VK_SUCCESS;
}

#include "hal/vulkan/driver.h"

#include <dlfcn.h>

#define NO_DEVICE "there is no usable Vulkan device: "

#define FEATURE(group, name, first, last) {#name, offsetof(Features, group.name), first, last}
const Feature known_features[] = {
    FEATURE(core.features, shaderFloat64, 10, 10),
    FEATURE(core.features, shaderInt64, 11, 11),
    FEATURE(core.features, shaderInt16, 22, 22),
    FEATURE(storage16, storageBuffer16BitAccess, 4433, 4433),
    FEATURE(storage8, storageBuffer8BitAccess, 4448, 4448),
    FEATURE(narrow, shaderFloat16, 9, 9),
    FEATURE(narrow, shaderInt8, 39, 39),
    FEATURE(dot_product, shaderIntegerDotProduct, 6016, 6019),
    FEATURE(size_control, subgroupSizeControl, 1, 0),
    {0},
};

bool has_feature(const Gpu *gpu, const Feature *feature) {
  return *(const VkBool32 *)((const char *)&gpu->features + feature->offset);
}

bool can_require_subgroup_size(const Gpu *gpu) {
  return gpu->features.size_control.subgroupSizeControl &&
         gpu->subgroup_sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
}

bool offers_subgroup_size(const Gpu *gpu, uint32_t size) {
  if (!can_require_subgroup_size(gpu)) return size == gpu->subgroup.subgroupSize;
  return gpu->subgroup_sizes.minSubgroupSize <= size && size <= gpu->subgroup_sizes.maxSubgroupSize;
}

void check_result(Trap *trap, VkResult result, const char *doing) {
  if (result >= VK_SUCCESS) return;
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
    fail(trap, SKD_NO_MEMORY, "the Vulkan driver ran out of memory while %s", doing);
  if (result == VK_ERROR_DEVICE_LOST)
    fail(trap, SKD_DEVICE_FAILED, "the GPU was lost while %s", doing);
  fail(trap, SKD_DEVICE_FAILED, "the Vulkan driver failed while %s (VkResult %d)", doing,
       (int)result);
}

typedef struct {
  Gpu *gpu;
  const VkExtensionProperties *listed;
  uint32_t count;
} Offer;

// Whether the GPU has something: as part of Vulkan since `version`, or as an extension to enable.
static bool adopt(Offer offer, uint32_t version, const char *extension) {
  Gpu *gpu = offer.gpu;
  if (gpu->properties.apiVersion >= version) return true;
  for (uint32_t i = 0; i < offer.count; i++) {
    if (strcmp(offer.listed[i].extensionName, extension) != 0) continue;
    gpu->extensions[gpu->extension_count++] = extension;
    return true;
  }
  return false;
}

// Puts a structure at the front of the list that hangs on `head`.
#define CHAIN(head, structure, type)                                                               \
  ((structure).sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##type, (structure).pNext = (head).pNext, \
   (head).pNext = &(structure))

static void query_options(const Driver *vk, Offer offer) {
  Gpu *gpu = offer.gpu;
  Features *features = &gpu->features;
  VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  features->core.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
  CHAIN(all, gpu->subgroup, SUBGROUP_PROPERTIES);
  CHAIN(features->core, features->storage16, 16BIT_STORAGE_FEATURES);
  gpu->has_spirv_1_4 = adopt(offer, VK_API_VERSION_1_2, "VK_KHR_shader_float_controls") &&
                       adopt(offer, VK_API_VERSION_1_2, "VK_KHR_spirv_1_4");
  if (adopt(offer, VK_API_VERSION_1_2, "VK_KHR_driver_properties"))
    CHAIN(all, gpu->driver, DRIVER_PROPERTIES);
  if (adopt(offer, VK_API_VERSION_1_2, "VK_KHR_8bit_storage"))
    CHAIN(features->core, features->storage8, 8BIT_STORAGE_FEATURES);
  if (adopt(offer, VK_API_VERSION_1_2, "VK_KHR_shader_float16_int8"))
    CHAIN(features->core, features->narrow, SHADER_FLOAT16_INT8_FEATURES);
  if (adopt(offer, VK_API_VERSION_1_2, "VK_KHR_shader_subgroup_extended_types"))
    CHAIN(features->core, features->subgroup_types, SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES);
  if (adopt(offer, VK_API_VERSION_1_3, "VK_KHR_shader_integer_dot_product"))
    CHAIN(features->core, features->dot_product, SHADER_INTEGER_DOT_PRODUCT_FEATURES);
  if (adopt(offer, VK_API_VERSION_1_3, "VK_EXT_subgroup_size_control")) {
    CHAIN(features->core, features->size_control, SUBGROUP_SIZE_CONTROL_FEATURES);
    CHAIN(all, gpu->subgroup_sizes, SUBGROUP_SIZE_CONTROL_PROPERTIES);
  }
  vk->GetPhysicalDeviceProperties2(gpu->handle, &all);
  vk->GetPhysicalDeviceFeatures2(gpu->handle, &features->core);
  // The others stay off: robustBufferAccess would slow every load.
  VkPhysicalDeviceFeatures *core = &features->core.features;
  *core = (VkPhysicalDeviceFeatures){.shaderFloat64 = core->shaderFloat64,
                                     .shaderInt64 = core->shaderInt64,
                                     .shaderInt16 = core->shaderInt16};
}

static void find_queue(const Driver *vk, Gpu *gpu) {
  VkQueueFamilyProperties families[16];
  uint32_t count = COUNT(families);
  vk->GetPhysicalDeviceQueueFamilyProperties(gpu->handle, &count, families);
  while (count-- > 0) {
    if (!(families[count].queueFlags & VK_QUEUE_COMPUTE_BIT)) continue;
    gpu->has_compute_queue = true;
    gpu->queue_family = count;
  }
}

static void describe_gpu(Trap *trap, Driver *vk, Gpu *gpu) {
  vk->GetPhysicalDeviceProperties(gpu->handle, &gpu->properties);
  vk->GetPhysicalDeviceMemoryProperties(gpu->handle, &gpu->memory);
  find_queue(vk, gpu);
  if (gpu->properties.apiVersion < VK_API_VERSION_1_1) return;
  const char *doing = "listing its extensions";
  uint32_t count = 0;
  check_result(trap, vk->EnumerateDeviceExtensionProperties(gpu->handle, NULL, &count, NULL),
               doing);
  VkExtensionProperties *listed = keep(trap, &vk->arena, count, sizeof *listed);
  check_result(trap, vk->EnumerateDeviceExtensionProperties(gpu->handle, NULL, &count, listed),
               doing);
  query_options(vk, (Offer){gpu, listed, count});
}

typedef PFN_vkVoidFunction (*LookUp)(VkInstance, const char *);
typedef VkResult (*CreateInstance)(const VkInstanceCreateInfo *, const VkAllocationCallbacks *,
                                   VkInstance *);

// The library is never unloaded, because some drivers leave threads running in it.
static LookUp load_library(Trap *trap) {
  void *library = dlopen("libvulkan.so.1", RTLD_NOW);
  if (!library)
    fail(trap, SKD_UNSUPPORTED, NO_DEVICE "cannot load libvulkan.so.1: %.300s", dlerror());
  LookUp look_up = (LookUp)dlsym(library, "vkGetInstanceProcAddr");
  if (!look_up) fail(trap, SKD_UNSUPPORTED, NO_DEVICE "libvulkan.so.1 is not a Vulkan loader");
  return look_up;
}

static PFN_vkVoidFunction find_function(Trap *trap, LookUp look_up, VkInstance instance,
                                        const char *name) {
  PFN_vkVoidFunction function = look_up(instance, name);
  if (!function) fail(trap, SKD_UNSUPPORTED, NO_DEVICE "libvulkan lacks %s", name);
  return function;
}

static void create_instance(Trap *trap, Driver *vk) {
  LookUp look_up = load_library(trap);
  VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                   .pEngineName = "skdeploy",
                                   .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                               .pApplicationInfo = &application};
  CreateInstance create = (CreateInstance)find_function(trap, look_up, NULL, "vkCreateInstance");
  VkInstance instance;
  VkResult result = create(&info, NULL, &instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER)
    fail(trap, SKD_UNSUPPORTED, NO_DEVICE "libvulkan finds no driver of Vulkan 1.1 or later");
  check_result(trap, result, "starting");
  vk->instance = instance;
#define X(result, name, parameters) \
  vk->name = (result(*) parameters)find_function(trap, look_up, instance, "vk" #name);
  VK_FUNCTIONS(X)
#undef X
}

void open_driver(Trap *trap, Driver *vk) {
  create_instance(trap, vk);
  VkPhysicalDevice handles[16];
  uint32_t count = COUNT(handles);
  if (vk->EnumeratePhysicalDevices(vk->instance, &count, handles) < VK_SUCCESS || !count)
    fail(trap, SKD_UNSUPPORTED, NO_DEVICE "no driver finds its GPU");
  vk->gpus = keep(trap, &vk->arena, count, sizeof(Gpu));
  for (; vk->gpu_count < count; vk->gpu_count++) {
    vk->gpus[vk->gpu_count].handle = handles[vk->gpu_count];
    describe_gpu(trap, vk, &vk->gpus[vk->gpu_count]);
  }
}

void close_driver(Driver *vk) {
  if (vk->instance && vk->DestroyInstance) vk->DestroyInstance(vk->instance, NULL);
  free_arena(&vk->arena);
}

// Reads what a shader needs from its SPIR-V. A driver need not refuse one that it cannot run, and
// may instead compute something else.
#include "hal/vulkan/vulkan.h"

enum { MAGIC = 0x07230203, ID_BOUND = 3, HEADER_WORDS = 5 };
enum {
  OP_EXECUTION_MODE = 16,
  OP_CAPABILITY = 17,
  OP_TYPE_BOOL = 20,
  OP_TYPE_INT = 21,
  OP_TYPE_FLOAT = 22,
  OP_TYPE_VECTOR = 23,
  OP_TYPE_ARRAY = 28,
  OP_TYPE_STRUCT = 30,
  OP_TYPE_POINTER = 32,
  OP_CONSTANT = 43,
  OP_VARIABLE = 59,
  OP_DECORATE = 71,
};
enum { LOCAL_SIZE = 17, WORKGROUP_STORAGE = 4, SHADER_CAPABILITY = 1 };
enum { NON_WRITABLE_DECORATION = 24, BINDING_DECORATION = 33 };
// A variable's decorations: these flags, and below them its binding number.
enum { IS_BOUND = MOST_BINDINGS, IS_READ_ONLY = 2 * MOST_BINDINGS };
// In the order of Vulkan's bits for the same operations.
enum { FIRST_SUBGROUP_CAPABILITY = 61, LAST_SUBGROUP_CAPABILITY = 68 };

typedef struct {
  Trap *trap;
  const Gpu *gpu;
  uint32_t subgroup_size;
  uint32_t *sizes;  // by id: a type's bytes, a constant's value, or a variable's decorations
  size_t id_count;
  uint64_t shared_bytes, written;
  const uint32_t *instruction;
  size_t length;
} Reader;

static uint32_t operand(const Reader *reader, size_t index) {
  return reader->instruction[checked_index(reader->trap, index, reader->length)];
}

static uint32_t *size_at(const Reader *reader, size_t index) {
  return &reader->sizes[checked_index(reader->trap, operand(reader, index), reader->id_count)];
}

static void check_limit(const Reader *reader, const char *name, uint64_t needed, uint64_t limit) {
  if (needed > limit)
    fail(reader->trap, SKD_UNSUPPORTED,
         "%s cannot run the module: its %s is %" PRIu64 ", and a shader needs %" PRIu64,
         reader->gpu->properties.deviceName, name, limit, needed);
}

static void check_capability(const Reader *reader, uint32_t capability) {
  const Gpu *gpu = reader->gpu;
  const char *name = gpu->properties.deviceName;
  if (capability <= SHADER_CAPABILITY) return;
  if (FIRST_SUBGROUP_CAPABILITY <= capability && capability <= LAST_SUBGROUP_CAPABILITY) {
    unsigned bit = 1u << (capability - FIRST_SUBGROUP_CAPABILITY);
    if (gpu->subgroup.supportedOperations & bit) return;
    fail(reader->trap, SKD_UNSUPPORTED,
         "%s cannot run the module: it lacks the VkSubgroupFeatureFlags 0x%x", name, bit);
  }
  for (const Feature *feature = known_features; feature->name; feature++) {
    if (capability < feature->first_capability || capability > feature->last_capability) continue;
    if (has_feature(gpu, feature)) return;
    fail(reader->trap, SKD_UNSUPPORTED, "%s cannot run the module: it lacks %s", name,
         feature->name);
  }
  fail(reader->trap, SKD_UNSUPPORTED,
       "a shader needs SPIR-V capability %" PRIu32 ", which this runner lacks", capability);
}

static void check_workgroup(const Reader *reader) {
  const Gpu *gpu = reader->gpu;
  const VkPhysicalDeviceLimits *limits = &gpu->properties.limits;
  uint64_t invocations = 1;
  for (size_t axis = 0; axis < 3; axis++) {
    uint32_t size = operand(reader, 3 + axis);
    check_limit(reader, "maxComputeWorkGroupSize", size, limits->maxComputeWorkGroupSize[axis]);
    invocations *= size;
  }
  check_limit(reader, "maxComputeWorkGroupInvocations", invocations,
              limits->maxComputeWorkGroupInvocations);
  if (reader->subgroup_size && can_require_subgroup_size(gpu))
    check_limit(reader, "maxComputeWorkgroupSubgroups",
                (invocations + reader->subgroup_size - 1) / reader->subgroup_size,
                gpu->subgroup_sizes.maxComputeWorkgroupSubgroups);
}

static void read_decoration(const Reader *reader) {
  if (operand(reader, 2) == NON_WRITABLE_DECORATION) *size_at(reader, 1) |= IS_READ_ONLY;
  if (operand(reader, 2) == BINDING_DECORATION)
    *size_at(reader, 1) |=
        IS_BOUND | (uint32_t)checked_index(reader->trap, operand(reader, 3), MOST_BINDINGS);
}

static void read_variable(Reader *reader) {
  if (operand(reader, 3) == WORKGROUP_STORAGE) reader->shared_bytes += *size_at(reader, 1);
  uint32_t decorations = *size_at(reader, 2);
  if (decorations & IS_BOUND && !(decorations & IS_READ_ONLY))
    reader->written |= UINT64_C(1) << decorations % MOST_BINDINGS;
}

static void read_instruction(Reader *reader, uint32_t opcode) {
  switch (opcode) {
    case OP_CAPABILITY: check_capability(reader, operand(reader, 1)); break;
    case OP_EXECUTION_MODE:
      if (operand(reader, 2) == LOCAL_SIZE) check_workgroup(reader);
      break;
    case OP_TYPE_BOOL: *size_at(reader, 1) = 4; break;
    case OP_TYPE_INT:
    case OP_TYPE_FLOAT: *size_at(reader, 1) = operand(reader, 2) / 8; break;
    case OP_TYPE_VECTOR: *size_at(reader, 1) = *size_at(reader, 2) * operand(reader, 3); break;
    case OP_TYPE_ARRAY: *size_at(reader, 1) = *size_at(reader, 2) * *size_at(reader, 3); break;
    case OP_TYPE_STRUCT:
      for (size_t i = 2; i < reader->length; i++) *size_at(reader, 1) += *size_at(reader, i);
      break;
    case OP_TYPE_POINTER: *size_at(reader, 1) = *size_at(reader, 3); break;
    case OP_CONSTANT: *size_at(reader, 2) = operand(reader, 3); break;
    case OP_DECORATE: read_decoration(reader); break;
    case OP_VARIABLE: read_variable(reader); break;
  }
}

uint64_t check_shader(Trap *trap, const Gpu *gpu, uint32_t subgroup_size, const uint32_t *words,
                      size_t count, uint32_t *sizes) {
  if (count < HEADER_WORDS || words[0] != MAGIC || words[ID_BOUND] > count)
    damaged(trap, "a shader is not SPIR-V");
  if (subgroup_size && !offers_subgroup_size(gpu, subgroup_size))
    fail(trap, SKD_UNSUPPORTED,
         "the module requires subgroup size %" PRIu32 ", and %s has %" PRIu32
         ", which would give wrong results",
         subgroup_size, gpu->properties.deviceName, gpu->subgroup.subgroupSize);
  Reader reader = {.trap = trap,
                   .gpu = gpu,
                   .subgroup_size = subgroup_size,
                   .sizes = sizes,
                   .id_count = words[ID_BOUND]};
  memset(sizes, 0, reader.id_count * sizeof *sizes);
  for (size_t at = HEADER_WORDS; at < count; at += reader.length) {
    reader.instruction = words + at;
    reader.length = words[at] >> 16;
    if (!reader.length || reader.length > count - at) damaged(trap, "a shader is not SPIR-V");
    read_instruction(&reader, words[at] & 0xffff);
  }
  check_limit(&reader, "maxComputeSharedMemorySize", reader.shared_bytes,
              gpu->properties.limits.maxComputeSharedMemorySize);
  return reader.written;
}

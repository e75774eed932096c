// The `hal` imports. There is one device, its memory is ours, and queued work is done before the
// call returns. So every fence is already signalled, and many imports have nothing to do.
//
// Each function reads its arguments by position; the comment above it names them, with `_` for
// those that we ignore. A queue operation starts with four such: device, queue, and two fences.
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "commands.h"
#include "machine.h"
#include "module.h"
#include "tensor.h"

#define NATIVE(name) static void name(const Value *in, __attribute__((unused)) Value *out)

enum { AFTER_QUEUE = 4 };

NATIVE(give_placeholder) {
  (void)in;
  static Object placeholder = {.kind = KIND_PLACEHOLDER, .references = 1};
  out->object = retain(&placeholder);
}

NATIVE(give_one) {
  (void)in;
  out->number = 1;
}

static bool matches_device(Bytes pattern) {
  char text[64];
  snprintf(text, sizeof text, "%.*s", TEXT(pattern));
  return fnmatch(text, "local-task", 0) == 0;
}

// _, category, key -> known, value
NATIVE(query_device) {
  Bytes category = contents(in[1].object), key = contents(in[2].object);
  out[0].number = true;
  if (equals(category, "hal.device.id"))
    out[1].number = matches_device(key);
  else if (equals(category, "hal.executable.format"))
    out[1].number = equals(key, EXECUTABLE_FORMAT);
  else if (equals(category, "hal.dispatch") && equals(key, "concurrency"))
    out[1].number = pool_size();
  else
    out[0].number = false;
}

// Buffers

static Object *part(const Value *buffer_offset_size) {
  const Value *in = buffer_offset_size;
  return &buffer_part(expect(in[0].object, KIND_BUFFER), in[1].number, in[2].number)->object;
}

// _, _, _, _, size
NATIVE(allocate_buffer) { out->object = &new_buffer(in[4].number)->object; }

// _, _, _, _, _, constant, offset, size. This is how baked weights are used in place.
NATIVE(import_buffer) {
  Bytes bytes = slice(contents(in[5].object), in[6].number, in[7].number);
  // On null, the module makes an aligned copy.
  if ((uintptr_t)bytes.data % BUFFER_ALIGNMENT == 0) out->object = part(in + 5);
}

// _, _, _, constant, offset, size, _
NATIVE(file_from_memory) { out->object = part(in + 3); }

// buffer, offset, size
NATIVE(subspan) { out->object = part(in); }

NATIVE(buffer_length) { out->number = contents(in[0].object).size; }

// buffer, name, _, least size, _, _
NATIVE(assert_buffer) {
  size_t size = contents(in[0].object).size;
  if (size < in[3].number)
    fail("%.*s has %zu bytes and needs %" PRIu64, TEXT(contents(in[1].object)), size, in[3].number);
}

static size_t scalar_width(Value width) {
  if (width.number > 4) damaged("a load or store is too wide");
  return (size_t)width.number;
}

// buffer, offset, width
NATIVE(load_scalar) {
  out->number = read_uint(contents(in[0].object), in[1].number, scalar_width(in[2]));
}

// value, buffer, offset, width
NATIVE(store_scalar) {
  size_t width = scalar_width(in[3]);
  memcpy(writable_range(in[1].object, in[2].number, width), &in[0].number, width);
}

// Tensors

static TensorType tensor_type(Value element, const Value *rank_and_shape) {
  if (rank_and_shape[0].number > MOST_DIMENSIONS) fail("a tensor has too many dimensions");
  TensorType type = {.element = (uint32_t)element.number, .rank = (size_t)rank_and_shape[0].number};
  for (size_t i = 0; i < type.rank; i++) type.shape[i] = rank_and_shape[1 + i].number;
  return type;
}

// buffer, offset, size, element type, _, shape...
NATIVE(create_view) { out->object = &new_tensor(part(in), tensor_type(in[3], in + 5))->object; }

// tensor, name, element type, _, shape...
NATIVE(assert_view) {
  check_tensor(expect(in[0].object, KIND_TENSOR), tensor_type(in[2], in + 4), contents(in[1].object));
}

NATIVE(view_buffer) { out->object = retain(((Tensor *)expect(in[0].object, KIND_TENSOR))->buffer); }

// tensor, axis
NATIVE(view_dimension) {
  const Tensor *tensor = expect(in[0].object, KIND_TENSOR);
  if (in[1].number >= tensor->type.rank) fail("shape rank mismatch: an input has too few dimensions");
  out->number = tensor->type.shape[in[1].number];
}

// key, tensors...
NATIVE(trace_views) {
  fprintf(stderr, "=== %.*s ===\n", TEXT(contents(in[0].object)));
  for (size_t i = 0; i < in[1].number; i++)
    print_tensor(stderr, expect(in[2 + i].object, KIND_TENSOR), UINT64_MAX);
  fputc('\n', stderr);
  if (fflush(stderr) != 0) fail("nobody reads the trace any more");
}

// Executables

// _, _, _, ELF file, constants
NATIVE(create_executable) { out->object = new_executable(contents(in[3].object), in[4].object); }

// executable, name
NATIVE(look_up_kernel) { out->number = find_kernel(in[0].object, contents(in[1].object)); }

// Command buffers

static Range range(const Value *buffer_and_offset, Value size, Value slot) {
  return (Range){buffer_and_offset[0].object, slot.number, buffer_and_offset[1].number, size.number};
}

static const Value NO_SLOT;

NATIVE(create_commands) {
  (void)in;
  out->object = new_commands();
}

// commands, buffer, offset, size, slot, pattern, pattern size, _
NATIVE(command_fill) {
  record_fill(in[0].object, range(in + 1, in[3], in[4]), in[5].number, in[6].number);
}

// commands, constant, offset, target, offset, size, target slot, _
NATIVE(command_update) {
  record_copy(in[0].object, range(in + 1, in[5], NO_SLOT), range(in + 3, in[5], in[6]));
}

// commands, source slot, target slot, source, offset, target, offset, size, _
NATIVE(command_copy) {
  record_copy(in[0].object, range(in + 3, in[7], in[1]), range(in + 5, in[7], in[2]));
}

// commands, executable, kernel, x, y, z, _, constants..., (_, slot, buffer, offset, size)...
NATIVE(command_dispatch) {
  size_t constant_count = (size_t)in[7].number;
  const Value *constants = in + 8, *binding = constants + constant_count + 1;
  size_t binding_count = (size_t)binding[-1].number;
  if (binding_count > MOST_BINDINGS) damaged("a dispatch has too many bindings");
  Range bindings[MOST_BINDINGS];
  for (size_t i = 0; i < binding_count; i++, binding += 5)
    bindings[i] = range(binding + 2, binding[4], binding[1]);
  record_dispatch(in[0].object, in[1].object, in[2].number, in + 3, constants, constant_count,
                  bindings, binding_count);
}

// The queue

// _, _, _, size, _
NATIVE(queue_allocate) { out->object = &new_buffer(in[AFTER_QUEUE + 3].number)->object; }

// buffer, offset, size, pattern, pattern size, _
NATIVE(queue_fill) {
  in += AFTER_QUEUE;
  fill_range(range(in, in[2], NO_SLOT), in[3].number, in[4].number);
}

// source, offset, target, offset, size, _
NATIVE(queue_copy) {
  in += AFTER_QUEUE;
  copy_range(range(in, in[4], NO_SLOT), range(in + 2, in[4], NO_SLOT));
}

// commands, _
NATIVE(queue_execute) { run_commands(in[AFTER_QUEUE].object, NULL, 0); }

// commands, _, (buffer, offset, size)...
NATIVE(queue_execute_with_table) {
  in += AFTER_QUEUE;
  size_t count = (size_t)in[2].number;
  Range *table = allocate(count, sizeof(Range));
  for (size_t i = 0; i < count; i++) table[i] = range(in + 3 + 3 * i, in[5 + 3 * i], NO_SLOT);
  run_commands(in[0].object, table, count);
  free(table);
}

const Native hal_natives[] = {
    {"hal.allocator.allocate", "0rIiiI_r", allocate_buffer},
    {"hal.allocator.import", "0riIiirII_r", import_buffer},
    {"hal.buffer.allocation.discard", "0r_i", NULL},
    {"hal.buffer.allocation.is_terminal", "0r_i", NULL},
    {"hal.buffer.allocation.preserve", "0r_v", NULL},
    {"hal.buffer.assert", "0rrrIii_v", assert_buffer},
    {"hal.buffer.length", "0r_I", buffer_length},
    {"hal.buffer.load", "0rIi_i", load_scalar},
    {"hal.buffer.store", "0irIi_v", store_scalar},
    {"hal.buffer.subspan", "0rII_r", subspan},
    {"hal.buffer_view.assert", "0rriiCID_v", assert_view},
    {"hal.buffer_view.buffer", "0r_r", view_buffer},
    {"hal.buffer_view.create", "0rIIiiCID_r", create_view},
    {"hal.buffer_view.dim", "0ri_I", view_dimension},
    {"hal.buffer_view.trace", "0rCrD_v", trace_views},
    {"hal.command_buffer.advise_buffer", "0rrIIIi_v", NULL},
    {"hal.command_buffer.copy_buffer", "0riirIrIII_v", command_copy},
    {"hal.command_buffer.create", "0riiIi_r", create_commands},
    {"hal.command_buffer.dispatch", "0rrIiiiICiDCiirIID_v", command_dispatch},
    {"hal.command_buffer.execution_barrier", "0riiI_v", NULL},
    {"hal.command_buffer.fill_buffer", "0rrIIiIiI_v", command_fill},
    {"hal.command_buffer.finalize", "0r_v", NULL},
    {"hal.command_buffer.update_buffer", "0rrIrIIiI_v", command_update},
    {"hal.device.allocator", "0r_r", give_placeholder},
    {"hal.device.query.i64", "0rrr_iI", query_device},
    {"hal.device.queue.alloca", "0rIrrIiiII_r", queue_allocate},
    {"hal.device.queue.barrier", "0rIrrI_v", NULL},
    {"hal.device.queue.copy", "0rIrrrIrIII_v", queue_copy},
    // A buffer is freed with its last reference.
    {"hal.device.queue.dealloca", "0rIrrrI_v", NULL},
    {"hal.device.queue.execute", "0rIrrrI_v", queue_execute},
    {"hal.device.queue.execute.indirect", "0rIrrrICrIID_v", queue_execute_with_table},
    {"hal.device.queue.fill", "0rIrrrIIIiI_v", queue_fill},
    {"hal.device.queue.flush", "0rI_v", NULL},
    {"hal.device.queue.read", "0rIrrrIrIII_v", queue_copy},
    {"hal.device.queue.update", "0rIrrrIrIII_v", queue_copy},
    {"hal.devices.count", "0v_i", give_one},
    {"hal.devices.get", "0i_r", give_placeholder},
    {"hal.ex.file.from_memory", "0rIirIIi_r", file_from_memory},
    {"hal.executable.create", "0rIrrr_r", create_executable},
    {"hal.executable.lookup.function", "0rr_I", look_up_kernel},
    {"hal.fence.await", "0iICrD_i", NULL},
    {"hal.fence.create", "0rI_r", give_placeholder},
    {"hal.fence.join", "0ICrD_r", give_placeholder},
    {"hal.fence.query", "0r_i", NULL},
    {"hal.fence.signal", "0r_v", NULL},
    {0},
};

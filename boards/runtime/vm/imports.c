// The `hal` imports. There is one device, its memory is mapped, and queued work is done before the
// call returns. So every fence is already signalled, and many imports have nothing to do.
//
// Each function reads its arguments by position; the comment above it names them, with `_` for
// those that we ignore. A queue operation starts with four such: device, queue, and two fences.
#include <fnmatch.h>
#include <stdio.h>

#include "vm/commands.h"
#include "vm/tensor.h"
#include "vm/vm.h"

#define MAYBE_UNUSED __attribute__((unused))
#define NATIVE(name) \
  static void name(MAYBE_UNUSED Vm *vm, MAYBE_UNUSED const Value *in, MAYBE_UNUSED Value *out)

enum { AFTER_QUEUE = 4 };

NATIVE(give_placeholder) { out->object = vm->placeholder; }

NATIVE(give_one) { out->number = 1; }

static bool matches_device(Vm *vm, Bytes pattern) {
  char text[64];
  snprintf(text, sizeof text, "%.*s", TEXT(pattern));
  return fnmatch(text, vm->device->backend->id, 0) == 0;
}

// _, category, key -> known, value
NATIVE(query_device) {
  Bytes category = contents(vm, in[1].object), key = contents(vm, in[2].object);
  out[0].number = true;
  if (equals(category, "hal.device.id"))
    out[1].number = matches_device(vm, key);
  else if (equals(category, "hal.executable.format"))
    out[1].number = equals(key, vm->device->backend->executable_format);
  else if (equals(category, "hal.dispatch") && equals(key, "concurrency"))
    out[1].number = vm->device->concurrency;
  else
    out[0].number = false;
}

// Buffers

static Object *part(Vm *vm, const Value *buffer_offset_size) {
  const Value *in = buffer_offset_size;
  return &buffer_part(vm, expect(vm, in[0].object, KIND_BUFFER), in[1].number, in[2].number)
              ->object;
}

// _, _, _, _, size
NATIVE(allocate_buffer) { out->object = &new_buffer(vm, in[4].number)->object; }

// _, _, _, _, _, constant, offset, size. This is how baked weights reach the device.
NATIVE(import_buffer) { out->object = &on_device(vm, (Buffer *)part(vm, in + 5))->object; }

// _, _, _, constant, offset, size, _
NATIVE(file_from_memory) { out->object = part(vm, in + 3); }

// buffer, offset, size
NATIVE(subspan) { out->object = part(vm, in); }

NATIVE(buffer_length) { out->number = contents(vm, in[0].object).size; }

// buffer, name, _, least size, _, _
NATIVE(assert_buffer) {
  size_t size = contents(vm, in[0].object).size;
  if (size < in[3].number)
    fail(vm->trap, SKD_INVALID, "%.*s has %zu bytes and needs %" PRIu64,
         TEXT(contents(vm, in[1].object)), size, in[3].number);
}

static size_t scalar_width(Vm *vm, Value width) {
  if (width.number > 4) damaged(vm->trap, "a load or store is too wide");
  return (size_t)width.number;
}

// buffer, offset, width
NATIVE(load_scalar) {
  out->number =
      read_uint(vm->trap, contents(vm, in[0].object), in[1].number, scalar_width(vm, in[2]));
}

// value, buffer, offset, width
NATIVE(store_scalar) {
  size_t width = scalar_width(vm, in[3]);
  memcpy(writable_span(vm, in[1].object, in[2].number, width).data, &in[0].number, width);
}

// Tensors

static TensorType tensor_type(Vm *vm, Value element, const Value *rank_and_shape) {
  if (rank_and_shape[0].number > MOST_DIMENSIONS)
    fail(vm->trap, SKD_INVALID, "a tensor has too many dimensions");
  TensorType type = {.element = (uint32_t)element.number, .rank = (size_t)rank_and_shape[0].number};
  for (size_t i = 0; i < type.rank; i++) type.shape[i] = rank_and_shape[1 + i].number;
  return type;
}

// buffer, offset, size, element type, _, shape...
NATIVE(create_view) {
  out->object = &new_tensor(vm, part(vm, in), tensor_type(vm, in[3], in + 5))->object;
}

// tensor, name, element type, _, shape...
NATIVE(assert_view) {
  check_tensor(vm, expect(vm, in[0].object, KIND_TENSOR), tensor_type(vm, in[2], in + 4),
               contents(vm, in[1].object));
}

NATIVE(view_buffer) { out->object = ((Tensor *)expect(vm, in[0].object, KIND_TENSOR))->buffer; }

// tensor, axis
NATIVE(view_dimension) {
  const Tensor *tensor = expect(vm, in[0].object, KIND_TENSOR);
  if (in[1].number >= tensor->type.rank)
    fail(vm->trap, SKD_INVALID, "shape rank mismatch: an input has too few dimensions");
  out->number = tensor->type.shape[in[1].number];
}

// key, tensors...
NATIVE(trace_views) {
  if (vm->trace) vm->trace(vm, contents(vm, in[0].object), in + 2, (size_t)in[1].number);
}

// Executables

// _, _, _, code, constants
NATIVE(create_executable) {
  out->object = new_executable(vm, contents(vm, in[3].object), in[4].object);
}

// executable, name
NATIVE(look_up_kernel) { out->number = find_kernel(vm, in[0].object, contents(vm, in[1].object)); }

// Command buffers

static Range range(const Value *buffer_and_offset, Value size, Value slot) {
  return (Range){buffer_and_offset[0].object, slot.number, buffer_and_offset[1].number,
                 size.number};
}

static const Value NO_SLOT;

NATIVE(create_commands) { out->object = new_commands(vm); }

// commands, buffer, offset, size, slot, pattern, pattern size, _
NATIVE(command_fill) {
  record_fill(vm, in[0].object, range(in + 1, in[3], in[4]), in[5].number, in[6].number);
}

// commands, constant, offset, target, offset, size, target slot, _
NATIVE(command_update) {
  record_copy(vm, in[0].object, range(in + 1, in[5], NO_SLOT), range(in + 3, in[5], in[6]));
}

// commands, source slot, target slot, source, offset, target, offset, size, _
NATIVE(command_copy) {
  record_copy(vm, in[0].object, range(in + 3, in[7], in[1]), range(in + 5, in[7], in[2]));
}

// commands, executable, kernel, x, y, z, _, constants..., (_, slot, buffer, offset, size)...
NATIVE(command_dispatch) {
  size_t constant_count = (size_t)in[7].number;
  const Value *constants = in + 8, *binding = constants + constant_count + 1;
  size_t binding_count = (size_t)binding[-1].number;
  if (binding_count > MOST_BINDINGS) damaged(vm->trap, "a dispatch has too many bindings");
  Range bindings[MOST_BINDINGS];
  for (size_t i = 0; i < binding_count; i++, binding += 5)
    bindings[i] = range(binding + 2, binding[4], binding[1]);
  Dispatch dispatch = {in[1].object,   in[2].number, in + 3,       constants,
                       constant_count, bindings,     binding_count};
  record_dispatch(vm, in[0].object, &dispatch);
}

NATIVE(command_barrier) { record_barrier(vm, in[0].object); }

// The queue

// _, _, _, size, _
NATIVE(queue_allocate) { out->object = &new_buffer(vm, in[AFTER_QUEUE + 3].number)->object; }

// buffer, offset, size, pattern, pattern size, _
NATIVE(queue_fill) {
  in += AFTER_QUEUE;
  fill_range(vm, range(in, in[2], NO_SLOT), in[3].number, in[4].number);
}

// source, offset, target, offset, size, _
NATIVE(queue_copy) {
  in += AFTER_QUEUE;
  copy_range(vm, range(in, in[4], NO_SLOT), range(in + 2, in[4], NO_SLOT));
}

// commands, _
NATIVE(queue_execute) { run_commands(vm, in[AFTER_QUEUE].object, NULL, 0); }

// commands, _, (buffer, offset, size)...
NATIVE(queue_execute_with_table) {
  in += AFTER_QUEUE;
  size_t count = (size_t)in[2].number;
  Range *table = scratch(vm, count, sizeof(Range));
  for (size_t i = 0; i < count; i++) table[i] = range(in + 3 + 3 * i, in[5 + 3 * i], NO_SLOT);
  run_commands(vm, in[0].object, table, count);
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
    {"hal.command_buffer.execution_barrier", "0riiI_v", command_barrier},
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

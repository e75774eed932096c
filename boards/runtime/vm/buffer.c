// Buffers: on the device, in a mapped file, or in the VM's own memory.
#include "os/pages.h"
#include "vm/vm.h"

enum {
  UPLOAD_STEP = 1 << 20,
  // A GPU's memory is often uncached for the CPU, which then reads it slowly.
  LEAST_DEVICE_COPY = 1 << 16,
};

static void destroy_buffer(Vm *vm, Object *object) {
  Buffer *buffer = (Buffer *)object;
  if (buffer->block.data) give_back_block(vm->device, buffer->block);
  release(vm, buffer->whole);
}

static Buffer *empty_buffer(Vm *vm, size_t extra) {
  return new_object(vm, KIND_BUFFER, sizeof(Buffer) + extra, destroy_buffer);
}

static Buffer *with_block(Vm *vm, uint64_t size, Block (*take)(Device *, uint64_t)) {
  Buffer *buffer = empty_buffer(vm, 0);
  buffer->block = take(vm->device, size);
  buffer->data = buffer->block.data;
  buffer->size = (size_t)size;
  buffer->is_writable = true;
  return buffer;
}

Buffer *new_buffer(Vm *vm, uint64_t size) { return with_block(vm, size, take_block); }

Buffer *new_lasting_buffer(Vm *vm, uint64_t size) {
  return with_block(vm, size, take_lasting_block);
}

Buffer *new_host_buffer(Vm *vm, uint64_t size) {
  if (size > INT32_MAX / 2) fail(vm->trap, SKD_NO_MEMORY, "out of memory");
  Buffer *buffer = empty_buffer(vm, (size_t)size);
  buffer->data = (uint8_t *)(buffer + 1);
  buffer->size = (size_t)size;
  buffer->is_writable = true;
  return buffer;
}

Buffer *file_buffer(Vm *vm, Bytes part_of_mapped_file) {
  Buffer *buffer = empty_buffer(vm, 0);
  buffer->data = (uint8_t *)part_of_mapped_file.data;
  buffer->size = part_of_mapped_file.size;
  buffer->is_in_file = true;
  return buffer;
}

Buffer *buffer_part(Vm *vm, Buffer *whole, uint64_t offset, uint64_t size) {
  Span span = span_of(vm, &whole->object, offset, size);
  Buffer *part = empty_buffer(vm, 0);
  part->data = span.data;
  part->size = span.size;
  part->is_writable = whole->is_writable;
  part->is_in_file = whole->is_in_file;
  part->whole = retain(whole->whole ? whole->whole : whole);
  return part;
}

Buffer *on_device(Vm *vm, Buffer *buffer) {
  bool is_aligned = (uintptr_t)buffer->data % BUFFER_ALIGNMENT == 0;
  if (is_aligned && vm->device->backend->reads_host_memory) return buffer;
  Buffer *copy = new_lasting_buffer(vm, buffer->size);
  // A step at a time, so that weights are never in memory twice.
  for (size_t at = 0; at < buffer->size; at += UPLOAD_STEP) {
    Bytes step = {buffer->data + at, smaller(UPLOAD_STEP, buffer->size - at)};
    memcpy(copy->data + at, step.data, step.size);
    if (buffer->is_in_file) drop_file_pages(step);
  }
  // Reading one page maps its neighbours too, some of which had been dropped.
  if (buffer->is_in_file) drop_file_pages((Bytes){buffer->data, buffer->size});
  return copy;
}

Bytes contents(Vm *vm, Object *object) {
  const Buffer *buffer = expect(vm, object, KIND_BUFFER);
  return (Bytes){buffer->data, buffer->size};
}

Span span_of(Vm *vm, Object *object, uint64_t offset, uint64_t size) {
  Bytes bytes = slice(vm->trap, contents(vm, object), offset, size);
  const Buffer *buffer = (Buffer *)object;
  const Block *block = buffer->whole ? &buffer->whole->block : &buffer->block;
  return (Span){block->data ? block : NULL, (uint8_t *)bytes.data, bytes.size};
}

Span writable_span(Vm *vm, Object *object, uint64_t offset, uint64_t size) {
  Span span = span_of(vm, object, offset, size);
  if (!((Buffer *)object)->is_writable) damaged(vm->trap, "it writes to a constant");
  return span;
}

void copy_span(Vm *vm, Span source, Span target) {
  if (source.size < LEAST_DEVICE_COPY || !source.block || !target.block) {
    memmove(target.data, source.data, source.size);
    return;
  }
  const Backend *backend = vm->device->backend;
  Command copy = {.operation = COPY, .spans = (Span[]){source, target}, .span_count = 2};
  backend->begin(vm->device, 1, copy.span_count);
  backend->add(vm->device, &copy);
  backend->finish(vm->device);
}

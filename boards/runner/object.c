#include "object.h"

#include <stdlib.h>

void *new_object(Kind kind, size_t size, void (*destroy)(Object *)) {
  Object *object = allocate(1, size);
  *object = (Object){kind, 1, destroy};
  return object;
}

Object *retain(Object *object) {
  if (object) object->references++;
  return object;
}

void release(Object *object) {
  if (!object || --object->references) return;
  object->destroy(object);
  free(object);
}

void *expect(Object *object, Kind kind) {
  if (!object || object->kind != kind) damaged("a reference is null or of the wrong type");
  return object;
}

static void destroy_buffer(Object *object) {
  Buffer *buffer = (Buffer *)object;
  if (buffer->block.data) give_back_block(buffer->block);
  release(buffer->owner);
}

Buffer *wrap_bytes(Bytes bytes) {
  Buffer *buffer = new_object(KIND_BUFFER, sizeof *buffer, destroy_buffer);
  buffer->data = (uint8_t *)bytes.data;
  buffer->size = bytes.size;
  return buffer;
}

Buffer *new_buffer(uint64_t size) {
  Block block = take_block(size);
  Buffer *buffer = wrap_bytes((Bytes){block.data, (size_t)size});
  buffer->writable = true;
  buffer->block = block;
  return buffer;
}

Buffer *buffer_part(Buffer *whole, uint64_t offset, uint64_t size) {
  Buffer *part = wrap_bytes(slice(contents(&whole->object), offset, size));
  part->writable = whole->writable;
  part->owner = retain(whole->owner ? whole->owner : &whole->object);
  return part;
}

Bytes contents(Object *object) {
  Buffer *buffer = expect(object, KIND_BUFFER);
  return (Bytes){buffer->data, buffer->size};
}

uint8_t *writable_range(Object *object, uint64_t offset, uint64_t size) {
  if (!((Buffer *)expect(object, KIND_BUFFER))->writable) damaged("it writes to a constant");
  return (uint8_t *)slice(contents(object), offset, size).data;
}

void fill_with(uint8_t *target, size_t size, Bytes pattern) {
  if (!pattern.size || size % pattern.size) damaged("a fill pattern does not fit");
  if (!size) return;
  memcpy(target, pattern.data, pattern.size);
  for (size_t done = pattern.size; done < size; done *= 2)
    memcpy(target + done, target, done < size - done ? done : size - done);
}

static void destroy_list(Object *object) {
  List *list = (List *)object;
  for (size_t i = 0; i < list->count; i++) release(list->items[i]);
}

List *new_list(size_t count) {
  List *list = new_object(KIND_LIST, sizeof *list + count * sizeof(Object *), destroy_list);
  list->count = count;
  return list;
}

#include <stdlib.h>

#include "vm/vm.h"

void *new_object(Vm *vm, Kind kind, size_t size, void (*destroy)(Vm *, Object *)) {
  Object *object = allocate(vm->trap, 1, size);
  *object = (Object){kind, 1, destroy, vm->fresh};
  return vm->fresh = object;
}

void *scratch(Vm *vm, size_t count, size_t size) {
  struct {
    Object object;
    max_align_t memory[];
  } *plain;
  if (count > PTRDIFF_MAX / size) fail(vm->trap, SKD_NO_MEMORY, "out of memory");
  plain = new_object(vm, KIND_PLAIN, sizeof *plain + count * size, NULL);
  return plain->memory;
}

void *retain(void *object) {
  if (object) ((Object *)object)->references++;
  return object;
}

void release(Vm *vm, void *released) {
  Object *object = released;
  if (!object || --object->references) return;
  if (object->destroy) object->destroy(vm, object);
  free(object);
}

void replace(Vm *vm, Object **slot, Object *object) {
  Object *old = *slot;
  *slot = retain(object);
  release(vm, old);
}

void release_fresh(Vm *vm, const Object *mark) {
  while (vm->fresh != mark) {
    Object *object = vm->fresh;
    vm->fresh = object->next_fresh;
    release(vm, object);
  }
}

void *expect(Vm *vm, Object *object, Kind kind) {
  if (!object || object->kind != kind)
    damaged(vm->trap, "a reference is null or of the wrong type");
  return object;
}

static void destroy_list(Vm *vm, Object *object) {
  List *list = (List *)object;
  for (size_t i = 0; i < list->count; i++) release(vm, list->items[i]);
}

List *new_list(Vm *vm, size_t count) {
  List *list = new_object(vm, KIND_LIST, sizeof *list + count * sizeof(Object *), destroy_list);
  list->count = count;
  return list;
}

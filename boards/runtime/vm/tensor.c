#include "vm/tensor.h"

#include <stdio.h>

#include "vm/vm.h"

const ElementType element_types[] = {
    {ELEMENT(IEEE_FLOAT, 32), "f32", "<f4"},  {ELEMENT(IEEE_FLOAT, 16), "f16", "<f2"},
    {ELEMENT(BRAIN_FLOAT, 16), "bf16", NULL}, {ELEMENT(BOOLEAN, 8), "i1", "|b1"},
    {ELEMENT(SIGNLESS, 8), "i8", "|i1"},      {ELEMENT(UNSIGNED, 8), "ui8", "|u1"},
    {ELEMENT(SIGNLESS, 16), "i16", "<i2"},    {ELEMENT(UNSIGNED, 16), "ui16", "<u2"},
    {ELEMENT(SIGNLESS, 32), "i32", "<i4"},    {ELEMENT(UNSIGNED, 32), "ui32", "<u4"},
    {ELEMENT(SIGNLESS, 64), "i64", "<i8"},    {0},
};

const ElementType *element_type(Vm *vm, uint32_t code) {
  for (const ElementType *type = element_types; type->name; type++)
    if (type->code == code) return type;
  fail(vm->trap, SKD_UNSUPPORTED,
       "the module uses element type 0x%08" PRIx32 ", which this runner lacks", code);
}

const char *describe(Vm *vm, TensorType type, char text[TYPE_TEXT_SIZE]) {
  char *end = text;
  for (size_t i = 0; i < type.rank; i++) end += sprintf(end, "%" PRIu64 "x", type.shape[i]);
  strcpy(end, element_type(vm, type.element)->name);
  return text;
}

static uint64_t byte_size(Vm *vm, TensorType type) {
  char text[TYPE_TEXT_SIZE];
  uint64_t size = element_size(element_type(vm, type.element)->code);
  for (size_t i = 0; i < type.rank; i++)
    if (__builtin_mul_overflow(size, type.shape[i], &size))
      fail(vm->trap, SKD_INVALID, "a tensor of %s is too large", describe(vm, type, text));
  return size;
}

static void destroy_tensor(Vm *vm, Object *object) { release(vm, ((Tensor *)object)->buffer); }

Tensor *new_tensor(Vm *vm, Object *buffer, TensorType type) {
  if (contents(vm, buffer).size < byte_size(vm, type))
    damaged(vm->trap, "a tensor is larger than its buffer");
  Tensor *tensor = new_object(vm, KIND_TENSOR, sizeof *tensor, destroy_tensor);
  tensor->buffer = retain(buffer);
  tensor->type = type;
  return tensor;
}

Tensor *empty_tensor(Vm *vm, TensorType type) {
  return new_tensor(vm, &new_buffer(vm, byte_size(vm, type))->object, type);
}

Span tensor_span(Vm *vm, const Tensor *tensor) {
  return span_of(vm, tensor->buffer, 0, byte_size(vm, tensor->type));
}

// Integers of one width stand for each other, whatever their sign.
static uint32_t without_sign(uint32_t element) {
  return element >> 28 == SIGNLESS >> 4 ? ELEMENT(SIGNLESS, element & 0xff) : element;
}

void check_tensor(Vm *vm, const Tensor *tensor, TensorType expected, Bytes name) {
  TensorType actual = tensor->type;
  bool same_element = without_sign(actual.element) == without_sign(expected.element);
  bool same_shape = actual.rank == expected.rank &&
                    memcmp(actual.shape, expected.shape, actual.rank * sizeof *actual.shape) == 0;
  if (same_element && same_shape) return;
  char expected_text[TYPE_TEXT_SIZE], actual_text[TYPE_TEXT_SIZE];
  fail(vm->trap, SKD_INVALID, "%.*s %s mismatch; expected %s but have %s", TEXT(name),
       same_element ? "shape" : "element type", describe(vm, expected, expected_text),
       describe(vm, actual, actual_text));
}

// Dense, row-major tensors and their types.
#pragma once

#include "vm/object.h"

enum { MOST_DIMENSIONS = 16, TYPE_TEXT_SIZE = 21 * MOST_DIMENSIONS + 16 };

// An element type is its family in the top byte, and its width in bits in the bottom one.
enum { SIGNLESS = 0x10, SIGNED, UNSIGNED, BOOLEAN, IEEE_FLOAT = 0x21, BRAIN_FLOAT };
#define ELEMENT(family, bits) ((uint32_t)(family) << 24 | (bits))

typedef struct {
  uint32_t code;
  const char *name;
  const char *numpy;  // NULL if .npy cannot hold it
} ElementType;

typedef struct {
  uint32_t element;
  size_t rank;
  uint64_t shape[MOST_DIMENSIONS];
} TensorType;

typedef struct {
  Object object;
  Object *buffer;
  TensorType type;
} Tensor;

extern const ElementType element_types[];  // ends with an empty entry
const ElementType *element_type(Vm *vm, uint32_t code);
static inline size_t element_size(uint32_t code) { return (code & 0xff) / 8; }
const char *describe(Vm *vm, TensorType type, char text[TYPE_TEXT_SIZE]);  // "2x3xf32"
Tensor *new_tensor(Vm *vm, Object *buffer, TensorType type);
Tensor *empty_tensor(Vm *vm, TensorType type);
Span tensor_span(Vm *vm, const Tensor *tensor);
void check_tensor(Vm *vm, const Tensor *tensor, TensorType expected, Bytes name);

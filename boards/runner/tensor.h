// Dense, row-major tensors: their types, and the text and files that they travel as.
#pragma once

#include <stdio.h>

#include "object.h"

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

// tensor.c
extern const ElementType element_types[];  // ends with an empty entry
const ElementType *element_type(uint32_t code);
static inline size_t element_size(uint32_t code) { return (code & 0xff) / 8; }
uint64_t byte_size(TensorType type);
const char *describe(TensorType type, char text[TYPE_TEXT_SIZE]);  // "2x3xf32"
Tensor *new_tensor(Object *buffer, TensorType type);               // takes over the reference
Tensor *empty_tensor(TensorType type);
Bytes tensor_bytes(const Tensor *tensor);
void check_tensor(const Tensor *tensor, TensorType expected, Bytes name);

// text.c. Parsers advance `*text`, and return false or NULL for what they cannot read.
void print_tensor(FILE *file, const Tensor *tensor, uint64_t most_elements);
bool parse_dimension(const char **text, TensorType *type);
bool parse_type(const char **text, TensorType *type);
bool parse_element(const char **text, uint32_t element, uint64_t *bits);
Tensor *parse_elements(const char *text, TensorType type);

// files.c
Tensor *read_raw(const char *path, TensorType type);
Tensor *read_npy(const char *path);
void write_tensor(const char *path, const Tensor *tensor);  // .npy by its name, or else raw

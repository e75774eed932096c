// The text and the files that tensors travel as.
#pragma once

#include <stdio.h>

#include "vm/tensor.h"
#include "vm/vm.h"

// tensor_text.c. Parsers advance `*text`, and return false or NULL for what they cannot read.
void print_tensor(Vm *vm, FILE *file, const Tensor *tensor, uint64_t most_elements);
bool parse_dimension(const char **text, TensorType *type);
bool parse_type(const char **text, TensorType *type);
bool parse_element(const char **text, uint32_t element, uint64_t *bits);
Tensor *parse_elements(Vm *vm, const char *text, TensorType type);

// tensor_files.c
Tensor *read_raw(Vm *vm, const char *path, TensorType type);
Tensor *read_npy(Vm *vm, const char *path);
void write_tensor(Vm *vm, const char *path, const char *mode,
                  const Tensor *tensor);  // .npy by its name, or else raw

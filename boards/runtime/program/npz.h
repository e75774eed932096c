// The arrays that NumPy's savez stores: .npy files in a zip archive, without compression.
#pragma once

#include "base.h"

// An array, flattened. Its elements have no alignment.
typedef struct {
  const uint8_t *data;
  size_t count, width;
  bool is_float;
} StoredArray;

// `name` ends in ".npy". Fails as damaged() does if there is no such array.
StoredArray find_array(Trap *trap, Bytes archive, const char *name);
double element_at(StoredArray array, size_t index);

#include "program/npz.h"

// In a zip member's own header, and in a .npy file of version 1.
enum { MEMBER_MAGIC = 0x04034b50, METHOD = 8, NAME_SIZE = 26, EXTRA_SIZE = 28, NAME = 30 };
enum { HEADER_SIZE = 8, HEADER = 10 };

// The header reads: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
static StoredArray read_array(Trap *trap, Bytes file) {
  Bytes header = slice(trap, file, HEADER, read_uint(trap, file, HEADER_SIZE, 2));
  Bytes type = text_between(header, "'descr': '", '\'');
  Bytes shape = text_between(header, "'shape': (", ')');
  bool is_float = equals(type, "<f4") || equals(type, "<f8");
  if (!(is_float || equals(type, "<i4") || equals(type, "<i8") || equals(type, "|b1")) ||
      !shape.data || !text_between(header, "'fortran_order': False", ',').data)
    damaged(trap, "an array has an unknown type");
  uint64_t count = 1;
  while (shape.size) {
    uint32_t extent;
    if (!parse_uint32(take_until(&shape, ','), &extent) || (count *= extent) > UINT32_MAX)
      damaged(trap, "an array has no shape");
    take_until(&shape, ' ');
  }
  size_t width = type.data[2] - (size_t)'0';
  const uint8_t *data = slice(trap, file, HEADER + header.size, count * width).data;
  return (StoredArray){data, (size_t)count, width, is_float};
}

StoredArray find_array(Trap *trap, Bytes archive, const char *name) {
  // Each array says how long it is, so the archive's own sizes and directory are not needed.
  for (Bytes rest = archive; read_uint(trap, rest, 0, 4) == MEMBER_MAGIC;) {
    if (read_uint(trap, rest, METHOD, 2) != 0) damaged(trap, "an earlier skdeploy compressed it");
    Bytes found = slice(trap, rest, NAME, read_uint(trap, rest, NAME_SIZE, 2));
    rest = slice_from(trap, rest, NAME + found.size + read_uint(trap, rest, EXTRA_SIZE, 2));
    StoredArray array = read_array(trap, rest);
    if (equals(found, name)) return array;
    rest = slice_from(trap, rest, (size_t)(array.data - rest.data) + array.count * array.width);
  }
  damaged(trap, "an array is missing");
}

double element_at(StoredArray array, size_t index) {
  union {
    int64_t i8;
    int32_t i4;
    double f8;
    float f4;
  } value = {0};
  memcpy(&value, array.data + index * array.width, array.width);
  if (array.is_float) return array.width == 4 ? value.f4 : value.f8;
  return array.width == 4 ? value.i4 : (double)value.i8;
}

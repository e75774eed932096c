// A vmfb is a size-prefixed FlatBuffer followed by its large constants. The compiler wraps that in
// an uncompressed ZIP64 archive, whose directory and checksums let us notice damage.
#include "module.h"

enum {
  LOCAL_HEADER = 0x04034b50,
  DIRECTORY_ENTRY = 0x02014b50,
  DIRECTORY_LOCATOR = 0x07064b50,
  LOCATOR_FROM_END = 42,
  CONSTANT_ALIGNMENT = 64,
};

static uint32_t crc32(Bytes bytes) {
  uint32_t table[256];
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++)
      table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
  }
  uint32_t sum = UINT32_MAX;
  for (size_t i = 0; i < bytes.size; i++) sum = sum >> 8 ^ table[(sum ^ bytes.data[i]) & 0xff];
  return ~sum;
}

static Bytes after_local_header(Bytes file, uint64_t offset) {
  Bytes header = slice_from(file, offset);
  return slice_from(header, 30 + read_uint(header, 26, 2) + read_uint(header, 28, 2));
}

static bool holds_code(Bytes name) {
  return equals(name, "module.fb") ||
         (name.size > 3 && equals(slice_from(name, name.size - 3), ".so"));
}

// Weights are left out: reading them all would delay the first token, and `push` hashes them.
static void check_code_checksums(Bytes file) {
  uint64_t locator = (uint64_t)file.size - LOCATOR_FROM_END;
  if (read_uint(file, locator, 4) != DIRECTORY_LOCATOR) damaged("its end is missing");
  Bytes summary = slice_from(file, read_uint(file, locator + 8, 8));
  Bytes entry = slice_from(file, read_uint(summary, 48, 8));
  for (uint64_t left = read_uint(summary, 32, 8); left > 0; left--) {
    if (read_uint(entry, 0, 4) != DIRECTORY_ENTRY) damaged("its directory is unreadable");
    Bytes name = slice(entry, 46, read_uint(entry, 28, 2));
    Bytes extra = slice(entry, 46 + name.size, read_uint(entry, 30, 2));
    Bytes member = after_local_header(file, read_uint(extra, 20, 8));
    member = slice(member, 0, read_uint(extra, 4, 8));
    if (holds_code(name) && crc32(member) != read_uint(entry, 16, 4))
      damaged("the checksum of its code is wrong");
    entry = slice_from(entry, 46 + name.size + extra.size + read_uint(entry, 32, 2));
  }
}

Bytes open_container(Bytes file, Bytes *constants) {
  Bytes body = file;
  if (read_uint(file, 0, 4) == LOCAL_HEADER) {
    check_code_checksums(file);
    body = after_local_header(file, 0);
  }
  if (!equals(slice(body, 8, 4), "IREE")) damaged("it does not begin like a vmfb");
  Bytes flatbuffer = slice(body, 4, read_uint(body, 0, 4));
  uint64_t end = (uint64_t)(flatbuffer.data - file.data) + flatbuffer.size;
  uint64_t start = align_up(end, CONSTANT_ALIGNMENT);
  *constants = slice_from(file, start < file.size ? start : file.size);
  return flatbuffer;
}

// A vmfb is a size-prefixed FlatBuffer followed by its large constants. The compiler wraps that in
// an uncompressed ZIP64 archive, whose directory and checksums let us notice damage.
#include "vm/module.h"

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

static Bytes after_local_header(Trap *trap, Bytes file, uint64_t offset) {
  Bytes header = slice_from(trap, file, offset);
  return slice_from(trap, header,
                    30 + read_uint(trap, header, 26, 2) + read_uint(trap, header, 28, 2));
}

static bool ends_with(Bytes name, const char *suffix) {
  size_t size = strlen(suffix);
  return name.size >= size && equals((Bytes){name.data + name.size - size, size}, suffix);
}

// Bytecode and shaders are FlatBuffers, and the CPU's kernels a shared object.
static bool holds_code(Bytes name) { return ends_with(name, ".fb") || ends_with(name, ".so"); }

// Weights are left out: reading them all would delay the first token, and `push` hashes them.
// Returns a hash of the checksums that were checked.
static uint64_t check_code_checksums(Trap *trap, Bytes file) {
  uint64_t hash = NO_HASH;
  uint64_t locator = (uint64_t)file.size - LOCATOR_FROM_END;
  if (read_uint(trap, file, locator, 4) != DIRECTORY_LOCATOR) damaged(trap, "its end is missing");
  Bytes summary = slice_from(trap, file, read_uint(trap, file, locator + 8, 8));
  Bytes entry = slice_from(trap, file, read_uint(trap, summary, 48, 8));
  for (uint64_t left = read_uint(trap, summary, 32, 8); left > 0; left--) {
    if (read_uint(trap, entry, 0, 4) != DIRECTORY_ENTRY)
      damaged(trap, "its directory is unreadable");
    Bytes name = slice(trap, entry, 46, read_uint(trap, entry, 28, 2));
    Bytes extra = slice(trap, entry, 46 + name.size, read_uint(trap, entry, 30, 2));
    Bytes member = after_local_header(trap, file, read_uint(trap, extra, 20, 8));
    member = slice(trap, member, 0, read_uint(trap, extra, 4, 8));
    if (holds_code(name)) {
      uint32_t checksum = crc32(member);
      if (checksum != read_uint(trap, entry, 16, 4))
        damaged(trap, "the checksum of its code is wrong");
      hash = add_to_hash(hash, &checksum, sizeof checksum);
    }
    entry = slice_from(trap, entry, 46 + name.size + extra.size + read_uint(trap, entry, 32, 2));
  }
  return hash;
}

Container open_container(Trap *trap, Bytes file) {
  uint64_t code_hash = NO_HASH;
  Bytes body = file;
  if (read_uint(trap, file, 0, 4) == LOCAL_HEADER) {
    code_hash = check_code_checksums(trap, file);
    body = after_local_header(trap, file, 0);
  }
  if (!equals(slice(trap, body, 8, 4), "IREE")) damaged(trap, "it does not begin like a vmfb");
  Bytes flatbuffer = slice(trap, body, 4, read_uint(trap, body, 0, 4));
  uint64_t end = (uint64_t)(flatbuffer.data - file.data) + flatbuffer.size;
  uint64_t start = align_up(end, CONSTANT_ALIGNMENT);
  Bytes constants = slice_from(trap, file, start < file.size ? start : file.size);
  return (Container){flatbuffer, constants, code_hash};
}

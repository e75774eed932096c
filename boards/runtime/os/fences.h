// Keeps a mapped file that is read here and there from becoming resident all at once.
#pragma once

#include <sys/mman.h>

#include "base.h"

// Linux can hold a file in pieces of 2 MiB, and then maps a whole piece when one byte is read,
// whatever it is advised. It does stop at the edge of a mapping. So this cuts the mapping into many
// small ones, by giving every second one a flag that changes nothing for a read-only file.
static inline void fence_file_pages(Bytes mapped) {
  const size_t step = 64 << 10;
  for (size_t at = step; at + step <= mapped.size; at += 2 * step)
    madvise((void *)(mapped.data + at), step, MADV_DONTDUMP);
}

// SHA-256, as in FIPS 180-4.
#pragma once

#include "base.h"

typedef struct {
  uint64_t size;
  char sha256[65];  // in hexadecimal
} FileDigest;

// Reads the file a piece at a time, so that weights take no memory.
FileDigest digest_file(Trap *trap, const char *path);

// A folder of files that only save time, so failing to write or read one is never an error.
// Each is written whole or not at all, and ends with a checksum.
#pragma once

#include "base.h"

typedef struct {
  const char *folder;  // NULL stores nothing
  uint64_t key[2];     // the file's name
} StoreEntry;

// Writes the parts end to end, after removing the oldest files until the folder stays within
// `budget` bytes. The size of every part but the last must be a multiple of 4.
void store_parts(StoreEntry entry, const Bytes *parts, size_t count, uint64_t budget);

typedef struct {
  Bytes mapped;    // for the caller to unmap
  Bytes contents;  // without data if the file is missing or damaged
} Stored;
Stored load_stored(StoreEntry entry);

// Memory that comes straight from the kernel: mapped files, and anonymous pages.
#pragma once

#include "base.h"

// Maps a file read-only, and makes it the one that damaged() blames.
Bytes map_file(Trap *trap, const char *path);

// Zeros, which cost nothing until they are written. Both return NULL if memory has run out.
uint8_t *map_pages(size_t size);
uint8_t *grow_pages(uint8_t *pages, size_t size, size_t new_size);  // may move them, uncopied

void unmap(Bytes mapped);  // does nothing without data

// Takes part of a mapped file out of this process's memory. Reading it brings it back.
void drop_file_pages(Bytes part);

size_t page_size(void);
uint64_t physical_memory(void);

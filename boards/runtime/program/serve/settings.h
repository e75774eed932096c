// What `skd serve` is told, on its command line or in a settings file.
#pragma once

#include "text/json.h"

enum { LONGEST_KEY = 512, MOST_ORIGINS = 16, LONGEST_QUEUE = 100 };

typedef struct {
  const char *bundles[2], *origins[MOST_ORIGINS];
  size_t bundle_count, origin_count;
  const char *listen, *wyoming, *key_file, *user, *releases;  // NULL if not given, but the first
  uint32_t queue, threads;
  bool allows_keyless, is_dry_run, wants_help;
} Settings;

// It fails with SKD_INVALID for wrong usage.
Settings read_settings(Trap *trap, Arena *arena, int count, char **arguments);
void print_serve_help(void);
// The flags that give another runtime the same settings, but for the key and the user.
void list_flags(Trap *trap, Arena *arena, const Settings *settings, Array *words);

// Reads a key, and closes the file. `name` is for errors.
Bytes read_key(Trap *trap, Arena *arena, int file, const char *name);

// Finds the bundles that belong to this program: the live releases of the folder that `push` put
// it in, or else those that `pack` laid out in ../share/skdeploy.
#pragma once

#include "text/json.h"

typedef struct {
  const char *folder;  // for skd_model_open; NULL if there is no bundle of the kind
  // The release's own copy of skd, and its entry in the index. NULL if this program is to run it.
  const char *runner;
  const Json *runner_entry;
} Installed;

const char *started_as(void);  // this program's path
// The folder of releases that this program lies in, or NULL.
const char *own_releases(Trap *trap, Arena *arena);
// `kind` is "language" or "speech". The result has its `runner` even if that is this program.
Installed find_live(Trap *trap, Arena *arena, const char *root, const char *kind);
// For a release, this also gives $SKD_CACHE_DIR its default.
Installed find_installed(Trap *trap, Arena *arena, const char *kind);

// Returns the folder of the bundle of this kind, or fails with advice.
//
// A release runs with the runtime that it was pushed with. If that is another program, it replaces
// this one, as `skd COMMAND --bundle FOLDER ARGUMENTS...`. So call this before reading any input.
const char *find_bundle(Trap *trap, Arena *arena, const char *kind, const char *command, int count,
                        char **arguments);

static inline bool needs_gpu(const Json *manifest) {
  return is_json(member(member(manifest, "profile"), "gpu"), JSON_OBJECT);
}

// Replaces this process as find_bundle does, or else fails.
_Noreturn void hand_over(Trap *trap, Arena *arena, Installed installed, const char *command,
                         int count, char **arguments);

// Where the files of a bundle lie.
//
// `build` and `pack` keep them in the manifest's folder. `push` keeps each in a folder named after
// its SHA-256 (see deploy/release/releases.py), so there the manifest leads to the others.
#pragma once

#include "text/json.h"

#define MANIFEST "manifest.json"

// Returns the path of a file of the bundle whose manifest is in `folder`, or NULL if the bundle
// has no such file. A file that the manifest lists always has a path, even if it is missing. One of
// another size is refused.
const char *bundle_file(Trap *trap, Arena *arena, const char *folder, const char *name);
// The same, for a file whose entry in the manifest is at hand.
const char *listed_file(Trap *trap, Arena *arena, const char *folder, const char *name,
                        const Json *entry);
// Whether `push` stored the manifest in `folder`.
bool is_pushed(Trap *trap, Arena *arena, const char *folder);
// The SHA-256 that such a manifest should have, which is its folder's name.
Bytes pushed_hash(Trap *trap, Arena *arena, const char *folder);

// Reads a manifest or an index, and makes it the file that damaged() blames.
const Json *read_json_file(Trap *trap, Arena *arena, const char *path);

// Returns the "sha256" of a file's entry in either: 64 hexadecimal digits.
Bytes recorded_hash(Trap *trap, const Json *entry);

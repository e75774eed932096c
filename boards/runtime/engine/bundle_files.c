#include "engine/bundle_files.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/pages.h"
#include "text/json_text.h"

typedef struct {
  Trap *trap;
  Arena *arena;
  const char *path;
  Bytes file;
  const Json *json;
} Reading;

static void read_mapped(void *context) {
  Reading *reading = context;
  Bytes file = reading->file;
  if (file.size > LARGEST_JSON) damaged(reading->trap, "it is too large");
  // Numbers point into the text, which must outlast the mapping.
  uint8_t *copy = memcpy(keep(reading->trap, reading->arena, file.size, 1), file.data, file.size);
  Bytes text = {copy, file.size};
  reading->json = read_json_bytes(reading->trap, reading->arena, reading->path, text);
}

const Json *read_json_file(Trap *trap, Arena *arena, const char *path) {
  Reading reading = {trap, arena, path, .file = map_file(trap, path)};
  skd_status status = attempt(trap, read_mapped, &reading);
  unmap(reading.file);
  if (status == SKD_NO_MEMORY) fail(trap, status, "out of memory");
  if (status != SKD_OK) damaged(trap, "it is not JSON");
  return reading.json;
}

Bytes recorded_hash(Trap *trap, const Json *entry) {
  const Json *hash = member(entry, "sha256");
  bool is_valid = is_json(hash, JSON_STRING) && hash->text.size == 64;
  for (size_t i = 0; is_valid && i < hash->text.size; i++)
    is_valid = hex_digit(hash->text.data[i]) >= 0;
  if (!is_valid) damaged(trap, "a file has no SHA-256");
  return hash->text;
}

bool is_pushed(Trap *trap, Arena *arena, const char *folder) {
  // `push` leaves such a marker beside each file that it stores.
  return access(keep_text(trap, arena, "%s/" MANIFEST ".skdeploy", folder), F_OK) == 0;
}

Bytes pushed_hash(Trap *trap, Arena *arena, const char *folder) {
  char *path = keep(trap, arena, PATH_MAX, 1);
  if (!realpath(folder, path)) fail(trap, SKD_UNREADABLE, "cannot open %.300s", folder);
  return bytes_of(strrchr(path, '/') + 1);
}

const char *listed_file(Trap *trap, Arena *arena, const char *folder, const char *name,
                        const Json *entry) {
  if (!is_pushed(trap, arena, folder)) return keep_text(trap, arena, "%s/%s", folder, name);
  Bytes hash = recorded_hash(trap, entry);
  const char *slash = strrchr(name, '/');
  return keep_text(trap, arena, "%s/../%.*s/%s", folder, TEXT(hash), slash ? slash + 1 : name);
}

const char *bundle_file(Trap *trap, Arena *arena, const char *folder, const char *name) {
  const char *manifest = keep_text(trap, arena, "%s/" MANIFEST, folder);
  if (strcmp(name, MANIFEST) == 0) return manifest;
  const Json *entry = member(member(read_json_file(trap, arena, manifest), "files"), name);
  if (!entry) return NULL;
  const char *path = listed_file(trap, arena, folder, name, entry);
  // An update in place may be under way, or have been cut off. Hashing would delay the first token.
  const Json *listed = member(entry, "size");
  struct stat status;
  int64_t size;
  trap->blamed_path = path;
  if (is_json(listed, JSON_NUMBER) && read_int64(listed->text, &size) && stat(path, &status) == 0 &&
      status.st_size != size)
    damaged(trap, "it has another size than its manifest gives");
  return path;
}

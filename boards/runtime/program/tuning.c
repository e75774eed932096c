#include "program/tuning.h"

#include <stdio.h>

Threads tuned_threads(Trap *trap, Arena *arena, const char *cache_dir, const Json *manifest) {
  Threads listed = {0}, tuned;
  const Json *count = member(member(manifest, "profile"), "threads");
  if (count) parse_uint32(count->text, &listed.decode);
  const Json *weights = member(manifest, "weights"), *size = member(manifest, "bytes_per_token");
  if (!cache_dir || !is_json(weights, JSON_STRING) || !is_json(size, JSON_NUMBER)) return listed;
  const char *path = keep_text(trap, arena, "%s/threads/%.*s-%.*s", cache_dir, TEXT(weights->text),
                               TEXT(size->text));
  FILE *file = fopen(path, "re");
  if (!file) return listed;
  char line[16] = "";
  Bytes counts = bytes_of(fgets(line, sizeof line, file) ? line : "");
  fclose(file);
  bool is_whole = parse_uint32(take_until(&counts, ' '), &tuned.decode) &&
                  parse_uint32(take_until(&counts, '\n'), &tuned.prefill) && tuned.prefill;
  return is_whole ? tuned : listed;
}

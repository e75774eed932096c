#include "program/releases.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "engine/bundle_files.h"
#include "os/pages.h"

// As in deploy/release/releases.py.
#define INDEX "skdeploy.json"
#define LAYOUT "1"

// Not from /proc, which a chroot or an early boot may lack.
const char *started_as(void) {
  const char *path = (const char *)getauxval(AT_EXECFN);
  return path ? path : "";
}

static const char *own_path(Trap *trap, Arena *arena) {
  char *path = keep(trap, arena, PATH_MAX, 1);
  if (!realpath(started_as(), path))
    fail(trap, SKD_UNREADABLE, "cannot tell where this program lies; give --bundle DIR");
  return path;
}

static const char *folder_of(Trap *trap, Arena *arena, const char *path) {
  const char *slash = strrchr(path, '/');
  return keep_text(trap, arena, "%.*s", slash ? (int)(slash - path) : 0, path);
}

static const char *stored_folder(Trap *trap, Arena *arena, const char *root, const Json *file) {
  Bytes hash = recorded_hash(trap, file);
  return keep_text(trap, arena, "%s/files/%.*s", root, TEXT(hash));
}

static const Json *manifest_entry(Trap *trap, const Json *release) {
  const Json *files = member(release, "bundle_files");
  for (const Json *file = files ? files->first : NULL; file; file = file->next) {
    const Json *name = member(file, "name");
    if (name && equals(name->text, MANIFEST)) return file;
  }
  damaged(trap, "a release has no manifest");
}

static bool same_contents(Trap *trap, const char *path, const char *other_path) {
  if (access(other_path, R_OK) != 0) return false;
  Bytes file = map_file(trap, path), other = map_file(trap, other_path);
  bool is_same = same_bytes(file, other);
  unmap(file);
  unmap(other);
  return is_same;
}

// The index is read once, and the manifest that it names fixes every other file. So a push that
// happens meanwhile cannot mix two releases.
Installed find_live(Trap *trap, Arena *arena, const char *root, const char *kind) {
  const Json *index = read_json_file(trap, arena, keep_text(trap, arena, "%s/" INDEX, root));
  const Json *layout = member(index, "layout");
  if (!is_json(layout, JSON_NUMBER)) damaged(trap, "it has no layout");
  if (!equals(layout->text, LAYOUT))
    fail(trap, SKD_UNSUPPORTED, "%.300s/" INDEX " is from a later skdeploy; push again", root);
  const Json *history = member(member(index, "releases"), kind);
  const Json *release = history ? history->first : NULL;
  if (!release) return (Installed){0};

  Installed found = {.folder = stored_folder(trap, arena, root, manifest_entry(trap, release))};
  if (is_json(member(release, "runner_is_standalone"), JSON_TRUE)) {
    found.runner_entry = member(release, "runner");
    found.runner =
        keep_text(trap, arena, "%s/runner", stored_folder(trap, arena, root, found.runner_entry));
  }
  return found;
}

const char *own_releases(Trap *trap, Arena *arena) {
  const char *home = folder_of(trap, arena, own_path(trap, arena));
  return access(keep_text(trap, arena, "%s/" INDEX, home), F_OK) == 0 ? home : NULL;
}

Installed find_installed(Trap *trap, Arena *arena, const char *kind) {
  const char *program = own_path(trap, arena), *root = own_releases(trap, arena);
  if (root) {
    Installed live = find_live(trap, arena, root, kind);
    if (live.runner && same_contents(trap, program, live.runner)) live.runner = NULL;
    setenv("SKD_CACHE_DIR", keep_text(trap, arena, "%s/cache", root), false);
    return live;
  }
  const char *prefix = folder_of(trap, arena, folder_of(trap, arena, program));
  const char *folder = keep_text(trap, arena, "%s/share/skdeploy/%s", prefix, kind);
  return (Installed){.folder = access(folder, F_OK) == 0 ? folder : NULL};
}

void hand_over(Trap *trap, Arena *arena, Installed installed, const char *command, int count,
               char **arguments) {
  const char *first[] = {installed.runner, command, "--bundle", installed.folder};
  const char **words = keep(trap, arena, COUNT(first) + (size_t)count + 1, sizeof *words);
  memcpy(words, first, sizeof first);
  for (int i = 0; i < count; i++) words[COUNT(first) + (size_t)i] = arguments[i];
  execv(installed.runner, (char **)words);
  fail(trap, SKD_UNREADABLE, "cannot start the release's runtime %.300s: %s; push it again",
       installed.runner, strerror(errno));
}

const char *find_bundle(Trap *trap, Arena *arena, const char *kind, const char *command, int count,
                        char **arguments) {
  Installed installed = find_installed(trap, arena, kind);
  if (!installed.folder)
    fail(trap, SKD_UNREADABLE,
         "no %s model is installed with this program; push or pack one, or give --bundle DIR",
         kind);
  if (installed.runner) hand_over(trap, arena, installed, command, count, arguments);
  return installed.folder;
}

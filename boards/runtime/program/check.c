// `skd check`: whether the installed bundles are whole, and give their known answers here.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine/bundle_files.h"
#include "engine/tables.h"
#include "os/pages.h"
#include "program/program.h"
#include "program/releases.h"
#include "program/run.h"
#include "program/self_test.h"
#include "program/sha256.h"

#define ANSWERS "answers.npz"

static const char usage[] =
    "Usage: skd check [--bundle DIR]\n\n"
    "Hashes a bundle's files, and compares the model's results with its known answers. The "
    "default\n"
    "is every live release or installed bundle. It exits with 0 if all is well, and otherwise 1.\n";

typedef struct {
  Trap trap;
  Arena arena;
  const char *kind;  // or NULL, if the folder was given
  Installed installed;
  skd_model *model;
  Bytes answers;
  bool has_failed;
} Check;

static Device *watched_device;

static void check_hash(Check *check, const char *path, const char *name, Bytes hash) {
  FileDigest digest = digest_file(&check->trap, path);
  if (!equals(hash, digest.sha256))
    fail(&check->trap, SKD_DAMAGED, "%.100s is truncated or damaged: %.300s", name, path);
}

// Returns the manifest.
static const Json *check_files(Check *check, const char *folder) {
  Trap *trap = &check->trap;
  Arena *arena = &check->arena;
  const char *path = bundle_file(trap, arena, folder, MANIFEST);
  if (is_pushed(trap, arena, folder))
    check_hash(check, path, MANIFEST, pushed_hash(trap, arena, folder));
  const Json *manifest = read_json_file(trap, arena, path), *files = member(manifest, "files");
  if (!is_json(files, JSON_OBJECT)) damaged(trap, "it lists no files");
  for (const Json *file = files->first; file; file = file->next) {
    const char *name = keep_text(trap, arena, "%.*s", TEXT(file->key));
    check_hash(check, listed_file(trap, arena, folder, name, file), name,
               recorded_hash(trap, file));
  }
  return manifest;
}

static void check_bundle(Check *check, const char *folder) {
  Trap *trap = &check->trap;
  const Json *manifest = check_files(check, folder), *kind = member(manifest, "kind");
  const char *answers = bundle_file(trap, &check->arena, folder, ANSWERS);
  if (!answers) fail(trap, SKD_UNSUPPORTED, "%.300s has no known answers; build it again", folder);
  skd_model_options options = {.size = sizeof options, .cache_dir = getenv("SKD_CACHE_DIR")};
  skd_error error = {.size = sizeof error};
  skd_status status = skd_model_open(folder, &options, &check->model, &error);
  if (status) fail(trap, status, "%s", error.message);
  watched_device = check->model->vm.device;
  check->answers = map_file(trap, answers);
  test_known_answer(trap, &check->arena, check->model, check->answers);
  check_text_answers(trap, check->model);
  // These fail, with the reason, for a bundle that runs only from a computer.
  const Json *refused = member(check->model->tables->settings, "refused");
  if (refused && refused->first)
    settings_of(trap, check->model,
                keep_text(trap, &check->arena, "%.*s", TEXT(refused->first->key)));
  tokenizer_of(trap, check->model);
  print_text(kind ? kind->text : bytes_of("bundle"));
  print_text(bytes_of(": ok\n"));
}

static void become_runtime(void *context) {
  Check *check = context;
  hand_over(&check->trap, &check->arena, check->installed, "check", 0, NULL);
}

// A release is checked by the runtime that would run it.
static void check_with_own_runtime(Check *check) {
  Trap *trap = &check->trap;
  check_hash(check, check->installed.runner, "runner",
             recorded_hash(trap, check->installed.runner_entry));
  pid_t child = fork();
  if (child == 0) {
    attempt(trap, become_runtime, check);
    _exit(note_error(trap->message));
  }
  int status;
  if (child < 0 || waitpid(child, &status, 0) < 0)
    fail(trap, SKD_NO_MEMORY, "cannot start the release's runtime: %s", strerror(errno));
  check->has_failed = status != 0;
}

static void check_one(void *context) {
  Check *check = context;
  if (check->kind) check->installed = find_installed(&check->trap, &check->arena, check->kind);
  if (check->installed.runner)
    check_with_own_runtime(check);
  else if (check->installed.folder)
    check_bundle(check, check->installed.folder);
}

// Adds 1 to `*found` if there was a bundle, and returns whether it is bad.
static bool fails(const char *kind, const char *folder, int *found) {
  Check check = {.kind = kind, .installed.folder = folder};
  if (attempt(&check.trap, check_one, &check)) check.has_failed = note_error(check.trap.message);
  *found += check.installed.folder || check.has_failed;
  watched_device = NULL;
  skd_model_close(check.model);
  unmap(check.answers);
  free_arena(&check.arena);
  return check.has_failed;
}

int check_command(int count, char **arguments) {
  report_faults(&watched_device);
  const char *folder = NULL;
  if (count == 1 && strcmp(arguments[0], "--help") == 0) return fputs(usage, stdout) < 0;
  if (count == 2 && strcmp(arguments[0], "--bundle") == 0) folder = arguments[1];
  if (count == 1 && strncmp(arguments[0], "--bundle=", 9) == 0) folder = arguments[0] + 9;
  if (count && !(folder && *folder)) {
    fputs(usage, stderr);
    return EXIT_USAGE;
  }
  int found = 0;
  if (folder) return fails(NULL, folder, &found);
  bool has_failed = fails("language", NULL, &found);
  has_failed |= fails("speech", NULL, &found);
  return found ? has_failed
               : note_error(
                     "no model is installed with this program; push or pack one, or give "
                     "--bundle DIR");
}

// `skd run`: finds the bundle and its threads, and hands over to text or audio. It looks inside the
// model only for its messages: to name a kernel that faults, and to say that a template is missing.
#include "program/run.h"

#include <stdio.h>
#include <stdlib.h>

#include "engine/bundle_files.h"
#include "engine/tables.h"
#include "program/program.h"
#include "program/releases.h"
#include "program/tuning.h"
#include "text/json_text.h"

typedef struct {
  Trap trap;
  Arena arena;
  int count;
  char **arguments;
  RunOptions options;
} RunCommand;

static Device *watched_device;

skd_model *open_run_model(const RunOptions *options) {
  skd_model_options chosen = {
      .size = sizeof chosen, .cache_dir = getenv("SKD_CACHE_DIR"), .threads = options->threads};
  skd_error error = {.size = sizeof error};
  skd_model *model;
  if (skd_model_open(options->bundle, &chosen, &model, &error))
    note_error(error.message);
  else
    watched_device = model->vm.device;
  return model;
}

void close_run_model(skd_model *model) {
  on_interrupt(NULL, NULL);
  watched_device = NULL;
  skd_model_close(model);
}

bool lacks_template(const skd_model *model) { return !has_template(&model->tables->template); }

static void read_flags(void *context) {
  RunCommand *command = context;
  command->options =
      read_run_flags(&command->trap, &command->arena, command->count, command->arguments);
}

static void choose_bundle(void *context) {
  RunCommand *command = context;
  Trap *trap = &command->trap;
  Arena *arena = &command->arena;
  RunOptions *options = &command->options;
  const char *wanted = options->audio ? "speech" : "language";
  if (!options->bundle)
    options->bundle = find_bundle(trap, arena, wanted, "run", command->count, command->arguments);
  const Json *manifest =
      read_json_file(trap, arena, bundle_file(trap, arena, options->bundle, MANIFEST));
  const Json *kind = member(manifest, "kind");
  if (!is_json(kind, JSON_STRING)) damaged(trap, "it names no kind");
  if (!equals(kind->text, wanted))
    fail(trap, SKD_INVALID, "%.300s is a %.*s bundle, which takes no %s.%s", options->bundle,
         TEXT(kind->text), options->audio ? "audio" : "text",
         equals(kind->text, "speech") ? " Give it a recording with --audio." : "");
  if (options->threads) return;
  Threads threads = tuned_threads(trap, arena, getenv("SKD_CACHE_DIR"), manifest);
  options->threads = threads.decode;
  if (threads.prefill)
    options->request = with_member(trap, arena, options->request, "prefill_threads",
                                   new_json_integer(trap, arena, threads.prefill));
}

static int run(RunCommand *command) {
  skd_status status = attempt(&command->trap, read_flags, command);
  if (status == SKD_INVALID) {
    note("error: %s\n`skd run --help` lists the options.", command->trap.message);
    return EXIT_USAGE;
  }
  if (!status && command->options.wants_help) {
    print_run_help();
    return 0;
  }
  if (status || attempt(&command->trap, choose_bundle, command))
    return note_error(command->trap.message);
  return (command->options.audio ? run_audio : run_text)(&command->options);
}

int run_command(int count, char **arguments) {
  signal(SIGPIPE, SIG_IGN);
  report_faults(&watched_device);
  RunCommand command = {.count = count, .arguments = arguments};
  int status = run(&command);
  free_arena(&command.arena);
  return status;
}

#include "program/run_text.h"

#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { DEFAULT_MAX_TOKENS = 512 };

static void check(Run *run, skd_status status, const skd_error *error) {
  if (status) fail(&run->trap, status, "%s", error->message);
}

void start_request_json(Run *run, const char *prompt, const Json *request) {
  run->output.count = 0;
  write_compact_json(&run->trap, request, &run->output);
  const char *text = as_string(&run->trap, &run->output);
  skd_error error = {.size = sizeof error};
  check(run,
        prompt ? skd_start_text(run->session, prompt, text, &error)
               : skd_start_chat(run->session, text, &error),
        &error);
  if (was_interrupted) skd_cancel(run->session);  // Starting forgets an earlier one.
}

skd_event await_end(Run *run) {
  skd_error error = {.size = sizeof error};
  skd_event event = {.size = sizeof event};
  while (event.kind != SKD_END) {
    check(run, skd_next(run->session, &event, &error), &error);
    if (event.kind != SKD_TOKEN || !run->is_streaming) continue;
    if (run->options->as_json)
      print_json(event.result);
    else
      print_text((Bytes){(const uint8_t *)event.text, event.text_size});
  }
  return event;
}

static const Json *first_of(const Json *result, const char *key) {
  return member(result, key) ? member(result, key)->first : NULL;
}

static void print_reply(Run *run, const Json *result) {
  Bytes text = member(result, "text")->text;
  const Json *call = first_of(result, "tool_calls");
  if (!run->is_streaming) print_text(text);
  if (text.size || !call) print_text(bytes_of("\n"));
  for (; call; call = call->next) {
    run->output.count = 0;
    write_json(&run->trap, call, &run->output);
    print_json(as_string(&run->trap, &run->output));
  }
}

static void note_timings(Run *run, const skd_event *end, const Json *result) {
  Trap *trap = &run->trap;
  const Json *seed = member(result, "seed"), *speed = member(result, "decode_tokens_per_s");
  note(
      "[prompt %zu tokens%s, first token after %.2f s, reply %zu%s%s]", end->prompt_count,
      end->cached_count ? keep_text(trap, &run->turn, " (%zu cached)", end->cached_count) : "",
      read_double(member(result, "first_token_s")->text), member(result, "token_ids")->count,
      speed->kind ? keep_text(trap, &run->turn, " at %.1f tokens/s", read_double(speed->text)) : "",
      seed->kind ? keep_text(trap, &run->turn, ", seed %.*s", TEXT(seed->text)) : "");
}

static void comment(Run *run, const skd_event *end, const Json *result) {
  for (const Json *each = first_of(result, "warnings"); each; each = each->next)
    note("warning: %.*s", TEXT(each->text));
  const Json *fault = member(result, "schema_error");
  if (is_truthy(fault))
    note("error: the reply does not satisfy the schema: %.*s", TEXT(fault->text));
  for (const Json *each = first_of(result, "malformed_tool_calls"); each; each = each->next)
    note("warning: a malformed tool call was left as text: %.*s",
         TEXT(member(each, "reason")->text));
  if (is_truthy(member(result, "context_full")))
    note("The reply was cut off at the model's limit of %zu tokens.", run->limit);
  else if (end->finish == SKD_LENGTH)
    note("The reply was cut off at %zu tokens (--max-tokens).", member(result, "token_ids")->count);
  if (!run->options->as_json) note_timings(run, end, result);
}

const Json *show_result(Run *run, const skd_event *end) {
  const Json *result =
      read_json_of_any_size(&run->trap, &run->turn, "the result", bytes_of(end->result));
  if (end->finish == SKD_CANCELLED) return result;
  if (run->options->as_json)
    print_json(end->result);
  else
    print_reply(run, result);
  comment(run, end, result);
  return result;
}

// It reads nothing, since stdin may belong to the script that calls us, and never waits.
static bool has_piped_text(void) {
  int waiting;
  return !isatty(STDIN_FILENO) && ioctl(STDIN_FILENO, FIONREAD, &waiting) == 0 && waiting;
}

// Returns NULL for a chat.
static const char *choose_prompt(Run *run) {
  const char *prompt = run->options->prompt;
  if (prompt && has_piped_text())
    note(
        "warning: the text on stdin is not read, because a prompt was given. To use both, pipe "
        "the text and give the instruction as --system.");
  if (!prompt && isatty(STDIN_FILENO)) return NULL;
  if (!prompt) prompt = read_piped_prompt(run, member(run->request, "raw"));
  if (!*prompt)
    fail(&run->trap, SKD_INVALID,
         "The prompt is empty. Give one as `skd run \"Hello\"` or on stdin.");
  return prompt;
}

static void add_to_requests(Run *run, const char *key, const Json *value) {
  run->request = with_member(&run->trap, &run->arena, run->request, key, value);
}

static void cancel(void *session) { skd_cancel(session); }

static void open_session(Run *run) {
  skd_error error = {.size = sizeof error};
  skd_model_info info = {.size = sizeof info};
  check(run, skd_model_get_info(run->model, &info, &error), &error);
  check(run, skd_session_open(run->model, &run->session, &error), &error);
  run->limit = info.max_positions;
  on_interrupt(cancel, run->session);
}

static void answer(void *context) {
  Run *run = context;
  const RunOptions *options = run->options;
  if (!options->max_tokens)
    add_to_requests(run, "max_tokens",
                    new_json_integer(&run->trap, &run->arena, DEFAULT_MAX_TOKENS));
  if (options->tools) add_to_requests(run, "tools", load_tools(run, options->tools));
  if (options->schema) add_to_requests(run, "schema", load_schema(run, options->schema));
  if (options->batch) open_input(run, options->batch, "batch");
  const char *prompt = options->batch ? NULL : choose_prompt(run);
  bool is_chat = !prompt && !options->batch;
  if (is_chat && member(run->request, "raw")) {
    note_error("--raw needs a prompt, because a chat needs the template.");
    run->status = EXIT_USAGE;
    return;
  }
  run->is_streaming = options->is_streaming || (is_chat && !options->as_json);
  run->model = open_run_model(options);
  run->status = !run->model;
  if (!run->model) return;
  open_session(run);
  if (!prompt) {
    (is_chat ? run_chat : run_batch)(run);
    return;
  }
  start_request_json(run, prompt, run->request);
  if (!member(run->request, "raw") && lacks_template(run->model))
    note("This model has no chat template, so it continues the prompt as plain text.");
  skd_event end = await_end(run);
  run->status = is_truthy(member(show_result(run, &end), "schema_error"));
}

int run_text(const RunOptions *options) {
  Run run = {.options = options, .request = options->request};
  if (attempt(&run.trap, answer, &run)) run.status = note_error(run.trap.message);
  close_run_model(run.model);
  if (run.file) fclose(run.file);
  free(run.input.items);
  free(run.output.items);
  free(run.history.items);
  free_arena(&run.turn);
  free_arena(&run.arena);
  return was_interrupted ? EXIT_INTERRUPTED : run.status;
}

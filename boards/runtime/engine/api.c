// The functions of skd.h. Each takes the model's lock for its work, and turns a failure into a
// status.
#include "engine/api.h"

#include <stdio.h>
#include <stdlib.h>

#include "engine/reply.h"
#include "engine/session.h"
#include "os/pages.h"

const char *skd_version(void) { return "0.1.0"; }

skd_status describe_failure(skd_error *error, skd_status status, const char *message) {
  size_t start = offsetof(skd_error, message);
  if (error && error->size > start)
    snprintf(error->message, smaller(error->size - start, sizeof error->message), "%s", message);
  return status;
}

skd_status refuse_null(skd_error *error) {
  return describe_failure(error, SKD_INVALID, "an argument is NULL");
}

size_t size_of_struct(Trap *trap, const void *given, size_t first_size) {
  size_t size = *(const size_t *)given;
  if (size < first_size || size > 4096)
    fail(trap, SKD_INVALID, "a structure's size is not set to its sizeof");
  return size;
}

void read_struct(Trap *trap, void *ours, size_t our_size, const void *given, size_t first_size) {
  size_t size = size_of_struct(trap, given, first_size);
  for (size_t i = our_size; i < size; i++)
    if (((const uint8_t *)given)[i])
      fail(trap, SKD_UNSUPPORTED, "a structure sets a field that libskd %s lacks", skd_version());
  memcpy(ours, given, smaller(size, our_size));
}

void write_struct(void *given, const void *ours, size_t our_size) {
  size_t size = *(size_t *)given;
  memset(given, 0, size);
  memcpy(given, ours, smaller(size, our_size));
  *(size_t *)given = size;
}

typedef struct {
  skd_model *model;
  skd_session *session;
  const char *path;
  const void *input;
  void *output;
} Call;

static void end_cancelled(const Call *call) {
  skd_event event = {0};
  end_request(call->session, SKD_CANCELLED, &event);
  write_struct(call->output, &event, sizeof event);
}

static skd_status make_call(void (*work)(void *), Call *call, skd_error *error) {
  skd_model *model = call->model;
  take_turn(&model->lock);
  skd_status status = attempt(&model->trap, work, call);
  release_fresh(&model->vm, NULL);
  if (model->vm.device) model->vm.device->cancelled = NULL;
  if (status == INTERRUPTED) {
    end_cancelled(call);
    status = SKD_OK;
  }
  if (status != SKD_OK) {
    if (call->session) call->session->request.is_running = false;
    // Once memory has run out, trying again should have the best chance.
    evict_caches(model, status == SKD_NO_MEMORY ? 0 : model->cache_budget);
    describe_failure(error, status, model->trap.message);
  }
  end_turn(&model->lock);
  return status;
}

static void model_open(void *context) {
  const Call *call = context;
  skd_model_options options = {0};
  if (call->input)
    read_struct(&call->model->trap, &options, sizeof options, call->input,
                FIRST_SIZE(skd_model_options, vocabulary_path));
  open_model(call->model, call->path, &options);
}

skd_status skd_model_open(const char *path, const skd_model_options *options, skd_model **opened,
                          skd_error *error) {
  if (opened) *opened = NULL;
  if (!path || !opened) return refuse_null(error);
  skd_model *model = calloc(1, sizeof *model);
  if (!model) return describe_failure(error, SKD_NO_MEMORY, "out of memory");
  open_turns(&model->lock);
  model->vm.trap = &model->trap;
  skd_status status = make_call(model_open, &(Call){model, .path = path, .input = options}, error);
  if (status == SKD_OK)
    *opened = model;
  else
    skd_model_close(model);
  return status;
}

static void get_info(void *context) {
  const Call *call = context;
  skd_model *model = call->model;
  size_of_struct(&model->trap, call->output, FIRST_SIZE(skd_model_info, cache_bytes));
  skd_model_info info = {
      .vocab_size = model->vocab_size,
      .max_positions = model->max_positions,
      .max_samples = model->hearing.max_samples,
      .step_version = STEP_VERSION,
      .cache_bytes = all_cache_bytes(model),
  };
  write_struct(call->output, &info, sizeof info);
}

skd_status skd_model_get_info(skd_model *model, skd_model_info *info, skd_error *error) {
  if (!model || !info) return refuse_null(error);
  return make_call(get_info, &(Call){model, .output = info}, error);
}

void skd_model_close(skd_model *model) {
  if (!model) return;
  free_sessions(model);
  close_tables(model->tables);
  close_vm(&model->vm);
  unmap(model->vocabulary.file);
  close_turns(&model->lock);
  free(model);
}

static void session_open(void *context) {
  const Call *call = context;
  *(skd_session **)call->output = open_session(call->model);
}

skd_status skd_session_open(skd_model *model, skd_session **session, skd_error *error) {
  if (session) *session = NULL;
  if (!model || !session) return refuse_null(error);
  return make_call(session_open, &(Call){model, .output = session}, error);
}

static void with_lock(skd_session *session, void (*change)(skd_session *)) {
  if (!session) return;
  skd_model *model = session->model;
  take_turn(&model->lock);
  change(session);
  end_turn(&model->lock);
}

void skd_session_reset(skd_session *session) { with_lock(session, reset_session); }

void skd_session_close(skd_session *session) { with_lock(session, close_session); }

static void start(void *context) {
  const Call *call = context;
  skd_request request = {0};
  read_struct(&call->model->trap, &request, sizeof request, call->input,
              FIRST_SIZE(skd_request, begun));
  start_request(call->session, &request);
}

skd_status start_steps(skd_session *session, const skd_request *request, skd_error *error) {
  return make_call(start, &(Call){session->model, session, .input = request}, error);
}

skd_status skd_start(skd_session *session, const skd_request *request, skd_error *error) {
  if (!session || !request) return refuse_null(error);
  // Before the wait for the lock, so that a cancel which comes during it is not lost.
  session->cancelled = false;
  skd_status status = start_steps(session, request, error);
  free_reply(session);
  return status;
}

skd_status skd_start_chat(skd_session *session, const char *request, skd_error *error) {
  if (!session || !request) return refuse_null(error);
  session->cancelled = false;
  return start_reply(session, NULL, request, error);
}

skd_status skd_start_text(skd_session *session, const char *prompt, const char *options,
                          skd_error *error) {
  if (!session || !prompt) return refuse_null(error);
  session->cancelled = false;
  return start_reply(session, prompt, options, error);
}

static void end_if_running(skd_session *session) {
  if (session->request.is_running) end_request(session, SKD_CANCELLED, &(skd_event){0});
}

void end_steps(skd_session *session) { with_lock(session, end_if_running); }

static void next(void *context) {
  const Call *call = context;
  size_of_struct(&call->model->trap, call->output, FIRST_SIZE(skd_event, alternative_count));
  skd_event event = {0};
  next_event(call->session, &event);
  write_struct(call->output, &event, sizeof event);
}

skd_status next_step(skd_session *session, skd_event *event, skd_error *error) {
  return make_call(next, &(Call){session->model, session, .output = event}, error);
}

skd_status skd_next(skd_session *session, skd_event *event, skd_error *error) {
  if (!session || !event) return refuse_null(error);
  return (session->reply ? next_of_reply : next_step)(session, event, error);
}

void skd_cancel(skd_session *session) {
  if (session) session->cancelled = true;
}

// It looks inside the model for two facts that skd.h has no use for: whether the head has two
// stages, and the frames of an encoder that streams.
#include "program/self_test.h"

#include <math.h>

#include "engine/model.h"
#include "program/npz.h"
#include "program/probe.h"

#define WRONG "this board failed the self test, and would give wrong results: "

// As in deploy/device/selftest.py and deploy/bundles/known.py.
enum { WORST_MEDIAN_RANK = 1 };
static const double LEAST_RMS = 1e-3;

typedef struct {
  Trap *trap;
  Arena *arena;
  skd_model *model;
  skd_session *session;
  Bytes answers;
  skd_error error;

  StoredArray expected, allowed;  // A language model allows every token, and has no such array.
  int32_t *two_stage_choices;     // or NULL
  double squared_error, squared_length;
  size_t known_count, missed_count;
  bool chose_wrongly;
} Test;

static void require(Test *test, skd_status status) {
  if (status != SKD_OK) fail(test->trap, status, "%s", test->error.message);
}

static const int32_t *read_ids(Test *test, const char *name, size_t *count) {
  StoredArray array = find_array(test->trap, test->answers, name);
  int32_t *ids = keep(test->trap, test->arena, array.count, sizeof *ids);
  for (size_t i = 0; i < array.count; i++) {
    double id = element_at(array, i);
    if (!(id >= 0 && id < test->model->vocab_size)) damaged(test->trap, "an id is out of range");
    ids[i] = (int32_t)id;
  }
  *count = array.count;
  return ids;
}

static StoredArray read_values(Test *test, const char *name, uint64_t count) {
  StoredArray array = find_array(test->trap, test->answers, name);
  if (array.count != count) damaged(test->trap, "an array has the wrong size");
  return array;
}

static skd_event next_token(Test *test) {
  skd_event event = {.size = sizeof event};
  do require(test, skd_next(test->session, &event, &test->error));
  while (event.kind == SKD_PROGRESS);
  if (event.kind != SKD_TOKEN) fail(test->trap, SKD_DEVICE_FAILED, WRONG "it made too few tokens");
  return event;
}

static void ask_two_stage_head(Test *test, const skd_request *request) {
  test->two_stage_choices = keep(test->trap, test->arena, request->max_tokens, sizeof(int32_t));
  require(test, skd_start(test->session, request, &test->error));
  for (size_t step = 0; step < request->max_tokens; step++)
    test->two_stage_choices[step] = next_token(test).token;
}

// An encoder that streams hears most of the sound first, so that the answer depends on its state.
static void add_sound(Test *test, skd_request *request) {
  StoredArray stored = find_array(test->trap, test->answers, "samples.npy");
  float *samples = keep(test->trap, test->arena, stored.count, sizeof *samples);
  for (size_t i = 0; i < stored.count; i++) samples[i] = (float)element_at(stored, i);
  size_t frame = test->model->hearing.frame_samples, start = stored.count / 4 * 3;
  size_t early = frame && start ? (start - 1) / frame * frame : 0;
  if (early) {
    skd_request first = {.size = sizeof first,
                         .ids = request->ids,
                         .id_count = request->id_count,
                         .max_tokens = 1,
                         .samples = samples,
                         .sample_count = early};
    require(test, skd_start(test->session, &first, &test->error));
    next_token(test);
  }
  request->kept_samples = early;
  request->samples = samples + early;
  request->sample_count = stored.count - early;
}

static void compare_step(Test *test, size_t step, const skd_event *event) {
  size_t count = test->model->vocab_size, row = step * count, best = count, rank = 0;
  const float *logits = event->logits;
  // A shift of a whole row changes no token, so both sides are centred.
  double mean = 0;
  for (size_t i = 0; i < count; i++) mean += logits[i];
  mean /= (double)count;
  for (size_t i = 0; i < count; i++) {
    bool is_allowed = !test->allowed.data || element_at(test->allowed, row + i) != 0;
    if (is_allowed && (best == count || logits[i] > logits[best])) best = i;
    if (test->two_stage_choices) rank += logits[i] > logits[test->two_stage_choices[step]];
    double expected = element_at(test->expected, row + i), error = logits[i] - mean - expected;
    if (!isfinite(expected)) continue;
    test->squared_error += error * error;
    test->squared_length += expected * expected;
    test->known_count++;
  }
  test->chose_wrongly |= (size_t)event->token != best;
  test->missed_count += rank > WORST_MEDIAN_RANK;
}

static void judge(const Test *test, size_t steps, double tolerance) {
  double least = LEAST_RMS * sqrt(test->known_count ? (double)test->known_count : 1);
  double error = sqrt(test->squared_error) / fmax(sqrt(test->squared_length), least);
  if (!(error <= tolerance))
    fail(test->trap, SKD_DEVICE_FAILED,
         WRONG "its results are off by %.1f%%, where %.1f%% is allowed", 100 * error,
         100 * tolerance);
  if (test->chose_wrongly)
    fail(test->trap, SKD_DEVICE_FAILED,
         WRONG "the tokens that it chose are not those with the largest logits");
  // The ids are no text, so the head may miss. A wrong kernel's choices are far down.
  if (2 * test->missed_count > steps)
    fail(test->trap, SKD_DEVICE_FAILED, WRONG "its two-stage head misses the largest logits");
}

void test_known_answer(Trap *trap, Arena *arena, skd_model *model, Bytes answers) {
  Test test = {trap, arena, model, .answers = answers, .error.size = sizeof(skd_error)};
  skd_request request = {.size = sizeof request, .flags = SKD_IGNORE_STOPS};
  request.ids = read_ids(&test, "prompt.npy", &request.id_count);
  request.forced_ids = read_ids(&test, "forced.npy", &request.forced_count);
  size_t steps = request.max_tokens = request.forced_count + 1;
  test.expected = read_values(&test, "logits.npy", (uint64_t)steps * model->vocab_size);
  double tolerance = element_at(read_values(&test, "tolerance.npy", 1), 0);

  require(&test, skd_session_open(model, &test.session, &test.error));
  if (model->hearing.max_samples) {
    test.allowed = read_values(&test, "allowed.npy", test.expected.count);
    add_sound(&test, &request);
  } else {
    request.flags |= SKD_NO_REUSE;
    if (model->has_shortlist) ask_two_stage_head(&test, &request);
  }
  request.flags |= SKD_WITH_LOGITS;
  require(&test, skd_start(test.session, &request, &test.error));
  for (size_t step = 0; step < steps; step++) {
    skd_event event = next_token(&test);
    compare_step(&test, step, &event);
  }
  judge(&test, steps, tolerance);
  skd_status status = probe_kernels(model, &test.error);
  if (status == SKD_DEVICE_FAILED) fail(trap, status, WRONG "%s", test.error.message);
  require(&test, status);
}

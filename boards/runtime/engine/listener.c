#include "engine/listener.h"

#include <math.h>
#include <stdlib.h>

#include "engine/api.h"
#include "engine/reply.h"
#include "engine/session.h"
#include "os/pages.h"
#include "os/threads.h"
#include "speech/spans.h"

enum {
  PARTIAL_SAMPLES = 3 * SAMPLE_RATE / 10,  // the least new audio between two guesses
  SPARE_TOKENS = 8,
  LOUDEST = 128,  // as in boards/speech_protocol.py
};

typedef struct {
  skd_listener *listener;
  const void *input;
  size_t count;
  bool is_floats;
  skd_event *event;
} Task;

static void require(skd_listener *listener, skd_status status, const skd_error *error) {
  if (status) fail(&listener->trap, status, "%s", error->message);
}

static skd_status perform(void (*work)(void *), Task *task, skd_error *error) {
  skd_listener *listener = task->listener;
  skd_status status = attempt(&listener->trap, work, task);
  if (!status) return SKD_OK;
  listener->stage = ENDED;
  if (listener->session) end_steps(listener->session);
  return describe_failure(error, status, listener->trap.message);
}

static void open_listener(void *context) {
  const Task *task = context;
  skd_listener *listener = task->listener;
  Trap *trap = &listener->trap;
  skd_listener_options *options = &listener->options;
  if (task->input)
    read_struct(trap, options, sizeof *options, task->input,
                FIRST_SIZE(skd_listener_options, keeps_result));
  size_t most = listener->model->hearing.max_samples;
  size_t rate = options->sample_rate ? options->sample_rate : SAMPLE_RATE;
  if (!most) fail(trap, SKD_INVALID, "a language model takes no audio");
  if (rate < LOWEST_RATE || rate > HIGHEST_RATE)
    fail(trap, SKD_INVALID, "the sample rate must be from %d to %d, not %zu", LOWEST_RATE,
         HIGHEST_RATE, rate);
  listener->detokenizer.tokenizer = tokenizer_of(trap, listener->model);
  Usage *usage = &listener->usage;
  *usage = read_usage(trap, &listener->arena, settings_of(trap, listener->model, "speech"),
                      options->language);
  skd_model *model = listener->model;
  Steered steered = {usage, tokenizer_of(trap, model), model->vocab_size, model->max_positions};
  plan_steering(trap, &listener->arena, steered, options->prompt, options->timestamps,
                &listener->steer);
  if (options->prompt) drop_file_pages(table_in(trap, model->tables, TOKENIZER_TABLE)->file);
  open_resampler(trap, &listener->audio, usage->filter, (uint32_t)rate);
  // A piece has one language, and another speaker may take over at a long pause.
  bool detects = usage->given_count < usage->prompt_count;
  bool times_by_pauses = options->timestamps && !listener->steer.has_timestamps;
  listener->cutter.trims = options->timestamps;
  open_cutter(trap, &listener->cutter, most,
              !options->is_recording || times_by_pauses ? AT_EVERY_PAUSE
              : detects                                 ? AT_LONG_PAUSES
                                                        : AT_NO_PAUSE);
  skd_error error = {.size = sizeof error};
  require(listener, skd_session_open(listener->model, &listener->session, &error), &error);
  listener->session->cancelled = false;
}

skd_status skd_listener_open(skd_model *model, const skd_listener_options *options,
                             skd_listener **opened, skd_error *error) {
  if (opened) *opened = NULL;
  if (!model || !opened) return refuse_null(error);
  skd_listener *listener = calloc(1, sizeof *listener);
  if (!listener) return describe_failure(error, SKD_NO_MEMORY, "out of memory");
  listener->model = model;
  skd_status status = perform(open_listener, &(Task){listener, .input = options}, error);
  if (status)
    skd_listener_close(listener);
  else
    *opened = listener;
  return status;
}

static void feed(void *context) {
  const Task *task = context;
  Trap *trap = &task->listener->trap;
  Resampler *audio = &task->listener->audio;
  if (audio->has_ended || task->listener->stage == ENDED)
    fail(trap, SKD_INVALID, "the audio has already ended");
  if (!task->count) {
    end_input(trap, audio);
    return;
  }
  float *room = extend_input(trap, audio, task->count);
  for (size_t i = 0; i < task->count; i++) {
    room[i] = task->is_floats ? ((const float *)task->input)[i]
                              : ((const int16_t *)task->input)[i] / 32768.0f;
    if (!(fabsf(room[i]) <= LOUDEST))
      fail(trap, SKD_INVALID, "the audio has a sample that is NaN, or far outside -1 to 1");
  }
}

skd_status skd_listener_feed(skd_listener *listener, const int16_t *samples, size_t count,
                             skd_error *error) {
  if (!listener || (count && !samples)) return refuse_null(error);
  return perform(feed, &(Task){listener, samples, .count = count}, error);
}

skd_status skd_listener_feed_floats(skd_listener *listener, const float *samples, size_t count,
                                    skd_error *error) {
  if (!listener || (count && !samples)) return refuse_null(error);
  return perform(feed, &(Task){listener, samples, count, .is_floats = true}, error);
}

static size_t token_budget(const skd_listener *listener) {
  const Usage *usage = &listener->usage;
  double spoken = ceil((double)listener->piece.count / SAMPLE_RATE * usage->tokens_per_second);
  size_t asked = listener->options.max_tokens, limit = listener->model->max_positions;
  size_t tokens = smaller(asked ? asked : SPARE_TOKENS + (size_t)spoken, limit);
  return smaller(listener->prompt_count + tokens, limit) - listener->ids.count;
}

static void write_prompt(skd_listener *listener, bool is_steered) {
  const Usage *usage = &listener->usage;
  const Steer *steer = &listener->steer;
  Array *ids = &listener->ids;
  ids->count = 0;
  if (is_steered)
    append(&listener->trap, ids, steer->opening.items, steer->opening.count, sizeof(int32_t));
  // The last of the model's own ids forbids timestamps.
  size_t own = is_steered ? usage->prompt_count - steer->has_timestamps : usage->given_count;
  append(&listener->trap, ids, usage->prompt, own, sizeof(int32_t));
  listener->prompt_count = is_steered ? ids->count : usage->prompt_count;
}

// It is for the piece's first `count` samples, of which the session already has `kept`.
static void start_request_for(skd_listener *listener, ListenerStage stage, size_t count,
                              size_t kept) {
  const Steer *steer = stage == DETECTING ? &(Steer){0} : &listener->steer;
  listener->words.count = listener->shown_size = 0;
  free_detokenizer(&listener->detokenizer);
  write_prompt(listener, steer->is_on);
  skd_request request = {.size = sizeof request,
                         .ids = listener->ids.items,
                         .id_count = listener->ids.count,
                         .max_tokens = token_budget(listener),
                         .flags = steer->has_timestamps ? SKD_WITH_TIMESTAMPS : 0,
                         .threads = listener->options.threads,
                         .samples = listener->piece.samples + kept,
                         .sample_count = count - kept,
                         .kept_samples = kept,
                         .suppressed_ids = steer->suppressed.items,
                         .suppressed_count = steer->suppressed.count,
                         .first_suppressed_ids = steer->first_suppressed.items,
                         .first_suppressed_count = steer->first_suppressed.count};
  skd_error error = {.size = sizeof error};
  require(listener, start_steps(listener->session, &request, &error), &error);
  listener->stage = stage;
}

static void start_piece(skd_listener *listener, ListenerStage stage) {
  const Piece *piece = &listener->piece;
  size_t count = piece->count, frame = listener->model->hearing.frame_samples;
  // Holding a sample back leaves the piece's last request something to encode.
  if (stage == GUESSING) count = (count - 1) / frame * frame;
  // What was heard for a guess may have turned out to be no speech, or have been cut back.
  size_t kept =
      listener->guessed_start == piece->start && count > listener->heard ? listener->heard : 0;
  listener->guessed_start = piece->start;
  listener->heard = stage == GUESSING ? count : 0;
  listener->start = nanoseconds();
  start_request_for(listener, stage, count, kept);
}

// A vocabulary prompt must not sway the language, so that takes a request of its own.
static bool must_detect_first(const skd_listener *listener) {
  return listener->steer.is_on && listener->usage.given_count < listener->usage.prompt_count;
}

static bool wants_guess(skd_listener *listener) {
  uint64_t samples = listener->audio.output_count;
  size_t frame = listener->model->hearing.frame_samples;
  if (!listener->options.partials || !frame || samples - listener->guessed_at < PARTIAL_SAMPLES ||
      !unfinished_piece(&listener->cutter, &listener->piece) || listener->piece.count <= frame)
    return false;
  listener->guessed_at = samples;
  return true;
}

static void give_end(skd_listener *listener, skd_finish finish, skd_event *event) {
  end_steps(listener->session);
  listener->stage = ENDED;
  event->kind = SKD_END;
  event->finish = finish;
  if (!listener->options.keeps_result) return;
  write_bytes(&listener->trap, bytes_in(&listener->transcript.text), &listener->text);
  write_transcript(listener);
}

static void cut(skd_listener *listener, skd_event *event) {
  if (next_piece(&listener->cutter, &listener->audio, &listener->piece))
    start_piece(listener, must_detect_first(listener) ? DETECTING : DECODING);
  else if (listener->audio.has_ended)
    give_end(listener, SKD_STOPPED, event);
  else if (wants_guess(listener))
    start_piece(listener, GUESSING);
  else
    event->kind = SKD_NEEDS_AUDIO;
}

static void take_token(skd_listener *listener, const skd_event *step) {
  Trap *trap = &listener->trap;
  const Usage *usage = &listener->usage;
  listener->last_token = nanoseconds();
  if (listener->ids.count == listener->prompt_count + 1)
    listener->first_token = listener->last_token;
  listener->has_stopped = is_stop(listener->model, step->token);
  tokenizer_of(trap, listener->model);
  if (!listener->has_stopped && !is_timestamp(usage, step->token))
    add_token(trap, &listener->detokenizer, step->token, &listener->words);
  if (step->finish) finish_text(trap, &listener->detokenizer, &listener->words);
}

static void end_decoding(skd_listener *listener) {
  count_times(listener);
  listener->segment.end_id = listener->prompt_count;
  listener->stage = DECODED;
}

static void decode(skd_listener *listener, skd_event *event) {
  Trap *trap = &listener->trap;
  skd_event step = {.size = sizeof step};
  skd_error error = {.size = sizeof error};
  require(listener, next_step(listener->session, &step, &error), &error);
  if (step.kind != SKD_TOKEN) return;
  if (listener->stage == DETECTING) {
    end_steps(listener->session);
    listener->usage.prompt[1] = step.token;
    start_request_for(listener, DECODING, listener->piece.count, listener->piece.count);
    return;
  }
  append(trap, &listener->ids, &step.token, 1, sizeof step.token);
  if (listener->ids.count <= listener->prompt_count) {
    if (step.finish) fail(trap, SKD_DEVICE_FAILED, "the model stopped before its first token");
    return;
  }
  take_token(listener, &step);
  Bytes words = without_outer_space(bytes_in(&listener->words));
  if (step.finish) end_steps(listener->session);
  if (listener->steer.has_timestamps) {
    if (step.finish) end_decoding(listener);
  } else if (listener->stage == DECODING) {
    // Spaces are held back, so that the tokens' texts add up to the segment's.
    write_bytes(trap, slice_from(trap, words, listener->shown_size), &listener->text);
    listener->shown_size = words.size;
    event->kind = SKD_TOKEN;
    event->token = step.token;
    write_spoken_token(listener, step.token);
    if (step.finish) end_decoding(listener);
  } else if (step.finish) {
    write_bytes(trap, words, &listener->text);
    event->kind = SKD_PARTIAL;
    write_partial(listener);
    listener->transcript.busy += listener->last_token - listener->start;
    listener->stage = CUTTING;
  }
}

static void give_segment(skd_listener *listener, Segment segment, skd_event *event) {
  listener->segment = segment;
  write_bytes(&listener->trap, without_outer_space(bytes_in(&listener->words)), &listener->text);
  event->kind = SKD_SEGMENT;
  event->finish = segment.is_cut ? SKD_LENGTH : SKD_STOPPED;
  event->start_s = (double)segment.start / SAMPLE_RATE;
  event->end_s = (double)segment.end / SAMPLE_RATE;
  write_segment(listener);
}

static void give_piece(skd_listener *listener, skd_event *event) {
  const Piece *piece = &listener->piece;
  Segment whole = {listener->prompt_count, listener->ids.count, piece->start,
                   piece->start + piece->count, !listener->has_stopped};
  give_segment(listener, whole, event);
  listener->stage = CUTTING;
}

static void spell(skd_listener *listener, const int32_t *ids, size_t count) {
  Trap *trap = &listener->trap;
  int32_t *spoken = keep(trap, &listener->scratch, count, sizeof *spoken);
  size_t spoken_count = 0;
  for (size_t i = 0; i < count; i++)
    if (!is_timestamp(&listener->usage, ids[i])) spoken[spoken_count++] = ids[i];
  listener->words.count = 0;
  decode_ids(trap, tokenizer_of(trap, listener->model), spoken, spoken_count, &listener->words);
}

static void give_span(skd_listener *listener, skd_event *event) {
  Piece *piece = &listener->piece;
  const int32_t *ids = listener->ids.items;
  size_t first = listener->segment.end_id, given = listener->prompt_count;
  SpokenSpan span = span_at(&listener->usage, ids + given,
                            listener->ids.count - given - listener->has_stopped, first - given);
  spell(listener, ids + first, span.count);
  // Whisper's times may pass the end of what it heard, but must not reach the next piece.
  size_t limit = listener->cutter.is_finished ? listener->model->hearing.max_samples : piece->count;
  Segment segment = {first, first + span.count, piece->start + smaller(span.start, limit),
                     piece->start + smaller(span.end ? span.end : piece->count, limit),
                     span.is_last && !span.resumes && !listener->has_stopped};
  give_segment(listener, segment, event);
  if (span.is_last) listener->stage = CUTTING;
  if (span.resumes && span.end && keep_rest(&listener->cutter, piece, span.end))
    start_piece(listener, DECODING);
}

static void next(void *context) {
  const Task *task = context;
  skd_listener *listener = task->listener;
  Trap *trap = &listener->trap;
  size_of_struct(trap, task->event, FIRST_SIZE(skd_event, end_s));
  if (listener->stage == ENDED) fail(trap, SKD_INVALID, "the listener has ended");
  free_arena(&listener->scratch);
  listener->text.count = listener->json.count = 0;
  skd_event event = {.kind = SKD_PROGRESS};
  if (listener->stage == DECODED)
    (listener->steer.has_timestamps ? give_span : give_piece)(listener, &event);
  else if (listener->session->cancelled)
    give_end(listener, SKD_CANCELLED, &event);
  else
    (listener->stage == CUTTING ? cut : decode)(listener, &event);
  event.text = as_string(trap, &listener->text);
  event.text_size = listener->text.count;
  if (listener->json.count) event.result = as_string(trap, &listener->json);
  write_struct(task->event, &event, sizeof event);
}

skd_status skd_listener_next(skd_listener *listener, skd_event *event, skd_error *error) {
  if (!listener || !event) return refuse_null(error);
  return perform(next, &(Task){listener, .event = event}, error);
}

void skd_listener_cancel(skd_listener *listener) {
  if (listener) skd_cancel(listener->session);
}

void skd_listener_close(skd_listener *listener) {
  if (!listener) return;
  skd_session_close(listener->session);
  free_steer(&listener->steer);
  free_resampler(&listener->audio);
  free_cutter(&listener->cutter);
  free_detokenizer(&listener->detokenizer);
  free_transcript(&listener->transcript);
  Array *arrays[] = {&listener->ids, &listener->words, &listener->text, &listener->json};
  for (size_t i = 0; i < COUNT(arrays); i++) free(arrays[i]->items);
  free_arena(&listener->scratch);
  free_arena(&listener->arena);
  free(listener);
}

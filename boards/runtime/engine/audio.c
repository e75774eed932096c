// A speech session's samples, and what the encoder has made of them.
#include <math.h>

#include "engine/session.h"

// As in boards/speech_protocol.py.
static const float FULL_SCALE = 1 << 23, LOUDEST = 128;

void forget_heard(skd_session *session) {
  release(&session->model->vm, session->audio.heard);
  session->audio.heard = NULL;
  session->audio.heard_samples = 0;
}

size_t heard_bytes(const Audio *audio) {
  size_t total = 0;
  for (size_t i = 0; audio->heard && i < audio->heard->count; i++)
    total += ((const Buffer *)((const Tensor *)audio->heard->items[i])->buffer)->size;
  return total;
}

static void check_samples(skd_session *session, const skd_request *request) {
  Trap *trap = &session->model->trap;
  size_t most = session->model->hearing.max_samples, kept = request->kept_samples;
  size_t added = request->sample_count;
  if (!most && (kept || added)) fail(trap, SKD_INVALID, "a language model takes no audio");
  if (most && !kept && !added) fail(trap, SKD_INVALID, "a speech model needs audio");
  if (added && !request->samples) fail(trap, SKD_INVALID, "samples is NULL");
  if (kept > session->audio.samples.count)
    fail(trap, SKD_INVALID, "%zu samples are to be kept, and the session has %zu", kept,
         session->audio.samples.count);
  if (added > most - kept) fail(trap, SKD_TOO_LONG, "the model hears at most %zu samples", most);
  for (size_t i = 0; i < added; i++)
    if (isnan(request->samples[i])) fail(trap, SKD_INVALID, "sample %zu is NaN", i);
}

void keep_samples(skd_session *session, size_t count) {
  Audio *audio = &session->audio;
  audio->samples.count = smaller(audio->samples.count, count);
  if (count < audio->heard_samples) forget_heard(session);
}

void take_samples(skd_session *session, const skd_request *request) {
  check_samples(session, request);
  Audio *audio = &session->audio;
  size_t kept = request->kept_samples, total = kept + request->sample_count;
  if (!total) return;
  int32_t *samples = reserve(&session->model->trap, &audio->samples, total, sizeof *samples);
  for (size_t i = kept; i < total; i++)
    samples[i] =
        (int32_t)rintf(fminf(fmaxf(request->samples[i - kept], -LOUDEST), LOUDEST) * FULL_SCALE);
  audio->samples.count = total;
}

bool has_unheard_samples(const skd_session *session) {
  return session->audio.heard_samples < session->audio.samples.count;
}

// The frames that later audio cannot change. A last frame that was padded changes its neighbours.
static size_t settled_frames(const Hearing *hearing, size_t heard_samples) {
  if (!hearing->frame_samples || heard_samples % hearing->frame_samples) return 0;
  size_t frames = heard_samples / hearing->frame_samples;
  return frames - smaller(frames, hearing->frames_ahead);
}

void hear(skd_session *session) {
  skd_model *model = session->model;
  Audio *audio = &session->audio;
  size_t kept = settled_frames(&model->hearing, audio->heard_samples);
  if (!kept) forget_heard(session);
  size_t start =
      (kept - smaller(kept, model->hearing.frames_before)) * model->hearing.frame_samples;
  const int32_t *samples = audio->samples.items;
  List *heard = encode(model, samples + start, audio->samples.count - start, kept, audio->heard);
  forget_heard(session);
  audio->heard = retain(heard);
  audio->heard_samples = audio->samples.count;
}

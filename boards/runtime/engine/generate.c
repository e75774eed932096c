// The decode loop, a step for each event: hear, prefill, then choose and feed back.
#include "engine/session.h"
#include "os/threads.h"

enum { NOT_FINITE = -1 };  // the module's choice when a logit is NaN or infinite

static void describe_event(const skd_session *session, skd_event_kind kind, skd_event *event) {
  event->kind = kind;
  event->position = session->cache.ids.count;
  event->cached_count = session->request.cached_count;
}

void end_request(skd_session *session, skd_finish finish, skd_event *event) {
  session->request.is_running = false;
  describe_event(session, SKD_END, event);
  event->finish = finish;
  evict_caches(session->model, session->model->cache_budget);
}

static StepContext begin_step(skd_session *session) {
  Cache *cache = &session->cache;
  cache->is_torn = true;
  return (StepContext){cache_state(cache), cache->capacity, cache->ids.count, session->audio.heard};
}

static void end_step(skd_session *session, const int32_t *ids, size_t count) {
  append(&session->model->trap, &session->cache.ids, ids, count, sizeof *ids);
  session->cache.is_torn = false;
}

static void emit(skd_session *session, Choice choice, skd_event *event) {
  skd_model *model = session->model;
  Request *request = &session->request;
  if (choice.token == NOT_FINITE)
    fail(&model->trap, SKD_NOT_FINITE, "the model gave logits that are NaN or infinite");
  if (choice.token < 0 || (uint32_t)choice.token >= model->vocab_size)
    fail(&model->trap, SKD_DEVICE_FAILED,
         "the device gave token id %" PRId32 ", which the model does not have", choice.token);
  request->made++;
  describe_event(session, SKD_TOKEN, event);
  event->token = request->last_token = choice.token;
  if (!(request->flags & SKD_WITH_LOGITS)) return;
  replace(&model->vm, &session->logits, &choice.logits->object);
  event->logits = (const float *)tensor_span(&model->vm, choice.logits).data;
}

// A chunk ends wherever the cache is to be stored or marked.
static size_t chunk_length(skd_session *session) {
  const Request *request = &session->request;
  size_t past = session->cache.ids.count, end = request->prompt.count;
  size_t limit = prefill_limit(session->model, end);
  if (request->shared_count > past) end = smaller(end, request->shared_count);
  if (request->stable_count > past && !session->model->can_rewind)
    end = smaller(end, request->stable_count);
  return smaller(limit, end - past);
}

static void prefill_chunk(skd_session *session, skd_event *event) {
  skd_model *model = session->model;
  const Request *request = &session->request;
  Cache *cache = &session->cache;
  size_t count = chunk_length(session), end = cache->ids.count + count;
  const int32_t *ids = (const int32_t *)request->prompt.items + cache->ids.count;
  bool chooses = end == request->prompt.count && request->max_tokens;
  Choice choice = prefill(model, begin_step(session), ids, count, chooses);
  end_step(session, ids, count);
  if (end == request->shared_count) store_prefix(model, cache, request->disk_bytes);
  if (end == request->stable_count) {
    mark_cache(model, cache);
    evict_caches(model, model->cache_budget);
  }
  if (chooses)
    emit(session, choice, event);
  else
    describe_event(session, SKD_PROGRESS, event);
}

static void feed_back(skd_session *session, skd_event *event) {
  skd_model *model = session->model;
  const Request *request = &session->request;
  Cache *cache = &session->cache;
  int32_t id = request->last_token;
  if (request->made <= request->forced.count)
    id = ((int32_t *)request->forced.items)[request->made - 1];
  if (cache->ids.count == cache->capacity) {
    reserve_positions(model, cache, cache->capacity + 1);
    evict_caches(model, model->cache_budget);
  }
  Choice choice = decode_token(model, begin_step(session), id);
  end_step(session, &id, 1);
  emit(session, choice, event);
}

static bool has_stopped(const skd_session *session) {
  const Request *request = &session->request;
  Numbers stops = session->model->stop_ids;
  if (!request->made || request->flags & SKD_IGNORE_STOPS) return false;
  for (size_t i = 0; i < stops.count; i++)
    if (stops.items[i] == (uint32_t)request->last_token) return true;
  return false;
}

void next_event(skd_session *session, skd_event *event) {
  skd_model *model = session->model;
  const Request *request = &session->request;
  Device *device = model->vm.device;
  if (!request->is_running)
    fail(&model->trap, SKD_INVALID, "the session has no request; call skd_start");
  replace(&model->vm, &session->logits, NULL);
  if (device->backend->use_threads)
    device->backend->use_threads(device, (unsigned)smaller(request->threads, MOST_THREADS));
  bool is_prefilling = session->cache.ids.count < request->prompt.count;
  // One token is soon done, and cutting it short would cost a sliding window its whole cache.
  if (is_prefilling) device->cancelled = &session->cancelled;

  if (has_stopped(session)) {
    end_request(session, SKD_STOPPED, event);
  } else if (!is_prefilling && request->made == request->max_tokens) {
    end_request(session, SKD_LENGTH, event);
  } else if (session->cancelled) {
    end_request(session, SKD_CANCELLED, event);
  } else if (has_unheard_samples(session)) {
    hear(session);
    evict_caches(model, model->cache_budget);
    describe_event(session, SKD_PROGRESS, event);
  } else if (is_prefilling) {
    prefill_chunk(session, event);
  } else {
    feed_back(session, event);
  }
}

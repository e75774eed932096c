// The decode loop, a step for each event: hear, prefill, then draft, step, accept and emit.
#include "engine/session.h"
#include "os/threads.h"

enum { NOT_FINITE = -1 };  // the module's choice when a logit is NaN or infinite

static void describe_event(const skd_session *session, skd_event_kind kind, skd_event *event) {
  event->kind = kind;
  event->position = session->cache.ids.count;
  event->step_count = session->request.step_count;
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
  return (StepContext){cache_state(cache), cache->capacity, cache->ids.count, session->audio.heard,
                       session->request.flags & SKD_WITH_LOGITS};
}

static void end_step(skd_session *session, const int32_t *ids, size_t count) {
  append(&session->model->trap, &session->cache.ids, ids, count, sizeof *ids);
  session->cache.is_torn = false;
}

static void accept(skd_session *session, const Choices *choices, size_t count) {
  Request *request = &session->request;
  memcpy(request->accepted, choices->tokens, count * sizeof(int32_t));
  request->accepted_count = count;
  request->given_count = 0;
  request->step_count++;
  if (request->flags & SKD_WITH_LOGITS)
    replace(&session->model->vm, &session->logits, &choices->logits->object);
}

static void emit(skd_session *session, skd_event *event) {
  skd_model *model = session->model;
  Request *request = &session->request;
  size_t row = request->given_count++;
  int32_t token = request->accepted[row];
  if (token == NOT_FINITE)
    fail(&model->trap, SKD_NOT_FINITE, "the model gave logits that are NaN or infinite");
  if (token < 0 || (uint32_t)token >= model->vocab_size)
    fail(&model->trap, SKD_DEVICE_FAILED,
         "the device gave token id %" PRId32 ", which the model does not have", token);
  request->made++;
  describe_event(session, SKD_TOKEN, event);
  event->token = request->last_token = token;
  if (!(request->flags & SKD_WITH_LOGITS)) return;
  const float *rows = (const float *)tensor_span(&model->vm, (Tensor *)session->logits).data;
  event->logits = rows + row * model->vocab_size;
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
  Choices choices = prefill(model, begin_step(session), ids, count, chooses);
  end_step(session, ids, count);
  if (end == request->shared_count) store_prefix(model, cache, request->disk_bytes);
  if (end == request->stable_count) {
    mark_cache(model, cache);
    evict_caches(model, model->cache_budget);
  }
  if (!chooses) {
    describe_event(session, SKD_PROGRESS, event);
    return;
  }
  accept(session, &choices, 1);
  emit(session, event);
}

static int32_t id_to_feed(const Request *request) {
  if (request->made > request->forced.count) return request->last_token;
  return ((const int32_t *)request->forced.items)[request->made - 1];
}

static bool may_draft(const skd_session *session) {
  const Request *request = &session->request;
  return session->model->checks_drafts && !(request->flags & SKD_NO_SPECULATION) &&
         request->made > request->forced.count;
}

// Follows `ids[count - 1]` with its drafts, and returns how many rows that makes.
static size_t draft(skd_session *session, int32_t *ids, size_t count, Match match) {
  const Request *request = &session->request;
  size_t room = smaller(request->max_tokens - request->made, session->cache.capacity - count + 1);
  size_t rows =
      best_rows(&request->record, &session->model->costs, match.length, smaller(room, MOST_ROWS));
  // In order, so that a draft which runs into itself repeats.
  for (size_t i = 0; i + 1 < rows; i++) ids[count + i] = ids[match.next + i];
  return rows;
}

// The cache's ids have room up to its capacity. Those past its length are only drafts.
static void draft_and_step(skd_session *session) {
  skd_model *model = session->model;
  Cache *cache = &session->cache;
  if (cache->ids.count == cache->capacity) {
    reserve_positions(model, cache, cache->capacity + 1);
    evict_caches(model, model->cache_budget);
  }
  size_t count = cache->ids.count + 1;
  int32_t *ids = cache_ids(cache), *fed = ids + count - 1;
  *fed = id_to_feed(&session->request);
  Match match = may_draft(session) ? find_match(ids, count) : (Match){0};
  size_t rows = draft(session, ids, count, match), accepted = 1;

  int64_t start = nanoseconds();
  StepContext context = begin_step(session);
  Choices choices =
      rows > 1 ? prefill(model, context, fed, rows, rows) : decode_token(model, context, *fed);
  record_cost(&model->costs, rows, (float)(nanoseconds() - start) * 1e-9f);

  while (accepted < rows && choices.tokens[accepted - 1] == fed[accepted]) accepted++;
  // A wrong draft's infinite values can spoil earlier rows, so only a plain step may report them.
  if (rows > 1 && choices.tokens[accepted - 1] == NOT_FINITE && --accepted == 0) {
    choices = decode_token(model, context, *fed);
    accepted = 1;
  }
  for (size_t row = 0; match.length && row < accepted; row++)
    record_outcome(&session->request.record, match.length + row,
                   choices.tokens[row] == ids[match.next + row]);
  cache->is_torn = false;
  accept(session, &choices, accepted);
}

// A position joins the cache only as its token is given out, so a request may end at any of them.
static void feed_back(skd_session *session, skd_event *event) {
  const Request *request = &session->request;
  if (request->given_count == request->accepted_count) {
    replace(&session->model->vm, &session->logits, NULL);
    draft_and_step(session);
  }
  session->cache.ids.count++;
  emit(session, event);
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
  bool is_prefilling = session->cache.ids.count < request->prompt.count;
  size_t threads = is_prefilling ? request->prefill_threads : request->threads;
  if (device->backend->use_threads)
    device->backend->use_threads(device, (unsigned)smaller(threads, MOST_THREADS));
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

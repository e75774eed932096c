// The decode loop, a step for each event: hear, prefill, then draft, step, choose and emit.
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
  free_chooser(&session->chooser);
  evict_caches(session->model, session->model->cache_budget);
}

static bool is_exact_step(const skd_session *session) {
  const Request *request = &session->request;
  return request->flags & (SKD_WITH_LOGITS | SKD_WITH_LOGPROBS) || request->must_redo ||
         !session->model->has_shortlist || wants_logits(&session->chooser);
}

static StepContext begin_step(skd_session *session) {
  Cache *cache = &session->cache;
  cache->is_torn = true;
  return (StepContext){cache_state(cache), cache->capacity, cache->ids.count, session->audio.heard,
                       is_exact_step(session)};
}

static void end_step(skd_session *session, const int32_t *ids, size_t count) {
  append(&session->model->trap, &session->cache.ids, ids, count, sizeof *ids);
  session->cache.is_torn = false;
}

static const float *logits_of(const skd_session *session, size_t row) {
  const float *rows =
      (const float *)tensor_span(&session->model->vm, (Tensor *)session->logits).data;
  return rows + row * session->model->vocab_size;
}

static void check_choice(skd_model *model, int32_t token) {
  if (token == NOT_FINITE)
    fail(&model->trap, SKD_NOT_FINITE, "the model gave logits that are NaN or infinite");
  if (token < 0 || (uint32_t)token >= model->vocab_size)
    fail(&model->trap, SKD_DEVICE_FAILED,
         "the device gave token id %" PRId32 ", which the model does not have", token);
}

static bool stops_at(const skd_session *session, int32_t token) {
  return !(session->request.flags & SKD_IGNORE_STOPS) && is_stop(session->model, token);
}

// The id that is fed in after the reply's token `index`.
static int32_t id_to_feed(const Request *request, size_t index, int32_t token) {
  return index < request->forced.count ? ((const int32_t *)request->forced.items)[index] : token;
}

// Chooses a token for each row in turn, for as long as that is the draft of the next.
static void choose(skd_session *session, const Choices *choices, const int32_t *drafts,
                   size_t rows) {
  Request *request = &session->request;
  Chooser *chooser = &session->chooser;
  bool is_exact = is_exact_step(session);
  replace(&session->model->vm, &session->logits, &choices->logits->object);
  request->accepted_count = request->given_count = 0;
  request->step_count++;
  for (size_t row = 0; row < rows; row++) {
    // A wrong draft's infinite values can spoil earlier rows, so only a plain step may report them.
    if ((request->must_redo = rows > 1 && choices->tokens[row] == NOT_FINITE)) return;
    check_choice(session->model, choices->tokens[row]);
    int32_t token =
        choose_token(chooser, choices->tokens[row], is_exact ? logits_of(session, row) : NULL);
    if ((request->must_redo = token == NEEDS_LOGITS)) return;
    note_token(chooser, id_to_feed(request, request->made + row, token));
    request->accepted[request->accepted_count++] = token;
    if (row + 1 == rows || token != drafts[row] || stops_at(session, token) || is_complete(chooser))
      return;
  }
}

// Returns 0 if the reply goes on.
static skd_finish finish_so_far(const skd_session *session) {
  const Request *request = &session->request;
  bool is_all_given = request->given_count == request->accepted_count;
  if (request->made &&
      (stops_at(session, request->last_token) || (is_all_given && is_complete(&session->chooser))))
    return SKD_STOPPED;
  bool is_prefilling = session->cache.ids.count < request->prompt.count;
  return !is_prefilling && request->made == request->max_tokens ? SKD_LENGTH : 0;
}

static void emit(skd_session *session, skd_event *event) {
  Request *request = &session->request;
  size_t row = request->given_count++;
  request->made++;
  describe_event(session, SKD_TOKEN, event);
  event->token = request->last_token = request->accepted[row];
  event->finish = finish_so_far(session);
  if (request->flags & SKD_WITH_LOGITS) event->logits = logits_of(session, row);
  if (request->flags & SKD_WITH_LOGPROBS)
    describe_choice(&session->chooser, logits_of(session, row), event);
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
  choose(session, &choices, NULL, 1);
  emit(session, event);
}

static bool may_draft(const skd_session *session) {
  const Request *request = &session->request;
  return session->model->checks_drafts && !(request->flags & SKD_NO_SPECULATION) &&
         request->made > request->forced.count && !request->must_redo;
}

// Follows `ids[count - 1]` with its drafts, and returns how many rows that makes. They are the text
// that the grammar forces, or else what followed `*match`.
static size_t draft(skd_session *session, int32_t *ids, size_t count, Match *match) {
  const Request *request = &session->request;
  size_t room = smaller(request->max_tokens - request->made, session->cache.capacity - count + 1);
  room = smaller(room, MOST_ROWS);
  size_t forced = draft_forced_text(&session->chooser, ids + count, room - 1);
  if (forced) return forced + 1;
  *match = find_match(ids, count);
  size_t rows = best_rows(&request->record, &session->model->costs, match->length, room);
  // In order, so that a draft which runs into itself repeats.
  for (size_t i = 0; i + 1 < rows; i++) ids[count + i] = ids[match->next + i];
  return rows;
}

// The cache's ids have room up to its capacity. Those past its length are only drafts.
static void draft_and_step(skd_session *session) {
  skd_model *model = session->model;
  Request *request = &session->request;
  Cache *cache = &session->cache;
  if (cache->ids.count == cache->capacity) {
    reserve_positions(model, cache, cache->capacity + 1);
    evict_caches(model, model->cache_budget);
  }
  size_t count = cache->ids.count + 1;
  int32_t *ids = cache_ids(cache), *fed = ids + count - 1;
  *fed = id_to_feed(request, request->made - 1, request->last_token);
  Match match = {0};
  size_t rows = may_draft(session) ? draft(session, ids, count, &match) : 1;

  int64_t start = nanoseconds();
  StepContext context = begin_step(session);
  Choices choices =
      rows > 1 ? prefill(model, context, fed, rows, rows) : decode_token(model, context, *fed);
  record_cost(&model->costs, rows, (float)(nanoseconds() - start) * 1e-9f);

  choose(session, &choices, fed + 1, rows);
  cache->is_torn = false;
  for (size_t row = 0; match.length && row < request->accepted_count; row++)
    record_outcome(&request->record, match.length + row,
                   request->accepted[row] == ids[match.next + row]);
}

// A position joins the cache only as its token is given out, so a request may end at any of them.
static void feed_back(skd_session *session, skd_event *event) {
  const Request *request = &session->request;
  while (request->given_count == request->accepted_count) {
    replace(&session->model->vm, &session->logits, NULL);
    draft_and_step(session);
  }
  session->cache.ids.count++;
  emit(session, event);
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

  if (finish_so_far(session)) {
    end_request(session, finish_so_far(session), event);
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

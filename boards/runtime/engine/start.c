// Checks a request, and finds as much of its prompt as any cache holds.
#include "engine/session.h"

enum {
  KNOWN_FLAGS = SKD_IGNORE_STOPS | SKD_WITH_LOGITS | SKD_PREFILL_ONLY | SKD_NO_REUSE |
      SKD_NO_SPECULATION | SKD_WITH_LOGPROBS | SKD_LOOSE_SCHEMA | SKD_WITH_TIMESTAMPS,
  DEFAULT_DISK_MEGABYTES = 256,
  RESERVED_TOKENS = 512,  // A longer reply gets its room as it grows.
};

static void check_ids(skd_model *model, const char *name, const int32_t *ids, size_t count,
                      uint32_t most) {
  if (count > most)
    fail(&model->trap, SKD_TOO_LONG, "%s has %zu tokens, but the model's limit is %" PRIu32, name,
         count, most);
  if (count && !ids) fail(&model->trap, SKD_INVALID, "%s is NULL", name);
  for (size_t i = 0; i < count; i++)
    if (ids[i] < 0 || (uint32_t)ids[i] >= model->vocab_size)
      fail(&model->trap, SKD_INVALID,
           "%s holds the id %" PRId32 ", but the model has only %" PRIu32, name, ids[i],
           model->vocab_size);
}

static void check_request(skd_model *model, const skd_request *request) {
  Trap *trap = &model->trap;
  if (!request->id_count) fail(trap, SKD_INVALID, "the prompt is empty");
  check_ids(model, "the prompt", request->ids, request->id_count, model->max_positions);
  check_ids(model, "forced_ids", request->forced_ids, request->forced_count, model->max_positions);
  check_ids(model, "suppressed_ids", request->suppressed_ids, request->suppressed_count,
            model->vocab_size);
  check_ids(model, "first_suppressed_ids", request->first_suppressed_ids,
            request->first_suppressed_count, model->vocab_size);
  if (request->flags & ~(size_t)KNOWN_FLAGS)
    fail(trap, SKD_UNSUPPORTED, "the request has a flag that libskd %s lacks", skd_version());
  if (request->shared_count > request->id_count || request->stable_count > request->id_count)
    fail(trap, SKD_INVALID, "shared_count or stable_count is more than the prompt's length");
}

static void copy_request(skd_session *session, const skd_request *given) {
  skd_model *model = session->model;
  Request *request = &session->request;
  *request = (Request){
      .prompt = request->prompt,
      .forced = request->forced,
      .flags = given->flags,
      .threads = given->threads,
      .prefill_threads = given->prefill_threads ? given->prefill_threads : given->threads};
  request->prompt.count = request->forced.count = 0;
  append(&model->trap, &request->prompt, given->ids, given->id_count, sizeof(int32_t));
  append(&model->trap, &request->forced, given->forced_ids, given->forced_count, sizeof(int32_t));
  // The last token made is never fed back, so it needs no position.
  size_t room = model->max_positions - given->id_count + 1;
  request->max_tokens = given->max_tokens ? smaller(given->max_tokens, room) : room;
  if (given->flags & SKD_PREFILL_ONLY) request->max_tokens = 0;
  // What a speech model's decoder holds depends on the audio too.
  if (model->encode) request->flags |= SKD_NO_REUSE;
  if (request->flags & SKD_NO_REUSE) return;
  // A token needs the logits of the prompt's last id, which no cache holds.
  size_t reusable = given->id_count - (request->max_tokens > 0);
  request->shared_count = smaller(given->shared_count, reusable);
  request->stable_count =
      smaller(given->stable_count ? given->stable_count : given->shared_count, reusable);
  size_t megabytes = given->disk_megabytes ? given->disk_megabytes : DEFAULT_DISK_MEGABYTES;
  request->disk_bytes = (uint64_t)smaller(megabytes, UINT32_MAX) << 20;
}

static void reuse_longest_prefix(skd_session *session) {
  skd_model *model = session->model;
  const Request *request = &session->request;
  const int32_t *ids = request->prompt.items;
  size_t count =
      request->flags & SKD_NO_REUSE ? 0 : request->prompt.count - (request->max_tokens > 0);
  Cache *own = &session->cache;
  const Cache *best = own;
  size_t longest = reusable_length(model, own, ids, count);
  for (const skd_session *each = model->sessions; each; each = each->next) {
    size_t length = reusable_length(model, &each->cache, ids, count);
    if (length <= longest) continue;
    best = &each->cache;
    longest = length;
  }
  if (longest < request->shared_count && load_prefix(model, own, ids, request->shared_count))
    return;
  take_prefix(model, own, best, longest);
}

void start_request(skd_session *session, const skd_request *given) {
  skd_model *model = session->model;
  Request *request = &session->request;
  request->is_running = false;
  // First, so that if this request is refused, the next cannot take older audio for this one's.
  keep_samples(session, given->kept_samples);
  check_request(model, given);
  start_chooser(model, &session->chooser, given);
  take_samples(session, given);
  copy_request(session, given);
  relax_costs(&model->costs);
  session->last_used = ++model->clock;
  size_t positions = request->prompt.count + smaller(request->max_tokens, RESERVED_TOKENS);
  reserve_positions(model, &session->cache, smaller(positions, model->max_positions));
  reuse_longest_prefix(session);
  request->cached_count = session->cache.ids.count;
  if (request->cached_count && request->cached_count == request->stable_count)
    mark_cache(model, &session->cache);
  evict_caches(model, model->cache_budget);
  request->is_running = true;
}

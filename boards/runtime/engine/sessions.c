// A model's list of sessions, and the memory that their caches share.
#include <stdlib.h>

#include "engine/reply.h"
#include "engine/session.h"

static skd_session **closed_session(skd_model *model) {
  skd_session **link = &model->sessions;
  while (*link && !(*link)->is_closed) link = &(*link)->next;
  return link;
}

// Taking over the closed session lets a row of single requests share one cache, and its pages.
skd_session *open_session(skd_model *model) {
  skd_session *session = *closed_session(model);
  if (!session) {
    session = allocate(&model->trap, 1, sizeof *session);
    session->model = model;
    session->next = model->sessions;
    model->sessions = session;
  }
  session->is_closed = false;
  return session;
}

static void free_all_but_cache(skd_session *session) {
  replace(&session->model->vm, &session->logits, NULL);
  forget_heard(session);
  free(session->audio.samples.items);
  free(session->request.prompt.items);
  free(session->request.forced.items);
  free_reply(session);
  free_chooser(&session->chooser);
  session->audio = (Audio){0};
  session->request = (Request){0};
}

void reset_session(skd_session *session) {
  free_all_but_cache(session);
  free_cache(session->model, &session->cache);
}

static void unlink_session(skd_session **link) {
  skd_session *session = *link;
  *link = session->next;
  reset_session(session);
  free(session);
}

void close_session(skd_session *session) {
  skd_session **earlier = closed_session(session->model);
  if (*earlier) unlink_session(earlier);
  free_all_but_cache(session);
  session->is_closed = true;
  evict_caches(session->model, session->model->cache_budget);
}

void free_sessions(skd_model *model) {
  while (model->sessions) unlink_session(&model->sessions);
}

static size_t session_bytes(const skd_session *session) {
  return cache_bytes(&session->cache) + heard_bytes(&session->audio);
}

size_t all_cache_bytes(const skd_model *model) {
  size_t total = 0;
  for (const skd_session *each = model->sessions; each; each = each->next)
    total += session_bytes(each);
  return total;
}

static skd_session *next_to_evict(skd_model *model) {
  skd_session *oldest = NULL;
  for (skd_session *each = model->sessions; each; each = each->next) {
    if (each->request.is_running || each->last_used == model->clock || !session_bytes(each))
      continue;
    if (!oldest || each->last_used < oldest->last_used) oldest = each;
  }
  return oldest;
}

void evict_caches(skd_model *model, size_t budget) {
  size_t total = all_cache_bytes(model);
  for (skd_session *oldest; total > budget && (oldest = next_to_evict(model));) {
    total -= session_bytes(oldest);
    free_cache(model, &oldest->cache);
    forget_heard(oldest);
  }
}

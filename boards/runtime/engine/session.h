// Sessions and their requests. Every function here needs the model's lock.
#pragma once

#include "engine/cache.h"
#include "engine/chooser.h"

typedef struct {
  Array samples;  // as the module takes them: fixed-point integers
  List *heard;    // the encoder's results, or NULL
  size_t heard_samples;
} Audio;

typedef struct {
  bool is_running;
  Array prompt, forced;
  size_t flags, max_tokens, threads, prefill_threads, shared_count, stable_count;
  uint64_t disk_bytes;
  size_t cached_count, made, step_count;
  int32_t last_token;
  // The last step may have made several tokens, which are given out one an event.
  int32_t accepted[MOST_ROWS];
  size_t accepted_count, given_count;
  Record record;
  bool must_redo;  // The next token needs a step of its own, with all its logits.
} Request;

struct skd_session {
  skd_model *model;
  skd_session *next;
  bool is_closed;  // It stays only for the sake of its cache.
  uint64_t last_used;
  atomic_bool cancelled;
  Cache cache;
  Audio audio;
  Request request;
  Chooser chooser;
  struct Reply *reply;  // NULL for a request in ids. It belongs to the session's thread.
  Object *logits;       // those of the last step, which events point into
};

// sessions.c
skd_session *open_session(skd_model *model);
void reset_session(skd_session *session);
void close_session(skd_session *session);
void free_sessions(skd_model *model);
size_t all_cache_bytes(const skd_model *model);
// Drops idle sessions' caches, the least recently used first, until all fit the budget.
void evict_caches(skd_model *model, size_t budget);

// start.c and generate.c
void start_request(skd_session *session, const skd_request *request);
void next_event(skd_session *session, skd_event *event);
void end_request(skd_session *session, skd_finish finish, skd_event *event);

// audio.c
void keep_samples(skd_session *session, size_t count);
void take_samples(skd_session *session, const skd_request *request);
bool has_unheard_samples(const skd_session *session);
void hear(skd_session *session);
size_t heard_bytes(const Audio *audio);
void forget_heard(skd_session *session);

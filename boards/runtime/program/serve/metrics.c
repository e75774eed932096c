// Counts requests and tokens, and gives them in Prometheus's text format.
#include "program/run.h"
#include "program/serve/http.h"

static const struct {
  const char *name, *help;
  bool is_time;
} COUNTERS[COUNTER_COUNT] = {
    [REQUESTS] = {"requests", "Requests that have ended, in any way.", false},
    [REFUSALS] = {"refusals", "Requests that got a status of 4xx.", false},
    [FAILURES] = {"failures", "Requests that got a status of 5xx.", false},
    [HANG_UPS] = {"hang_ups", "Requests whose client left before the end.", false},
    [PROMPT_TOKENS] = {"prompt_tokens", "Tokens in the prompts of finished replies.", false},
    [CACHED_TOKENS] = {"cached_tokens", "Those of them that a cache held.", false},
    [REPLY_TOKENS] = {"reply_tokens", "Tokens made for replies.", false},
    [AUDIO_MICROSECONDS] = {"audio_seconds", "Audio transcribed.", true},
    [FIRST_TOKENS] = {"first_tokens", "Replies that have begun.", false},
    [FIRST_TOKEN_MICROSECONDS] = {"first_token_seconds", "Their waits, in the queue too.", true},
    [LOADS] = {"model_loads", "Times that a model was opened.", false},
};

void add_count(Server *server, Counter counter, uint64_t amount) {
  pthread_mutex_lock(&server->lock);
  server->counters[counter] += amount;
  pthread_mutex_unlock(&server->lock);
}

int status_of_failure(const Client *client) {
  skd_status status = client->trap.status;
  if (client->status) return client->status;
  if (status == SKD_INVALID || status == SKD_TOO_LONG || status == SKD_UNSUPPORTED) return 400;
  return status == SKD_NO_MEMORY ? 503 : 500;
}

void count_request(Client *client, bool has_failed) {
  add_count(client->server, REQUESTS, 1);
  if (!has_failed) return;
  bool is_ours = !client->has_left && status_of_failure(client) >= 500;
  add_count(client->server, client->has_left ? HANG_UPS : is_ours ? FAILURES : REFUSALS, 1);
  // A refusal is not logged, since it may quote the request.
  if (is_ours) note_error(client->trap.message);
}

void give_metrics(Exchange *exchange) {
  Client *client = exchange->client;
  Server *server = client->server;
  uint64_t values[COUNTER_COUNT];
  size_t active[KIND_COUNT];
  pthread_mutex_lock(&server->lock);
  memcpy(values, server->counters, sizeof values);
  for (ModelKind kind = 0; kind < KIND_COUNT; kind++)
    active[kind] = server->served[kind].waiter_count;
  pthread_mutex_unlock(&server->lock);

  for (Counter at = 0; at < COUNTER_COUNT; at++) {
    const char *name = COUNTERS[at].name;
    put(client, "# HELP skd_%s_total %s\n# TYPE skd_%s_total counter\nskd_%s_total", name,
        COUNTERS[at].help, name, name);
    put_number(client, " ", (double)values[at] / (COUNTERS[at].is_time ? 1e6 : 1));
    put(client, "\n");
  }
  put(client,
      "# HELP skd_active_requests Requests that have a model, or wait for it.\n"
      "# TYPE skd_active_requests gauge\n");
  for (ModelKind kind = 0; kind < KIND_COUNT; kind++)
    put(client, "skd_active_requests{kind=\"%s\"} %zu\n", KIND_NAMES[kind], active[kind]);
  respond(exchange, 200, "text/plain; version=0.0.4");
}

// The queue for each model, and the move to a new release between two of its requests.
#include <stdio.h>
#include <time.h>

#include "engine/bundle_files.h"
#include "engine/tables.h"
#include "os/threads.h"
#include "program/releases.h"
#include "program/run.h"
#include "program/serve/client.h"
#include "program/tuning.h"

const char KIND_NAMES[KIND_COUNT][9] = {"language", "speech"};

static const long HANG_UP_CHECK = 200000000;      // nanoseconds
static const int64_t RETRY_AFTER = 300000000000;  // for a release that would not open

typedef struct {
  Client *client;
  ModelKind kind;
  const char *folder;
} Load;

void close_model(Served *served) {
  skd_model_close(served->model);
  served->model = NULL;
  memset(served->chats, 0, sizeof served->chats);
}

static ModelFacts read_facts(Trap *trap, const Json *manifest) {
  ModelFacts facts = {0};
  const Json *name = member(manifest, "model"), *id = member(manifest, "id");
  if (!is_json(name, JSON_STRING) || !name->text.size) damaged(trap, "it names no model");
  snprintf(facts.name, sizeof facts.name, "%.*s", TEXT(name->text));
  for (size_t i = 0; id && i < smaller(id->text.size, sizeof facts.release - 1); i++)
    facts.release[i] = hex_digit(id->text.data[i]) < 0 ? '0' : (char)id->text.data[i];
  return facts;
}

static void list_languages(const skd_model *model, ModelFacts *facts) {
  const Json *codes = member(member(model->tables->settings, "speech"), "languages");
  size_t size = 0, room = sizeof facts->languages;
  if (codes && !codes->count) strcpy(facts->languages, "en ");
  for (const Json *each = codes ? codes->first : NULL; each; each = each->next)
    if (each->key.size + 1 < room - size)
      size += (size_t)snprintf(facts->languages + size, room - size, "%.*s ", TEXT(each->key));
}

static void load(void *context) {
  const Load *wanted = context;
  Trap *trap = &wanted->client->trap;
  Arena *arena = &wanted->client->arena;
  Server *server = wanted->client->server;
  Served *served = &server->served[wanted->kind];
  const char *path = bundle_file(trap, arena, wanted->folder, MANIFEST);
  const Json *manifest = read_json_file(trap, arena, path);
  ModelFacts facts = read_facts(trap, manifest);
  Threads threads = {server->settings.threads, 0};
  if (!threads.decode) threads = tuned_threads(trap, arena, server->cache_dir, manifest);
  // On a CPU the weights are only mapped, so both models usually fit. A GPU holds a copy of each.
  if (served->is_on_gpu) close_model(served);
  skd_model_options options = {
      .size = sizeof options, .cache_dir = server->cache_dir, .threads = threads.decode};
  skd_error error = {.size = sizeof error};
  skd_model *model;
  skd_status status = skd_model_open(wanted->folder, &options, &model, &error);
  if (status == SKD_NO_MEMORY && served->model) {
    close_model(served);
    status = skd_model_open(wanted->folder, &options, &model, &error);
  }
  if (status) fail(trap, status, "%s", error.message);

  close_model(served);
  served->model = model;
  served->is_on_gpu = needs_gpu(manifest);
  served->prefill_threads = threads.prefill;
  snprintf(served->folder, sizeof served->folder, "%s", wanted->folder);
  list_languages(model, &facts);
  pthread_mutex_lock(&server->lock);
  served->facts = facts;
  server->counters[LOADS]++;
  pthread_mutex_unlock(&server->lock);
  note("Loaded the %s model %s (%s).", KIND_NAMES[wanted->kind], facts.name, facts.release);
}

static void find_folder(void *context) {
  Load *wanted = context;
  Client *client = wanted->client;
  const char *root = client->server->settings.releases;
  if (!root) return;
  wanted->folder = find_live(&client->trap, &client->arena, root, KIND_NAMES[wanted->kind]).folder;
  look_for_successor(&client->trap, &client->arena, client->server);
}

// The last release goes on if the live one cannot be found or opened.
static void move_to_live_release(Client *client, ModelKind kind) {
  Trap *trap = &client->trap;
  Served *served = &client->server->served[kind];
  Load wanted = {client, kind, client->server->folders[kind]};
  skd_status status = attempt(trap, find_folder, &wanted);
  if (!status && !wanted.folder) return;
  if (!status && served->model && strcmp(wanted.folder, served->folder) == 0) return;
  const char *folder = wanted.folder ? wanted.folder : "";
  if (served->model && strcmp(folder, served->failed_folder) == 0 && served->failed_at &&
      nanoseconds() - served->failed_at < RETRY_AFTER)
    return;
  if (!status && !(status = attempt(trap, load, &wanted))) return;

  const char *cause = keep_text(trap, &client->arena, "%s", trap->message);
  snprintf(served->failed_folder, sizeof served->failed_folder, "%s", folder);
  served->failed_at = nanoseconds();
  if (!served->model && *served->folder)
    attempt(trap, load,
            &(Load){client, kind, keep_text(trap, &client->arena, "%s", served->folder)});
  if (!served->model) refuse(client, 503, "model_unavailable", "%s", cause);
  note("error: the earlier %s model goes on, because %s", KIND_NAMES[kind], cause);
}

// Returns false if more than `most_waiting` requests would then wait.
static bool join_queue(Client *client, ModelKind kind, size_t most_waiting) {
  Served *served = &client->server->served[kind];
  pthread_mutex_lock(&client->server->lock);
  if (served->waiter_count <= most_waiting) {
    struct Waiter **link = &served->waiters;
    while (*link) link = &(*link)->next;
    client->waiter.next = NULL;
    *link = &client->waiter;
    served->waiter_count++;
    client->served = served;
  }
  pthread_mutex_unlock(&client->server->lock);
  return client->served;
}

static bool gets_turn_soon(Client *client) {
  Server *server = client->server;
  struct timespec until;
  clock_gettime(CLOCK_MONOTONIC, &until);
  until.tv_sec += (until.tv_nsec += HANG_UP_CHECK) / 1000000000;
  until.tv_nsec %= 1000000000;
  pthread_mutex_lock(&server->lock);
  if (client->served->waiters != &client->waiter)
    pthread_cond_timedwait(&server->turn_changed, &server->lock, &until);
  bool has_turn = client->served->waiters == &client->waiter;
  pthread_mutex_unlock(&server->lock);
  return has_turn;
}

Served *take_model(Client *client, ModelKind kind) {
  if (!join_queue(client, kind, client->server->settings.queue))
    refuse(client, 429, "queue_full", "Too many requests are waiting. Try again.");
  while (!gets_turn_soon(client)) require_client(client);
  require_client(client);
  move_to_live_release(client, kind);
  if (!client->served->model)
    refuse(client, 404, "model_not_found", "This server has no %s model.", KIND_NAMES[kind]);
  return client->served;
}

// A request that was left running would keep its cache from being evicted.
static void end_work(Client *client) {
  skd_listener_close(client->listener);
  skd_cancel(client->session);
  skd_event event = {.size = sizeof event};
  while (client->session && !skd_next(client->session, &event, NULL) && event.kind != SKD_END)
    continue;
  client->listener = NULL;
  client->session = NULL;
}

void give_model_back(Client *client) {
  Served *served = client->served;
  if (!served) return;
  end_work(client);
  pthread_mutex_lock(&client->server->lock);
  struct Waiter **link = &served->waiters;
  while (*link != &client->waiter) link = &(*link)->next;
  *link = client->waiter.next;
  served->waiter_count--;
  pthread_cond_broadcast(&client->server->turn_changed);
  pthread_mutex_unlock(&client->server->lock);
  client->served = NULL;
}

static void refresh(void *context) {
  const Load *wanted = context;
  // A GPU takes longer to load a model than clients wait for a listing.
  if (!wanted->client->served->is_on_gpu) move_to_live_release(wanted->client, wanted->kind);
}

ModelFacts model_facts(Client *client, ModelKind kind) {
  if (!client->served && join_queue(client, kind, 0)) {
    attempt(&client->trap, refresh, &(Load){client, .kind = kind});
    client->status = 0;
    client->code = NULL;
    give_model_back(client);
  }
  pthread_mutex_lock(&client->server->lock);
  ModelFacts facts = client->server->served[kind].facts;
  pthread_mutex_unlock(&client->server->lock);
  return facts;
}

void open_models(Client *client) {
  const Served *served = client->server->served;
  for (ModelKind kind = 0; kind < KIND_COUNT; kind++) move_to_live_release(client, kind);
  if (!served[LANGUAGE].model && !served[SPEECH].model)
    fail(&client->trap, SKD_UNREADABLE,
         "no model is installed with this program; push or pack one, or give --bundle DIR");
  if (client->server->settings.wyoming && !served[SPEECH].model)
    fail(&client->trap, SKD_UNREADABLE, "--wyoming needs a speech model, and there is none");
}

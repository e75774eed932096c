// Who may ask, what answers each path, and errors in OpenAI's form.
#include "program/run.h"
#include "program/serve/addresses.h"
#include "program/serve/http.h"
#include "text/calls/scan.h"

#define MODEL_PATH "/v1/models/"

// Its time depends on the length of what was sent, and on nothing else.
static bool is_key(Bytes key, Bytes given) {
  volatile size_t difference = key.size ^ given.size;
  for (size_t i = 0; i < given.size; i++) difference |= given.data[i] ^ key.data[i % key.size];
  return !difference;
}

static void require_key(Exchange *exchange) {
  Bytes key = exchange->client->server->key, given = header_of(exchange, "authorization");
  if (!key.size) return;
  if (given.data && is_same_word(take_until(&given, ' '), "bearer") &&
      is_key(key, without_spaces(given)))
    return;
  add_header(exchange, "WWW-Authenticate", bytes_of("Bearer"));
  refuse(exchange->client, 401, "invalid_api_key", "The API key is missing or wrong.");
}

// A web page can reach loopback: openly, or by a name of its own that resolves to it.
static void keep_pages_out(Exchange *exchange) {
  Client *client = exchange->client;
  const Settings *settings = &client->server->settings;
  Bytes host = header_of(exchange, "host"), origin = header_of(exchange, "origin");
  if (client->server->checks_host && host.data && !names_loopback(host))
    refuse(client, 403, NULL, "Without an API key, this server answers only as localhost.");
  if (!origin.data) return;
  for (size_t i = 0; i < settings->origin_count; i++) {
    if (strcmp(settings->origins[i], "*") != 0 && !is_same_word(origin, settings->origins[i]))
      continue;
    add_header(exchange, "Access-Control-Allow-Origin", origin);
    add_header(exchange, "Vary", bytes_of("Origin"));
    return;
  }
  if (!client->server->key.size)
    refuse(client, 403, NULL, "Web pages may not call this server, unless --cors names them.");
}

static void give_preflight(Exchange *exchange) {
  Bytes wanted = header_of(exchange, "access-control-request-headers");
  add_header(exchange, "Access-Control-Allow-Methods", bytes_of("GET, POST"));
  if (wanted.data) add_header(exchange, "Access-Control-Allow-Headers", wanted);
  respond(exchange, 200, "text/plain");
}

static void give_health(Exchange *exchange) {
  put(exchange->client, "{\"status\": \"ok\"}");
  respond(exchange, 200, JSON_TYPE);
}

static void put_model(Client *client, const ModelFacts *facts, ModelKind kind) {
  put_string(client, "{\"id\": ", bytes_of(facts->name));
  put(client,
      ", \"object\": \"model\", \"created\": %" PRId64
      ", \"owned_by\": \"skdeploy\", \"kind\": \"%s\", \"release\": \"%s\"}",
      client->server->started, KIND_NAMES[kind], facts->release);
}

static void list_models(Exchange *exchange) {
  Client *client = exchange->client;
  const char *comma = "";
  put(client, "{\"object\": \"list\", \"data\": [");
  for (ModelKind kind = 0; kind < KIND_COUNT; kind++) {
    ModelFacts facts = model_facts(client, kind);
    if (!*facts.name) continue;
    put(client, "%s", comma);
    put_model(client, &facts, kind);
    comma = ", ";
  }
  put(client, "]}");
  respond(exchange, 200, JSON_TYPE);
}

static void give_model(Exchange *exchange) {
  Bytes name = text_from(exchange->path, strlen(MODEL_PATH));
  for (ModelKind kind = 0; kind < KIND_COUNT; kind++) {
    ModelFacts facts = model_facts(exchange->client, kind);
    if (!equals(name, facts.name)) continue;
    put_model(exchange->client, &facts, kind);
    respond(exchange, 200, JSON_TYPE);
    return;
  }
  refuse(exchange->client, 404, "model_not_found", "There is no such model. See /v1/models.");
}

static const struct {
  const char *method, *path;
  void (*answer)(Exchange *exchange);
} ROUTES[] = {
    {"GET", "/health", give_health},
    {"GET", "/metrics", give_metrics},
    {"GET", "/v1/models", list_models},
    {"GET", MODEL_PATH, give_model},
    {"POST", "/v1/chat/completions", complete_chat},
    {"POST", "/v1/completions", complete_text},
    {"POST", "/v1/audio/transcriptions", transcribe},
};

static void route(void *context) {
  Exchange *exchange = context;
  Client *client = exchange->client;
  receive_head(exchange);
  keep_pages_out(exchange);
  if (equals(exchange->method, "OPTIONS")) {
    give_preflight(exchange);
    return;
  }
  Bytes *path = &exchange->path;
  path->size -= has_ending(*path, bytes_of("/"));
  if (!equals(*path, "/health")) require_key(exchange);
  Bytes wanted = has_text_at(*path, 0, bytes_of(MODEL_PATH)) ? bytes_of(MODEL_PATH) : *path;
  Bytes method = equals(exchange->method, "HEAD") ? bytes_of("GET") : exchange->method;
  for (size_t i = 0; i < COUNT(ROUTES); i++) {
    if (!equals(wanted, ROUTES[i].path)) continue;
    if (!equals(method, ROUTES[i].method)) {
      add_header(exchange, "Allow", bytes_of(ROUTES[i].method));
      refuse(client, 405, NULL, "%s takes %s.", ROUTES[i].path, ROUTES[i].method);
    }
    ROUTES[i].answer(exchange);
    return;
  }
  refuse(client, 404, NULL,
         "There is no such path. The base URL ends in /v1, and chats go to /v1/chat/completions.");
}

static void send_error(void *context) {
  Exchange *exchange = context;
  Client *client = exchange->client;
  const char *message = client->trap.message;
  int status = status_of_failure(client);
  // LangChain looks for these words.
  if (strstr(message, "prompt is too long")) client->code = "context_length_exceeded";
  client->output.count = 0;
  put_string(client, "{\"error\": {\"message\": ", bytes_of(message));
  put(client, ", \"type\": \"%s\", \"param\": null, \"code\": ",
      status == 429  ? "rate_limit_error"
      : status < 500 ? "invalid_request_error"
                     : "server_error");
  put(client, client->code ? "\"%s\"}}" : "null}}", client->code);
  if (exchange->is_streaming) {
    send_event(exchange);
    end_events(exchange);
    return;
  }
  if (status == 429 || status == 503) add_header(exchange, "Retry-After", bytes_of("1"));
  respond(exchange, status, JSON_TYPE);
}

bool serve_http(Client *client) {
  Exchange exchange = {client, .extra_headers = ""};
  client->probe = "H";
  bool has_failed = attempt(&client->trap, route, &exchange);
  // A connection that closes between requests has made none.
  if (exchange.method.data || !client->has_left) count_request(client, has_failed);
  give_model_back(client);
  if (has_failed && (client->has_left || attempt(&client->trap, send_error, &exchange)))
    return false;
  return exchange.keeps_alive;
}

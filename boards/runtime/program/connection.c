// `skd connect`: serves one computer's requests on stdin and stdout, until stdin ends.
//
// docs/runner.md defines the protocol. Running requests take turns, a step each, and messages are
// read between steps.
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "engine/model.h"  // only to tell the handler of faults which kernel runs
#include "program/probe.h"
#include "program/program.h"

enum { PROTOCOL_VERSION = 1, MOST_SESSIONS = 4096, LARGEST_MESSAGE = 64 << 20 };
// A request in this session runs the module's probe, whatever it asks for.
#define PROBE_SESSION UINT32_MAX
enum { START = 1, CANCEL, CLOSE };
enum { READY = 1, TOKEN, END, FAILED };

typedef struct {
  uint32_t kind, session, request, size;
} Header;

// Its arrays follow, in the order of their counts. A text's size counts its NUL; 0 is no text.
typedef struct {
  uint32_t flags, max_tokens, logit_rows, threads, prefill_threads, shared_count, stable_count;
  uint32_t disk_megabytes, kept_samples, alternative_count, top_k, seed_low, seed_high;
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  uint32_t id_count, forced_count, suppressed_count, first_suppressed_count, sample_count;
  uint32_t schema_size, reply_form_size, begun_size;
} Start;

typedef struct {
  int32_t token;
  uint32_t cached_count, finish, step_count;
  float logprob;
  uint32_t alternative_count;
  skd_alternative alternatives[SKD_MOST_ALTERNATIVES];
} Token;

typedef struct {
  uint32_t number, request, logit_rows;
  bool is_running;
  skd_session *session;
} Slot;

typedef struct {
  Trap trap;  // for what ends the connection
  int count;
  char **arguments;
  FILE *answers;
  skd_model *model;
  size_t vocab_size;
  Array slots, body;
} Connection;

static void send_message(Connection *connection, Header header, Bytes first, Bytes second) {
  header.size = (uint32_t)(first.size + second.size);
  FILE *answers = connection->answers;
  fwrite(&header, sizeof header, 1, answers);
  fwrite(first.data, 1, first.size, answers);
  if (second.size) fwrite(second.data, 1, second.size, answers);
  if (fflush(answers) != 0 || ferror(answers))
    fail(&connection->trap, SKD_INVALID, "cannot answer: %s", strerror(errno));
}

#define BYTES_OF(value) ((Bytes){(const uint8_t *)&(value), sizeof(value)})

static void send_failure(Connection *connection, uint32_t session, uint32_t request, int32_t status,
                         const char *message) {
  send_message(connection, (Header){FAILED, session, request, 0}, BYTES_OF(status),
               bytes_of(message));
}

// Returns false if stdin ends first.
static bool receive(void *target, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t count = read(STDIN_FILENO, (char *)target + done, size - done);
    if (count <= 0 && !(count < 0 && errno == EINTR)) return false;
    if (count > 0) done += (size_t)count;
  }
  return true;
}

static Slot *find_slot(Connection *connection, uint32_t number) {
  Slot *slots = connection->slots.items;
  for (size_t i = 0; i < connection->slots.count; i++)
    if (slots[i].number == number) return &slots[i];
  return NULL;
}

static skd_status open_slot(Connection *connection, uint32_t number, Slot **slot,
                            skd_error *error) {
  if ((*slot = find_slot(connection, number))) return SKD_OK;
  if (connection->slots.count == MOST_SESSIONS) {
    snprintf(error->message, sizeof error->message, "%d sessions are open, which is the limit",
             MOST_SESSIONS);
    return SKD_INVALID;
  }
  Slot added = {.number = number};
  skd_status status = skd_session_open(connection->model, &added.session, error);
  if (status != SKD_OK) return status;
  append(&connection->trap, &connection->slots, &added, 1, sizeof added);
  *slot = find_slot(connection, number);
  return SKD_OK;
}

static _Noreturn void refuse_counts(Connection *connection) {
  fail(&connection->trap, SKD_INVALID, "protocol error: a request's counts do not match its size");
}

static const void *take_bytes(Connection *connection, Bytes *body, uint64_t size) {
  if (size > body->size) refuse_counts(connection);
  *body = (Bytes){body->data + size, body->size - (size_t)size};
  return body->data - size;
}

static const void *take_words(Connection *connection, Bytes *body, uint32_t count) {
  return take_bytes(connection, body, 4 * (uint64_t)count);
}

static const char *take_text(Connection *connection, Bytes *body, uint32_t size) {
  const char *text = take_bytes(connection, body, size);
  if (size && strnlen(text, size) != size - 1) refuse_counts(connection);
  return size ? text : NULL;
}

static skd_request read_request(Connection *connection, const Start *given, Bytes rest) {
  skd_request request = {
      .size = sizeof request,
      .id_count = given->id_count,
      .max_tokens = given->max_tokens,
      .flags = given->flags | (given->logit_rows ? SKD_WITH_LOGITS : 0),
      .forced_count = given->forced_count,
      .threads = given->threads,
      .prefill_threads = given->prefill_threads,
      .shared_count = given->shared_count,
      .disk_megabytes = given->disk_megabytes,
      .stable_count = given->stable_count,
      .sample_count = given->sample_count,
      .kept_samples = given->kept_samples,
      .seed = (uint64_t)given->seed_high << 32 | given->seed_low,
      .temperature = given->temperature,
      .top_p = given->top_p,
      .min_p = given->min_p,
      .repetition_penalty = given->repetition_penalty,
      .presence_penalty = given->presence_penalty,
      .frequency_penalty = given->frequency_penalty,
      .top_k = given->top_k,
      .suppressed_count = given->suppressed_count,
      .first_suppressed_count = given->first_suppressed_count,
      .alternative_count = given->alternative_count,
  };
  request.ids = take_words(connection, &rest, given->id_count);
  request.forced_ids = take_words(connection, &rest, given->forced_count);
  request.suppressed_ids = take_words(connection, &rest, given->suppressed_count);
  request.first_suppressed_ids = take_words(connection, &rest, given->first_suppressed_count);
  request.samples = take_words(connection, &rest, given->sample_count);
  request.schema = take_text(connection, &rest, given->schema_size);
  request.reply_form = take_text(connection, &rest, given->reply_form_size);
  request.begun = take_text(connection, &rest, given->begun_size);
  if (rest.size) refuse_counts(connection);
  return request;
}

static void answer_probe(Connection *connection, Header header) {
  skd_error error = {.size = sizeof error};
  skd_status status = probe_kernels(connection->model, &error);
  int32_t words[] = {0, 0};
  if (status == SKD_OK)
    send_message(connection, (Header){END, header.session, header.request, 0}, BYTES_OF(words),
                 (Bytes){0});
  else
    send_failure(connection, header.session, header.request, status, error.message);
}

static void start(Connection *connection, Header header) {
  Bytes body = {connection->body.items, header.size};
  const Start *given = take_bytes(connection, &body, sizeof *given);
  skd_request request = read_request(connection, given, body);
  if (header.session == PROBE_SESSION) {
    answer_probe(connection, header);
    return;
  }
  Slot *slot;
  skd_error error = {.size = sizeof error};
  skd_status status = open_slot(connection, header.session, &slot, &error);
  if (status == SKD_OK) {
    status = skd_start(slot->session, &request, &error);
    *slot =
        (Slot){header.session, header.request, given->logit_rows, status == SKD_OK, slot->session};
  }
  if (status != SKD_OK)
    send_failure(connection, header.session, header.request, status, error.message);
}

// Every request gets a last message, so that no client waits for ever on one that was dropped.
static void drop_request(Connection *connection, const Slot *slot) {
  if (slot && slot->is_running)
    send_failure(connection, slot->number, slot->request, SKD_INVALID,
                 "the request's session was closed, or began another request");
}

// Returns false once stdin has ended.
static bool take_message(Connection *connection) {
  Header header;
  if (!receive(&header, sizeof header)) return false;
  if (header.kind < START || header.kind > CLOSE || header.size > LARGEST_MESSAGE)
    fail(&connection->trap, SKD_INVALID,
         "protocol error: a message of kind %" PRIu32 " and %" PRIu32 " bytes", header.kind,
         header.size);
  if (!receive(reserve(&connection->trap, &connection->body, header.size, 1), header.size))
    return false;
  Slot *slot = find_slot(connection, header.session);
  if (header.kind != CANCEL) drop_request(connection, slot);
  if (header.kind == START) {
    start(connection, header);
  } else if (slot && header.kind == CLOSE) {
    skd_session_close(slot->session);
    *slot = ((Slot *)connection->slots.items)[--connection->slots.count];
  } else if (slot && slot->request == header.request) {
    skd_cancel(slot->session);
  }
  return true;
}

static void send_token(Connection *connection, Slot *slot, const skd_event *event) {
  Token token = {event->token,
                 (uint32_t)event->cached_count,
                 (uint32_t)event->finish,
                 (uint32_t)event->step_count,
                 event->logprob,
                 .alternative_count = (uint32_t)event->alternative_count};
  for (size_t i = 0; i < event->alternative_count; i++)
    token.alternatives[i] = event->alternatives[i];
  Bytes used = {(const uint8_t *)&token,
                offsetof(Token, alternatives) + event->alternative_count * sizeof(skd_alternative)};
  Bytes logits = {(const uint8_t *)event->logits,
                  slot->logit_rows ? connection->vocab_size * sizeof(float) : 0};
  slot->logit_rows -= slot->logit_rows > 0;
  send_message(connection, (Header){TOKEN, slot->number, slot->request, 0}, used, logits);
}

static void advance(Connection *connection, Slot *slot) {
  skd_event event = {.size = sizeof event};
  skd_error error = {.size = sizeof error};
  skd_status status = skd_next(slot->session, &event, &error);
  slot->is_running = status == SKD_OK && event.kind != SKD_END;
  if (status != SKD_OK) {
    send_failure(connection, slot->number, slot->request, status, error.message);
  } else if (event.kind == SKD_TOKEN) {
    send_token(connection, slot, &event);
  } else if (event.kind == SKD_END) {
    int32_t words[] = {event.finish, (int32_t)event.cached_count};
    send_message(connection, (Header){END, slot->number, slot->request, 0}, BYTES_OF(words),
                 (Bytes){0});
  }
}

// Returns whether any request is still running.
static bool advance_all(Connection *connection) {
  bool is_busy = false;
  for (size_t i = 0; i < connection->slots.count; i++) {
    Slot *slot = (Slot *)connection->slots.items + i;
    if (slot->is_running) advance(connection, slot);
    is_busy |= slot->is_running;
  }
  return is_busy;
}

static bool has_input(void) {
  return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0) > 0;
}

static const char *option(const Connection *connection, const char *name) {
  for (int i = 0; i < connection->count; i++)
    if (strncmp(connection->arguments[i], name, strlen(name)) == 0)
      return connection->arguments[i] + strlen(name);
  return NULL;
}

static uint32_t number_option(Connection *connection, const char *name) {
  const char *text = option(connection, name);
  uint32_t number = 0;
  if (text && !parse_uint32(bytes_of(text), &number))
    fail(&connection->trap, SKD_INVALID, "%s takes a whole number", name);
  return number;
}

static void check_options(Connection *connection) {
  static const char *const known[] = {
      "--protocol=",  "--steps=",     "--model=",    "--weights=",
      "--cache-dir=", "--cache-key=", "--cache-mb=", "--vocabulary="};
  uint32_t protocol = number_option(connection, "--protocol=");
  if (protocol != PROTOCOL_VERSION)
    fail(&connection->trap, SKD_UNSUPPORTED,
         "protocol version mismatch: the caller speaks version %" PRIu32 ", and skd %s version %d",
         protocol, skd_version(), PROTOCOL_VERSION);
  for (int i = 0; i < connection->count; i++) {
    size_t j = 0;
    while (j < COUNT(known) && strncmp(connection->arguments[i], known[j], strlen(known[j])) != 0)
      j++;
    if (j == COUNT(known))
      fail(&connection->trap, SKD_INVALID, "cannot use %s; see --help", connection->arguments[i]);
  }
  if (!option(connection, "--model=")) fail(&connection->trap, SKD_INVALID, "--model is needed");
}

static void open_named_model(Connection *connection) {
  skd_model_options options = {
      .size = sizeof options,
      .weights_path = option(connection, "--weights="),
      .vocabulary_path = option(connection, "--vocabulary="),
      .cache_dir = option(connection, "--cache-dir="),
      .cache_key = option(connection, "--cache-key="),
      .cache_bytes = smaller(number_option(connection, "--cache-mb="), SIZE_MAX >> 20) << 20,
  };
  uint32_t steps = number_option(connection, "--steps=");
  skd_error error = {.size = sizeof error};
  skd_model_info info = {.size = sizeof info};
  skd_status status =
      skd_model_open(option(connection, "--model="), &options, &connection->model, &error);
  if (status == SKD_OK) status = skd_model_get_info(connection->model, &info, &error);
  if (status != SKD_OK) fail(&connection->trap, status, "%s", error.message);
  if (steps && steps != info.step_version)
    fail(&connection->trap, SKD_UNSUPPORTED,
         "step entry version mismatch: the manifest says version %" PRIu32
         ", and its module and skd %s have version %zu",
         steps, skd_version(), info.step_version);
  connection->vocab_size = info.vocab_size;
}

// A GPU's driver may print a banner, which must not mix with the messages.
static void keep_stdout_for_answers(Connection *connection) {
  connection->answers = fdopen(dup(STDOUT_FILENO), "wb");
  if (!connection->answers || dup2(STDERR_FILENO, STDOUT_FILENO) < 0)
    fail(&connection->trap, SKD_INVALID, "cannot answer: %s", strerror(errno));
}

static Device *watched_device;

static void serve(void *context) {
  Connection *connection = context;
  check_options(connection);
  keep_stdout_for_answers(connection);
  open_named_model(connection);
  watched_device = connection->model->vm.device;
  uint32_t ready[] = {PROTOCOL_VERSION, (uint32_t)getpid()};
  send_message(connection, (Header){.kind = READY}, BYTES_OF(ready), (Bytes){0});
  for (bool is_busy = false;; is_busy = advance_all(connection))
    for (bool waits = !is_busy; waits || has_input(); waits = false)
      if (!take_message(connection)) return;
}

int serve_connection(int count, char **arguments) {
  Connection connection = {.count = count, .arguments = arguments};
  report_faults(&watched_device);
  int status = attempt(&connection.trap, serve, &connection) ? report(connection.trap.message) : 0;
  watched_device = NULL;
  skd_model_close(connection.model);
  if (connection.answers) fclose(connection.answers);
  free(connection.slots.items);
  free(connection.body.items);
  return status;
}

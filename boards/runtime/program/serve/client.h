// One connection while a request is in progress, in either protocol: its bytes, and what it holds.
#pragma once

#include "program/serve/server.h"
#include "speech/wav.h"
#include "text/json_text.h"

enum { LONGEST_HEAD = 1 << 14, LARGEST_AUDIO = 25 << 20, PATIENCE_SECONDS = 10 };

typedef struct {
  Trap trap;
  Arena arena;
  Server *server;
  int socket;

  uint8_t input[LONGEST_HEAD];
  size_t start, end;  // of what has been received, and not yet taken
  int64_t deadline;   // for receiving, in nanoseconds
  Array body, output, scratch;

  // Having no more to send looks like hanging up. Only sending something tells them apart.
  const char *probe;
  bool was_probed, has_left;
  int status;        // HTTP's, if refuse() ended the request
  const char *code;  // OpenAI's, or NULL

  struct Waiter {
    struct Waiter *next;
  } waiter;
  Served *served;  // whose queue it is in, or NULL
  skd_session *session;
  skd_listener *listener;
  WavReader wav;
  Array samples, scores;
  int converter, converted, complaints;  // ffmpeg's process, stdout and stderr, or 0
  bool heeds_complaints;
} Client;

// client.c

_Noreturn void refuse(Client *client, int status, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
// Fails if the library did.
void require(Client *client, skd_status status, const skd_error *error);
// Fails if the client has hung up, or the server is stopping.
void require_client(Client *client);
// Returns a copy of the result that ends a reply or a transcript.
const Json *read_result(Client *client, const skd_event *end);
// Frees all that the request holds.
void end_request_of(Client *client);

void allow_seconds(Client *client, int seconds);
// Returns a line without its break. It lasts until the next call.
Bytes receive_line(Client *client);
// Adds bytes to `body`, which may grow to `most`.
void receive_body(Client *client, uint64_t size, size_t most);
void drop_body(Client *client, size_t kept_size);
// Reads and drops what a refused client still sends. Closing at once could destroy the answer.
void linger(Client *client);

// These add to `output`.
void put(Client *client, const char *format, ...) __attribute__((format(printf, 2, 3)));
void put_string(Client *client, const char *before, Bytes text);  // as JSON, mended if not UTF-8
void put_number(Client *client, const char *before, double number);
// Sends the three, and empties `output`.
void send_output(Client *client, const char *before, const char *after);

// models.c

// Waits for the turn, and moves to the live release. end_request_of gives the turn back.
Served *take_model(Client *client, ModelKind kind);
void give_model_back(Client *client);
// Never waits for a request.
ModelFacts model_facts(Client *client, ModelKind kind);
void open_models(Client *client);
void close_model(Served *served);

// chats.c. Returns the session whose cache suits these messages. They are NULL for plain text.
skd_session *choose_session(Client *client, const Json *messages, bool is_streamed);

// hearing.c. The first two need the speech model's turn, and give it back. They return the
// listener's result.
const Json *hear_file(Client *client, Bytes file, skd_listener_options options);
const Json *hear_pcm(Client *client, Bytes frames, PcmFormat format, const char *language);
Bytes spoken_text(Client *client, const Json *result);  // on one line

// ffmpeg.c

// Returns ffmpeg's name for the file's format, or NULL if it is none that we pass on.
const char *compressed_format(Bytes file);
// `converted` then gives a WAV file.
void start_converter(Client *client, Bytes file, const char *format);
bool end_converter(Client *client);  // whether it succeeded

// metrics.c
int status_of_failure(const Client *client);
void count_request(Client *client, bool has_failed);

// routes.c and wyoming.c. Each serves one request, and returns whether another may follow.
bool serve_http(Client *client);
bool serve_wyoming(Client *client);

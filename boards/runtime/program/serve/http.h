// HTTP/1.1: one request and its response.
#pragma once

#include "program/serve/client.h"

typedef struct {
  Client *client;
  Bytes method, path;  // The path is decoded, and has no query.
  Bytes headers;       // lines of NAME:VALUE
  bool is_old;         // HTTP/1.0, which has no chunks
  bool keeps_alive, has_unread_body, is_streaming;
  const char *extra_headers;  // for the response, each with its line break
} Exchange;

// http.c
void receive_head(Exchange *exchange);
// The value has no data if the header is absent. One that is repeated is refused.
Bytes header_of(const Exchange *exchange, const char *name);
bool is_same_word(Bytes text, const char *word);  // in any case
Bytes receive_http_body(Exchange *exchange, size_t most);
void add_header(Exchange *exchange, const char *name, Bytes value);

// These send the client's `output`.
void respond(Exchange *exchange, int status, const char *type);
void start_events(Exchange *exchange);  // `output` must be empty.
void send_event(Exchange *exchange);
void end_events(Exchange *exchange);

#define JSON_TYPE "application/json"

// multipart.c
typedef struct Part {
  Bytes name, content;
  const struct Part *next;
} Part;
const Part *read_form(Client *client, Bytes content_type, Bytes body);

// The routes that have files of their own.
void complete_chat(Exchange *exchange);  // completions.c
void complete_text(Exchange *exchange);
void transcribe(Exchange *exchange);    // transcriptions.c
void give_metrics(Exchange *exchange);  // metrics.c

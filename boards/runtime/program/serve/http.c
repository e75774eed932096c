#include "program/serve/http.h"

#include <stdio.h>
#include <strings.h>

#include "text/calls/scan.h"

bool is_same_word(Bytes text, const char *word) {
  return text.size == strlen(word) && strncasecmp((const char *)text.data, word, text.size) == 0;
}

static Bytes decoded_path(Client *client, Bytes target) {
  Bytes given = take_until(&target, '?');
  uint8_t *path = keep(&client->trap, &client->arena, given.size + 1, 1);
  size_t size = 0;
  for (size_t at = 0; at < given.size; at++) {
    bool may_escape = given.data[at] == '%' && given.size - at > 2;
    int high = may_escape ? hex_digit(given.data[at + 1]) : -1;
    int low = may_escape ? hex_digit(given.data[at + 2]) : -1;
    bool is_escape = high >= 0 && low >= 0;
    path[size++] = is_escape ? (uint8_t)(high << 4 | low) : given.data[at];
    at += 2u * is_escape;
  }
  return (Bytes){path, size};
}

// Lines count against one limit, so that a head or a trailer cannot go on for ever.
static Bytes receive_head_line(Client *client, size_t *total) {
  Bytes line = receive_line(client);
  if ((*total += line.size + 2) > LONGEST_HEAD)
    refuse(client, 431, NULL, "The headers are over 16 KiB.");
  for (size_t i = 0; i < line.size; i++)
    if ((line.data[i] < ' ' && line.data[i] != '\t') || line.data[i] == 0x7f)
      refuse(client, 400, NULL, "This is not HTTP. Does the address say https?");
  return line;
}

void receive_head(Exchange *exchange) {
  Client *client = exchange->client;
  size_t total = 0;
  Bytes line;
  allow_seconds(client, PATIENCE_SECONDS);
  while (!(line = receive_head_line(client, &total)).size) continue;
  line = keep_bytes(&client->trap, &client->arena, line);
  exchange->method = take_until(&line, ' ');
  exchange->path = decoded_path(client, take_until(&line, ' '));
  exchange->is_old = equals(line, "HTTP/1.0");
  if (!exchange->is_old && !equals(line, "HTTP/1.1"))
    refuse(client, 400, NULL, "The request is not HTTP/1.1.");

  client->scratch.count = 0;
  while ((line = receive_head_line(client, &total)).size) {
    size_t end = place_among(line, 0, ": \t");
    if (!end || !is_byte_among(line, end, ":")) refuse(client, 400, NULL, "A header has no name.");
    write_bytes(&client->trap, line, &client->scratch);
    write_text(&client->trap, "\n", &client->scratch);
  }
  exchange->headers = keep_bytes(&client->trap, &client->arena, bytes_in(&client->scratch));
  Bytes length = header_of(exchange, "content-length");
  bool is_chunked = header_of(exchange, "transfer-encoding").data;
  if (length.data && is_chunked)
    refuse(client, 400, NULL, "Give either Content-Length or Transfer-Encoding.");
  exchange->has_unread_body = is_chunked || (length.data && !equals(length, "0"));
  exchange->keeps_alive = !exchange->is_old;
  for (Bytes options = header_of(exchange, "connection"); options.size;)
    if (is_same_word(without_spaces(take_until(&options, ',')), "close"))
      exchange->keeps_alive = false;
}

Bytes header_of(const Exchange *exchange, const char *name) {
  Bytes found = {0};
  for (Bytes rest = exchange->headers; rest.size;) {
    Bytes line = take_until(&rest, '\n');
    if (!is_same_word(take_until(&line, ':'), name)) continue;
    if (found.data) refuse(exchange->client, 400, NULL, "The header %s is repeated.", name);
    found = without_spaces(line);
  }
  return found;
}

// A size too large for any limit stays so.
static uint64_t read_size(Client *client, Bytes digits, int base) {
  uint64_t size = 0;
  bool is_number = digits.size;
  for (size_t i = 0; i < digits.size; i++) {
    int digit = hex_digit(digits.data[i]);
    is_number &= digit >= 0 && digit < base;
    if (is_number && size <= UINT32_MAX) size = size * (unsigned)base + (unsigned)digit;
  }
  if (!is_number) refuse(client, 400, NULL, "The body's length is not a number.");
  return size;
}

static void receive_chunks(Client *client, size_t most) {
  for (;;) {
    Bytes line = receive_line(client);
    uint64_t size = read_size(client, without_spaces(take_until(&line, ';')), 16);
    if (!size) break;
    receive_body(client, size, most);
    if (receive_line(client).size) refuse(client, 400, NULL, "A chunk is longer than it says.");
  }
  for (size_t total = 0; receive_head_line(client, &total).size;) continue;
}

Bytes receive_http_body(Exchange *exchange, size_t most) {
  Client *client = exchange->client;
  Bytes coding = header_of(exchange, "transfer-encoding");
  Bytes length = header_of(exchange, "content-length");
  Bytes compression = header_of(exchange, "content-encoding");
  if ((coding.data && !is_same_word(coding, "chunked")) ||
      (compression.data && !is_same_word(compression, "identity")))
    refuse(client, 415, NULL, "A compressed request cannot be read.");
  uint64_t size = length.data ? read_size(client, length, 10) : 0;
  if (size <= most && !exchange->is_old &&
      is_same_word(header_of(exchange, "expect"), "100-continue"))
    send_output(client, "HTTP/1.1 100 Continue\r\n\r\n", "");
  allow_seconds(client, PATIENCE_SECONDS);
  if (coding.data)
    receive_chunks(client, most);
  else
    receive_body(client, size, most);
  exchange->has_unread_body = false;
  return bytes_in(&client->body);
}

void add_header(Exchange *exchange, const char *name, Bytes value) {
  Client *client = exchange->client;
  exchange->extra_headers = keep_text(&client->trap, &client->arena, "%s%s: %.*s\r\n",
                                      exchange->extra_headers, name, TEXT(value));
}

static const char *phrase_of(int status) {
  return status < 300 ? "OK" : status < 500 ? "Refused" : "Failed";
}

// The probe is the first letter of a response.
static void send_head(Exchange *exchange, int status, const char *type, const char *framing) {
  Client *client = exchange->client;
  exchange->keeps_alive &= !exchange->has_unread_body;
  const char *head = keep_text(&client->trap, &client->arena,
                               "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nCache-Control: no-store\r\n"
                               "X-Content-Type-Options: nosniff\r\n%s%s%s\r\n",
                               status, phrase_of(status), type, framing, exchange->extra_headers,
                               exchange->keeps_alive ? "" : "Connection: close\r\n");
  if (equals(exchange->method, "HEAD")) client->output.count = 0;
  send_output(client, head + client->was_probed, "");
}

void respond(Exchange *exchange, int status, const char *type) {
  char length[48];
  snprintf(length, sizeof length, "Content-Length: %zu\r\n", exchange->client->output.count);
  send_head(exchange, status, type, length);
}

void start_events(Exchange *exchange) {
  // The first header stops nginx from holding the events back.
  send_head(exchange, 200, "text/event-stream",
            exchange->is_old ? "X-Accel-Buffering: no\r\n"
                             : "X-Accel-Buffering: no\r\nTransfer-Encoding: chunked\r\n");
  exchange->is_streaming = true;
  exchange->client->probe = exchange->is_old ? ":\n\n" : "3\r\n:\n\n\r\n";
  exchange->client->was_probed = false;
}

void send_event(Exchange *exchange) {
  char opening[32];
  snprintf(opening, sizeof opening,
           "%zx\r\ndata: ", exchange->client->output.count + strlen("data: \n\n"));
  send_output(exchange->client, exchange->is_old ? "data: " : opening,
              exchange->is_old ? "\n\n" : "\n\n\r\n");
}

void end_events(Exchange *exchange) {
  put(exchange->client, "[DONE]");
  send_event(exchange);
  if (!exchange->is_old) send_output(exchange->client, "0\r\n\r\n", "");
}

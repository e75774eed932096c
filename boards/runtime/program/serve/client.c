#include "program/serve/client.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "os/threads.h"
#include "text/characters.h"

enum {
  ALL_BODIES = 48 << 20,
  SLOWEST_UPLOAD = 8 << 10,  // bytes a second
  LINGER_SECONDS = 2,
};
static const int64_t SECOND = 1000000000;

void refuse(Client *client, int status, const char *code, const char *format, ...) {
  char message[SKD_MESSAGE_SIZE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  client->status = status;
  client->code = code;
  fail(&client->trap, SKD_INVALID, "%s", message);
}

void require(Client *client, skd_status status, const skd_error *error) {
  if (!status) return;
  if (status == SKD_DEVICE_FAILED) {
    skd_listener_close(client->listener);
    client->listener = NULL;
    client->session = NULL;
    close_model(client->served);  // The next request opens it again.
  }
  fail(&client->trap, status, "%s", error->message);
}

static _Noreturn void lose(Client *client) {
  client->has_left = true;
  fail(&client->trap, SKD_INVALID, "the client has left");
}

static _Noreturn void refuse_to_go_on(Client *client) {
  refuse(client, 503, "shutting_down", "The server is stopping.");
}

// Returns false once the deadline has passed.
static bool await(Client *client, short event, int64_t deadline) {
  struct pollfd watched[] = {{client->socket, event, 0}, {client->server->stop[0], POLLIN, 0}};
  for (int64_t left; (left = deadline - nanoseconds()) > 0;) {
    if (poll(watched, COUNT(watched), (int)(left / 1000000 + 1)) <= 0) continue;
    if (watched[0].revents) return true;
    refuse_to_go_on(client);
  }
  return false;
}

static void send_all(Client *client, Bytes bytes) {
  int64_t deadline = nanoseconds() + PATIENCE_SECONDS * SECOND;
  while (bytes.size) {
    ssize_t sent = send(client->socket, bytes.data, bytes.size, MSG_NOSIGNAL | MSG_DONTWAIT);
    client->has_left = true;  // After a part of a message, no error can be sent.
    if (sent < 0 && (errno != EAGAIN || !await(client, POLLOUT, deadline))) lose(client);
    client->has_left = false;
    if (sent <= 0) continue;
    bytes = slice_from(&client->trap, bytes, (size_t)sent);
    deadline += sent * SECOND / SLOWEST_UPLOAD;
  }
}

void require_client(Client *client) {
  struct pollfd watched[] = {{client->socket, POLLRDHUP, 0}, {client->server->stop[0], POLLIN, 0}};
  if (poll(watched, COUNT(watched), 0) <= 0) return;
  if (watched[1].revents) refuse_to_go_on(client);
  if (watched[0].revents & (POLLHUP | POLLERR)) lose(client);
  if (client->was_probed) return;
  client->was_probed = true;
  send_all(client, bytes_of(client->probe));
  require_client(client);
}

const Json *read_result(Client *client, const skd_event *end) {
  Bytes text = keep_bytes(&client->trap, &client->arena, bytes_of(end->result));
  return read_json_of_any_size(&client->trap, &client->arena, "the result", text);
}

void drop_body(Client *client, size_t kept_size) {
  pthread_mutex_lock(&client->server->lock);
  client->server->body_bytes -= client->body.count - kept_size;
  pthread_mutex_unlock(&client->server->lock);
  client->body.count = kept_size;
}

void end_request_of(Client *client) {
  if (client->converter) kill(client->converter, SIGKILL);
  end_converter(client);
  give_model_back(client);
  drop_body(client, 0);
  free_wav_reader(&client->wav);
  client->wav = (WavReader){0};
  Array *arrays[] = {&client->body, &client->output, &client->scratch, &client->samples,
                     &client->scores};
  for (size_t i = 0; i < COUNT(arrays); i++) {
    free(arrays[i]->items);
    *arrays[i] = (Array){0};
  }
  free_arena(&client->arena);
  client->was_probed = false;
  client->status = 0;
  client->code = NULL;
}

void allow_seconds(Client *client, int seconds) {
  client->deadline = nanoseconds() + seconds * SECOND;
}

static void receive_more(Client *client) {
  memmove(client->input, client->input + client->start, client->end - client->start);
  client->end -= client->start;
  client->start = 0;
  if (client->end == sizeof client->input) refuse(client, 431, NULL, "A line is over 16 KiB.");
  if (!await(client, POLLIN, client->deadline))
    refuse(client, 408, NULL, "The request came too slowly.");
  ssize_t count = recv(client->socket, client->input + client->end,
                       sizeof client->input - client->end, MSG_DONTWAIT);
  if (count == 0 || (count < 0 && errno != EAGAIN)) lose(client);
  if (count > 0) client->end += (size_t)count;
}

Bytes receive_line(Client *client) {
  const uint8_t *end;
  size_t searched = 0;
  while (!(end = memchr(client->input + client->start + searched, '\n',
                        client->end - client->start - searched))) {
    searched = client->end - client->start;
    receive_more(client);
  }
  Bytes line = {client->input + client->start, (size_t)(end - client->input) - client->start};
  client->start += line.size + 1;
  line.size -= line.size && end[-1] == '\r';
  return line;
}

// Memory is counted as it arrives, so that a promise of a large body holds none.
static void add_to_body(Client *client, size_t size) {
  Server *server = client->server;
  append(&client->trap, &client->body, client->input + client->start, size, 1);
  client->start += size;
  client->deadline += (int64_t)size * SECOND / SLOWEST_UPLOAD;
  pthread_mutex_lock(&server->lock);
  bool is_full = (server->body_bytes += size) > ALL_BODIES;
  pthread_mutex_unlock(&server->lock);
  if (is_full) refuse(client, 503, "overloaded", "The server holds too many uploads. Try again.");
}

void receive_body(Client *client, uint64_t size, size_t most) {
  if (client->body.count > most || size > most - client->body.count)
    refuse(client, 413, NULL, "The request is over the limit of %zu MiB.", most >> 20);
  while (size) {
    if (client->start == client->end) receive_more(client);
    size_t taken = smaller((size_t)size, client->end - client->start);
    add_to_body(client, taken);
    size -= taken;
  }
}

static void drain(void *context) {
  Client *client = context;
  for (allow_seconds(client, LINGER_SECONDS);; receive_more(client)) client->start = client->end;
}

void linger(Client *client) {
  if (!client->has_left && shutdown(client->socket, SHUT_WR) == 0)
    attempt(&client->trap, drain, client);
}

void put(Client *client, const char *format, ...) {
  Array *output = &client->output;
  va_list arguments;
  va_start(arguments, format);
  size_t size = (size_t)vsnprintf(NULL, 0, format, arguments);
  va_end(arguments);
  char *text = reserve(&client->trap, output, output->count + size + 1, 1);
  va_start(arguments, format);
  vsnprintf(text + output->count, size + 1, format, arguments);
  va_end(arguments);
  output->count += size;
}

void put_string(Client *client, const char *before, Bytes text) {
  Trap *trap = &client->trap;
  client->scratch.count = 0;
  while (text.size) {
    Bytes rest = text;
    bool is_valid = take_character(&rest) != UINT32_MAX;
    size_t size = is_valid ? text.size - rest.size : 1;
    write_bytes(trap, is_valid ? slice(trap, text, 0, size) : bytes_of("?"), &client->scratch);
    text = slice_from(trap, text, size);
  }
  write_text(trap, before, &client->output);
  write_json_string(trap, bytes_in(&client->scratch), &client->output);
}

void put_number(Client *client, const char *before, double number) {
  write_text(&client->trap, before, &client->output);
  write_float(&client->trap, number, &client->output);
}

void send_output(Client *client, const char *before, const char *after) {
  Array *whole = &client->scratch;
  whole->count = 0;
  write_text(&client->trap, before, whole);
  write_bytes(&client->trap, bytes_in(&client->output), whole);
  write_text(&client->trap, after, whole);
  client->output.count = 0;
  send_all(client, bytes_in(whole));
}

// `skd relay ADDRESS...` carries many connections over stdin and stdout, for `skdeploy serve`. So
// SSH need not forward ports. deploy/release/tunnel.py is the other end.
//
// A frame is a connection's number (32 bits), a kind (16) and a size (16), then that many bytes.
#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "program/program.h"
#include "program/run.h"
#include "program/serve/addresses.h"
#include "program/serve/server.h"

// OPEN's one byte is the index of an address. After END the host sends no more, but still listens.
enum { OPEN, DATA, END, CLOSE };
enum { MOST_LINKS = 2 * MOST_CONNECTIONS };

typedef struct {
  uint32_t number;
  uint16_t kind, size;
  uint8_t data[UINT16_MAX];
} Frame;
static const size_t HEAD_SIZE = offsetof(Frame, data);

typedef struct {
  Trap trap;
  int address_count;
  char **addresses;
  struct pollfd watched[1 + MOST_LINKS];  // stdin, then the links
  uint32_t numbers[1 + MOST_LINKS];
  size_t count;
  Frame in, out;
  size_t unsent;  // of the data in `in`. While there is any, stdin waits.
} Relay;

static bool transfer(int file, void *bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    uint8_t *rest = (uint8_t *)bytes + done;
    ssize_t count =
        file == STDIN_FILENO ? read(file, rest, size - done) : write(file, rest, size - done);
    if (count <= 0) return false;
    done += (size_t)count;
  }
  return true;
}

static void send_frame(Relay *relay, uint32_t number, uint16_t kind, size_t size) {
  relay->out.number = number;
  relay->out.kind = kind;
  relay->out.size = (uint16_t)size;
  if (!transfer(STDOUT_FILENO, &relay->out, HEAD_SIZE + size)) _exit(0);
}

// Returns 0 for a connection that has been closed.
static size_t link_of(const Relay *relay, uint32_t number) {
  size_t at = relay->count - 1;
  while (at && relay->numbers[at] != number) at--;
  return at;
}

static void close_link(Relay *relay, size_t at) {
  close(relay->watched[at].fd);
  relay->watched[at] = relay->watched[--relay->count];
  relay->numbers[at] = relay->numbers[relay->count];
}

static void open_link(Relay *relay) {
  const Frame *frame = &relay->in;
  if (frame->size != 1 || frame->data[0] >= relay->address_count)
    fail(&relay->trap, SKD_INVALID, "a frame names no address");
  Address address = read_address(&relay->trap, relay->addresses[frame->data[0]]);
  int socket = relay->count < COUNT(relay->watched) ? connect_to(&address) : -1;
  if (socket < 0) {
    send_frame(relay, frame->number, CLOSE, 0);
    return;
  }
  relay->numbers[relay->count] = frame->number;
  relay->watched[relay->count++] = (struct pollfd){socket, POLLIN, 0};
}

static bool take_frame(Relay *relay) {
  Frame *frame = &relay->in;
  if (!transfer(STDIN_FILENO, frame, HEAD_SIZE) ||
      !transfer(STDIN_FILENO, frame->data, frame->size))
    return false;
  size_t at = link_of(relay, frame->number);
  if (frame->kind == OPEN) open_link(relay);
  if (frame->kind == DATA) relay->unsent = frame->size;
  if (frame->kind == END && at) shutdown(relay->watched[at].fd, SHUT_WR);
  if (frame->kind == CLOSE && at) close_link(relay, at);
  return true;
}

static void pass_data_on(Relay *relay) {
  size_t at = link_of(relay, relay->in.number);
  ssize_t sent = at ? send(relay->watched[at].fd, relay->in.data + relay->in.size - relay->unsent,
                           relay->unsent, MSG_NOSIGNAL | MSG_DONTWAIT)
                    : 0;
  if (sent > 0) relay->unsent -= (size_t)sent;
  if (!at || (sent < 0 && errno != EAGAIN)) relay->unsent = 0;
  if (at) relay->watched[at].events = relay->unsent ? POLLIN | POLLOUT : POLLIN;
}

static void run(void *context) {
  Relay *relay = context;
  for (;;) {
    if (relay->unsent) pass_data_on(relay);
    relay->watched[0] = (struct pollfd){relay->unsent ? -1 : STDIN_FILENO, POLLIN, 0};
    if (poll(relay->watched, relay->count, -1) < 0)
      fail(&relay->trap, SKD_NO_MEMORY, "poll failed");
    for (size_t at = relay->count - 1; at; at--) {
      if (!(relay->watched[at].revents & ~POLLOUT)) continue;
      ssize_t size = read(relay->watched[at].fd, relay->out.data, sizeof relay->out.data);
      send_frame(relay, relay->numbers[at], size > 0 ? DATA : CLOSE, size > 0 ? (size_t)size : 0);
      if (size <= 0) close_link(relay, at);
    }
    if (relay->watched[0].revents && !take_frame(relay)) return;
  }
}

int relay_command(int count, char **arguments) {
  static Relay relay;
  relay.address_count = count;
  relay.addresses = arguments;
  relay.count = 1;
  return attempt(&relay.trap, run, &relay) ? note_error(relay.trap.message) : 0;
}

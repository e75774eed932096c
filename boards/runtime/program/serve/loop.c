// Accepts connections, and starts a thread for one that has something to say.
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "os/threads.h"
#include "program/serve/addresses.h"
#include "program/serve/client.h"

enum {
  STACK_BYTES = 2 << 20,
  SPARE_WORKERS =
      32,  // beyond those that fill the queues, for utterances, health, listings and refusals
  IDLE_MILLISECONDS = 120000,
  RETRY_MILLISECONDS = 100,
};
enum { STOP, WAKE, FIRST_LISTENER, FIRST_CONNECTION = FIRST_LISTENER + PROTOCOL_COUNT };

void wake_server(Server *server) {
  if (write(server->wake[1], "", 1) < 0) return;  // A full pipe wakes it too.
}

static void *work(void *context) {
  Connection *connection = context;
  Server *server = connection->server;
  Client client = {.server = server, .socket = connection->socket};
  bool goes_on;
  do {
    goes_on = (connection->protocol == HTTP ? serve_http : serve_wyoming)(&client);
    end_request_of(&client);
  } while (goes_on && client.start < client.end);
  if (!goes_on) linger(&client);
  pthread_mutex_lock(&server->lock);
  connection->fate = goes_on ? KEPT : ENDED;
  pthread_mutex_unlock(&server->lock);
  wake_server(server);
  return NULL;
}

static int64_t milliseconds(void) { return nanoseconds() / 1000000; }

static void drop(Connection *connection) {
  close(connection->socket);
  connection->state = FREE;
}

// There are fewer workers than connections, so one of them is always free or idle.
void adopt_connection(Server *server, int socket, Protocol protocol) {
  Connection *chosen = NULL;
  for (Connection *each = server->connections; each < server->connections + MOST_CONNECTIONS;
       each++)
    if (each->state != BUSY &&
        (!chosen ||
         (chosen->state == IDLE && (each->state == FREE || each->idle_since < chosen->idle_since))))
      chosen = each;
  if (chosen->state == IDLE) drop(chosen);
  *chosen = (Connection){socket, protocol, IDLE, .idle_since = milliseconds(), .server = server};
}

// Both return false if the system is short of something.
static bool accept_one(Server *server, Protocol protocol) {
  int socket = accept4(server->listeners[protocol], NULL, NULL, SOCK_CLOEXEC);
  if (socket < 0) return errno == EAGAIN || errno == ECONNABORTED;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  if (may_connect(socket))
    adopt_connection(server, socket, protocol);
  else
    close(socket);
  return true;
}

static bool start_worker(Connection *connection) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  connection->fate = UNDECIDED;
  if (!pthread_create(&connection->thread, &attributes, work, connection)) connection->state = BUSY;
  pthread_attr_destroy(&attributes);
  return connection->state == BUSY;
}

// Takes back the connections whose threads have ended, and returns how many have not.
static size_t collect(Server *server) {
  size_t busy = 0;
  for (Connection *each = server->connections; each < server->connections + MOST_CONNECTIONS;
       each++) {
    if (each->state != BUSY) continue;
    pthread_mutex_lock(&server->lock);
    Fate fate = each->fate;
    pthread_mutex_unlock(&server->lock);
    busy += fate == UNDECIDED;
    if (fate == UNDECIDED) continue;
    pthread_join(each->thread, NULL);
    each->state = IDLE;
    each->idle_since = milliseconds();
    if (fate == ENDED) drop(each);
  }
  return busy;
}

static bool has_successor(Server *server) {
  pthread_mutex_lock(&server->lock);
  bool has_one = *server->next_hash;
  pthread_mutex_unlock(&server->lock);
  return has_one;
}

bool serve_until_told(Server *server) {
  size_t most_workers = KIND_COUNT * (server->settings.queue + 1) + SPARE_WORKERS;
  _Static_assert(KIND_COUNT * (LONGEST_QUEUE + 1) + SPARE_WORKERS < MOST_CONNECTIONS, "");
  struct pollfd watched[FIRST_CONNECTION + MOST_CONNECTIONS];
  for (bool is_stopping = false, is_short = false;;) {
    size_t busy = collect(server);
    // Until a moment with no request, this runtime serves the new release itself.
    if (!busy && (is_stopping || has_successor(server))) return !is_stopping;
    bool takes_more = !is_stopping && !is_short && busy < most_workers;
    int timeout = is_short ? RETRY_MILLISECONDS : -1;
    watched[STOP] = (struct pollfd){is_stopping ? -1 : server->stop[0], POLLIN, 0};
    watched[WAKE] = (struct pollfd){server->wake[0], POLLIN, 0};
    for (Protocol each = 0; each < PROTOCOL_COUNT; each++)
      watched[FIRST_LISTENER + each] =
          (struct pollfd){takes_more ? server->listeners[each] : -1, POLLIN, 0};
    for (size_t i = 0; i < MOST_CONNECTIONS; i++) {
      bool is_watched = takes_more && server->connections[i].state == IDLE;
      watched[FIRST_CONNECTION + i] =
          (struct pollfd){is_watched ? server->connections[i].socket : -1, POLLIN, 0};
      if (is_watched) timeout = IDLE_MILLISECONDS / 4;
    }
    if (poll(watched, COUNT(watched), timeout) < 0) {
      is_short = errno != EINTR;
      continue;
    }

    is_short = false;
    is_stopping |= watched[STOP].revents;
    for (char bytes[64]; watched[WAKE].revents && read(server->wake[0], bytes, sizeof bytes) > 0;)
      continue;
    for (size_t i = 0; i < MOST_CONNECTIONS; i++) {
      Connection *each = &server->connections[i];
      const struct pollfd *seen = &watched[FIRST_CONNECTION + i];
      if (seen->revents && busy < most_workers)
        is_short |= !start_worker(each), busy++;
      else if (seen->fd >= 0 && !seen->revents &&
               milliseconds() - each->idle_since > IDLE_MILLISECONDS)
        drop(each);
    }
    for (Protocol each = 0; each < PROTOCOL_COUNT; each++)
      if (watched[FIRST_LISTENER + each].revents) is_short |= !accept_one(server, each);
  }
}

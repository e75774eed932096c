#include "program/serve/addresses.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "text/calls/scan.h"

enum { BACKLOG = 256 };

static bool read_host(Bytes host, uint16_t port, Address *address) {
  char name[INET6_ADDRSTRLEN];
  bool is_v6 = is_byte_among(host, 0, "[") && has_ending(host, bytes_of("]"));
  if (is_v6) host = text_within(host, 1, host.size - 1);
  if (host.size >= sizeof name) return false;
  snprintf(name, sizeof name, "%.*s", TEXT(host));
  address->size = is_v6 ? sizeof address->v6 : sizeof address->v4;
  if (is_v6) {
    address->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port)};
    return inet_pton(AF_INET6, name, &address->v6.sin6_addr) == 1;
  }
  address->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
  const char *numbers = strcasecmp(name, "localhost") == 0 ? "127.0.0.1" : name;
  return inet_pton(AF_INET, numbers, &address->v4.sin_addr) == 1;
}

Address read_address(Trap *trap, const char *text) {
  Address address = {.text = text};
  if (strncmp(text, "unix:", 5) == 0) {
    if (!text[5] || strlen(text + 5) >= sizeof address.file.sun_path)
      fail(trap, SKD_INVALID, "The path in %.200s must have 1 to 107 bytes.", text);
    address.file.sun_family = AF_UNIX;
    strcpy(address.file.sun_path, text + 5);
    address.size = sizeof address.file;
    if (text[5] == '@') {
      address.file.sun_path[0] = '\0';
      address.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(text + 5));
    }
    return address;
  }
  const char *colon = strrchr(text, ':');
  uint32_t port;
  if (!colon || !parse_uint32(bytes_of(colon + 1), &port) || port > UINT16_MAX ||
      !read_host(text_within(bytes_of(text), 0, (size_t)(colon - text)), (uint16_t)port, &address))
    fail(trap, SKD_INVALID, "%.100s is not an address such as 0.0.0.0:8080 or [::1]:8080.", text);
  return address;
}

bool is_local(const Address *address) {
  if (address->any.sa_family == AF_INET) return ntohl(address->v4.sin_addr.s_addr) >> 24 == 127;
  return address->any.sa_family == AF_UNIX ||
         !memcmp(&address->v6.sin6_addr, &in6addr_loopback, sizeof in6addr_loopback);
}

bool names_loopback(Bytes host) {
  size_t end = place_among(host, is_byte_among(host, 0, "[") ? place_among(host, 0, "]") : 0, ":");
  Address address;
  return read_host(text_within(host, 0, end), 0, &address) && is_local(&address);
}

bool may_connect(int socket) {
  Address own = {.size = sizeof own.file};
  if (getsockname(socket, &own.any, &own.size) != 0) return false;
  if (own.any.sa_family != AF_UNIX || own.file.sun_path[0]) return true;
  struct ucred peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
         peer.uid == geteuid();
}

int connect_to(const Address *address) {
  int made = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (made < 0 || connect(made, &address->any, address->size) == 0) return made;
  int error = errno;
  close(made);
  errno = error;
  return -1;
}

// A server that was killed leaves its socket's file.
static void remove_if_dead(const Address *address) {
  struct stat status;
  if (lstat(address->file.sun_path, &status) != 0 || !S_ISSOCK(status.st_mode)) return;
  int answered = connect_to(address);
  if (answered >= 0)
    close(answered);
  else if (errno == ECONNREFUSED)
    unlink(address->file.sun_path);
}

int listen_at(Trap *trap, const Address *address) {
  if (address->any.sa_family == AF_UNIX) remove_if_dead(address);
  int made = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (made >= 0) setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
  if (made < 0 || bind(made, &address->any, address->size) != 0 || listen(made, BACKLOG) != 0)
    fail(trap, SKD_UNREADABLE, "Cannot listen at %.200s: %s.", address->text, strerror(errno));
  return made;
}

const char *bound_name(Trap *trap, Arena *arena, const Address *address, int socket) {
  Address bound = *address;
  if (address->any.sa_family == AF_UNIX || getsockname(socket, &bound.any, &bound.size) != 0)
    return address->text;
  int host_size = (int)(strrchr(address->text, ':') - address->text);
  in_port_t port = bound.any.sa_family == AF_INET ? bound.v4.sin_port : bound.v6.sin6_port;
  return keep_text(trap, arena, "%.*s:%d", host_size, address->text, ntohs(port));
}

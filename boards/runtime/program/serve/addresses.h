// Addresses to listen at: HOST:PORT, where HOST is localhost or in numbers, or unix:PATH.
// unix:@NAME is a socket without a file, for Android, whose shell may not make one.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base.h"

typedef struct {
  union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_un file;
  };
  socklen_t size;
  const char *text;
} Address;

Address read_address(Trap *trap, const char *text);
// Whether only this computer can reach it.
bool is_local(const Address *address);
// `host` is an HTTP Host header, with or without its port.
bool names_loopback(Bytes host);

int listen_at(Trap *trap, const Address *address);  // The socket does not block.
// The address with the port that the system chose, if that was left to it.
const char *bound_name(Trap *trap, Arena *arena, const Address *address, int socket);
// Whether the other end of an accepted socket may use it. A socket without a file has no
// permissions, so it is for our own user alone.
bool may_connect(int socket);
int connect_to(const Address *address);  // or -1, with errno

// Preloaded into adbd, which would also offer its shell on vsock, where no namespace hides it.
#define _GNU_SOURCE
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int family, int type, int protocol) {
  if (family != AF_VSOCK) return (int)syscall(SYS_socket, family, type, protocol);
  errno = EAFNOSUPPORT;
  return -1;
}

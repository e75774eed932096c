// `skd health` asks a server on this board whether it answers. It takes the options of `skd serve`.
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "program/program.h"
#include "program/run.h"
#include "program/serve/addresses.h"
#include "program/serve/settings.h"

enum { PATIENCE_MILLISECONDS = 10000 };

typedef struct {
  Trap trap;
  Arena arena;
  int count;
  char **arguments;
} Question;

static void ask(void *context) {
  static const char request[] = "GET /health HTTP/1.0\r\n\r\n";
  Question *question = context;
  Trap *trap = &question->trap;
  Settings settings = read_settings(trap, &question->arena, question->count, question->arguments);
  if (settings.wants_help) {
    puts("Usage: skd health [--listen HOST:PORT] [--settings FILE]\n\nExits with 0 if it answers.");
    return;
  }
  Address address = read_address(trap, settings.listen);
  struct pollfd server = {connect_to(&address), POLLIN, 0};
  if (server.fd < 0)
    fail(trap, SKD_UNREADABLE, "nothing answers at %s: %s", address.text, strerror(errno));
  char answer[1024] = "";
  size_t size = 0;
  ssize_t count = send(server.fd, request, strlen(request), MSG_NOSIGNAL);
  while (count > 0 && poll(&server, 1, PATIENCE_MILLISECONDS) > 0)
    if ((count = read(server.fd, answer + size, sizeof answer - 1 - size)) > 0)
      size += (size_t)count;
  close(server.fd);
  if (!strstr(answer, "\r\n\r\n{\"status\": \"ok\"}"))
    fail(trap, SKD_UNREADABLE, "what listens at %s does not answer as skd does", address.text);
  printf("%s\n", address.text);
}

int health_command(int count, char **arguments) {
  Question question = {.count = count, .arguments = arguments};
  int status = attempt(&question.trap, ask, &question) ? note_error(question.trap.message) : 0;
  free_arena(&question.arena);
  return status;
}

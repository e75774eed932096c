// A push may bring another runtime. The server then becomes that program, between requests, and
// keeps its sockets.
//
// $SKD_INHERITED lists them, each as a letter and a number: H and W listen for HTTP and Wyoming, h
// and w are their connections, and k is a pipe with the key. Later runtimes must keep reading this.
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine/bundle_files.h"
#include "program/releases.h"
#include "program/run.h"
#include "program/serve/server.h"
#include "program/sha256.h"
#include "text/json_text.h"

#define VARIABLE "SKD_INHERITED"

bool inherit(Trap *trap, Arena *arena, Server *server) {
  if (!getenv(VARIABLE)) return false;
  Bytes list = bytes_of(keep_text(trap, arena, "%s", getenv(VARIABLE)));
  unsetenv(VARIABLE);
  while (list.size) {
    Bytes item = take_until(&list, ' ');
    uint32_t number;
    if (!item.size || !parse_uint32(slice_from(trap, item, 1), &number) ||
        fcntl((int)number, F_SETFD, FD_CLOEXEC) != 0)
      fail(trap, SKD_INVALID, "$" VARIABLE " names no open file.");
    int file = (int)number, letter = item.data[0];
    if (letter == 'k') server->key = read_key(trap, arena, file, "the key");
    if (letter == 'H' || letter == 'W') server->listeners[letter == 'W'] = file;
    if (letter == 'h' || letter == 'w') adopt_connection(server, file, letter == 'w');
  }
  return true;
}

static bool is_for_gpu(Trap *trap, Arena *arena, Installed release) {
  return needs_gpu(read_json_file(trap, arena, bundle_file(trap, arena, release.folder, MANIFEST)));
}

// One program serves both kinds. A GPU's can also run a CPU's bundle, but not the other way round.
static Installed leading_release(Trap *trap, Arena *arena, const char *root) {
  Installed language = find_live(trap, arena, root, KIND_NAMES[LANGUAGE]);
  Installed speech = find_live(trap, arena, root, KIND_NAMES[SPEECH]);
  if (!language.runner || !speech.runner) return language.runner ? language : speech;
  if (strcmp(language.runner, speech.runner) == 0) return language;
  return is_for_gpu(trap, arena, speech) && !is_for_gpu(trap, arena, language) ? speech : language;
}

void look_for_successor(Trap *trap, Arena *arena, Server *server) {
  Installed leading = leading_release(trap, arena, server->settings.releases);
  if (!leading.runner) return;
  Bytes hash = recorded_hash(trap, leading.runner_entry);
  pthread_mutex_lock(&server->lock);
  bool is_new = !equals(hash, server->own_hash) && !equals(hash, server->refused_hash);
  if (is_new) snprintf(server->next_hash, sizeof server->next_hash, "%.*s", TEXT(hash));
  pthread_mutex_unlock(&server->lock);
  if (is_new) wake_server(server);
}

void mask_stop_signals(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(how, &signals, NULL);
}

typedef struct {
  Trap trap;
  Arena arena;
  Server *server;
  Array list, files, words;
  int key[2];
} Handover;

static void pass_on(Handover *handover, char letter, int file) {
  if (file < 0) return;
  append(&handover->trap, &handover->files, &file, 1, sizeof file);
  write_text(&handover->trap, keep_text(&handover->trap, &handover->arena, "%c%d ", letter, file),
             &handover->list);
  fcntl(file, F_SETFD, 0);
}

// A runtime that cannot open the releases would end the server, where this one can go on.
static void try_successor(Handover *handover, const char *program) {
  const char *words[] = {
      program, "serve", "--dry-run", "--releases", handover->server->settings.releases, NULL};
  pid_t child;
  int status = -1;
  if (posix_spawn(&child, program, NULL, NULL, (char **)words, environ) == 0)
    waitpid(child, &status, 0);
  if (status) fail(&handover->trap, SKD_UNSUPPORTED, "%.300s cannot serve the releases", program);
}

static void hand_over_server(void *context) {
  Handover *handover = context;
  Trap *trap = &handover->trap;
  Server *server = handover->server;
  const char *program = keep_text(trap, &handover->arena, "%s/files/%s/runner",
                                  server->settings.releases, server->next_hash);
  if (strcmp(digest_file(trap, program).sha256, server->next_hash) != 0)
    fail(trap, SKD_DAMAGED, "%.300s is truncated or damaged", program);
  try_successor(handover, program);
  if (server->key.size) {
    if (pipe2(handover->key, O_CLOEXEC) != 0 ||
        write(handover->key[1], server->key.data, server->key.size) < 0)
      fail(trap, SKD_NO_MEMORY, "cannot pass on the key: %s", strerror(errno));
    pass_on(handover, 'k', handover->key[0]);
  }
  for (Protocol each = 0; each < PROTOCOL_COUNT; each++)
    pass_on(handover, "HW"[each], server->listeners[each]);
  for (Connection *each = server->connections; each < server->connections + MOST_CONNECTIONS;
       each++)
    if (each->state == IDLE) pass_on(handover, "hw"[each->protocol], each->socket);
  append(trap, &handover->words, (const char *[]){program, "serve"}, 2, sizeof program);
  list_flags(trap, &handover->arena, &server->settings, &handover->words);
  append(trap, &handover->words, (const char *[]){NULL}, 1, sizeof program);
  // A signal to stop must reach one of the two.
  mask_stop_signals(SIG_BLOCK);
  if (poll(&(struct pollfd){server->stop[0], POLLIN, 0}, 1, 0) > 0) _exit(0);
  if (setenv(VARIABLE, as_string(trap, &handover->list), true) == 0)
    execv(program, handover->words.items);
  fail(trap, SKD_UNREADABLE, "cannot start %.300s: %s", program, strerror(errno));
}

void become_successor(Server *server) {
  Handover handover = {.server = server, .key = {-1, -1}};
  attempt(&handover.trap, hand_over_server, &handover);
  note("error: this runtime goes on in place of the release's own: %s", handover.trap.message);
  unsetenv(VARIABLE);
  mask_stop_signals(SIG_UNBLOCK);
  for (size_t i = 0; i < handover.files.count; i++)
    fcntl(((int *)handover.files.items)[i], F_SETFD, FD_CLOEXEC);
  for (size_t i = 0; i < 2; i++)
    if (handover.key[i] >= 0) close(handover.key[i]);
  memcpy(server->refused_hash, server->next_hash, sizeof server->refused_hash);
  *server->next_hash = '\0';
  free(handover.list.items);
  free(handover.files.items);
  free(handover.words.items);
  free_arena(&handover.arena);
}

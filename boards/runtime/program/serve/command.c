// `skd serve` from its flags to its end: what is safe to listen at, as whom, and with which models.
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "engine/bundle_files.h"
#include "program/program.h"
#include "program/releases.h"
#include "program/run.h"
#include "program/serve/addresses.h"
#include "program/serve/client.h"
#include "program/sha256.h"

typedef struct {
  Client starter;  // It has no socket, and lends its trap and its arena.
  int count;
  char **arguments;
  Address addresses[PROTOCOL_COUNT];
  bool has_inherited;
} ServeCommand;

static Server server = {.listeners = {-1, -1}, .lock = PTHREAD_MUTEX_INITIALIZER};

static void stop(int number) {
  int saved = errno;
  if (write(server.stop[1], "", 1) < 0) _exit(128 + number);
  errno = saved;
}

static void read_flags(void *context) {
  ServeCommand *command = context;
  Trap *trap = &command->starter.trap;
  Arena *arena = &command->starter.arena;
  const Settings *settings = &server.settings;
  server.settings = read_settings(trap, arena, command->count, command->arguments);
  if (settings->wants_help) return;
  command->has_inherited = inherit(trap, arena, &server);
  if (settings->key_file)
    server.key =
        read_key(trap, arena, open(settings->key_file, O_RDONLY | O_CLOEXEC), settings->key_file);
  const Address *http = &command->addresses[HTTP], *wyoming = &command->addresses[WYOMING];
  command->addresses[HTTP] = read_address(trap, settings->listen);
  if (settings->wyoming) command->addresses[WYOMING] = read_address(trap, settings->wyoming);
  if (!is_local(http) && !server.key.size && !settings->allows_keyless)
    fail(trap, SKD_INVALID,
         "Anyone who can reach %s could use the model. Give --api-key-file, or --allow-keyless.",
         http->text);
  if (settings->wyoming && !is_local(wyoming) && !settings->allows_keyless)
    fail(trap, SKD_INVALID,
         "Wyoming has no keys, so anyone who can reach %s could use it. Give --allow-keyless.",
         wyoming->text);
  // Whatever is in front of a socket file may answer to any name.
  bool is_passed_on = http->any.sa_family == AF_UNIX && settings->allows_keyless;
  server.checks_host = !server.key.size && is_local(http) && !is_passed_on;
}

static void find_bundles(Trap *trap, Arena *arena) {
  Settings *settings = &server.settings;
  for (size_t i = 0; i < settings->bundle_count; i++) {
    const char *folder = settings->bundles[i];
    const Json *named =
        member(read_json_file(trap, arena, bundle_file(trap, arena, folder, MANIFEST)), "kind");
    ModelKind kind = 0;
    while (kind < KIND_COUNT && !(named && equals(named->text, KIND_NAMES[kind]))) kind++;
    if (kind == KIND_COUNT || server.folders[kind])
      fail(trap, SKD_INVALID, "it serves one language and one speech bundle, and not %.300s",
           folder);
    server.folders[kind] = folder;
  }
  if (settings->bundle_count) return;
  if (!settings->releases) settings->releases = own_releases(trap, arena);
  for (ModelKind kind = 0; !settings->releases && kind < KIND_COUNT; kind++)
    server.folders[kind] = find_installed(trap, arena, KIND_NAMES[kind]).folder;
  if (settings->releases)
    memcpy(server.own_hash, digest_file(trap, started_as()).sha256, sizeof server.own_hash);
}

static void become_user(Trap *trap, const char *name) {
  static const char gpu_groups[][8] = {"video", "render"};
  const struct passwd *found = getpwnam(name);
  if (!found) fail(trap, SKD_INVALID, "there is no user %.100s", name);
  uid_t user = found->pw_uid;
  gid_t groups[1 + COUNT(gpu_groups)] = {found->pw_gid};
  if (geteuid() == user) return;
  size_t count = 1;
  for (size_t i = 0; i < COUNT(gpu_groups); i++) {
    const struct group *group = getgrnam(gpu_groups[i]);
    if (group) groups[count++] = group->gr_gid;
  }
  // From inside, the releases can be read even if they lie in a home that is closed, as /root is.
  if (server.settings.releases && chdir(server.settings.releases) == 0)
    server.settings.releases = ".";
  if (setgroups(count, groups) != 0 || setgid(groups[0]) != 0 || setuid(user) != 0)
    fail(trap, SKD_INVALID, "cannot become the user %.100s: %s", name, strerror(errno));
}

static void prepare_to_wait(Trap *trap) {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(&server.turn_changed, &attributes);
  if (pipe2(server.stop, O_CLOEXEC | O_NONBLOCK) || pipe2(server.wake, O_CLOEXEC | O_NONBLOCK))
    fail(trap, SKD_NO_MEMORY, "cannot make a pipe: %s", strerror(errno));
  struct sigaction action = {.sa_handler = stop, .sa_flags = SA_RESTART};
  sigaction(SIGTERM, &action, NULL);
  sigaction(SIGINT, &action, NULL);
  mask_stop_signals(SIG_UNBLOCK);
  signal(SIGCHLD, SIG_DFL);
}

static void start(void *context) {
  ServeCommand *command = context;
  Trap *trap = &command->starter.trap;
  Arena *arena = &command->starter.arena;
  const Settings *settings = &server.settings;
  prepare_to_wait(trap);
  find_bundles(trap, arena);
  if (settings->is_dry_run) {
    open_models(&command->starter);
    return;
  }
  for (Protocol each = 0; !command->has_inherited && each < PROTOCOL_COUNT; each++)
    if (command->addresses[each].text)
      server.listeners[each] = listen_at(trap, &command->addresses[each]);
  if (settings->user) become_user(trap, settings->user);
  const char *cache = getenv("SKD_CACHE_DIR");
  if (cache) server.cache_dir = keep_text(trap, arena, "%s", cache);
  if (settings->releases) {
    if (!cache) server.cache_dir = keep_text(trap, arena, "%s/cache", settings->releases);
    look_for_successor(trap, arena, &server);
    if (*server.next_hash) become_successor(&server);
  }
  open_models(&command->starter);
  server.started = time(NULL);
  if (settings->wyoming)
    note("Wyoming is at %s",
         bound_name(trap, arena, &command->addresses[WYOMING], server.listeners[WYOMING]));
  // deploy/release/serving.py waits for this line.
  note("Serving at %s", bound_name(trap, arena, &command->addresses[HTTP], server.listeners[HTTP]));
}

static int serve(ServeCommand *command) {
  Trap *trap = &command->starter.trap;
  skd_status status = attempt(trap, read_flags, command);
  if (status == SKD_INVALID) {
    note("error: %s\n`skd serve --help` lists the options.", trap->message);
    return EXIT_USAGE;
  }
  if (!status && server.settings.wants_help) {
    print_serve_help();
    return 0;
  }
  if (status || attempt(trap, start, command)) return note_error(trap->message);
  while (!server.settings.is_dry_run && serve_until_told(&server)) become_successor(&server);
  return 0;
}

int serve_command(int count, char **arguments) {
  // A socket must not get the number of a standard file that was left closed.
  for (int file = 0; file <= STDERR_FILENO; file++)
    if (fcntl(file, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) open("/", O_RDONLY);
  signal(SIGPIPE, SIG_IGN);
  static Device *const no_device;  // It has two, and so names no kernel that faults.
  report_faults(&no_device);
  ServeCommand command = {{.server = &server}, count, .arguments = arguments};
  int status = serve(&command);
  for (ModelKind kind = 0; kind < KIND_COUNT; kind++) close_model(&server.served[kind]);
  free_arena(&command.starter.arena);
  return status;
}

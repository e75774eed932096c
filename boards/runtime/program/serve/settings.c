#include "program/serve/settings.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "program/run.h"
#include "text/calls/scan.h"

enum { DEFAULT_QUEUE = 32, LONGEST_FILE = 1 << 14 };

static const char HELP[] =
    "Usage: skd serve [OPTIONS]\n\n"
    "Serves OpenAI's API, and Wyoming's speech to text, until it gets SIGTERM.\n\n"
    "  --bundle DIR         A language or a speech bundle; may be given twice. Default: the live\n"
    "                       releases, which it follows, or the installed bundles.\n"
    "  --listen HOST:PORT   Default: 127.0.0.1:8080. unix:PATH is a socket file.\n"
    "  --wyoming HOST:PORT  Offer speech to text to Home Assistant.\n"
    "  --api-key-file FILE  Require the key in this file.\n"
    "  --allow-keyless      Let other computers in without a key. Wyoming has no keys.\n"
    "  --cors ORIGIN        Let this origin's web pages call it. May be repeated; * is all.\n"
    "  --queue N            How many requests may wait for a model. Default: 32.\n"
    "  --threads N          Default: one for each big core.\n"
    "  --user NAME          If started as root, become this user once it listens.\n"
    "  --releases DIR       The folder that `skdeploy push` fills. Default: this program's.\n"
    "  --dry-run            Only open the models, and exit with 0 if that works.\n"
    "  --settings FILE      More options, as lines of NAME=VALUE.\n";

void print_serve_help(void) { print_text(bytes_of(HELP)); }

// It may be a pipe, so it is not mapped.
static Bytes read_small_file(Trap *trap, Arena *arena, int file, const char *name) {
  if (file < 0) fail(trap, SKD_UNREADABLE, "Cannot read %.300s: %s.", name, strerror(errno));
  uint8_t bytes[LONGEST_FILE + 1];
  size_t size = 0;
  ssize_t count;
  while ((count = read(file, bytes + size, sizeof bytes - size)) > 0) size += (size_t)count;
  int error = errno;
  close(file);
  if (count < 0) fail(trap, SKD_UNREADABLE, "Cannot read %.300s: %s.", name, strerror(error));
  if (size > LONGEST_FILE) fail(trap, SKD_INVALID, "%.300s is larger than 16 KiB.", name);
  if (memchr(bytes, 0, size))
    fail(trap, SKD_INVALID, "%.300s is not UTF-8 text. Is it saved as UTF-16?", name);
  Bytes text = {memcpy(keep(trap, arena, size + 1, 1), bytes, size), size};
  return has_text_at(text, 0, bytes_of("\xef\xbb\xbf")) ? text_from(text, 3) : text;
}

Bytes read_key(Trap *trap, Arena *arena, int file, const char *name) {
  Bytes key = without_spaces(read_small_file(trap, arena, file, name));
  bool is_key = key.size && key.size <= LONGEST_KEY;
  for (size_t i = 0; i < key.size; i++) is_key &= key.data[i] > ' ' && key.data[i] < 0x7f;
  if (!is_key)
    fail(trap, SKD_INVALID, "%.300s must hold one key: 1 to %d ASCII characters, with no space.",
         name, LONGEST_KEY);
  return key;
}

typedef struct {
  Trap *trap;
  Arena *arena;
  Settings settings;
} Parser;

static uint32_t number_in(Parser *parser, Bytes name, const char *value, uint32_t least,
                          uint32_t most) {
  uint32_t number;
  if (!parse_uint32(bytes_of(value), &number) || number < least || number > most)
    fail(parser->trap, SKD_INVALID, "%.*s takes a number from %" PRIu32 " to %" PRIu32 ".",
         TEXT(name), least, most);
  return number;
}

static void add(Parser *parser, Bytes name, const char **list, size_t *count, size_t most,
                const char *value) {
  if (*count == most)
    fail(parser->trap, SKD_INVALID, "%.*s may be given %zu times at most.", TEXT(name), most);
  list[(*count)++] = value;
}

static void set(Parser *parser, Bytes name, const char *value) {
  Settings *settings = &parser->settings;
  if (equals(name, "bundle"))
    add(parser, name, settings->bundles, &settings->bundle_count, 2, value);
  else if (equals(name, "cors"))
    add(parser, name, settings->origins, &settings->origin_count, MOST_ORIGINS, value);
  else if (equals(name, "listen"))
    settings->listen = value;
  else if (equals(name, "wyoming"))
    settings->wyoming = value;
  else if (equals(name, "api-key-file"))
    settings->key_file = value;
  else if (equals(name, "user"))
    settings->user = value;
  else if (equals(name, "releases"))
    settings->releases = value;
  else if (equals(name, "queue"))
    settings->queue = number_in(parser, name, value, 0, LONGEST_QUEUE);
  else if (equals(name, "threads"))
    settings->threads = number_in(parser, name, value, 1, 1024);
  else if (!equals(name, "allow-keyless"))
    fail(parser->trap, SKD_INVALID, "No such option: %.*s", TEXT(excerpt(name, 100)));
  else if (strcmp(value, "true") == 0 || strcmp(value, "false") == 0)
    settings->allows_keyless = *value == 't';
  else
    fail(parser->trap, SKD_INVALID, "allow-keyless is true or false.");
  if (!*value) fail(parser->trap, SKD_INVALID, "%.*s needs a value.", TEXT(name));
}

static void read_file(Parser *parser, const char *path) {
  Bytes text = read_small_file(parser->trap, parser->arena, open(path, O_RDONLY | O_CLOEXEC), path);
  for (size_t at = 0, end; at < text.size; at = end + 1) {
    end = place_among(text, at, "\r\n");
    Bytes line = without_spaces(text_within(text, at, end));
    if (!line.size || line.data[0] == '#') continue;
    Bytes name = without_spaces(take_until(&line, '='));
    set(parser, name, keep_text(parser->trap, parser->arena, "%.*s", TEXT(without_spaces(line))));
  }
}

Settings read_settings(Trap *trap, Arena *arena, int count, char **arguments) {
  Parser parser = {trap, arena, {.listen = "127.0.0.1:8080", .queue = DEFAULT_QUEUE}};
  for (int i = 0; i < count; i++) {
    const char *word = arguments[i], *value = strchr(word, '=');
    if (!strcmp(word, "--help") || !strcmp(word, "-h")) return (Settings){.wants_help = true};
    if (!strcmp(word, "--dry-run")) {
      parser.settings.is_dry_run = true;
      continue;
    }
    if (strncmp(word, "--", 2) != 0) fail(trap, SKD_INVALID, "No such option: %.100s", word);
    Bytes name = {(const uint8_t *)word + 2, strcspn(word + 2, "=")};
    value = value                           ? value + 1
            : equals(name, "allow-keyless") ? "true"
            : ++i < count                   ? arguments[i]
                                            : "";
    if (equals(name, "settings"))
      read_file(&parser, value);
    else
      set(&parser, name, value);
  }
  if (parser.settings.bundle_count && parser.settings.releases)
    fail(trap, SKD_INVALID, "--bundle cannot be combined with --releases.");
  return parser.settings;
}

static void list_flag(Trap *trap, Array *words, const char *name, const char *value) {
  if (value) append(trap, words, (const char *[]){name, value}, 2, sizeof name);
}

void list_flags(Trap *trap, Arena *arena, const Settings *settings, Array *words) {
  list_flag(trap, words, "--listen", settings->listen);
  list_flag(trap, words, "--wyoming", settings->wyoming);
  list_flag(trap, words, "--releases", settings->releases);
  list_flag(trap, words, "--queue", keep_text(trap, arena, "%" PRIu32, settings->queue));
  if (settings->threads)
    list_flag(trap, words, "--threads", keep_text(trap, arena, "%" PRIu32, settings->threads));
  for (size_t i = 0; i < settings->origin_count; i++)
    list_flag(trap, words, "--cors", settings->origins[i]);
  if (settings->allows_keyless)
    append(trap, words, (const char *[]){"--allow-keyless"}, 1, sizeof(char *));
}

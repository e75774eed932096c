// The command line of `skd run`, which is that of `skdeploy run` without its choice of device.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "program/run.h"
#include "text/json_text.h"
#include "text/utf8.h"

typedef enum { ON, OFF, WORD, WORDS, PATH, PATHS, INTEGER, COUNTING, NUMBER, VARIABLE } FlagKind;

typedef struct {
  const char *name, *value;
  FlagKind kind;
  const char *help;
} Flag;

// A flag's key in the request is its name, with underscores. An OFF flag unsets the one before it.
static const Flag FLAGS[] = {
    {"bundle", "DIR", PATH, "Default: the live release, or the installed bundle."},
    {"stream", "", ON, "Print tokens as they come."},
    {"json", "", ON, "Print the result as JSON."},
    {"max-tokens", "N", COUNTING, "The longest reply. Default: 512."},
    {"threads", "N", COUNTING, "Default: one for each big core."},
    {"prefix-cache-mb", "MB", INTEGER, "Disk for system prompts and tools; 0 for none."},
    {"speculation", "", ON, "Check guessed tokens several at a time. The default."},
    {"no-speculation", "", OFF, "Make one token a step. The reply is the same."},
    {"audio", "FILE|-", PATHS, "Transcribe a WAV file, or 16-bit mono PCM. May be repeated."},
    {"format", "FORMAT", WORD, "For audio: text, or subtitles as srt or vtt."},
    {"language", "CODE", WORD, "Whisper: the spoken language. Default: detect it."},
    {"sample-rate", "HZ", COUNTING, "The rate of raw PCM. Default: 16000."},
    // From here on they are only for text.
    {"raw", "", ON, "Skip the chat template."},
    {"system", "TEXT", WORD, "A system prompt."},
    {"ignore-eos", "", ON, "Go past stop tokens."},
    {"tools", "FILE", PATH, "JSON schemas of tools to offer the model."},
    {"tool-choice", "CHOICE", WORD, "Hold calls to their schemas: auto, none, required or a name."},
    {"schema", "FILE", PATH, "A JSON Schema that the reply must satisfy."},
    {"temperature", "T", NUMBER, "Sample. Default: 0, which is greedy."},
    {"top-k", "K", INTEGER, "Sample from the K likeliest tokens."},
    {"top-p", "P", NUMBER, "Sample from the likeliest tokens that add up to P."},
    {"min-p", "P", NUMBER, "Sample from tokens at least P times as likely as the best."},
    {"seed", "N", INTEGER, "Repeats a sampled reply."},
    {"repetition-penalty", "R", NUMBER, "Divides the logits of tokens seen. Default: the model's."},
    {"presence-penalty", "X", NUMBER, "Taken off the logits of tokens made."},
    {"frequency-penalty", "X", NUMBER, "The same, for each time that they were."},
    {"stop", "TEXT", WORDS, "End the reply before this text. May be repeated."},
    {"logprobs", "N", INTEGER, "With --json: log-probabilities, and N alternatives."},
    {"begin", "TEXT", WORD, "The reply's own first words."},
    {"think", "", ON, "Set the template's enable_thinking."},
    {"no-think", "", OFF, "Unset it."},
    {"template-arg", "NAME=VALUE", VARIABLE, "A variable of the chat template."},
    {"drop-oldest", "", ON, "Let a full chat forget its oldest turns."},
    {"keep-oldest", "", OFF, "Refuse a turn that does not fit. The default."},
    {"batch", "FILE.jsonl", PATH, "Answer each line's request, as a line of JSON."},
};

void print_run_help(void) {
  print_text(bytes_of(
      "Usage: skd run [OPTIONS] [PROMPT]\n\n"
      "Answers a prompt, or transcribes audio. With no PROMPT it reads stdin, or chats on a "
      "terminal.\nWith --audio, PROMPT gives Whisper names and spellings to prefer.\n\n"));
  for (const Flag *flag = FLAGS; flag < FLAGS + COUNT(FLAGS); flag++) {
    char line[128];
    int width = 23 - (int)strlen(flag->name);
    snprintf(line, sizeof line, "  --%s %-*s %s\n", flag->name, width, flag->value, flag->help);
    print_text(bytes_of(line));
  }
  print_text(bytes_of(
      "\n$SKD_CACHE_DIR names a folder for system prompts' caches and compiled shaders.\n"));
}

typedef struct {
  Trap *trap;
  Arena *arena;
  JsonBuilder stops, recordings, variables;
  const Json *values[COUNT(FLAGS)];
  const char *text;  // a variable's value
  const Json *json;  // the same, if it is JSON
} Parser;

static size_t flag_index(Bytes name) {
  size_t at = 0;
  while (at < COUNT(FLAGS) && !equals(name, FLAGS[at].name)) at++;
  return at;
}

static const Json *given(const Parser *parser, const char *name) {
  return parser->values[flag_index(bytes_of(name))];
}

static const char *given_text(const Parser *parser, const char *name) {
  return given(parser, name) ? (const char *)given(parser, name)->text.data : NULL;
}

static size_t given_count(const Parser *parser, const char *name) {
  return given(parser, name) ? (size_t)fmin(read_double(given(parser, name)->text), INT32_MAX) : 0;
}

static const Json *read_integer(const Parser *parser, const Flag *flag, const char *text) {
  const char *digits = text + (*text == '-' || *text == '+');
  bool is_whole = *digits && !digits[strspn(digits, "0123456789")];
  while (*digits == '0' && digits[1]) digits++;
  bool is_negative = *text == '-' && *digits != '0';
  if (!is_whole || (flag->kind == COUNTING && (is_negative || *digits == '0')))
    fail(parser->trap, SKD_INVALID, "--%s takes a whole number%s, not '%s'.", flag->name,
         flag->kind == COUNTING ? " from 1 up" : "", text);
  Json *number = new_json(parser->trap, parser->arena, JSON_NUMBER);
  number->text =
      bytes_of(keep_text(parser->trap, parser->arena, is_negative ? "-%s" : "%s", digits));
  return number;
}

static const Json *read_number(const Parser *parser, const Flag *flag, const char *text) {
  char *end;
  double number = strtod(text, &end);
  if (end == text || *end || !isfinite(number) || strpbrk(text, "xX"))
    fail(parser->trap, SKD_INVALID, "--%s takes a number such as 0.5, not '%s'.", flag->name, text);
  return new_json_float(parser->trap, parser->arena, number);
}

static void try_json(void *context) {
  Parser *parser = context;
  Bytes text = bytes_of(parser->text);
  const char *json = equals(text, "True") ? "true" : equals(text, "False") ? "false" : parser->text;
  parser->json = read_json(parser->trap, parser->arena, "a value", json);
}

static const Json *add_variable(Parser *parser, const char *text) {
  Bytes name = {(const uint8_t *)text, strcspn(text, "=")};
  bool is_name = name.size && text[name.size] && (*text < '0' || *text > '9');
  for (size_t i = 0; i < name.size; i++) {
    uint8_t byte = name.data[i], letter = byte | 0x20;
    is_name &= (letter >= 'a' && letter <= 'z') || (byte >= '0' && byte <= '9') || byte == '_' ||
               byte >= 0x80;
  }
  if (!is_name) fail(parser->trap, SKD_INVALID, "--template-arg takes NAME=VALUE, not '%s'.", text);
  parser->text = text + name.size + 1;
  skd_status status = attempt(parser->trap, try_json, parser);
  if (status == SKD_NO_MEMORY) fail(parser->trap, status, "out of memory");
  if (status) parser->json = new_json_string(parser->trap, parser->arena, bytes_of(parser->text));
  add_json_member(&parser->variables, name, parser->json);
  return parser->variables.json;
}

static const Json *read_value(Parser *parser, const Flag *flag, const char *text) {
  if (flag->kind == INTEGER || flag->kind == COUNTING) return read_integer(parser, flag, text);
  if (flag->kind == NUMBER) return read_number(parser, flag, text);
  if (flag->kind != PATH && flag->kind != PATHS && !is_utf8(bytes_of(text)))
    fail(parser->trap, SKD_INVALID, "--%s is not UTF-8 text.", flag->name);
  if (flag->kind == VARIABLE) return add_variable(parser, text);
  const Json *string = new_json_string(parser->trap, parser->arena, bytes_of(text));
  if (flag->kind != WORDS && flag->kind != PATHS) return string;
  JsonBuilder *list = flag->kind == WORDS ? &parser->stops : &parser->recordings;
  add_json_item(list, string);
  return list->json;
}

// Returns whether it took `next` too.
static bool read_flag(Parser *parser, const char *word, const char *next) {
  Bytes name = {(const uint8_t *)word + 2, strcspn(word + 2, "=")};
  size_t at = word[1] == '-' ? flag_index(name) : COUNT(FLAGS);
  if (at == COUNT(FLAGS)) fail(parser->trap, SKD_INVALID, "No such option: %s", word);
  const Flag *flag = &FLAGS[at];
  const char *joined = strchr(word, '=');
  if (flag->kind == ON || flag->kind == OFF) {
    if (joined) fail(parser->trap, SKD_INVALID, "--%s takes no value.", flag->name);
    parser->values[at - (flag->kind == OFF)] =
        new_json(parser->trap, parser->arena, flag->kind == ON ? JSON_TRUE : JSON_FALSE);
    return false;
  }
  if (!joined && !next) fail(parser->trap, SKD_INVALID, "--%s needs a value.", flag->name);
  parser->values[at] = read_value(parser, flag, joined ? joined + 1 : next);
  return !joined;
}

static void refuse_together(const Parser *parser, const char *name, const char *other) {
  if (given(parser, name) && given(parser, other))
    fail(parser->trap, SKD_INVALID, "--%s cannot be combined with --%s.", name, other);
}

static void require(const Parser *parser, const char *name, const char *needed) {
  if (given(parser, name) && !given(parser, needed))
    fail(parser->trap, SKD_INVALID, "--%s needs --%s.", name, needed);
}

static const char *read_subtitles(const Parser *parser) {
  const char *format = given_text(parser, "format");
  if (!format || !strcmp(format, "text")) return NULL;
  if (strcmp(format, "srt") && strcmp(format, "vtt"))
    fail(parser->trap, SKD_INVALID, "--format takes text, srt or vtt, not '%s'.", format);
  return format;
}

// `--audio a.wav b.wav` must not take the second file for a prompt.
static bool names_recording(const char *prompt) {
  static const char SUFFIXES[][6] = {".wav", ".flac", ".ogg", ".opus",
                                     ".mp3", ".m4a",  ".raw", ".pcm"};
  const char *suffix = strrchr(prompt, '.');
  for (size_t i = 0; suffix && i < COUNT(SUFFIXES); i++)
    if (!strcasecmp(suffix, SUFFIXES[i])) return true;
  struct stat status;
  return !strcmp(prompt, "-") || (stat(prompt, &status) == 0 && !S_ISDIR(status.st_mode));
}

static void check_audio(Trap *trap, const RunOptions *options) {
  if (options->prompt && names_recording(options->prompt))
    fail(trap, SKD_INVALID, "The prompt '%.300s' names a file. Put --audio before each recording.",
         options->prompt);
  if (options->subtitles && options->audio->count > 1 && !options->as_json)
    fail(trap, SKD_INVALID, "--format %s takes one --audio, since subtitles are for one recording.",
         options->subtitles);
  size_t pipes = 0;
  for (const Json *path = options->audio->first; path; path = path->next)
    pipes += equals(path->text, "-");
  if (pipes > 1)
    fail(trap, SKD_INVALID, "stdin can be read only once, but `--audio -` is repeated.");
}

static void check_combination(const Parser *parser, const RunOptions *options) {
  if (options->prompt && options->batch)
    fail(parser->trap, SKD_INVALID, "--batch cannot be combined with a prompt.");
  if (options->audio) check_audio(parser->trap, options);
  for (size_t at = flag_index(bytes_of("raw")); at < COUNT(FLAGS); at++)
    refuse_together(parser, "audio", FLAGS[at].name);
  refuse_together(parser, "batch", "stream");
  refuse_together(parser, "raw", "system");
  refuse_together(parser, "raw", "tools");
  require(parser, "language", "audio");
  require(parser, "sample-rate", "audio");
  if (options->subtitles) require(parser, "format", "audio");
  if (!options->batch) require(parser, "logprobs", "json");
}

static const Json *as_request(const Parser *parser) {
  JsonBuilder request = build_json(parser->trap, parser->arena, JSON_OBJECT);
  for (size_t at = 0; at < COUNT(FLAGS); at++) {
    if (!parser->values[at] || FLAGS[at].kind == PATH || FLAGS[at].kind == PATHS) continue;
    char *key = keep_text(parser->trap, parser->arena, FLAGS[at].kind == VARIABLE ? "%ss" : "%s",
                          FLAGS[at].name);
    for (char *dash; (dash = strchr(key, '-'));) *dash = '_';
    add_json_member(&request, bytes_of(key), parser->values[at]);
  }
  return request.json;
}

RunOptions read_run_flags(Trap *trap, Arena *arena, int count, char **arguments) {
  Parser parser = {trap, arena, build_json(trap, arena, JSON_ARRAY),
                   build_json(trap, arena, JSON_ARRAY),
                   .variables = build_json(trap, arena, JSON_OBJECT)};
  const char *prompt = NULL;
  bool takes_flags = true;
  for (int i = 0; i < count; i++) {
    const char *word = arguments[i];
    if (!takes_flags || word[0] != '-' || !word[1]) {
      if (prompt && given(&parser, "audio") && names_recording(prompt)) continue;  // Refused below.
      if (prompt) fail(trap, SKD_INVALID, "Put the prompt in quotes: '%s' is a second one.", word);
      prompt = word;
    } else if (strcmp(word, "--") == 0) {
      takes_flags = false;
    } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
      return (RunOptions){.wants_help = true};
    } else {
      i += read_flag(&parser, word, i + 1 < count ? arguments[i + 1] : NULL);
    }
  }
  RunOptions options = {
      .bundle = given_text(&parser, "bundle"),
      .is_streaming = given(&parser, "stream"),
      .as_json = given(&parser, "json"),
      .max_tokens = given_count(&parser, "max-tokens"),
      .threads = given_count(&parser, "threads"),
      .audio = given(&parser, "audio"),
      .subtitles = read_subtitles(&parser),
      .language = given_text(&parser, "language"),
      .sample_rate = given_count(&parser, "sample-rate"),
      .prompt = prompt,
      .batch = given_text(&parser, "batch"),
      .tools = given_text(&parser, "tools"),
      .schema = given_text(&parser, "schema"),
      .request = as_request(&parser),
  };
  check_combination(&parser, &options);
  return options;
}

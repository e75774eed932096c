#include "engine/options.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "os/threads.h"
#include "text/conversation.h"
#include "text/json_text.h"

typedef struct {
  Trap *trap;
  Arena *arena;
  const Json *request;
} Reading;

// Clients send null for what they mean to leave out.
static const Json *present(const Json *object, const char *key) {
  const Json *value = member(object, key);
  return is_json(value, JSON_NULL) ? NULL : value;
}

static const Json *typed(const Reading *reading, const char *key, JsonKind kind) {
  const Json *value = present(reading->request, key);
  if (value && value->kind != kind)
    fail(reading->trap, SKD_INVALID, "%s must be %s", key,
         kind == JSON_NUMBER   ? "a number"
         : kind == JSON_STRING ? "a string"
         : kind == JSON_ARRAY  ? "a list"
                               : "an object");
  return value;
}

static bool read_switch(const Reading *reading, const char *key, bool otherwise) {
  const Json *value = present(reading->request, key);
  if (value && value->kind != JSON_TRUE && value->kind != JSON_FALSE)
    fail(reading->trap, SKD_INVALID, "%s must be true or false", key);
  return value ? value->kind == JSON_TRUE : otherwise;
}

// Returns 0 for a number that was not given. The bounds are JSON numbers.
static double read_number(const Reading *reading, const char *key, const char *least,
                          const char *most) {
  const Json *value = typed(reading, key, JSON_NUMBER);
  double number = value ? read_double(value->text) : 0;
  if (value && !(number >= read_double(bytes_of(least)) && number <= read_double(bytes_of(most))))
    fail(reading->trap, SKD_INVALID, "%s must be from %s to %s", key, least, most);
  return number;
}

// A count too large for the board means as many as there are.
static size_t read_count(const Reading *reading, const char *key, size_t least, size_t otherwise) {
  const Json *value = typed(reading, key, JSON_NUMBER);
  if (!value) return otherwise;
  double number = read_double(value->text);
  if (!is_integer_text(value->text) || number < (double)least)
    fail(reading->trap, SKD_INVALID, "%s must be a whole number, at least %zu", key, least);
  return number < UINT32_MAX ? (size_t)number : UINT32_MAX;
}

// Early in a boot the kernel has no randomness to give, and a reply should not wait for it.
static uint64_t random_bits(void) {
  enum { DO_NOT_WAIT = 1 };
  uint64_t bits[] = {0, (uint64_t)nanoseconds(), (uint64_t)time(NULL), (uint64_t)getpid()};
  syscall(SYS_getrandom, bits, sizeof *bits, DO_NOT_WAIT);
  return add_to_hash(NO_HASH, bits, sizeof bits);
}

// Any integer will do, and counts modulo 2 to the 64th.
static uint64_t wrapped(Bytes digits) {
  bool is_negative = digits.data[0] == '-';
  uint64_t value = 0;
  for (size_t i = is_negative; i < digits.size; i++) value = 10 * value + digits.data[i] - '0';
  return is_negative ? -value : value;
}

static void read_sampling(const Reading *reading, Options *options) {
  skd_request *rules = &options->rules;
  size_t top_k = read_count(reading, "top_k", 0, 0);
  double top_p = read_number(reading, "top_p", "0", "1");
  double min_p = read_number(reading, "min_p", "0", "1");
  double temperature = read_number(reading, "temperature", "0", "1000");
  if (!top_p && present(reading->request, "top_p"))
    fail(reading->trap, SKD_INVALID, "top_p must be more than 0");
  // A filter would do nothing to a greedy choice, so asking for one asks for sampling.
  if (!present(reading->request, "temperature")) temperature = top_k || top_p || min_p;
  const Json *seed = typed(reading, "seed", JSON_NUMBER);
  if (seed && !is_integer_text(seed->text))
    fail(reading->trap, SKD_INVALID, "seed must be a whole number");
  if (temperature) {
    if (!seed)
      seed = new_json_integer(reading->trap, reading->arena, (int64_t)(random_bits() >> 32));
    options->seed = seed;
    rules->seed = wrapped(seed->text);
    rules->temperature = (float)temperature;
    rules->top_k = top_k;
    rules->top_p = (float)top_p;
    rules->min_p = (float)min_p;
  }
  rules->repetition_penalty = (float)read_number(reading, "repetition_penalty", "0.001", "1000");
  options->has_repetition_penalty = rules->repetition_penalty != 0;
  rules->presence_penalty = (float)read_number(reading, "presence_penalty", "-1000", "1000");
  rules->frequency_penalty = (float)read_number(reading, "frequency_penalty", "-1000", "1000");
}

// A chat request has true and "top_logprobs", where the older completions have a count.
static void read_logprobs(const Reading *reading, skd_request *rules) {
  bool is_count = is_json(present(reading->request, "logprobs"), JSON_NUMBER);
  const char *key = is_count ? "logprobs" : "top_logprobs";
  rules->alternative_count = read_count(reading, key, 0, 0);
  if (rules->alternative_count > SKD_MOST_ALTERNATIVES)
    fail(reading->trap, SKD_INVALID, "%s must be at most %d", key, SKD_MOST_ALTERNATIVES);
  if (is_count || read_switch(reading, "logprobs", rules->alternative_count))
    rules->flags |= SKD_WITH_LOGPROBS;
  else
    rules->alternative_count = 0;
}

static void read_effort(const Reading *reading, Options *options) {
  skd_request *rules = &options->rules;
  rules->max_tokens =
      read_count(reading, "max_completion_tokens", 1, read_count(reading, "max_tokens", 1, 0));
  rules->threads = read_count(reading, "threads", 1, 0);
  rules->prefill_threads = read_count(reading, "prefill_threads", 1, 0);
  rules->disk_megabytes = read_count(reading, "prefix_cache_mb", 0, 0);
  options->keeps_prefix = rules->disk_megabytes || !present(reading->request, "prefix_cache_mb");
  if (read_switch(reading, "ignore_eos", false)) rules->flags |= SKD_IGNORE_STOPS;
  if (!read_switch(reading, "speculation", true)) rules->flags |= SKD_NO_SPECULATION;
}

static bool is_text(const Json *value, const char *text) {
  return is_json(value, JSON_STRING) && equals(value->text, text);
}

static const Json *read_schema(const Reading *reading) {
  const Json *schema = typed(reading, "schema", JSON_OBJECT);
  const Json *format = typed(reading, "response_format", JSON_OBJECT);
  const Json *type = member(format, "type");
  if (!format || is_text(type, "text")) return schema;
  if (schema) fail(reading->trap, SKD_INVALID, "give either schema or response_format");
  if (!is_text(type, "json_object") && !is_text(type, "json_schema"))
    fail(reading->trap, SKD_INVALID,
         "the type of response_format must be text, json_object or json_schema");
  schema = present(member(format, "json_schema"), "schema");
  if (!schema) schema = present(format, "schema");
  if (!schema && is_text(type, "json_object"))
    return read_json(reading->trap, reading->arena, "a schema", "{\"type\": \"object\"}");
  if (!is_json(schema, JSON_OBJECT))
    fail(reading->trap, SKD_INVALID, "response_format needs an object as json_schema.schema");
  return schema;
}

static void read_tool_options(const Reading *reading, Options *options) {
  const Json *tools = typed(reading, "tools", JSON_ARRAY);
  const Json *choice = present(reading->request, "tool_choice");
  options->names_tools = tools;
  options->tools = read_tools(reading->trap, reading->arena, tools);
  if (is_text(choice, "none")) options->tools = read_tools(reading->trap, reading->arena, NULL);
  const Json *name =
      is_json(choice, JSON_OBJECT) ? member(member(choice, "function"), "name") : choice;
  if (choice && !is_json(name, JSON_STRING))
    fail(reading->trap, SKD_INVALID,
         "tool_choice must be auto, none, required, or {\"function\": {\"name\": NAME}}");
  if (name) options->reply.tool_choice = name->text;
  options->reply.tools = options->tools;
  options->reply.forbids_parallel_calls = !read_switch(reading, "parallel_tool_calls", true);
}

static const Json *read_arguments(const Reading *reading) {
  JsonBuilder arguments = build_json(reading->trap, reading->arena, JSON_OBJECT);
  const Json *think = present(reading->request, "think");
  read_switch(reading, "think", false);
  if (think) add_json_member(&arguments, bytes_of("enable_thinking"), think);
  const Json *given[] = {typed(reading, "chat_template_kwargs", JSON_OBJECT),
                         typed(reading, "template_args", JSON_OBJECT)};
  for (size_t i = 0; i < COUNT(given); i++)
    for (const Json *each = given[i] ? given[i]->first : NULL; each; each = each->next)
      add_json_member(&arguments, each->key, each);
  merge_repeated_keys(reading->trap, reading->arena, arguments.json);
  return arguments.json;
}

// Ignoring these would give a reply other than the one asked for.
static void refuse_what_is_lacking(const Reading *reading) {
  static const char lacking[][16] = {"logit_bias", "functions", "audio", "echo", "suffix"};
  for (size_t i = 0; i < COUNT(lacking); i++)
    if (is_truthy(member(reading->request, lacking[i])))
      fail(reading->trap, SKD_INVALID, "%s is not supported", lacking[i]);
  if (read_count(reading, "n", 1, 1) > 1)
    fail(reading->trap, SKD_INVALID, "n must be 1: a request gets one reply");
}

void read_options(Trap *trap, Arena *arena, const Json *request, Options *options) {
  if (request && request->kind != JSON_OBJECT)
    fail(trap, SKD_INVALID, "the request must be a JSON object");
  const Reading *reading = &(Reading){trap, arena, request};
  *options = (Options){
      .messages = present(request, "messages"),
      .rules = {.size = sizeof options->rules, .flags = SKD_LOOSE_SCHEMA},
      .reply = {.stop = present(request, "stop"), .id_seed = random_bits()},
  };
  refuse_what_is_lacking(reading);
  options->system = typed(reading, "system", JSON_STRING);
  options->is_raw = read_switch(reading, "raw", false);
  options->drops_oldest = read_switch(reading, "drop_oldest", false);
  options->only_warms = read_switch(reading, "warm", false);
  options->arguments = read_arguments(reading);
  options->reply.schema = read_schema(reading);
  read_sampling(reading, options);
  read_logprobs(reading, &options->rules);
  read_effort(reading, options);
  read_tool_options(reading, options);
  const Json *begin = typed(reading, "begin", JSON_STRING);
  options->reply.begin = keep_bytes(trap, arena, begin ? begin->text : bytes_of(""));
  if (strlen((const char *)options->reply.begin.data) < options->reply.begin.size)
    fail(trap, SKD_INVALID, "begin cannot hold a NUL");
}

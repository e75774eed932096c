// /v1/audio/transcriptions.
#include "engine/tables.h"
#include "program/serve/http.h"
#include "program/subtitles.h"
#include "speech/steering.h"
#include "text/calls/scan.h"

#define TEXT_TYPE "text/plain; charset=utf-8"

// It has no data if the form lacks it.
static Bytes field_of(const Part *parts, const char *name) {
  for (; parts; parts = parts->next)
    if (equals(parts->name, name)) return parts->content;
  return (Bytes){0};
}

static const char *text_of(Client *client, const Part *parts, const char *name) {
  Bytes text = field_of(parts, name);
  if (!text.size) return NULL;
  if (memchr(text.data, 0, text.size)) refuse(client, 400, NULL, "%s holds a NUL character.", name);
  return (const char *)keep_bytes(&client->trap, &client->arena, text).data;
}

static bool asks_for(const Part *part, const char *name, const char *unless) {
  Bytes value = without_spaces(part->content);
  return equals(part->name, name) && value.size && !is_same_word(value, unless);
}

// Ignoring these would give an answer other than the one asked for.
static void refuse_what_is_lacking(Client *client, const Part *parts) {
  for (; parts; parts = parts->next) {
    if (equals(parts->name, "file") && field_of(parts->next, "file").data)
      refuse(client, 400, NULL, "The form has several files. Send one at a time.");
    bool samples = equals(parts->name, "temperature") &&
                   place_past(parts->content, 0, "0. ") < parts->content.size;
    if (samples || asks_for(parts, "stream", "false"))
      refuse(client, 400, NULL, "%.*s is not supported for audio", TEXT(parts->name));
    if (asks_for(parts, "timestamp_granularities[]", "segment"))
      refuse(client, 400, NULL, "Only segments have timestamps.");
  }
}

static const Json *next_spoken(const Json *segment) {
  while (segment && !member(segment, "text")->text.size) segment = segment->next;
  return segment;
}

static const Json *first_spoken(const Json *result) {
  return next_spoken(member(result, "segments")->first);
}

static double seconds_of(const Json *object, const char *key) {
  return read_double(member(object, key)->text);
}

static void put_subtitles(Client *client, const Json *result, bool is_srt) {
  Subtitles file = {.is_srt = is_srt};
  put(client, "%s", subtitles_header(&file));
  for (const Json *each = member(result, "segments")->first; each; each = each->next)
    write_cue(&client->trap, &file, seconds_of(each, "start_s"), seconds_of(each, "end_s"),
              member(each, "text")->text, &client->output);
}

// The SDK's type requires three scores that greedy decoding does not compute. They are 0.
static void put_details(Client *client, const Json *result) {
  const Json *language = member(result, "language");
  size_t number = 0;
  put_string(client, ", \"task\": \"transcribe\", \"language\": ",
             is_json(language, JSON_STRING) ? language->text : bytes_of("en"));
  put_number(client, ", \"duration\": ", seconds_of(result, "audio_s"));
  put(client, ", \"segments\": [");
  for (const Json *each = first_spoken(result); each; each = next_spoken(each->next), number++) {
    put(client, "%s{\"id\": %zu, \"seek\": 0", number ? ", " : "", number);
    put_number(client, ", \"start\": ", seconds_of(each, "start_s"));
    put_number(client, ", \"end\": ", seconds_of(each, "end_s"));
    put_string(client, ", \"text\": ", member(each, "text")->text);
    put(client, ", \"tokens\": ");
    write_json(&client->trap, member(each, "token_ids"), &client->output);
    put(client,
        ", \"temperature\": 0, \"avg_logprob\": 0, \"compression_ratio\": 0, "
        "\"no_speech_prob\": 0}");
  }
  put(client, "]");
}

void transcribe(Exchange *exchange) {
  Client *client = exchange->client;
  Bytes type = header_of(exchange, "content-type");
  Bytes body = receive_http_body(exchange, LARGEST_AUDIO);
  const Part *parts = read_form(client, type.data ? type : bytes_of(""), body);
  Bytes file = field_of(parts, "file");
  Bytes format = field_of(parts, "response_format");
  bool is_srt = equals(format, "srt"), is_verbose = equals(format, "verbose_json");
  bool is_json = !format.size || equals(format, "json") || is_verbose;
  if (!is_json && !is_srt && !equals(format, "vtt") && !equals(format, "text"))
    refuse(client, 400, NULL, "response_format must be json, verbose_json, text, srt or vtt");
  if (!file.size) refuse(client, 400, NULL, "The form has no file, or it is empty.");
  refuse_what_is_lacking(client, parts);

  skd_listener_options options = {.language = text_of(client, parts, "language"),
                                  .prompt = text_of(client, parts, "prompt")};

  const skd_model *model = take_model(client, SPEECH)->model;
  // An older bundle's subtitles keep the times of its pieces.
  options.timestamps = (is_verbose || is_srt || equals(format, "vtt")) &&
                       !predates_steering(settings_of(&client->trap, model, "speech"));
  const Json *result = hear_file(client, file, options);
  if (is_json) {
    put_string(client, "{\"text\": ", spoken_text(client, result));
    if (is_verbose) put_details(client, result);
    put(client, "}");
  } else if (equals(format, "text")) {
    put(client, "%.*s\n", TEXT(spoken_text(client, result)));
  } else {
    put_subtitles(client, result, is_srt);
  }
  respond(exchange, 200, is_json ? JSON_TYPE : TEXT_TYPE);
}

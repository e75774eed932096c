// /v1/audio/transcriptions.
#include "program/serve/http.h"
#include "text/calls/scan.h"

#define TEXT_TYPE "text/plain; charset=utf-8"

// It has no data if the form lacks it.
static Bytes field_of(const Part *parts, const char *name) {
  for (; parts; parts = parts->next)
    if (equals(parts->name, name)) return parts->content;
  return (Bytes){0};
}

static bool asks_for(const Part *part, const char *name, const char *unless) {
  Bytes value = without_spaces(part->content);
  return equals(part->name, name) && value.size && !is_same_word(value, unless);
}

// Ignoring these would give an answer other than the one asked for.
static void refuse_what_is_lacking(Client *client, const Part *parts) {
  for (; parts; parts = parts->next) {
    bool samples = equals(parts->name, "temperature") &&
                   place_past(parts->content, 0, "0. ") < parts->content.size;
    if (samples || asks_for(parts, "prompt", "") || asks_for(parts, "stream", "false"))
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

static void put_time(Client *client, double seconds, bool is_srt) {
  uint64_t ms = (uint64_t)(seconds * 1000 + 0.5);
  put(client, "%02d:%02d:%02d%c%03d", (int)(ms / 3600000), (int)(ms / 60000 % 60),
      (int)(ms / 1000 % 60), is_srt ? ',' : '.', (int)(ms % 1000));
}

// A cue ends at a blank line, and WebVTT's are markup.
static void put_cue_text(Client *client, Bytes text, bool is_srt) {
  for (size_t i = 0; i < text.size; i++) {
    uint8_t byte = text.data[i];
    if (!is_srt && is_byte_among(text, i, "&<>"))
      put(client, byte == '&' ? "&amp;" : byte == '<' ? "&lt;" : "&gt;");
    else
      put(client, "%c", byte < ' ' ? ' ' : byte);
  }
}

static void put_subtitles(Client *client, const Json *result, bool is_srt) {
  size_t number = 0;
  if (!is_srt) put(client, "WEBVTT\n\n");
  for (const Json *each = first_spoken(result); each; each = next_spoken(each->next)) {
    if (is_srt) put(client, "%zu\n", ++number);
    put_time(client, seconds_of(each, "start_s"), is_srt);
    put(client, " --> ");
    put_time(client, seconds_of(each, "end_s"), is_srt);
    put(client, "\n");
    put_cue_text(client, member(each, "text")->text, is_srt);
    put(client, "\n\n");
  }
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
  Bytes file = field_of(parts, "file"), language = field_of(parts, "language");
  Bytes format = field_of(parts, "response_format");
  bool is_srt = equals(format, "srt"), is_verbose = equals(format, "verbose_json");
  bool is_json = !format.size || equals(format, "json") || is_verbose;
  if (!is_json && !is_srt && !equals(format, "vtt") && !equals(format, "text"))
    refuse(client, 400, NULL, "response_format must be json, verbose_json, text, srt or vtt");
  if (!file.size) refuse(client, 400, NULL, "The form has no file, or it is empty.");
  refuse_what_is_lacking(client, parts);

  take_model(client, SPEECH);
  const Json *result = hear_file(
      client, file,
      language.size ? (const char *)keep_bytes(&client->trap, &client->arena, language).data
                    : NULL);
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

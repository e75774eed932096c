// Speech to text in Home Assistant's Wyoming protocol. An event is a line of JSON, then perhaps
// more JSON for its data, then perhaps raw bytes.
//
// An utterance is kept until it ends, so that the model is free while somebody speaks.
#include <stdio.h>

#include "program/serve/client.h"

// Each utterance has a thread, and HTTP must not be left without any.
enum { LARGEST_DATA = 1 << 16, MOST_UTTERANCES = 8, LONGEST_UTTERANCE_SECONDS = 120 };

#define ATTRIBUTION "\"attribution\": {\"name\": \"skdeploy\", \"url\": \"\"}, \"installed\": true"

typedef struct {
  Client *client;
  const Json *head, *data;  // The second overrides the first's own.
  size_t audio_size;        // how much of the client's body is audio, and not this event's payload
  PcmFormat format;         // It has no rate before the audio starts.
  char language[64];
  bool is_in_utterance, has_request;
} Talk;

static uint32_t number_in(Client *client, const Json *value) {
  uint32_t number = 0;
  if (value && value->kind != JSON_NULL &&
      (value->kind != JSON_NUMBER || !parse_uint32(value->text, &number)))
    refuse(client, 400, NULL, "An event has a length or a format that is no whole number.");
  return number;
}

static const Json *datum(const Talk *talk, const char *key) {
  const Json *value = member(talk->data, key);
  return value ? value : member(member(talk->head, "data"), key);
}

static const Json *read_event_json(Client *client, Bytes text) {
  text = keep_bytes(&client->trap, &client->arena, text);
  return read_json_bytes(&client->trap, &client->arena, "an event", text);
}

static void receive_event(Talk *talk) {
  Client *client = talk->client;
  free_arena(&client->arena);
  drop_body(client, talk->audio_size);
  talk->head = read_event_json(client, receive_line(client));
  talk->has_request = true;
  talk->data = NULL;
  if (!is_json(member(talk->head, "type"), JSON_STRING))
    refuse(client, 400, NULL, "An event has no type.");
  uint32_t data_size = number_in(client, member(talk->head, "data_length"));
  if (data_size > LARGEST_DATA) refuse(client, 413, NULL, "An event's data is over 64 KiB.");
  receive_body(client, data_size, LARGEST_AUDIO);
  if (data_size)
    talk->data = read_event_json(
        client, slice_from(&client->trap, bytes_in(&client->body), talk->audio_size));
  drop_body(client, talk->audio_size);
  receive_body(client, number_in(client, member(talk->head, "payload_length")), LARGEST_AUDIO);
}

static void send_as(Client *client, const char *type) {
  char line[96];
  snprintf(line, sizeof line, "{\"type\": \"%s\", \"data_length\": %zu}\n", type,
           client->output.count);
  send_output(client, line, "");
}

static void describe(Client *client) {
  ModelFacts facts = model_facts(client, SPEECH);
  put(client, "{\"asr\": [{\"name\": \"skd\", \"version\": \"%s\", " ATTRIBUTION, skd_version());
  put_string(client,
             ", \"description\": \"skdeploy\", \"models\": [{\"name\": ", bytes_of(facts.name));
  put_string(client, ", \"description\": ", bytes_of(facts.name));
  put(client, ", \"version\": \"%s\", " ATTRIBUTION ", \"languages\": [", facts.release);
  const char *comma = "";
  for (Bytes codes = bytes_of(facts.languages); codes.size; comma = ", ")
    put_string(client, comma, take_until(&codes, ' '));
  put(client, "]}]}]}");
  send_as(client, "info");
}

static void take_chunk(Talk *talk) {
  Client *client = talk->client;
  PcmFormat format = {number_in(client, datum(talk, "rate")),
                      number_in(client, datum(talk, "channels")), INTEGERS,
                      number_in(client, datum(talk, "width"))};
  if (format.rate < LOWEST_RATE || format.rate > HIGHEST_RATE || !format.channels ||
      format.channels > MOST_CHANNELS || format.width < 2 || format.width > 4)
    refuse(client, 400, NULL, "The audio's rate, width or channels cannot be used.");
  if (talk->format.rate && memcmp(&format, &talk->format, sizeof format) != 0)
    refuse(client, 400, NULL, "The audio's format changed on the way.");
  talk->format = format;
  talk->audio_size = client->body.count;
}

static void answer(Talk *talk) {
  Client *client = talk->client;
  Bytes text = bytes_of("");
  drop_body(client, talk->audio_size);
  if (talk->audio_size) {
    take_model(client, SPEECH);
    text = spoken_text(client, hear_pcm(client, bytes_in(&client->body), talk->format,
                                        *talk->language ? talk->language : NULL));
  }
  put_string(client, "{\"text\": ", text);
  put(client, "}");
  send_as(client, "transcript");
}

static void begin_utterance(Talk *talk) {
  Server *server = talk->client->server;
  if (talk->is_in_utterance) return;
  pthread_mutex_lock(&server->lock);
  talk->is_in_utterance = server->utterance_count < MOST_UTTERANCES;
  server->utterance_count += talk->is_in_utterance;
  pthread_mutex_unlock(&server->lock);
  if (!talk->is_in_utterance) refuse(talk->client, 429, NULL, "Too many are speaking at once.");
  allow_seconds(talk->client, LONGEST_UTTERANCE_SECONDS);
}

static void converse(void *context) {
  Talk *talk = context;
  allow_seconds(talk->client, PATIENCE_SECONDS);
  do {
    receive_event(talk);
    Bytes type = member(talk->head, "type")->text;
    const Json *language = datum(talk, "language");
    if (equals(type, "describe")) describe(talk->client);
    if (equals(type, "ping")) {
      put(talk->client, "{\"text\": ");
      write_json(&talk->client->trap, datum(talk, "text"), &talk->client->output);
      put(talk->client, "}");
      send_as(talk->client, "pong");
    }
    if (equals(type, "transcribe") && is_json(language, JSON_STRING))
      snprintf(talk->language, sizeof talk->language, "%.*s", TEXT(language->text));
    if (equals(type, "audio-start")) talk->audio_size = talk->format.rate = 0;
    if (equals(type, "audio-chunk")) take_chunk(talk);
    if (equals(type, "audio-stop")) answer(talk);
    if (equals(type, "audio-stop")) return;
    if (equals(type, "transcribe") || equals(type, "audio-start") || equals(type, "audio-chunk"))
      begin_utterance(talk);
  } while (talk->is_in_utterance);
}

static void send_error(void *context) {
  Client *client = context;
  client->output.count = 0;
  put_string(client, "{\"text\": ", bytes_of(client->trap.message));
  put(client, ", \"code\": \"%d\"}", status_of_failure(client));
  send_as(client, "error");
}

bool serve_wyoming(Client *client) {
  Talk talk = {.client = client};
  client->probe = " ";
  bool has_failed = attempt(&client->trap, converse, &talk);
  pthread_mutex_lock(&client->server->lock);
  client->server->utterance_count -= talk.is_in_utterance;
  pthread_mutex_unlock(&client->server->lock);
  if (talk.has_request || !client->has_left) count_request(client, has_failed);
  give_model_back(client);
  if (has_failed && !client->has_left) attempt(&client->trap, send_error, client);
  return !has_failed;
}

// Gives a listener an upload, a piece at a time, so that only the upload itself takes memory.
#include <errno.h>
#include <unistd.h>

#include "program/run.h"
#include "program/serve/client.h"

enum { PIECE_BYTES = 1 << 15 };

typedef struct Source {
  Client *client;
  Bytes rest;
  PcmFormat format;
  // Adds to the client's samples, and returns false once there will be no more.
  bool (*read)(struct Source *source);
} Source;

static Bytes take_piece(Source *source, size_t most) {
  Bytes piece = {source->rest.data, smaller(source->rest.size, most)};
  source->rest = slice_from(&source->client->trap, source->rest, piece.size);
  return piece;
}

// With no bytes, it finishes.
static bool add_wav(Source *source, Bytes bytes) {
  Client *client = source->client;
  if (bytes.size)
    read_wav(&client->trap, &client->wav, bytes, &client->samples);
  else
    finish_wav(&client->trap, &client->wav, &client->samples);
  source->format = client->wav.format;
  return bytes.size;
}

static bool read_upload(Source *source) {
  Client *client = source->client;
  if (add_wav(source, take_piece(source, PIECE_BYTES))) return true;
  if (was_cut_short(&client->wav))
    refuse(client, 400, NULL, "The audio ends after %.1f s, but its header gives %.1f s.",
           seconds_in(&client->wav, client->wav.read_length),
           seconds_in(&client->wav, client->wav.length));
  return false;
}

static bool read_converted(Source *source) {
  Client *client = source->client;
  uint8_t bytes[PIECE_BYTES];
  ssize_t count = read(client->converted, bytes, sizeof bytes);
  if (count < 0 && errno == EINTR) return true;
  if (count > 0) return add_wav(source, (Bytes){bytes, (size_t)count});
  if (!end_converter(client)) refuse(client, 400, NULL, "ffmpeg could not read all of the audio.");
  return add_wav(source, bytes_of(""));
}

static bool read_frames(Source *source) {
  Client *client = source->client;
  size_t frame = frame_size(&source->format);
  Bytes piece = take_piece(source, PIECE_BYTES / frame * frame);
  if (piece.size)
    decode_frames(&client->trap, &source->format, piece, &client->wav.held, &client->samples);
  else
    finish_frames(&client->trap, &source->format, &client->wav.held, &client->samples);
  return piece.size;
}

static const Json *hear(Source *source, skd_listener_options options) {
  Client *client = source->client;
  Array *samples = &client->samples;
  bool has_more = true;
  while (has_more && !samples->count) has_more = source->read(source);
  options.size = sizeof options;
  options.sample_rate = source->format.rate;
  options.is_recording = options.keeps_result = true;
  skd_error error = {.size = sizeof error};
  require(client, skd_listener_open(client->served->model, &options, &client->listener, &error),
          &error);
  skd_event event = {.size = sizeof event};
  while (event.kind != SKD_END) {
    require_client(client);
    require(client, skd_listener_next(client->listener, &event, &error), &error);
    // Neither protocol has a place for this.
    if (event.kind == SKD_SEGMENT && event.finish == SKD_LENGTH)
      note("warning: The text for %.1f to %.1f s of a recording was cut off.", event.start_s,
           event.end_s);
    if (event.kind != SKD_NEEDS_AUDIO) continue;
    while (has_more && !samples->count) has_more = source->read(source);
    require(client,
            skd_listener_feed_floats(client->listener, samples->items, samples->count, &error),
            &error);
    samples->count = 0;
  }
  const Json *result = read_result(client, &event);
  add_count(client->server, AUDIO_MICROSECONDS,
            (uint64_t)(read_double(member(result, "audio_s")->text) * 1e6));
  give_model_back(client);
  return result;
}

const Json *hear_file(Client *client, Bytes file, skd_listener_options options) {
  const char *format = compressed_format(file);
  client->wav.name = "The file";
  if (format) start_converter(client, file, format);
  return hear(&(Source){client, file, .read = format ? read_converted : read_upload}, options);
}

const Json *hear_pcm(Client *client, Bytes frames, PcmFormat format, const char *language) {
  frames.size -= frames.size % frame_size(&format);
  return hear(&(Source){client, frames, format, read_frames},
              (skd_listener_options){.language = language});
}

Bytes spoken_text(Client *client, const Json *result) {
  Bytes lines = member(result, "text")->text;
  uint8_t *line = keep(&client->trap, &client->arena, lines.size + 1, 1);
  for (size_t i = 0; i < lines.size; i++) line[i] = lines.data[i] == '\n' ? ' ' : lines.data[i];
  return (Bytes){line, lines.size};
}

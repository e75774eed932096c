// A listener's events and its result as JSON, with the keys of deploy/cli/transcribe.py.
#include <math.h>
#include <stdlib.h>

#include "engine/listener.h"

static void put_string(skd_listener *listener, const char *before, Bytes string) {
  write_text(&listener->trap, before, &listener->json);
  if (string.data)
    write_json_string(&listener->trap, string, &listener->json);
  else
    write_text(&listener->trap, "null", &listener->json);
}

static void put_float(skd_listener *listener, const char *before, double number) {
  write_text(&listener->trap, before, &listener->json);
  write_json(&listener->trap, new_json_float(&listener->trap, &listener->scratch, number),
             &listener->json);
}

static void put_list(skd_listener *listener, const char *before, const Array *items) {
  write_text(&listener->trap, before, &listener->json);
  write_text(&listener->trap, "[", &listener->json);
  write_bytes(&listener->trap, bytes_in(items), &listener->json);
  write_text(&listener->trap, "]", &listener->json);
}

// Adds the piece's ids from `start` up to `end` to a list whose first item would be at `opening`.
static void list_ids(skd_listener *listener, size_t start, size_t end, Array *list,
                     size_t opening) {
  for (size_t i = start; i < end; i++) {
    const char *comma = list->count > opening ? ", " : "";
    int32_t id = ((const int32_t *)listener->ids.items)[i];
    write_text(&listener->trap,
               keep_text(&listener->trap, &listener->scratch, "%s%" PRId32, comma, id), list);
  }
}

static void put_ids(skd_listener *listener, const char *before, size_t start, size_t end) {
  write_text(&listener->trap, before, &listener->json);
  write_text(&listener->trap, "[", &listener->json);
  list_ids(listener, start, end, &listener->json, listener->json.count);
  write_text(&listener->trap, "]", &listener->json);
}

void write_spoken_token(skd_listener *listener, int32_t token) {
  put_string(listener,
             keep_text(&listener->trap, &listener->scratch,
                       "{\"token_id\": %" PRId32 ", \"text\": ", token),
             bytes_in(&listener->text));
  write_text(&listener->trap, "}", &listener->json);
}

void write_partial(skd_listener *listener) {
  put_string(listener, "{\"partial\": ", bytes_in(&listener->text));
  write_text(&listener->trap, "}", &listener->json);
}

static void add_to_transcript(skd_listener *listener, Bytes segment, Bytes language) {
  Trap *trap = &listener->trap;
  Transcript *all = &listener->transcript;
  const Segment *latest = &listener->segment;
  if (!all->segment_count++) {
    list_ids(listener, 0, listener->prompt_count, &all->first_prompt, 0);
    all->first_language = language;
  } else {
    write_text(trap, ", ", &all->segments);
  }
  write_bytes(trap, segment, &all->segments);
  list_ids(listener, latest->first_id, latest->end_id, &all->token_ids, 0);
  if (all->text.count && listener->text.count) write_text(trap, "\n", &all->text);
  write_bytes(trap, bytes_in(&listener->text), &all->text);
  all->is_cut |= latest->is_cut;
}

void count_times(skd_listener *listener) {
  Transcript *all = &listener->transcript;
  if (!all->segment_count) all->first_token = listener->first_token - listener->start;
  all->busy += listener->last_token - listener->start;
  all->decoding += listener->last_token - listener->first_token;
  all->decode_steps += listener->ids.count - listener->prompt_count - 1;
}

void write_segment(skd_listener *listener) {
  const Segment *segment = &listener->segment;
  Array *json = &listener->json;
  Bytes language = language_in(
      &listener->usage, (const int32_t *)listener->ids.items + listener->steer.opening.count);
  write_text(&listener->trap, "{\"segment\": ", json);
  size_t start = json->count;
  put_float(listener, "{\"start_s\": ", (double)segment->start / SAMPLE_RATE);
  put_float(listener, ", \"end_s\": ", (double)segment->end / SAMPLE_RATE);
  put_string(listener, ", \"text\": ", bytes_in(&listener->text));
  put_string(listener, ", \"language\": ", language);
  put_ids(listener, ", \"prompt_ids\": ", 0, listener->prompt_count);
  put_ids(listener, ", \"token_ids\": ", segment->first_id, segment->end_id);
  put_string(listener, ", \"finish_reason\": ", bytes_of(segment->is_cut ? "length" : "stop"));
  write_text(&listener->trap, "}", json);
  if (listener->options.keeps_result)
    add_to_transcript(listener, slice_from(&listener->trap, bytes_in(json), start), language);
  write_text(&listener->trap, "}", json);
}

void write_transcript(skd_listener *listener) {
  const Transcript *all = &listener->transcript;
  double seconds = (double)listener->audio.output_count / SAMPLE_RATE;
  put_list(listener, "{\"prompt_ids\": ", &all->first_prompt);
  put_list(listener, ", \"token_ids\": ", &all->token_ids);
  put_string(listener, ", \"text\": ", bytes_in(&all->text));
  put_string(listener, ", \"finish_reason\": ", bytes_of(all->is_cut ? "length" : "stop"));
  put_string(listener, ", \"language\": ", all->first_language);
  put_list(listener, ", \"prefill_tokens_per_s\": null, \"segments\": ", &all->segments);
  put_float(listener, ", \"audio_s\": ", seconds);
  put_float(listener,
            ", \"first_token_s\": ", all->segment_count ? (double)all->first_token * 1e-9 : NAN);
  put_float(listener, ", \"decode_tokens_per_s\": ",
            (double)all->decode_steps / ((double)all->decoding * 1e-9));
  put_float(listener, ", \"real_time_factor\": ", (double)all->busy * 1e-9 / seconds);
  write_text(&listener->trap, ", \"warnings\": []}", &listener->json);
}

void free_transcript(Transcript *transcript) {
  free(transcript->segments.items);
  free(transcript->token_ids.items);
  free(transcript->first_prompt.items);
  free(transcript->text.items);
}

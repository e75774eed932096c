// Finds which of a growing reply can be shown already, as deploy/text/streaming.py does. Each piece
// costs the same, wherever it comes.
#include "text/calls/reading.h"
#include "text/json_text.h"

void append_to_reply(Trap *trap, ReplyReader *reader, Bytes piece) {
  if (piece.size > LONGEST_REPLY - reader->text.count)
    fail(trap, SKD_TOO_LONG, "the reply is longer than the limit of 1 MiB");
  if (count_characters_in(piece) == SIZE_MAX)
    fail(trap, SKD_INVALID, "the reply is not valid UTF-8");
  write_bytes(trap, piece, &reader->text);
}

// Of several stop strings the one that ends first counts, so that the pieces make no difference.
static void pass_until_stop(ReplyReader *reader) {
  Reading *reading = reader->reading;
  Bytes held = text_from(bytes_in(&reader->text), reading->passed);
  size_t start = SIZE_MAX, end = SIZE_MAX;
  for (size_t i = 0; i < reading->stops.count; i++) {
    size_t at = place_of(held, 0, reading->stops.items[i]),
           after = at + reading->stops.items[i].size;
    if (at < held.size && (after < end || (after == end && at < start))) start = at, end = after;
  }
  reader->has_stopped = start != SIZE_MAX;
  reading->passed +=
      reader->has_stopped ? start : held.size - unfinished_size(held, reading->stops);
  if (reader->has_stopped) reader->text.count = reading->passed;
}

// Whether the answer is known not to begin with an unmarked call.
static bool is_text_ahead(Reading *reading, Bytes ahead) {
  const Forms *forms = &reading->forms;
  if (which_is_at(ahead, 0, forms->markers)) return true;
  if (begins_any(ahead, forms->markers)) return false;
  reading->is_holding = which_is_at(ahead, 0, forms->heads);
  return !reading->is_holding && !begins_any(ahead, forms->heads);
}

static bool is_value_ahead(Reading *reading, Bytes text) {
  Bytes ahead = text_from(text, place_past(text, reading->scanned, SPACES));
  Texts openers = openers_of_calls(&reading->forms);
  if (!reading->is_value && ahead.size && !begins_any(ahead, openers)) {
    reading->is_holding = which_is_at(ahead, 0, openers);
    reading->is_value = !reading->is_holding;
  }
  return reading->is_value;
}

// Scans as far as the text is settled, and returns whether a tag of reasoning ends there.
static bool scan_to_marker(Reading *reading, Bytes text) {
  const Forms *forms = &reading->forms;
  Texts markers = reading->awaited.size ? (Texts){&reading->awaited, 1} : forms->markers;
  const Bytes *marker = NULL;
  size_t at = reading->scanned;
  while (at < text.size && !(marker = which_is_at(text, at, markers))) at++;
  if (!marker) {
    reading->scanned = text.size - unfinished_size(text_from(text, reading->scanned), markers);
    return false;
  }
  reading->is_holding = !reading->awaited.size && kind_of_marker(forms, marker) == OPENS_CALL;
  reading->scanned = at;
  if (reading->is_holding) return false;
  reading->scanned += marker->size;
  reading->awaited = reading->awaited.size ? bytes_of("") : closer_of_marker(forms, marker);
  return true;
}

// From a possible call on, it holds everything.
static void settle(Reading *reading, Bytes text) {
  while (!reading->is_holding) {
    if (reading->holds_value && !reading->awaited.size) {
      if (is_value_ahead(reading, text)) reading->shown = reading->scanned = text.size;
      return;
    }
    if (reading->may_be_unmarked && !reading->awaited.size) {
      // The space before an unmarked call is the call's, so it waits too.
      reading->scanned = place_past(text, reading->scanned, SPACES);
      if (!is_text_ahead(reading, text_from(text, reading->scanned))) return;
      reading->may_be_unmarked = false;
    }
    bool is_after_tag = scan_to_marker(reading, text);
    reading->shown = reading->scanned;
    if (!is_after_tag) return;
    reading->may_be_unmarked = reading->forms.names.count;
  }
}

void add_to_reply(Trap *trap, ReplyReader *reader, Bytes piece, Array *shown) {
  if (reader->has_stopped) return;
  Reading *reading = reader->reading;
  size_t start = reading->shown;
  bool was_reasoning = reading->awaited.size;
  append_to_reply(trap, reader, piece);
  pass_until_stop(reader);
  Bytes text = text_within(bytes_in(&reader->text), 0, reading->passed);
  settle(reading, text);
  reader->is_reasoning = was_reasoning || reading->awaited.size;
  write_bytes(trap, text_within(text, start, reading->shown), shown);
}

ParsedReply finish_reply(Trap *trap, ReplyReader *reader, bool is_cut, Array *shown) {
  Reading *reading = reader->reading;
  reading->checker.grammar.trap = trap;
  reading->checker.steps = 0;
  ParsedReply reply = parse_reply(trap, reader);
  if (reading->schema && !reply.tool_calls->count) {
    if (is_cut && !reader->has_stopped)
      reply.schema_error = "the reply was cut off before it was complete";
    else
      read_answer(trap, reader, &reply);
  }
  write_bytes(trap, slice_from(trap, reply.text, reading->shown), shown);
  return reply;
}

#include "text/calls/pieces.h"

typedef struct {
  Trap *trap;
  Arena *arena;
  Bytes reply;
  size_t end;  // of the pieces so far
  ReplyPiece *first, **link;
} Splitter;

static void end_piece(Splitter *splitter, PieceKind kind, size_t end) {
  if (end == splitter->end) return;
  ReplyPiece *piece = *splitter->link = keep(splitter->trap, splitter->arena, 1, sizeof *piece);
  *piece = (ReplyPiece){kind, text_within(splitter->reply, splitter->end, end), NULL};
  splitter->link = &piece->next;
  splitter->end = end;
}

static size_t place_after(Bytes reply, size_t from, Bytes closer) {
  return smaller(place_of(reply, from, closer) + closer.size, reply.size);
}

// Returns the end of a string that starts at `at`, or else the next place. A quote opens a string
// only where a value may start, so inches and apostrophes open none.
static size_t past_string(const Forms *forms, Bytes reply, size_t at) {
  size_t quote = is_byte_among(reply, at, "{[(,:=") ? place_past(reply, at + 1, SPACES) : SIZE_MAX;
  if (is_byte_among(reply, quote, "\"'"))
    for (size_t end = quote + 1; end < reply.size && reply.data[end] != '\n'; end++) {
      if (reply.data[end] == reply.data[quote]) return end + 1;
      end += reply.data[end] == '\\';
    }
  const Bytes *raw_quote = which_is_at(reply, at, forms->raw_quotes);
  size_t closer = raw_quote ? place_of(reply, at + raw_quote->size, *raw_quote) : reply.size;
  return closer < reply.size ? closer + raw_quote->size : at + 1;
}

// A call ends with its closer; failing that, at the next call, or at a tag of reasoning.
static size_t end_of_call(const Forms *forms, Bytes reply, size_t at, const Bytes *opener) {
  Bytes closer = closer_of_marker(forms, opener);
  for (; at < reply.size; at = past_string(forms, reply, at)) {
    if (closer.size && has_text_at(reply, at, closer)) return at + closer.size;
    const Bytes *marker = which_is_at(reply, at, forms->markers);
    if (marker == opener || (marker && kind_of_marker(forms, marker) != OPENS_CALL)) break;
  }
  return at;
}

// Moves `*at` to the marker. Inside a string of a bare call, or of any JSON, one is only text.
static const Bytes *next_marker(const Forms *forms, Bytes reply, size_t *at) {
  bool is_value = which_is_at(reply, place_past(reply, *at, SPACES), forms->heads);
  for (; *at < reply.size; *at = is_value ? past_string(forms, reply, *at) : *at + 1) {
    const Bytes *marker = which_is_at(reply, *at, forms->markers);
    if (marker) return marker;
  }
  return NULL;
}

const ReplyPiece *split_reply(Trap *trap, Arena *arena, const Forms *forms, Bytes reply,
                              Bytes awaited) {
  Splitter splitter = {trap, arena, reply, .link = &splitter.first};
  bool has_reasoned = awaited.size;
  size_t at = place_after(reply, 0, awaited);
  end_piece(&splitter, PIECE_REASONING, at);
  for (const Bytes *marker; (marker = next_marker(forms, reply, &at));) {
    MarkerKind kind = kind_of_marker(forms, marker);
    if (kind != CLOSES_REASONING) end_piece(&splitter, PIECE_TEXT, at);
    at += marker->size;
    if (kind == OPENS_CALL) {
      end_piece(&splitter, PIECE_CALL, at = end_of_call(forms, reply, at, marker));
    } else if (kind == OPENS_REASONING) {
      at = place_after(reply, at, closer_of_marker(forms, marker));
      end_piece(&splitter, PIECE_REASONING, at);
    } else if (!has_reasoned) {  // Something else opened it, so all that came before is reasoning.
      splitter.end = 0;
      splitter.link = &splitter.first;
      end_piece(&splitter, PIECE_REASONING, at);
    }
    has_reasoned |= kind != OPENS_CALL;
  }
  end_piece(&splitter, PIECE_TEXT, reply.size);
  return splitter.first;
}

#include "text/matcher.h"

#include <stdlib.h>

// Paths past the limit are dropped. That narrows the replies, and makes none of them invalid.
enum { MOST_PATHS = 1024, MOST_VISITS = 4 * MOST_NODES, MOST_FRAMES = 1 << 18 };

// What one call of a value has counted, marked or hashed. A call does at most one of the last two.
typedef struct {
  uint32_t caller;  // an index into `frames`, from 1
  uint32_t count;
  uint64_t marks;
} Locals;

typedef struct {
  NodeId node;
  Locals locals;
} Frame;

typedef struct {
  NodeId node;
  uint8_t matched[2];  // how much of a marker, or of what ends a raw string, the text ends with
  Locals locals;
  union {
    size_t offset;  // in a NODE_TEXT
    Character character;
    Numeral numeral;
  };
} Path;

struct Visit {
  uint32_t step;
  Locals locals;
};

static Path *path_at(const Matcher *matcher, size_t index) {
  return (Path *)matcher->paths.items + index;
}

static void keep_path(Matcher *matcher, Place *place, const Path *path) {
  if (place->count == MOST_PATHS) return;
  append(matcher->grammar.trap, &matcher->paths, path, 1, sizeof *path);
  place->count++;
}

static void visit_later(Matcher *matcher, NodeId node, Locals locals) {
  if (node_at(&matcher->grammar, node)->is_live)
    append(matcher->grammar.trap, &matcher->pending, &(Frame){node, locals}, 1, sizeof(Frame));
}

// It ends a pattern's empty loops, and joins its paths.
static bool is_new_visit(Matcher *matcher, Frame at) {
  struct Visit *last = &matcher->visits[at.node];
  if (last->step == matcher->step && memcmp(&last->locals, &at.locals, sizeof at.locals) == 0)
    return false;
  *last = (struct Visit){matcher->step, at.locals};
  return true;
}

static void call(Matcher *matcher, const Node *node, Locals locals) {
  if (matcher->frames.count == MOST_FRAMES)
    fail(matcher->grammar.trap, SKD_TOO_LONG,
         "the reply has more values than the schema can follow");
  append(matcher->grammar.trap, &matcher->frames, &(Frame){node->next, locals}, 1, sizeof(Frame));
  visit_later(matcher, node->other, (Locals){.caller = (uint32_t)matcher->frames.count});
}

static bool passes(const Node *node, Locals *locals) {
  switch (node->kind) {
    case NODE_COUNT: return locals->count++ < node->number;
    case NODE_AT_LEAST: return locals->count >= node->number;
    case NODE_ONCE: return (locals->marks ^= UINT64_C(1) << node->number) >> node->number & 1;
    default: return locals->marks != node->number;
  }
}

// Adds a path for each node that takes a byte, and that `start` leads to without one.
static void enter(Matcher *matcher, Place *place, NodeId start, Locals locals, uint8_t matched) {
  matcher->pending.count = 0;
  visit_later(matcher, start, locals);
  for (size_t visits = 0;
       matcher->pending.count && visits < MOST_VISITS && place->count < MOST_PATHS; visits++) {
    Frame at = ((Frame *)matcher->pending.items)[--matcher->pending.count];
    const Node *node = node_at(&matcher->grammar, at.node);
    if (!is_new_visit(matcher, at)) continue;
    if (node->kind == NODE_SPLIT) {
      visit_later(matcher, node->other, at.locals);
      visit_later(matcher, node->next, at.locals);
    } else if (node->kind == NODE_CALL) {
      call(matcher, node, at.locals);
    } else if (node->kind == NODE_RETURN) {
      Frame caller = ((Frame *)matcher->frames.items)[at.locals.caller - 1];
      visit_later(matcher, caller.node, caller.locals);
    } else if (node->kind >= NODE_COUNT) {
      if (passes(node, &at.locals)) visit_later(matcher, node->next, at.locals);
    } else {
      Path path;
      memset(&path, 0, sizeof path);
      path.node = at.node;
      path.matched[0] = node->kind == NODE_CHARACTER ? matched : 0;
      path.locals = at.locals;
      keep_path(matcher, place, &path);
    }
  }
}

// Returns whether the text now ends with the whole marker, which must not overlap itself.
static bool follow_marker(Bytes marker, uint8_t *matched, uint8_t byte) {
  if (!marker.size) return false;
  *matched = marker.data[*matched] == byte ? (uint8_t)(*matched + 1) : marker.data[0] == byte;
  return *matched == marker.size;
}

static void take_in_character(Matcher *matcher, Place *place, Path path, const Node *node,
                              uint8_t byte) {
  if (follow_marker(node->characters->end, &path.matched[0], byte)) return;
  Outcome outcome = add_to_character(&path.character, node->characters, byte);
  if (outcome == UNFINISHED) keep_path(matcher, place, &path);
  if (outcome != FINISHED) return;
  path.locals.marks = hash_character(path.locals.marks, path.character.point);
  enter(matcher, place, node->next, path.locals, path.matched[0]);
}

static void take_byte(Matcher *matcher, Place *place, Path path, uint8_t byte) {
  const Node *node = node_at(&matcher->grammar, path.node);
  switch (node->kind) {
    case NODE_TEXT:
      if (node->text.data[path.offset] != byte) return;
      if (++path.offset < node->text.size)
        keep_path(matcher, place, &path);
      else
        enter(matcher, place, node->next, path.locals, 0);
      return;
    case NODE_CHARACTER: take_in_character(matcher, place, path, node, byte); return;
    case NODE_NUMBER:
      if (!add_to_numeral(&path.numeral, node->range, byte)) return;
      keep_path(matcher, place, &path);
      if (can_end_numeral(&path.numeral, node->range))
        enter(matcher, place, node->next, path.locals, 0);
      return;
    case NODE_FREE:
      if (follow_marker(node->free_text->markers[0], &path.matched[0], byte))
        enter(matcher, place, node->next, path.locals, 0);
      else if (follow_marker(node->free_text->markers[1], &path.matched[1], byte))
        enter(matcher, place, node->other, path.locals, 0);
      else
        keep_path(matcher, place, &path);
      return;
    default: return;
  }
}

static Place begin_step(Matcher *matcher, Place before) {
  if (++matcher->step == 0)
    memset(matcher->visits, 0xff, matcher->grammar.nodes.count * sizeof *matcher->visits);
  matcher->paths.count = before.first + before.count;
  matcher->frames.count = before.frames;
  return (Place){.first = (uint32_t)matcher->paths.count};
}

Place after_byte(Matcher *matcher, Place before, uint8_t byte) {
  Place place = begin_step(matcher, before);
  for (uint32_t i = 0; i < before.count; i++)
    take_byte(matcher, &place, *path_at(matcher, before.first + i), byte);
  place.frames = (uint32_t)matcher->frames.count;
  return place;
}

// Only the first and the last place stay, so that a long text takes no more room than a byte.
Place after_text(Matcher *matcher, Place place, Bytes text) {
  uint32_t first = place.first + place.count;
  for (size_t i = 0; i < text.size && place.count; i++) {
    place = after_byte(matcher, place, text.data[i]);
    memmove(path_at(matcher, first), path_at(matcher, place.first), place.count * sizeof(Path));
    place.first = first;
  }
  return place;
}

bool accept_text(Matcher *matcher, Bytes text) {
  Place place = after_text(matcher, matcher->place, text);
  if (!place.count) return false;
  memmove(path_at(matcher, 0), path_at(matcher, place.first), place.count * sizeof(Path));
  matcher->place = (Place){0, place.count, place.frames};
  return true;
}

void start_matcher(Matcher *matcher) {
  Grammar *grammar = &matcher->grammar;
  matcher->visits =
      keep(grammar->trap, &grammar->arena, grammar->nodes.count, sizeof *matcher->visits);
  Place place = begin_step(matcher, (Place){0});
  enter(matcher, &place, grammar->start, (Locals){0}, 0);
  place.frames = (uint32_t)matcher->frames.count;
  matcher->place = place;
}

void free_matcher(Matcher *matcher) {
  free_grammar(&matcher->grammar);
  free(matcher->paths.items);
  free(matcher->frames.items);
  free(matcher->pending.items);
  *matcher = (Matcher){0};
}

static const Node *node_of(const Matcher *matcher, size_t path) {
  return node_at(&matcher->grammar, path_at(matcher, path)->node);
}

static size_t count_paths(const Matcher *matcher, NodeKind kind) {
  size_t count = 0;
  for (size_t i = 0; i < matcher->place.count; i++) count += node_of(matcher, i)->kind == kind;
  return count;
}

bool is_free_text(const Matcher *matcher) { return count_paths(matcher, NODE_FREE) > 0; }

bool must_end(const Matcher *matcher) {
  return count_paths(matcher, NODE_END) == matcher->place.count;
}

bool can_end(const Matcher *matcher) {
  for (size_t i = 0; i < matcher->place.count; i++) {
    const Node *node = node_of(matcher, i);
    if (node->kind == NODE_END || (node->kind == NODE_FREE && node->free_text->can_end))
      return true;
  }
  return false;
}

// Returns -1 if there is a choice.
static int forced_byte(const Matcher *matcher, Place place) {
  int forced = -1;
  for (size_t i = place.first; i < place.first + place.count; i++) {
    if (node_of(matcher, i)->kind != NODE_TEXT) return -1;
    int byte = node_of(matcher, i)->text.data[path_at(matcher, i)->offset];
    if (forced >= 0 && byte != forced) return -1;
    forced = byte;
  }
  return forced;
}

size_t forced_text(Matcher *matcher, uint8_t *text, size_t most) {
  Place place = matcher->place;
  size_t size = 0;
  for (int byte; size < most && (byte = forced_byte(matcher, place)) >= 0;) {
    text[size++] = (uint8_t)byte;
    place = after_byte(matcher, place, (uint8_t)byte);
  }
  return size;
}

// Searches a string for a schema's `pattern`. Unlike the matcher it drops no path, so it can also
// say that there is no match.
#include "text/calls/checker.h"

typedef struct {
  Bytes pattern;
  NodeId start, end, last;  // Its nodes lie from `end` to `last`.
} Search;

bool compile_search(Checker *checker, Bytes pattern) {
  static const CharacterSet all = {{UINT64_MAX, UINT64_MAX}, .has_others = true, .is_raw = true};
  Grammar *grammar = &checker->grammar;
  Search search = {pattern, .end = add_node(grammar, (Node){.kind = NODE_END})};
  if (!add_pattern(grammar, pattern, &all, search.end, &search.start)) return false;
  search.last = (NodeId)grammar->nodes.count - 1;
  append(grammar->trap, &checker->patterns, &search, 1, sizeof search);
  return true;
}

// Adds to `pending` the nodes that `start` leads to without a character, and NOWHERE for a repeat.
// `visits` holds for each node one more than the last place in the text at which it was reached.
static void reach(Checker *checker, NodeId start, size_t place) {
  Trap *trap = checker->grammar.trap;
  size_t *visits = checker->visits.items;
  size_t next = checker->pending.count;
  append(trap, &checker->pending, &start, 1, sizeof start);
  for (; next < checker->pending.count; next++) {
    NodeId *id = (NodeId *)checker->pending.items + next;
    count_steps(checker, 1);
    if (visits[*id] == place + 1) *id = NOWHERE;
    visits[*id] = place + 1;
    const Node *node = node_at(&checker->grammar, *id);
    if (*id && node->kind == NODE_SPLIT)
      append(trap, &checker->pending, (NodeId[]){node->next, node->other}, 2, sizeof *id);
  }
}

// In a pattern, a NODE_TEXT is one character.
static bool takes_character(const Node *node, Bytes character) {
  uint8_t lead = *character.data;
  if (node->kind == NODE_TEXT) return same_bytes(node->text, character);
  return node->kind == NODE_CHARACTER &&
         (lead < 128 ? node->characters->ascii[lead / 64] >> lead % 64 & 1
                     : node->characters->has_others);
}

static bool matches(Checker *checker, const Search *search, Bytes text) {
  size_t nodes = search->last + 1 - search->end;
  size_t *visits = reserve(checker->grammar.trap, &checker->visits, search->last + 1, sizeof nodes);
  count_steps(checker, nodes);
  memset(visits + search->end, 0, nodes * sizeof *visits);
  visits[NOWHERE] = 0;
  Array *pending = &checker->pending;
  pending->count = 0;
  reach(checker, search->start, 0);
  for (Bytes rest = text; rest.size;) {
    size_t start = text.size - rest.size, count = pending->count;
    take_character(&rest);
    size_t end = text.size - rest.size;
    for (size_t i = 0; i < count; i++) {
      const Node *node = node_at(&checker->grammar, ((NodeId *)pending->items)[i]);
      if (takes_character(node, text_within(text, start, end))) reach(checker, node->next, end);
    }
    pending->count -= count;
    memmove(pending->items, (NodeId *)pending->items + count, pending->count * sizeof(NodeId));
    count_steps(checker, 1);
  }
  return visits[search->end] == text.size + 1;
}

static bool has_class(Bytes pattern, const char *letters) {
  for (size_t at = 0; at < pattern.size; at++)
    if (pattern.data[at] == '\\' && is_byte_among(pattern, ++at, letters)) return true;
  return false;
}

static bool has_byte_between(Bytes text, uint8_t first, uint8_t last) {
  for (size_t at = 0; at < text.size; at++)
    if (text.data[at] >= first && text.data[at] <= last) return true;
  return false;
}

// Python's classes hold more than ASCII, its \s four separators, and its dot a carriage return.
static bool may_differ_from_python(Bytes pattern, Bytes text, bool is_found) {
  if (has_class(pattern, "sS") && has_byte_between(text, 0x1c, 0x1f)) return true;
  return !is_found && ((has_class(pattern, "dDsSwW") && has_byte_between(text, 0x80, 0xff)) ||
                       (has_byte_between(pattern, '.', '.') && has_byte_between(text, '\r', '\r')));
}

bool search_finds(Checker *checker, Bytes pattern, Bytes text) {
  const Search *first = checker->patterns.items, *search = first;
  while (search->pattern.data != pattern.data || search->pattern.size != pattern.size) search++;
  count_steps(checker, (size_t)(search - first) + pattern.size);
  // Python's $ also matches before a last line break.
  bool is_found = matches(checker, search, text) ||
                  (has_ending(text, bytes_of("\n")) &&
                   matches(checker, search, text_within(text, 0, text.size - 1)));
  if (may_differ_from_python(pattern, text, is_found))
    fail(checker->grammar.trap, SKD_INVALID,
         "the pattern %.*s cannot be checked here on a string with such characters",
         TEXT(excerpt(pattern, 200)));
  return is_found;
}

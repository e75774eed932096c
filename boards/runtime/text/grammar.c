#include "text/grammar.h"

#include <stdlib.h>

enum { MOST_WORK = 20000000 };

void spend(Grammar *grammar, size_t work) {
  grammar->work += work + 1;
  if (grammar->work > MOST_WORK || grammar->nodes.count >= MOST_NODES)
    fail(grammar->trap, SKD_TOO_LONG,
         "the schema is too complex: the limits are %d nodes and %d steps to compile", MOST_NODES,
         MOST_WORK);
}

void cannot_enforce(Grammar *grammar, const char *keyword) {
  if (!grammar->may_be_loose)
    fail(grammar->trap, SKD_UNSUPPORTED,
         "the schema's %s cannot be enforced here; check the reply yourself, and set "
         "SKD_LOOSE_SCHEMA",
         keyword);
}

void *keep_copy(Grammar *grammar, const void *data, size_t size) {
  spend(grammar, size);
  void *copy = keep(grammar->trap, &grammar->arena, size, 1);
  return size ? memcpy(copy, data, size) : copy;
}

NodeId add_node(Grammar *grammar, Node node) {
  spend(grammar, 0);
  if (!grammar->nodes.count) append(grammar->trap, &grammar->nodes, &(Node){0}, 1, sizeof node);
  append(grammar->trap, &grammar->nodes, &node, 1, sizeof node);
  return (NodeId)grammar->nodes.count - 1;
}

NodeId add_split(Grammar *grammar, NodeId first, NodeId second) {
  if (!first || !second) return first | second;
  return add_node(grammar, (Node){NODE_SPLIT, .next = first, .other = second});
}

NodeId add_hole(Grammar *grammar) { return add_node(grammar, (Node){.kind = NODE_SPLIT}); }

NodeId fill_hole(Grammar *grammar, NodeId hole, NodeId first, NodeId second) {
  *node_at(grammar, hole) = (Node){NODE_SPLIT, .next = first, .other = second};
  return hole;
}

NodeId add_text(Grammar *grammar, Bytes text, NodeId next) {
  return text.size && next ? add_node(grammar, (Node){NODE_TEXT, .next = next, .text = text})
                           : next;
}

NodeId add_optional(Grammar *grammar, const char *text, NodeId next) {
  return add_split(grammar, next, add_text(grammar, bytes_of(text), next));
}

NodeId add_test(Grammar *grammar, NodeKind kind, uint64_t number, NodeId next) {
  return add_node(grammar, (Node){kind, .next = next, .number = number});
}

NodeId add_characters(Grammar *grammar, const CharacterSet *set, size_t least, size_t most,
                      NodeId next) {
  if (least > most || least == SIZE_MAX) return NOWHERE;
  NodeId loop = add_hole(grammar);
  NodeId more = add_node(grammar, (Node){NODE_CHARACTER, .next = loop, .characters = set});
  if (least || most < SIZE_MAX) more = add_test(grammar, NODE_COUNT, most, more);
  return fill_hole(grammar, loop, more,
                   least ? add_test(grammar, NODE_AT_LEAST, least, next) : next);
}

static NodeId add_endings(Grammar *grammar, const Bytes *texts, size_t count, size_t start,
                          NodeId next) {
  spend(grammar, count);
  Bytes first = texts[0], last = texts[count - 1];
  size_t end = start;
  while (end < first.size && end < last.size && first.data[end] == last.data[end]) end++;
  size_t at = first.size == end;
  NodeId rest = at ? next : NOWHERE;
  while (at < count) {
    size_t alike = 1;
    while (at + alike < count && texts[at + alike].data[end] == texts[at].data[end]) alike++;
    rest = add_split(grammar, rest, add_endings(grammar, texts + at, alike, end, next));
    at += alike;
  }
  return add_text(grammar, (Bytes){first.data + start, end - start}, rest);
}

NodeId add_choice(Grammar *grammar, const Bytes *texts, size_t count, NodeId next) {
  return count ? add_endings(grammar, texts, count, 0, next) : NOWHERE;
}

static bool can_finish(const Grammar *grammar, const Node *node) {
  bool next = node_at(grammar, node->next)->is_live, other = node_at(grammar, node->other)->is_live;
  switch (node->kind) {
    case NODE_SPLIT: return next || other;
    case NODE_CALL: return next && other;
    case NODE_FREE: return next || node->free_text->can_end;
    case NODE_CHARACTER: return next && !is_empty_set(node->characters);
    case NODE_RETURN:
    case NODE_END: return true;
    default: return next;
  }
}

// Node n has the edges 2n and 2n + 1. Those into one node form a list, so the time is linear.
void find_live_nodes(Grammar *grammar) {
  NodeId count = (NodeId)grammar->nodes.count, waiting = 0;
  uint32_t *first_edge = keep(grammar->trap, &grammar->arena, count, 4 * sizeof(uint32_t));
  uint32_t *next_edge = first_edge + count, *newly_live = next_edge + 2 * count;
  for (NodeId id = 1; id < count; id++) {
    Node *node = node_at(grammar, id);
    for (uint32_t side = 0; side < 2; side++) {
      uint32_t *first = &first_edge[side ? node->other : node->next];
      next_edge[2 * id + side] = *first;
      *first = 2 * id + side;
    }
    if ((node->is_live = can_finish(grammar, node))) newly_live[waiting++] = id;
  }
  while (waiting)
    for (uint32_t edge = first_edge[newly_live[--waiting]]; edge; edge = next_edge[edge]) {
      Node *node = node_at(grammar, edge / 2);
      if (!node->is_live && (node->is_live = can_finish(grammar, node)))
        newly_live[waiting++] = edge / 2;
    }
}

void free_grammar(Grammar *grammar) {
  free_arena(&grammar->arena);
  free(grammar->nodes.items);
  free(grammar->rules.items);
  *grammar = (Grammar){0};
}

// A grammar: a graph of nodes that a reply's bytes walk through, with calls for nested values.
//
// A graph is built backwards: each function takes the node that follows, and returns its own first.
#pragma once

#include "text/characters.h"
#include "text/numbers.h"

typedef uint32_t NodeId;
enum { NOWHERE = 0, MOST_NODES = 100000 };

typedef enum {
  NODE_SPLIT,      // Go to both `next` and `other`.
  NODE_TEXT,       // `text`, which is not empty
  NODE_CHARACTER,  // one of `characters`
  NODE_NUMBER,     // one in `range`
  NODE_FREE,       // Anything, until a marker: the first leads to `next`, the second to `other`.
  NODE_CALL,       // Go to `other`, and from its NODE_RETURN to `next`.
  NODE_RETURN,
  NODE_END,
  // Each call has its own count, marks and hash, which these test.
  NODE_COUNT,     // Pass if the count is below `number`, and add one.
  NODE_AT_LEAST,  // Pass if the count is at least `number`.
  NODE_ONCE,      // Pass if the mark `number` is not set, and set it.
  NODE_NOT_KEY,   // Pass if the hash of the characters so far is not `number`.
} NodeKind;

typedef struct {
  Bytes markers[2];  // Either may be empty.
  bool can_end;
} FreeText;

typedef struct {
  NodeKind kind;
  bool is_live;  // whether the reply can be finished from here
  NodeId next, other;
  union {
    Bytes text;
    const CharacterSet *characters;
    const Range *range;
    const FreeText *free_text;
    uint64_t number;
  };
} Node;

typedef struct {
  Trap *trap;
  Arena arena;
  Array nodes, rules;
  NodeId start;
  size_t work;
  bool may_be_loose;  // whether the caller checks what it cannot enforce
} Grammar;

static inline Node *node_at(const Grammar *grammar, NodeId id) {
  return (Node *)grammar->nodes.items + id;
}

// Refuses a grammar that has taken too much work in all.
void spend(Grammar *grammar, size_t work);
// Refuses it, unless it may be loose.
void cannot_enforce(Grammar *grammar, const char *keyword);
void *keep_copy(Grammar *grammar, const void *data, size_t size);

NodeId add_node(Grammar *grammar, Node node);
NodeId add_split(Grammar *grammar, NodeId first, NodeId second);
// A split that leads nowhere until `fill_hole`, for what comes later in a loop.
NodeId add_hole(Grammar *grammar);
NodeId fill_hole(Grammar *grammar, NodeId hole, NodeId first, NodeId second);
NodeId add_text(Grammar *grammar, Bytes text, NodeId next);
NodeId add_optional(Grammar *grammar, const char *text, NodeId next);
NodeId add_test(Grammar *grammar, NodeKind kind, uint64_t number, NodeId next);
// `most` may be SIZE_MAX.
NodeId add_characters(Grammar *grammar, const CharacterSet *set, size_t least, size_t most,
                      NodeId next);
// The texts are sorted, and differ. Those that begin alike share nodes.
NodeId add_choice(Grammar *grammar, const Bytes *texts, size_t count, NodeId next);

static inline uint64_t hash_character(uint64_t hash, uint32_t point) {
  return add_to_hash(hash ^ NO_HASH, &point, sizeof point);
}

// Sets `is_live`, so that no reply is led where it cannot finish.
void find_live_nodes(Grammar *grammar);
void free_grammar(Grammar *grammar);

// patterns.c. `spelling` says how the string is written. Returns false for what it does not know.
bool add_pattern(Grammar *grammar, Bytes pattern, const CharacterSet *spelling, NodeId next,
                 NodeId *start);
// Returns the pattern of a JSON Schema format, or no data.
Bytes pattern_of_format(Bytes format);

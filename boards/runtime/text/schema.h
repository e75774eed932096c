// Compiles JSON Schemas into a grammar. docs/replies.md lists what is enforced.
#pragma once

#include "text/syntax.h"

enum { MOST_PARTS = 24 };

enum {
  TYPE_NULL = 1 << JSON_NULL,
  TYPE_BOOLEAN = 1 << JSON_FALSE | 1 << JSON_TRUE,
  TYPE_FRACTION = 1 << JSON_NUMBER,
  TYPE_STRING = 1 << JSON_STRING,
  TYPE_ARRAY = 1 << JSON_ARRAY,
  TYPE_OBJECT = 1 << JSON_OBJECT,
  TYPE_INTEGER = TYPE_OBJECT << 1,
  ALL_TYPES = 2 * TYPE_INTEGER - 1,
};

// The schemas that one value must all satisfy: what $ref, allOf and a branch of anyOf bring in.
typedef struct {
  const Json *root;  // what $ref is relative to
  Spelling spelling;
  unsigned types;
  size_t count;
  const Json *parts[MOST_PARTS];
} Schema;

static inline Schema schema_within(const Schema *outer) {
  return (Schema){outer->root, spelling_within(outer->spelling), .types = ALL_TYPES};
}

// schema_parts.c. `schema` may be NULL.
void add_part(Grammar *grammar, Schema *value, const Json *schema);
// Refuses a keyword of another kind. JSON_TRUE stands for a boolean.
const Json *keyword(Grammar *grammar, const Json *part, const char *name, JsonKind kind);
const Json *find_member(Grammar *grammar, const Json *object, Bytes key);
// Returns the first part's, from `*index` on, and moves `*index` past that part.
const Json *next_keyword(Grammar *grammar, const Schema *value, size_t *index, const char *name,
                         JsonKind kind);
bool has_keyword(Grammar *grammar, const Schema *value, const char *name);
size_t least_count(Grammar *grammar, const Schema *value, const char *name);
size_t most_count(Grammar *grammar, const Schema *value, const char *name);

// schema.c. The value's own nodes are added by `finish_values`, so that recursion is no concern.
NodeId add_value(Grammar *grammar, const Schema *value, NodeId next);
void finish_values(Grammar *grammar);
// Returns false unless `const` or `enum` lists the values. They come sorted, and differ.
bool list_values(Grammar *grammar, const Schema *value, Bytes **texts, size_t *count);

// schema_containers.c
NodeId add_array(Grammar *grammar, const Schema *value, NodeId next);
NodeId add_object(Grammar *grammar, const Schema *value, NodeId next);

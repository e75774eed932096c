// How values are written: as JSON, or as a model family writes a tool's arguments.
#pragma once

#include "text/grammar.h"
#include "text/json.h"

// deploy/text/call_formats.py explains the fields.
typedef struct {
  Bytes object_open, object_close, key_open, key_close, value_close, comma;
  Bytes string_open, string_close;
  Bytes words[3];  // by JsonKind: null, false and true
  bool has_spaces, sorts_keys;
  CharacterSet strings, keys;
} Syntax;

// How one value is written if it is an array or an object, and how if it is not.
typedef struct {
  const Syntax *container, *scalar, *inner;
} Spelling;

static inline Spelling spelling_within(Spelling outer) {
  return (Spelling){outer.inner, outer.container, outer.inner};
}

// A field that `row` lacks is JSON's. `row` may be NULL.
const Syntax *read_syntax(Grammar *grammar, const Json *row);
Bytes text_in(Grammar *grammar, const Json *row, const char *key, const char *otherwise);

// These return no data for what the syntax cannot write.
Bytes spell_value(Grammar *grammar, const Json *value, Spelling spelling);
Bytes spell_key(Grammar *grammar, Bytes key, const Syntax *syntax);

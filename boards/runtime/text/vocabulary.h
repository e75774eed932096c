// A bundle's vocabulary.trie, which deploy/text/vocabulary.py writes and describes.
#pragma once

#include "text/matcher.h"

typedef struct {
  Trap *trap;
  const char *path;
  Bytes file, starts, nodes, texts;
  uint32_t token_count, node_count;
} Vocabulary;

// The caller unmaps `file`, even after a failure.
void open_vocabulary(Trap *trap, Vocabulary *vocabulary, const char *path, uint32_t token_count);
// It is empty for a token that prints nothing.
Bytes token_text(const Vocabulary *vocabulary, uint32_t token);

// Returns the longest token that `text` starts with, or -1.
int32_t longest_token(const Vocabulary *vocabulary, Bytes text);
// Whether a token that the matcher allows starts with all of `text`, and is longer.
bool has_longer_token(const Vocabulary *vocabulary, Matcher *matcher, Bytes text);
// Fills `ids` with the tokens whose text the matcher allows next. Returns false if that would take
// trying over `most_bytes`.
bool list_allowed(const Vocabulary *vocabulary, Matcher *matcher, size_t most_bytes, Array *ids);

#include "text/vocabulary.h"

#include "os/pages.h"

enum { HEADER_SIZE = 16, NODE_SIZE = 8, VERSION = 1, LONGEST_TOKEN = 256, ROOT = 0 };

typedef struct {
  uint8_t byte;
  uint32_t end;  // of the nodes below it, which follow it
  int32_t token;
} TrieNode;

static _Noreturn void refuse(const Vocabulary *vocabulary) {
  vocabulary->trap->blamed_path = vocabulary->path;
  damaged(vocabulary->trap, "it is not this model's vocabulary");
}

void open_vocabulary(Trap *trap, Vocabulary *vocabulary, const char *path, uint32_t token_count) {
  *vocabulary = (Vocabulary){trap, path, .token_count = token_count};
  Bytes file = vocabulary->file = map_file(trap, path);
  if (!equals(slice(trap, file, 0, 4), "SKDV") || read_uint(trap, file, 4, 4) != VERSION ||
      read_uint(trap, file, 8, 4) != token_count)
    refuse(vocabulary);
  vocabulary->node_count = (uint32_t)read_uint(trap, file, 12, 4);
  vocabulary->starts = slice(trap, file, HEADER_SIZE, 4 * ((uint64_t)token_count + 1));
  uint64_t at = HEADER_SIZE + (uint64_t)vocabulary->starts.size;
  vocabulary->nodes = slice(trap, file, at, (uint64_t)NODE_SIZE * vocabulary->node_count);
  vocabulary->texts = slice_from(trap, file, at + vocabulary->nodes.size);
}

Bytes token_text(const Vocabulary *vocabulary, uint32_t token) {
  uint32_t span[2];
  if (token >= vocabulary->token_count) refuse(vocabulary);
  memcpy(span, vocabulary->starts.data + 4 * (size_t)token, sizeof span);
  if (span[0] > span[1] || span[1] > vocabulary->texts.size) refuse(vocabulary);
  return (Bytes){vocabulary->texts.data + span[0], span[1] - span[0]};
}

static TrieNode read_node(const Vocabulary *vocabulary, uint32_t index, uint32_t limit) {
  uint32_t words[2];
  if (index >= limit) refuse(vocabulary);
  memcpy(words, vocabulary->nodes.data + NODE_SIZE * (size_t)index, sizeof words);
  TrieNode node = {(uint8_t)words[0], words[0] >> 8, (int32_t)words[1]};
  if (node.end <= index || node.end > limit ||
      (node.token != -1 && words[1] >= vocabulary->token_count))
    refuse(vocabulary);
  return node;
}

// Follows as much of `text` as it can, and returns how much. Of equal children, the last goes on.
static size_t descend(const Vocabulary *vocabulary, Bytes text, uint32_t *index, int32_t *token) {
  uint32_t end = read_node(vocabulary, *index = ROOT, vocabulary->node_count).end;
  *token = -1;
  for (size_t depth = 0; depth < text.size; depth++) {
    uint32_t found = ROOT;
    for (uint32_t child = *index + 1; child < end;) {
      TrieNode node = read_node(vocabulary, child, end);
      if (node.byte == text.data[depth]) found = child;
      child = node.end;
    }
    if (found == ROOT) return depth;
    TrieNode node = read_node(vocabulary, *index = found, end);
    if (node.token >= 0) *token = node.token;
    end = node.end;
  }
  return text.size;
}

int32_t longest_token(const Vocabulary *vocabulary, Bytes text) {
  uint32_t index;
  int32_t token;
  descend(vocabulary, text, &index, &token);
  return token;
}

typedef struct {
  const Vocabulary *vocabulary;
  Matcher *matcher;
  size_t bytes_left;
  Array *ids;  // Without it, the walk stops at the first token.
} Walk;

// Returns false if it stopped early.
static bool walk_below(Walk *walk, uint32_t parent, uint32_t end, Place place, size_t depth) {
  for (uint32_t child = parent + 1; child < end;) {
    if (depth >= LONGEST_TOKEN) refuse(walk->vocabulary);
    if (!walk->bytes_left--) return false;
    TrieNode node = read_node(walk->vocabulary, child, end);
    Place after = after_byte(walk->matcher, place, node.byte);
    if (after.count && node.token >= 0) {
      if (!walk->ids) return false;
      append(walk->vocabulary->trap, walk->ids, &node.token, 1, sizeof node.token);
    }
    if (after.count && !walk_below(walk, child, node.end, after, depth + 1)) return false;
    child = node.end;
  }
  return true;
}

bool has_longer_token(const Vocabulary *vocabulary, Matcher *matcher, Bytes text) {
  uint32_t index;
  int32_t token;
  if (descend(vocabulary, text, &index, &token) < text.size) return false;
  uint32_t end = read_node(vocabulary, index, vocabulary->node_count).end;
  return !walk_below(&(Walk){vocabulary, matcher, SIZE_MAX, NULL}, index, end,
                     after_text(matcher, matcher->place, text), text.size);
}

bool list_allowed(const Vocabulary *vocabulary, Matcher *matcher, size_t most_bytes, Array *ids) {
  ids->count = 0;
  uint32_t end = read_node(vocabulary, ROOT, vocabulary->node_count).end;
  return walk_below(&(Walk){vocabulary, matcher, most_bytes, ids}, ROOT, end, matcher->place, 0);
}

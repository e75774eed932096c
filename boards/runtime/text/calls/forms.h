// The markers and forms of reasoning and calls. deploy/text/tables/calls.py says where each list
// comes from.
#pragma once

#include "text/calls/scan.h"
#include "text/json.h"

enum { BEFORE_NAME, AFTER_NAME, AFTER_ARGUMENTS, FRAME_TEXTS };
enum { KEY_OPEN, KEY_CLOSE, VALUE_OPEN, VALUE_CLOSE, TAG_TEXTS };

typedef struct {
  Texts markers;  // the openers of reasoning, then its closers, then the openers of calls
  Texts reasoning_closers, call_closers, mentioned_openers;
  Texts raw_quotes, null_words, false_words, true_words;
  Texts frames, tags;  // in rows of FRAME_TEXTS and TAG_TEXTS
  Texts wrappers, holding_keys, name_keys, argument_keys, ignored_keys;
  Texts fences, namespaces, naming_fields, argument_openers;

  // These depend on the offered tools. Without any, `markers` has no openers of calls.
  Texts names;
  Texts heads;  // the ways in which a call without markers begins
} Forms;

typedef enum { OPENS_REASONING, CLOSES_REASONING, OPENS_CALL } MarkerKind;

// `tools` may be NULL.
void read_forms(Trap *trap, Arena *arena, const Json *settings, const Json *tools, Forms *forms);

static inline Texts openers_of_calls(const Forms *forms) {
  size_t tags = 2 * forms->reasoning_closers.count;
  return (Texts){forms->markers.items + tags, forms->markers.count - tags};
}

// `marker` points into `forms->markers`. One that is a closer has an empty closer.
MarkerKind kind_of_marker(const Forms *forms, const Bytes *marker);
Bytes closer_of_marker(const Forms *forms, const Bytes *marker);

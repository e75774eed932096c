// Reads the values in a call, by the rules of deploy/text/call_values.py: JSON, Python's literals
// and FunctionGemma's syntax, in any mix.
#pragma once

#include "text/calls/forms.h"

// A place in a text. Its functions skip spaces first, and fail with SKD_INVALID and a reason. What
// they return may point into the text.
typedef struct {
  Trap *trap;
  Arena *arena;
  const Forms *forms;
  Bytes text;
  size_t at;
} CallReader;

bool sees_text(CallReader *reader, Bytes text);
bool takes_text(CallReader *reader, Bytes text);
void expect_text(CallReader *reader, Bytes text);
bool has_read_all(CallReader *reader);
_Noreturn void fail_for_lack(CallReader *reader, const char *what);

static inline bool sees(CallReader *reader, const char *text) {
  return sees_text(reader, bytes_of(text));
}

static inline bool takes(CallReader *reader, const char *text) {
  return takes_text(reader, bytes_of(text));
}

// Returns all that comes before `closer`, spaces too, and moves past that.
Bytes read_up_to(CallReader *reader, Bytes closer);
// Returns what comes before any of the bytes, without spaces at its end. It skips none before it.
Bytes read_bare_word(CallReader *reader, const char *ends);

const Json *read_loose_value(CallReader *reader, int depth);
// Reads keys and values with `sign` between them, from just inside their bracket.
const Json *read_loose_members(CallReader *reader, const char *sign, const char *closer, int depth);

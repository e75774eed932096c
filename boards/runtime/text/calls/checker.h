// Checks values against JSON Schemas (2020-12), as the host's jsonschema does. Formats and
// annotations are ignored. What cannot be checked exactly is refused, and never passed.
#pragma once

#include "text/calls/scan.h"
#include "text/grammar.h"
#include "text/json.h"

// All zeros is an empty one.
typedef struct {
  Grammar grammar;  // of the patterns; its trap and its arena serve the whole checker
  Array patterns;
  Array hashes, visits, pending;  // room that each check uses again
  size_t steps;

  // While a value is checked:
  const Json *root;
  int depth;
  const Json *failed_rule;
  Bytes failed_key;
} Checker;

// keywords.c. Returns a copy that the functions below can take, or refuses a keyword by name.
// `owner` begins an error. With `mends`, it is read as loosely as the host reads a tool's.
const Json *prepare_schema(Checker *checker, const Json *schema, const char *owner, bool mends);
// Returns NULL unless `reference` is a pointer to a schema within `root`.
const Json *follow_reference(Checker *checker, const Json *root, Bytes reference);

// checker.c. These fail with SKD_INVALID and a reason if they cannot tell.
bool satisfies(Checker *checker, const Json *root, const Json *schema, const Json *value);
// It also fails so if the value is not valid.
void check_against(Checker *checker, const Json *schema, const Json *value);
// Fails once the checker has taken too many in all.
void count_steps(Checker *checker, size_t steps);
// Counts the steps that it takes.
const Json *look_up(Checker *checker, const Json *object, Bytes key);
void free_checker(Checker *checker);

// comparisons.c. They are exact, as Python's are.
int compare_numbers(Bytes a, Bytes b);
bool is_whole_number(const Json *value);
// False if it holds a number such as 1e999, which cannot be written as JSON again.
bool is_finite_json(const Json *value);
bool is_multiple(Checker *checker, Bytes number, Bytes divisor);
bool are_equal(Checker *checker, const Json *a, const Json *b);
bool has_repeats(Checker *checker, const Json *array);

// searches.c. `pattern` is known by its address. False if the pattern is not understood.
bool compile_search(Checker *checker, Bytes pattern);
bool search_finds(Checker *checker, Bytes pattern, Bytes text);
